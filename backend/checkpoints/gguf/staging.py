"""The model folder that the converter reads: the trained one, with what the converter would otherwise get wrong."""

import contextlib
import json
from pathlib import Path

from trainwright.backend.checkpoints.card import CARD_FILE
from trainwright.backend.checkpoints.gguf.prompts import CHATS
from trainwright.backend.checkpoints.gguf.tokens import TrainedTokens
from trainwright.backend.checkpoints.verify.model_files import ADAPTER_CONFIG_FILE, CONFIG_FILE, Settings, read_settings
from trainwright.backend.data.rows import DataError

_TOKENIZER_FILE = "tokenizer_config.json"
_SET_BY_THE_SERVER: dict[str, object] = {
    "enable_thinking": True,
    "preserve_thinking": True,
    "clear_thinking": False,
    "truncate_history_thinking": False,
    "drop_thinking": False,
    "date_string": "01 Jan 2000",
    "datetime": "Jan 01 2000",
}
"""Variables that llama-server gives every template unasked, with values like its own. Training gave none."""


def stage(source: Path, folder: Path, tokens: TrainedTokens, trust_code: bool) -> None:
    """Links to the files of `source`, beside any merged weights and config that `folder` has already."""
    is_merged = (folder / CONFIG_FILE).exists()
    for file in source.iterdir():
        is_replaced = is_merged and file.name in (CONFIG_FILE, ADAPTER_CONFIG_FILE)
        is_replaced |= is_merged and ".safetensors" in file.name
        # The converter runs a folder's code without asking, and copies a card's front matter into the file.
        is_unwanted = file.name == CARD_FILE or (file.suffix == ".py" and not trust_code)
        if not is_replaced and not is_unwanted:
            (folder / file.name).symlink_to(file.absolute())
    config = read_settings(folder / CONFIG_FILE) or {}
    for name, changes in ((CONFIG_FILE, _as_published(config)), (_TOKENIZER_FILE, _as_trained(tokens))):
        settings = (read_settings(folder / name) or {}) | changes
        if not trust_code:
            settings.pop("auto_map", None)
        (folder / name).unlink(missing_ok=True)
        (folder / name).write_text(json.dumps(settings), encoding="utf-8")


def _as_published(config: Settings) -> Settings:
    """The converter knows Gemma 4's wider layers by keys that transformers keeps only outside `text_config`."""
    layer: Settings = next(iter(((config.get("text_config") or {}).get("per_layer_config") or {}).values()), {})
    names = {"head_dim": "global_head_dim", "num_key_value_heads": "num_global_key_value_heads"}
    return {names[key]: value for key, value in layer.items() if key in names}


def _as_trained(tokens: TrainedTokens) -> Settings:
    """transformers 5 no longer saves these settings, and the converter's guesses describe plain text, not chats."""
    added = tokens.tokenizer.get_added_tokens_decoder()
    flags = ("content", "special", "normalized", "lstrip", "rstrip", "single_word")
    settings: Settings = {
        "add_bos_token": tokens.begins_with_bos,
        "add_eos_token": False,
        "added_tokens_decoder": {at: {flag: getattr(token, flag) for flag in flags} for at, token in added.items()},
    }
    if tokens.dialect:
        settings["chat_template"] = template_for_llama_cpp(tokens)
    return settings


def pinned_variables(tokens: TrainedTokens) -> list[str]:
    """Those with which the server would change a prompt, such as by turning thinking on."""

    def prompts(**variables: object) -> list[str]:
        written = []
        for chat in CHATS.values():
            with contextlib.suppress(DataError):
                written.append(tokens.render(chat["messages"], chat.get("tools"), True, **variables))
        return written

    template = tokens.dialect.template if tokens.dialect else ""
    used = {name: value for name, value in _SET_BY_THE_SERVER.items() if name in template}
    return [name for name, value in used.items() if prompts(**{name: value}) != prompts()]


def template_for_llama_cpp(tokens: TrainedTokens) -> str:
    assert tokens.dialect
    pins = "".join(f"{{% set {name} = as_in_training %}}\n" for name in pinned_variables(tokens))  # That is undefined.
    # Its Jinja has no empty tuple, which `plain` and `chatml` had in earlier releases.
    return pins + tokens.dialect.template.replace(" or () %}", " or [] %}")
