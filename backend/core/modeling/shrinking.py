"""Shrinking any model's config to a few small layers that run the same code.

The rules go by the words that configs use for their sizes, not by architecture. They can fail, so what a shrunk copy
cannot do says nothing about the model itself.
"""

import copy
import re
from collections.abc import Iterator
from typing import Any

import torch
from transformers import PreTrainedConfig

VOCABULARY = 384
PLAIN_TOKENS = 340
"""A special token beyond the shrunk vocabulary is given an id from here on."""
WINDOW = 8

_HIDDEN, _HEADS = 64, 4
_MOST_PARAMETERS = 30e6
Settings = dict[str, Any]

_DEPTH = re.compile(r"num_hidden_layers|n_layers?|num_layers|depth|layers|num_blocks|(num_)?(en|de)coder_layers")
_HIDDEN_KEYS = ("embed_dim", "hidden_size", "d_model", "n_embd", "emb_dim")
_HEAD_KEYS = ("num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads", "decoder_attention_heads")
_HEAD_WIDTH = re.compile(r".*(head_?dim|d_head|dim_head|head_size)|d_kv|kv_channels|rotary_dim|query_pre_attn_scalar")
_SHARED_HEADS = re.compile(r".*(key_value_heads|kv_heads|kv_n_heads|key_heads|query_groups)")
_LAYER_NUMBERS = re.compile(r".*(_layers|_indexes|_indices|_idxs|_layer_ids|feature_layer)")
_TOKEN = re.compile(r".*(token_id|token_ids|token_index|(start|end|newline|patch|res|mask|loc)_id)")
_WIDTH = re.compile(r".*(_size|_dim|_width|_channels)|hidden_size_.*|n_embd|d_model")
# The most that each may be. The first that matches counts, and None leaves a value as it is.
_LIMITS = [
    (re.compile(pattern), limit)
    for pattern, limit in {
        r".*(image|img|patch|kernel|crop|merge|audio_chunk|feature|input_feat)_size|patch_dim": None,
        r".*vocab_size(_per_layer_input)?": VOCABULARY,
        r".*(vocab_size_base|group_vocab|codebook_size)": 256,
        r"sliding_window(_size)?|attention_(chunk|window)_size|index_topk|indexer_budget": WINDOW,
        r"index_(kpool|compression|block_size|num_heads|num_(local|sink)_tokens)": 2,
        r".*feature_layer|channel_multiplier|num_res_blocks": 1,
        r".*chunk_size": 16,
        r".*(experts_per_tok(en)?|top_k_experts|moe_k|moe_top_?k|n_group|n_groups|num_expert_group)": 2,
        r"topk_group|.*shared_experts": 1,
        r".*(_experts|expert_num)": 4,
        r".*(d_state|state_size|_rank|per_layer_input)": 16,
        r".*(moe|expert).*(_size|_dim)": 32,
        r".*(intermediate|ffn|feed_forward|mlp).*(_size|_dim)(_mlp)?|d_ff|dff|dim_ff|d_inner|n_inner": 96,
        r".*multiple_of": 8,
        r".*heads(_per_layer)?|n_head": _HEADS,
    }.items()
]


def random_model(kind: Any, config: PreTrainedConfig) -> Any:
    """Of a shrunk config, in fp32, and always with the same weights."""
    with torch.device("meta"):
        size = sum(weight.numel() for weight in kind(copy.deepcopy(config)).parameters())
    if size > _MOST_PARAMETERS:
        raise ValueError(f"it still has {size / 1e6:,.0f} million parameters when shrunk")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = kind(config).float().eval()
        # Gates and projections that start at zero would hide whole branches, which a trained model uses.
        for weight in model.parameters():
            if weight.is_floating_point() and not weight.any():
                weight.data.normal_(0, 0.05)
    return model


def shrunk_settings(settings: Settings, narrow: bool) -> Settings:
    """Unless `narrow`, each attention head keeps its width, on which rotary settings that we cannot see may depend."""
    widths = {_first(part, _HIDDEN_KEYS): _hidden_size(part, narrow) for part in _parts(settings)}
    return _Shrinker(narrow, widths).shrink(settings)


def _parts(settings: Settings) -> Iterator[Settings]:
    """A config and those inside it, the language model's last."""
    for _, value in sorted(settings.items(), key=lambda item: item[0] == "text_config"):
        if isinstance(value, dict):
            yield from _parts(value)
    if _first(settings, _HIDDEN_KEYS):
        yield settings


def _first(settings: Settings, keys: tuple[str, ...]) -> int:
    return next((settings[key] for key in keys if type(settings.get(key)) is int), 0)


def _hidden_size(settings: Settings, narrow: bool) -> int:
    heads = _first(settings, _HEAD_KEYS)
    return _HIDDEN if narrow or not heads else _first(settings, _HIDDEN_KEYS) // heads * min(heads, _HEADS)


class _Shrinker:
    def __init__(self, narrow: bool, widths: dict[int, int]) -> None:
        self._narrow, self._widths = narrow, widths
        self._tokens: dict[int, int] = {}

    def shrink(self, settings: Settings) -> Settings:
        small = {key: self._value(str(key), value, settings) for key, value in _with_fewer_layers(settings).items()}
        for key in ("quantization_config", "dtype"):
            small.pop(key, None)
        _refit_state_heads(settings, small)
        if self._narrow:
            _refit_rotary(small)
        return small

    def _value(self, key: str, value: Any, settings: Settings) -> Any:
        if isinstance(value, dict):
            return self.shrink(value)
        if isinstance(value, list | tuple):
            return [self._value(key, each, settings) for each in value]
        if re.search("drop|jitter", key) and type(value) is float:
            return 0.0
        return self._number(key, value, settings) if type(value) is int and value > 0 else value

    def _number(self, key: str, value: int, settings: Settings) -> int:
        if _TOKEN.fullmatch(key):
            return value if value < PLAIN_TOKENS else self._tokens.setdefault(value, PLAIN_TOKENS + len(self._tokens))
        heads, hidden = _first(settings, _HEAD_KEYS), _first(settings, _HIDDEN_KEYS)
        if _HEAD_WIDTH.fullmatch(key):
            if not self._narrow:
                return value
            fills_hidden = heads and value * heads == hidden and "qk_rope_head_dim" not in settings
            return _HIDDEN // min(heads, _HEADS) if fills_hidden else min(-(-value // 64) * 8, 64)
        if key == "window_size":  # A tower's is in pixels or patches.
            return value if "patch_size" in settings else min(value, WINDOW)
        if re.fullmatch("index(er)?_n_heads", key):  # With few, many keys would tie at a score of zero.
            return max(value, 32)
        if _SHARED_HEADS.fullmatch(key):
            return min(value, _HEADS if value == heads and "linear" not in key else _HEADS // 2)
        for pattern, limit in _LIMITS:
            if pattern.fullmatch(key):
                return min(value, limit or value)
        if value == hidden and _WIDTH.fullmatch(key):
            return _hidden_size(settings, self._narrow)
        return self._widths.get(value, min(value, _HIDDEN)) if _WIDTH.fullmatch(key) else value


def _with_fewer_layers(settings: Settings) -> Settings:
    """The first layers, up to where each kind has been seen, so that rules such as "every sixth" still hold."""
    depths = {key: value for key, value in settings.items() if _DEPTH.fullmatch(str(key)) and type(value) is int}
    if not depths:
        return settings
    lists = {key: list(value) for key, value in settings.items() if isinstance(value, list | tuple) and value}
    numbers = {
        key: value
        for key, value in lists.items()
        if _LAYER_NUMBERS.fullmatch(key) and all(type(each) is int for each in value) and len(set(value)) == len(value)
    }
    per_layer = {key: value for key, value in lists.items() if len(value) in depths.values() and key not in numbers}
    firsts = [value.index(each) for value in per_layer.values() for each in value if isinstance(each, str)]
    firsts += [
        value
        for key, value in settings.items()
        if re.fullmatch(r"first_k_dense_replace|num_dense_layers|.*layer_(offset|start_index)", key)
        and type(value) is int
    ]
    kept = max([1, *firsts]) + 1
    small = dict(settings)
    if settings.get("num_kv_shared_layers"):  # Each kind of layer needs one before it whose keys it can take.
        small["num_kv_shared_layers"], kept = kept, 2 * kept
    if kept >= max(depths.values()):
        return settings
    small |= {key: min(value, kept) for key, value in depths.items()}
    small |= {key: value[:kept] for key, value in per_layer.items()}
    small |= {key: [each for each in value if -kept <= each < kept] or [kept - 1] for key, value in numbers.items()}
    if overrides := settings.get("per_layer_config"):
        small["per_layer_config"] = {layer: each for layer, each in overrides.items() if int(layer) < kept}
    return small


def _refit_state_heads(settings: Settings, small: Settings) -> None:
    """A state-space layer's heads must fill its expanded width."""
    expand = _first(settings, ("mamba_expand", "expand"))
    heads = next(filter(small.get, ("mamba_n_heads", "mamba_num_heads", "n_mamba_heads", "num_heads")), None)
    width = _first(small, ("mamba_d_head", "mamba_head_dim", "mamba_headdim", "head_dim"))
    if expand and heads and width:
        small[heads] = (small.get("mamba_d_ssm") or expand * _first(small, _HIDDEN_KEYS)) // width


def _refit_rotary(small: Settings) -> None:
    """Lists that have an entry for each rotary frequency, or that share the frequencies out."""
    rope = small.get("rope_parameters")
    if not isinstance(rope, dict) or not (heads := _first(small, _HEAD_KEYS)):
        return
    width = small.get("head_dim") or _first(small, _HIDDEN_KEYS) // heads
    frequencies = int(width * rope.get("partial_rotary_factor", 1)) // 2
    for key in {"short_factor", "long_factor"} & rope.keys():
        rope[key] = rope[key][:frequencies]
    if sections := rope.get("mrope_section"):
        shares = [each * frequencies // sum(sections) for each in sections]
        odd_one = min(range(len(sections)), key=lambda at: sections.count(sections[at]))
        shares[odd_one] += frequencies - sum(shares)
        rope["mrope_section"] = shares
