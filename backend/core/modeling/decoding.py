"""Decoding a batch with a key-value cache, from which rows leave as they finish.

transformers' `generate` prepares the inputs, the positions and the cache, which differ between architectures, and then
hands over to the loop here. Its own loop would carry every row until the last one ends.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Self, cast

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, DynamicLayer, EncoderDecoderCache, GenerationConfig
from transformers.utils.generic import ModelOutput

from trainwright.backend.core.modeling.cached_generation import contiguous_head_input
from trainwright.backend.core.modeling.transformers_internals import after_pass, prefill

_FINISHED_SHARE = 1 / 8
"""Rows leave once so many have finished, since leaving copies the cache."""
_SPARE_TOKENS = 64


@dataclass(frozen=True)
class CacheSize:
    """In bytes, as if no layer had a window."""

    per_token: int = 0
    per_row: int = 0
    """The states of recurrent layers."""

    @classmethod
    def of(cls, state: dict[str, Any], rows: int) -> Self:
        caches = [each for each in state.values() if isinstance(each, Cache)]
        caches += [part for each in caches for part in vars(each).values() if isinstance(part, Cache)]  # An encoder's.
        per_token = per_row = 0
        for layer in (layer for cache in caches for layer in getattr(cache, "layers", ())):
            for name, value in vars(layer).items():
                if name in ("keys", "values") and isinstance(value, Tensor) and value.numel():
                    per_token += value.nbytes // value.shape[-2]
                elif name.endswith("_states"):
                    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]
                    per_row += sum(each.nbytes for each in parts if isinstance(each, Tensor))
        return cls(per_token // rows, per_row // rows)


@dataclass
class Decoder:
    """For one batch."""

    rooms: Sequence[int]
    """The most new tokens of each row."""
    stops: Collection[int]
    sheds_rows: bool
    goes_on: Callable[[bool], bool] = bool
    """Told after each token whether a row here is unfinished. Ranks that share a model must all answer alike."""
    choose: Callable[[Tensor, list[int]], Tensor] = lambda logits, _rows: logits.argmax(-1)
    """The next tokens, from the logits of these rows."""
    sources: Tensor | None = None
    """For each row, which of the prompts it goes on from. A prompt that several rows share is computed once."""
    written: list[list[int]] = field(init=False)
    """Each row's new tokens, with the one that stopped it."""
    cache_size: CacheSize = field(init=False)
    processors: list[str] = field(init=False)
    """Those that `generate` put before `choose`, by class."""

    def run(self, network: Any, inputs: dict[str, Any]) -> Tensor:
        """A decoder's prompts are padded on the left. Returns the last tokens, as a strategy's `forward` must."""
        self.written = [[] for _ in self.rooms]
        with _without_defaults(network):
            tokens: Tensor = network.generate(**inputs, max_new_tokens=max(self.rooms), custom_generate=self._loop)
        return tokens

    def _is_finished(self, row: int) -> bool:
        written = self.written[row]
        return len(written) >= self.rooms[row] or (bool(written) and written[-1] in self.stops)

    def _loop(
        self,
        network: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **model_kwargs: Any,
    ) -> Tensor:
        rows, ids, state, sources = list(range(len(self.rooms))), input_ids, model_kwargs, self.sources
        self.processors = [type(each).__name__ for each in logits_processor]
        for value in state.values():
            _leave_room(value.self_attention_cache if isinstance(value, EncoderDecoderCache) else value)
        with contiguous_head_input(network):
            outputs = prefill(network, ids, generation_config, state)
        self.cache_size = CacheSize.of(state, len(ids))
        while True:
            state = after_pass(network, outputs, state)
            logits = logits_processor(ids, outputs.logits[:, -1].float())
            if sources is not None:
                state = {name: _of_rows(name, value, sources, len(ids)) for name, value in state.items()}
                ids, logits, sources = ids[sources], logits[sources], None
            tokens = self.choose(logits, rows)
            del outputs, logits
            for row, token in zip(rows, tokens.tolist(), strict=True):
                if not self._is_finished(row):
                    self.written[row].append(token)
            going = [at for at, row in enumerate(rows) if not self._is_finished(row)]
            if not self.goes_on(bool(going)):
                return tokens
            ids, going = torch.cat([ids, tokens[:, None]], 1), going or [0]
            if self.sheds_rows and len(going) <= (1 - _FINISHED_SHARE) * len(rows):
                kept = torch.tensor(going, device=ids.device)
                state = {name: _of_rows(name, value, kept, len(rows)) for name, value in state.items()}
                ids, rows = ids[kept], [rows[at] for at in going]
            new = 1 if state["use_cache"] else None
            step = network.prepare_inputs_for_generation(ids, next_sequence_length=new, **state)
            outputs = network(**step, return_dict=True)


class _RoomyLayer(DynamicLayer):
    """It appends in place. The stock layer copies all that it holds for each token: half of a large batch's time."""

    _whole: tuple[Tensor, ...] = ()

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        start, held, new = self.get_seq_length(), cast(Any, (self.keys, self.values)), (key_states, value_states)
        end = start + key_states.shape[-2]
        if self._whole and self._whole[0].shape[-2] >= end and self._whole[0].data_ptr() == held[0].data_ptr():
            wholes = self._whole
        else:
            wholes = tuple(each.new_empty(*each.shape[:-2], end + _SPARE_TOKENS, each.shape[-1]) for each in new)
            for whole, old in zip(wholes, held, strict=True) if start else ():
                whole[..., :start, :] = old
        for whole, each in zip(wholes, new, strict=True):
            whole[..., start:end, :] = each
        self._whole, self.keys, self.values = wholes, wholes[0][..., :end, :], wholes[1][..., :end, :]
        return self.keys, self.values

    def reorder_cache(self, beam_idx: torch.LongTensor) -> None:
        if self._whole:
            end, self._whole = self.get_seq_length(), tuple(each[beam_idx] for each in self._whole)
            self.keys, self.values = (each[..., :end, :] for each in self._whole)


def _leave_room(cache: Any) -> None:
    """In the plain layers of a cache that is still empty. Those with a window or a state keep their own ways."""
    if isinstance(cache, DynamicCache):
        cache.layers[:] = [_RoomyLayer() if type(each) is DynamicLayer else each for each in cache.layers]  # type: ignore[no-untyped-call]


def _of_rows(name: str, value: Any, kept: Tensor, rows: int) -> Any:
    """Only these of the batch's rows. What is used only for the prompt, such as its images, may stay as it is."""
    if isinstance(value, Cache):
        value.reorder_cache(cast(torch.LongTensor, kept))
    elif name == "encoder_outputs" and isinstance(value, ModelOutput):
        return type(value)(**{part: _of_rows(part, each, kept, rows) for part, each in value.items()})
    elif isinstance(value, Tensor) and value.ndim > 1:
        axis = -2 if name.endswith("position_ids") else 0  # M-RoPE puts its three axes first.
        return value.index_select(axis, kept) if value.shape[axis] == rows else value
    return value


@contextmanager
def _without_defaults(network: Any) -> Iterator[None]:
    """A model's sampling, beams, penalties and least length would make an answer other than its likeliest."""
    own = network.generation_config
    names = ["bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id"]
    names += ["forced_bos_token_id"] * network.config.is_encoder_decoder  # It names the target's language.
    tokens = {name: getattr(own, name, None) for name in names}
    tokens["pad_token_id"] = max(0, tokens["pad_token_id"] or 0)
    network.generation_config = GenerationConfig(**tokens)
    try:
        yield
    finally:
        network.generation_config = own
