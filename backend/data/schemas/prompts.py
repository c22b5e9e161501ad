"""Rows that are prompts, for a task that trains on the model's own answers."""

import json
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from trainwright.backend.data.rows import DataError
from trainwright.backend.data.schemas import chats
from trainwright.backend.data.schemas.fields import CHATS
from trainwright.backend.data.schemas.messages import is_turns, read_turns
from trainwright.backend.data.schemas.parts import Parts


@dataclass(frozen=True)
class Prompt(chats.Chat):
    """A chat that awaits its reply."""

    references: tuple[str, ...] = ()
    is_text: bool = False
    fields: str = field(default="{}", compare=False)
    """The whole row as JSON, for the rewards."""

    @property
    def stored(self) -> bytes:
        """A `PromptRow`."""
        known = {name: getattr(self, name) for name in ("messages", "is_text", "tools", "references")}
        return f'{json.dumps(known, default=str)[:-1]}, "fields": {self.fields}}}'.encode()


def read_prompt(parts: Parts) -> Prompt:
    role = "messages" if "messages" in parts.names else "prompt"
    name, value = parts.required(role)
    if role == "messages":
        messages = read_turns(name, value)
    else:
        messages = [*chats.history_of(parts), *chats.prompt_of(parts, role)]
    answer = parts.name("completion")
    references = _references(answer, parts.fields[answer]) if answer else ()
    if messages and messages[-1]["role"] == "assistant":
        if role != "messages" and name not in CHATS:
            raise DataError(
                f'"{name}" ends in an assistant turn, and an answer cannot be begun for it. Remove the turn.'
            )
        last = messages.pop()["content"]
        references = references or _references(name, last)
    if not messages or messages[-1]["role"] not in ("user", "tool"):
        raise DataError(f'"{name}" has no request to answer. Mend or remove the row.')
    is_text = len(messages) == 1 and role == "prompt" and not chats.holds_turns(value)
    chat = chats.whole_chat(parts, messages, len(messages))
    return Prompt(**vars(chat), references=references, is_text=is_text, fields=_as_json(parts.row))


def _references(name: str, value: Any) -> tuple[str, ...]:
    """A list is alternatives. Anything else that is no text or number is left to the user's own rewards."""
    if is_turns(value):
        value = read_turns(name, value)[-1]["content"]
    given = value if isinstance(value, list) else [value]
    texts = (_as_text(each) for each in given if isinstance(each, str | int | float) and each == each)
    return tuple(text for text in texts if text.strip())


def _as_text(value: str | float) -> str:
    """With no exponent. A table gives 42.0 for 42 if any cell of its column is empty or has a fraction."""
    return f"{Decimal(repr(value)).normalize():f}" if isinstance(value, float) else str(value)


def _as_json(row: Any) -> str:
    """A value that JSON has no type for, such as a date, becomes its text."""
    try:
        written = json.dumps(row if isinstance(row, dict) else {}, ensure_ascii=False, default=str, skipkeys=True)
        written.encode()
    except UnicodeEncodeError:
        raise DataError("it holds half of a Unicode character. Mend or remove the row.") from None
    return written
