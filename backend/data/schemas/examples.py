"""What a row means, once it is known which field plays which part."""

import json
import re
import unicodedata
from dataclasses import dataclass, replace
from typing import Any

from trainwright.backend.data.rows import DataError
from trainwright.backend.data.schemas.fields import Fields, Names, checked_text, is_texts, shown
from trainwright.backend.data.schemas.messages import WRITTEN_TURNS, Message, is_turns, read_tools, read_turns, unpacked

_THUMBS = {
    **dict.fromkeys(("true", "1", "1.0", "yes", "up", "good"), True),
    **dict.fromkeys(("false", "0", "0.0", "-1", "no", "down", "bad"), False),
}


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    first_learned: int = 0
    """Replies before this message belong to the prompt."""
    tools: list[Any] | None = None
    wanted: bool | None = None
    """A thumb up or down on the last reply."""

    @property
    def learned_replies(self) -> list[int]:
        return [
            index
            for index, message in enumerate(self.messages)
            if index >= self.first_learned and message["role"] == "assistant" and message.get("weight") != 0
        ]

    @property
    def prompt(self) -> list[Message]:
        return self.messages[: min(self.learned_replies, default=len(self.messages))]


@dataclass(frozen=True)
class Pair:
    chosen: Chat
    rejected: Chat


@dataclass(frozen=True)
class Labelled:
    text: str
    label: str


Example = Chat | Pair | Labelled | str | list[int]


def has_empty_request(example: Example) -> bool:
    chat = example.chosen if isinstance(example, Pair) else example
    return isinstance(chat, Chat) and any(
        message["role"] == "user" and not message["content"].strip() for message in chat.messages
    )


def thumb(value: Any) -> bool | None:
    return _THUMBS.get(str(value).strip().lower())


@dataclass(frozen=True)
class Parts:
    """A row's fields by the part that they play."""

    fields: Fields
    names: dict[str, Names]
    numeric: frozenset[str]
    """Fields that hold numbers throughout, and are read as their digits."""
    inside_prompt: frozenset[str]
    """Inputs that this file's prompts already hold."""

    def name(self, role: str) -> str | None:
        return next((name for name in self.names.get(role, ()) if self.fields.get(name) not in (None, "")), None)

    def required(self, role: str) -> tuple[str, Any]:
        name = self.names[role][0]
        if name not in self.fields:
            raise DataError(f'"{name}" is missing, though other rows have it. Add it or remove the row.')
        return name, self.fields[name]

    def as_text(self, name: str) -> str:
        value = self.fields[name]
        if name in self.numeric and type(value) in (int, float) and value == value:
            return str(value)
        return checked_text(name, value)

    def text(self, role: str) -> str:
        """A list of texts is sentences or, where it is what is learned, alternatives of which the first is taken."""
        name, value = self.required(role)
        if is_texts(value):
            return str(value[0]) if role in ("completion", "target") else " ".join(map(str.strip, value))
        return self.as_text(name)

    def turns(self, role: str, speaker: str) -> list[Message]:
        name, value = self.required(role)
        if is_turns(value) or (isinstance(value, str) and WRITTEN_TURNS.match(value)):
            return read_turns(name, value)
        return [{"role": speaker, "content": self.text(role)}]

    def chat(self, messages: list[Message], first_learned: int) -> Chat:
        system, tools = self.name("system"), self.name("tools")
        if system and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self.as_text(system)}, *messages]
            first_learned += 1
        elif system and not messages[0]["content"].strip():
            messages = [messages[0] | {"content": self.as_text(system)}, *messages[1:]]
        return Chat(messages, first_learned, read_tools(tools, self.fields[tools]) if tools else None)


def read_chat(parts: Parts) -> Chat:
    name, value = parts.required("messages")
    messages = read_turns(name, value)
    if not any(message["role"] == "assistant" for message in messages):
        raise DataError(
            f'"{name}" has no assistant turn, so there is nothing to learn. Add the reply or remove the row.'
        )
    return parts.chat(messages, 0)


def _history(parts: Parts) -> list[Message]:
    history = unpacked("history", parts.fields.get("history") or None) or []
    if history and is_turns(history):
        return read_turns("history", history)
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise DataError('"history" must be a list of [request, reply] pairs. Mend or remove the row.')
    return [
        {"role": role, "content": checked_text("history", text)}
        for pair in history
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _prompt(parts: Parts, role: str) -> list[Message]:
    turns = parts.turns(role, "user")
    for name in parts.names.get("input", ()):
        value = parts.fields.get(name)
        # pandas writes an empty cell as NaN; an object here is the prompt itself.
        if value is None or value != value or isinstance(value, dict) or name == parts.names[role][0]:
            continue
        context, request = parts.as_text(name), turns[-1]["content"]
        if context.strip() and not (name in parts.inside_prompt and context in request):
            turns[-1]["content"] = f"{request}\n\n{context}" if request.strip() else context
    return turns


def read_exchange(parts: Parts) -> Chat:
    asking, answering = ("source", "target") if "source" in parts.names else ("prompt", "completion")
    history, prompt = _history(parts), _prompt(parts, asking)
    # Replies in a `history` are learned, as where that field comes from; those inside a prompt are not.
    return parts.chat([*history, *prompt, *parts.turns(answering, "assistant")], 0 if history else len(prompt))


def read_pair(parts: Parts) -> Pair:
    sides = [parts.turns(role, "assistant") for role in ("chosen", "rejected")]
    if sides[0][0]["role"] == "assistant":
        if "prompt" not in parts.names:
            raise DataError("the replies have no prompt. Name its field in data.columns.prompt.")
        prompt = [*_history(parts), *_prompt(parts, "prompt")]
        sides = [prompt + side for side in sides]
    shared = next((at for at, (one, other) in enumerate(zip(*sides, strict=False)) if one != other), len(sides[0]) - 1)
    if not all(side[shared:] and side[shared]["role"] == "assistant" for side in sides):
        raise DataError("the chosen and rejected chats differ before a reply. Give both the same prompt.")
    return Pair(*(parts.chat(side, shared) for side in sides))


def with_thumb(chat: Chat, parts: Parts) -> Chat:
    name, value = parts.required("label")
    if (wanted := thumb(value)) is None:
        raise DataError(f'"{name}" holds {shown(value)}. Use true for a wanted reply, and false for an unwanted one.')
    return replace(chat, wanted=wanted, first_learned=max(chat.learned_replies, default=len(chat.messages)))


def read_labelled(parts: Parts) -> Labelled:
    name, value = parts.required("label")
    if isinstance(value, float) and value.is_integer():  # As pandas writes a column that has a gap.
        value = int(value)
    if isinstance(value, int | float) and value == value:
        value = json.dumps(value)
    if not (label := unicodedata.normalize("NFC", checked_text(name, value).strip())):
        raise DataError(f'"{name}" is empty. Give the row a label, or remove it.')
    if re.fullmatch(r"\[.*,.*\]", label):
        raise DataError(f'"{name}" holds the list {label:.40}, but a row has one label. Keep one, or remove the row.')
    return Labelled(parts.text("text"), label)


def read_text(parts: Parts) -> str:
    return parts.text("text")


def read_ids(parts: Parts) -> list[int]:
    name, ids = parts.required("input_ids")
    ids = unpacked(name, ids)
    if not isinstance(ids, list) or not all(type(token) is int and 0 <= token < 2**31 for token in ids):
        raise DataError(f'"{name}" must be a list of token ids, none negative. Mend or remove the row.')
    mask = unpacked("attention_mask", parts.fields.get("attention_mask"))
    if mask is not None and (not isinstance(mask, list) or len(mask) != len(ids)):
        raise DataError(f'"attention_mask" is not as long as "{name}". Mend or remove the row.')
    real = range(len(ids)) if mask is None else [at for at, visible in enumerate(mask) if visible]
    labels = parts.fields.get("labels")
    if isinstance(labels, list) and (len(labels) != len(ids) or any(labels[at] != ids[at] for at in real[1:])):
        raise DataError(f'"labels" differ from "{name}", and would be ignored. Remove them to learn every token.')
    return ids if mask is None else [ids[at] for at in real]
