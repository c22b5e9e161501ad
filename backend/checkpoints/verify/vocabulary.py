"""Whether a folder's tokenizer fits its embeddings, and whether generation stops where a reply ends."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from trainwright.backend.checkpoints.verify.model_files import (
    CONFIG_FILE,
    GENERATION_FILE,
    Settings,
    read_settings,
    settings_fault,
)
from trainwright.backend.checkpoints.verify.verdict import Findings, Mend
from trainwright.backend.data.rows import DataError
from trainwright.backend.data.tokenize.chat import ChatFormat
from trainwright.backend.units import counted

_TEXT_ROLES = ("bos_token", "eos_token", "pad_token", "unk_token", "sep_token", "cls_token")


@dataclass(frozen=True)
class Vocabulary:
    ids: dict[str, int]
    added: list[str]
    roles: dict[str, str]
    """Special tokens by role, such as `eos_token`."""
    template: str | None

    @property
    def ordinary(self) -> int:
        """One more than the last id that is no added token's."""
        added = set(self.added)
        return 1 + max((at for token, at in self.ids.items() if token not in added), default=-1)


def read_vocabulary(folder: Path, found: Findings) -> Vocabulary | None:
    for name in ("tokenizer_config.json", GENERATION_FILE):
        if os.path.lexists(folder / name) and (fault := settings_fault(folder / name)):
            found.fault(f"{name} is damaged ({fault}). Restore it from a copy.")
    config = read_settings(folder / "tokenizer_config.json") or {}
    try:
        ids, added = _own_tokens(folder)
        added |= read_settings(folder / "added_tokens.json") or {}
        added |= {token["content"]: int(at) for at, token in (config.get("added_tokens_decoder") or {}).items()}
        template = _template(folder, config)
    except Exception as error:  # tokenizers raises nothing narrower.
        found.fault(f"The tokenizer's files are damaged ({error!s:.200}). Restore them from a copy.")
        return None
    if not ids:
        return None
    extra = config.get("extra_special_tokens")
    named = (
        (read_settings(folder / "special_tokens_map.json") or {}) | config | (extra if isinstance(extra, dict) else {})
    )
    texts = {role: token.get("content") if isinstance(token, dict) else token for role, token in named.items()}
    roles = {role: text for role, text in texts.items() if role.endswith("_token") and isinstance(text, str)}
    return Vocabulary(
        {token: at for token, at in (added | ids).items() if isinstance(at, int)}, list(added), roles, template
    )


def _own_tokens(folder: Path) -> tuple[dict[str, int], dict[str, int]]:
    """All tokens, and those that were added."""
    if (folder / "tokenizer.json").is_file():
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        return tokenizer.get_vocab(), {token.content: at for at, token in tokenizer.get_added_tokens_decoder().items()}
    if (folder / "vocab.txt").is_file():
        lines = (folder / "vocab.txt").read_text(encoding="utf-8").removesuffix("\n").split("\n")
        return {token: at for at, token in enumerate(lines)}, {}
    return read_settings(folder / "vocab.json") or {}, {}


def _template(folder: Path, config: Settings) -> str | None:
    if (folder / "chat_template.jinja").is_file():
        return (folder / "chat_template.jinja").read_text(encoding="utf-8")
    template = config.get("chat_template")
    if isinstance(template, list):
        template = next((entry["template"] for entry in template if entry["name"] == "default"), None)
    return template if isinstance(template, str) else None


def check_rows(vocabulary: Vocabulary | None, rows: int | None, fills_masks: bool, found: Findings) -> None:
    if vocabulary is None or rows is None:
        cause = "the folder has no tokenizer.json, vocab.json or vocab.txt" if rows else "no token embeddings are known"
        found.unseen.append(f"whether the tokenizer fits, since {cause}")
        return
    # Published models leave out the rows of tokens that are never looked up: a summariser's mask, or an image's place.
    idle = {token for role, token in vocabulary.roles.items() if role not in _TEXT_ROLES} | {"<mask>", "[MASK]"}
    idle -= {vocabulary.roles.get(role) for role in _TEXT_ROLES}
    if fills_masks:
        idle -= {vocabulary.roles.get("mask_token"), "<mask>", "[MASK]"}
    beyond = sorted((at, token) for token, at in vocabulary.ids.items() if at >= rows)
    if lost := [token for _, token in beyond if token not in idle]:
        found.fault(
            f"The tokenizer has {counted(len(lost), 'token')} beyond the {rows:,} rows of the embeddings, such as "
            f"{lost[0]!r}, and any text with one will crash the model. Use the tokenizer that it was trained with, or "
            "resize the embeddings and train them."
        )
    else:
        but = f", but for {', '.join(token for _, token in beyond)}, which text does not need" if beyond else ""
        found.seen.append(f"the tokenizer's {len(vocabulary.ids):,} tokens fit the {rows:,} embedding rows{but}")


def ends_of_turn(vocabulary: Vocabulary | None, found: Findings) -> list[int]:
    """The tokens with which the chat template ends a reply. The template is rendered in Jinja's sandbox."""
    if vocabulary is None or vocabulary.template is None:
        return []
    try:
        chat = ChatFormat(vocabulary.template, vocabulary.roles, [token for token in vocabulary.added if token.strip()])
    except DataError as error:
        found.unseen.append(f"the stop token, since {str(error).rstrip('.')}")
        return []
    return [vocabulary.ids[token] for token in chat.stop_tokens if token in vocabulary.ids]


def check_stop(tokens: list[int], vocabulary: Vocabulary | None, folders: list[Path], found: Findings) -> None:
    """`generate` goes by the first of these folders' generation configs, or else by a model's config."""
    files = [folder / name for name in (GENERATION_FILE, CONFIG_FILE) for folder in folders]
    file, settings = next(((file, each) for file in files if (each := read_settings(file)) is not None), (None, {}))
    if file is None:
        found.unseen.append("the stop token, since there is no generation config")
        return
    if file.name == CONFIG_FILE:
        text: Any = settings.get("text_config")
        both = [*(text.items() if isinstance(text, dict) else ()), *settings.items()]
        wanted = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")
        settings = {key: value for key, value in both if key in wanted and value is not None}
    stops = settings.get("eos_token_id")
    stops = stops if isinstance(stops, list) else [] if stops is None else [stops]
    token = next((token for token in tokens if token in stops), tokens[0])
    names = {at: text for text, at in (vocabulary.ids if vocabulary else {}).items() if at in (token, *stops)}

    def shown(at: Any) -> str:
        return next((f"{text} ({at})" for known, text in names.items() if known == at), f"token {at}")

    if token in stops:
        found.seen.append(f"generation stops on {shown(token)}, which ends a reply in the chat template")
        return
    whose = file.name if file.parent == folders[0] else f"the base model's {file.name}"
    mended = settings | {"eos_token_id": [token, *stops]}
    by_hand = "" if (folders[0] / CONFIG_FILE).exists() else "; peft does not read it, so pass it to `generate`"
    found.fault(
        f"The stop token disagrees with the chat template: a reply ends with {shown(token)}, but {whose} stops on "
        f"{' and '.join(map(shown, stops)) or 'nothing'}, so generation would run on.",
        Mend(f"{GENERATION_FILE} now stops on {shown(token)}{by_hand}", settings={GENERATION_FILE: mended}),
    )
