"""Whether the files beside the weights can be loaded: the tokenizer's, the chat templates and the processor's.

A manifest's checksums vouch for them, so this is only for a folder that has none.
"""

from collections.abc import Iterator
from pathlib import Path

from tokenizers.models import BPE

from trainwright.backend.checkpoints.verify.model_files import (
    GENERATION_FILE,
    ModelFiles,
    Settings,
    read_settings,
    settings_fault,
)
from trainwright.backend.checkpoints.verify.verdict import Findings
from trainwright.backend.errors import in_brief
from trainwright.backend.units import counted

_RESTORE = "Restore it from a copy."
_TOKENIZER_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_PROCESSOR_SETTINGS = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
_TEMPLATE_HOMES = ("tokenizer_config.json", "chat_template.json", "processor_config.json")
_UNREAD_VOCABULARIES = (
    "*.model",
    "*.spm",
    "*.tiktoken",
    "*.tokenizer",
    "tekken.json",
    "vocab-*.json",
    "byte_maps.json",
)
"""Those that only transformers or sentencepiece can read."""
_OF_BYTES = ("ByT5Tokenizer", "CanineTokenizer", "DiaTokenizer", "PerceiverTokenizer")
"""These need no vocabulary."""
_GENERIC = ("TokenizersBackend", "PreTrainedTokenizerFast")
"""These know nothing of how to split a text, and so can do nothing with a bare list of tokens."""


def check_loader_files(layout: ModelFiles, found: Findings) -> None:
    folder = layout.folder
    for name in ("special_tokens_map.json", "added_tokens.json", "chat_template.json", *_PROCESSOR_SETTINGS):
        if _is_there(folder / name) and (fault := settings_fault(folder / name)):
            found.fault(f"{name} is damaged ({fault}). {_RESTORE}")
    for name in ("chat_template.json", *_PROCESSOR_SETTINGS[1:]):
        if read_settings(folder / name) == {}:
            found.fault(f"{name} has no settings in it, so the processor would not be the model's own. {_RESTORE}")
    towers = {"vision_config", "audio_config"} & {key for key, value in (layout.config or {}).items() if value}
    if towers and not any((folder / name).exists() for name in _PROCESSOR_SETTINGS):
        found.unseen.append("the processor, since the model has a tower but the folder has no processor's settings")
    _check_token_ids(read_settings(folder / GENERATION_FILE) or {}, found)
    _check_special_tokens(folder, found)
    if not (folder / "tokenizer.json").is_file():
        _check_without_tokenizer_file(folder, found)
    elif _knows_no_word(read_settings(folder / "tokenizer.json") or {}):
        found.fault(f"tokenizer.json has no vocabulary, only special tokens. {_RESTORE}")
    _check_templates(folder, found)


def _is_there(file: Path) -> bool:
    """A link that leads nowhere counts, as when a snapshot is copied out of the Hugging Face cache."""
    return file.exists() or file.is_symlink()


def _check_token_ids(generation: Settings, found: Findings) -> None:
    for key in ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id"):
        ids = generation.get(key)
        if ids is not None and not all(isinstance(each, int) for each in (ids if isinstance(ids, list) else [ids])):
            found.fault(f"{GENERATION_FILE} has {ids!r:.60} for {key}, where generation needs a token's id. Mend it.")


def _check_special_tokens(folder: Path, found: Findings) -> None:
    settings = read_settings(folder / "tokenizer_config.json") or {}
    for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"):
        if not isinstance(token := settings.get(f"{role}_token"), str | dict | None):
            found.fault(f"tokenizer_config.json has {token!r:.60} for {role}_token, which must be a text. Mend it.")


def _knows_no_word(tokenizer: Settings) -> bool:
    """A small vocabulary, such as that of DNA, may be all added tokens."""
    match tokenizer:
        case {"model": {"vocab": vocabulary}, "added_tokens": list(added)} if not vocabulary:
            return all(isinstance(token, dict) and token.get("special") for token in added)
    return False


def _check_without_tokenizer_file(folder: Path, found: Findings) -> None:
    """transformers may load such a folder without complaint, as a tokenizer that knows no word."""
    config = read_settings(folder / "tokenizer_config.json") or {}
    kind = config.get("tokenizer_class")
    if kind in _OF_BYTES:
        return
    unread = sorted(file for pattern in _UNREAD_VOCABULARIES for file in folder.glob(pattern) if file.is_file())
    for file in unread:
        with file.open("rb") as content:
            start = content.read(64)
        if not any(start) or start.startswith(b"version https://git-lfs"):
            found.fault(f"{file.name} holds no vocabulary, and there is no tokenizer.json. {_RESTORE}")
    if unread or "auto_map" in config:
        what = f"{unread[0].name} is read only by loading it" if unread else "it is defined by its own code"
        found.unseen.append(f"whether the tokenizer loads, since {what}")
    elif lack := _lack_in_lists(folder, kind):
        found.fault(f"tokenizer.json is missing, and {lack}, so no tokenizer can be built. {_RESTORE}")
    elif any(folder.glob("vocab.*")):
        found.unseen.append("whether the tokenizer splits text as in training, since there is no tokenizer.json")


def _lack_in_lists(folder: Path, kind: object) -> str | None:
    """What keeps the older files from standing in. A folder with no trace of a tokenizer lacks nothing."""
    words, tokens, merges = (folder / name for name in ("vocab.txt", "vocab.json", "merges.txt"))
    if not (words.is_file() or tokens.is_file()):
        traces = (*_TOKENIZER_SETTINGS, "tokenizer.json", "vocab.txt", "vocab.json", "merges.txt")
        return "there is no other vocabulary" if any(_is_there(folder / name) for name in traces) else None
    if kind in _GENERIC:
        return f"{kind} cannot do without it"
    if words.is_file():
        return None if words.read_bytes().strip(b"\0 \r\n") else "vocab.txt is empty"
    if not (vocabulary := read_settings(tokens)):
        return f"vocab.json is damaged ({settings_fault(tokens) or 'it is empty'})"
    is_byte_level = any(token.startswith("Ġ") for token in vocabulary)
    if not merges.is_file():
        return "so is merges.txt" if is_byte_level or any(token.endswith("</w>") for token in vocabulary) else None
    try:
        if is_byte_level:  # The older kinds write their merges in other ways.
            listed, pairs = BPE.read_file(str(tokens), str(merges))
            BPE(listed, pairs)
            return None if pairs else "merges.txt is empty"
    except Exception as error:  # tokenizers raises nothing narrower.
        return f"merges.txt is damaged ({in_brief(error)})"
    return None


def _check_templates(folder: Path, found: Findings) -> None:
    templates = list(_templates(folder))
    faults = [(where, fault) for where, template in templates if (fault := _template_fault(template))]
    for where, fault in faults:
        found.fault(
            f"The chat template {where} {fault}, so no chat can be written with it. Mend it, or restore it from a copy."
        )
    if templates and not faults:
        found.seen.append(f"{counted(len(templates), 'chat template')} parsed")


def _templates(folder: Path) -> Iterator[tuple[str, object]]:
    """Each one that some loader would take, with where it is."""
    for file in (folder / "chat_template.jinja", *sorted(folder.glob("additional_chat_templates/*.jinja"))):
        if _is_there(file):
            try:
                text = file.read_text(encoding="utf-8")
            except (OSError, ValueError):
                text = None
            yield f"in {file.relative_to(folder)}", text
    for home in _TEMPLATE_HOMES:
        held = (read_settings(folder / home) or {}).get("chat_template")
        if isinstance(held, list) and all(isinstance(each, dict) for each in held):
            held = {str(each.get("name")): each.get("template") for each in held}
        if isinstance(held, dict):
            yield from ((f"{name!r} in {home}", template) for name, template in held.items())
        elif held:
            yield f"in {home}", held


def _template_fault(template: object) -> str | None:
    # Imported on use, since it takes a second. With no chat to write, it only compiles the template.
    from jinja2 import TemplateSyntaxError
    from transformers.utils.chat_template_utils import render_jinja_template

    if not isinstance(template, str) or "\0" in template:
        return "is not readable text"
    try:
        render_jinja_template([], chat_template=template)
    except TemplateSyntaxError as error:
        return f"does not parse (line {error.lineno}: {str(error.message).rstrip('.'):.200})"
    except (SyntaxError, RecursionError) as error:  # From the Python that Jinja makes of it.
        return f"does not parse ({in_brief(error)})"
    return None if "messages" in template else "never reads the messages" if template.strip() else "is empty"
