"""Marking each part of a chat, so that it can be found in what a template makes of it, or be seen to be missing.

Templates trim, wrap and rewrite what they are given, so a row's text is never searched for. The marks are digits,
which pass through escaping, quoting and changes of case.
"""

import re
from collections.abc import Container, Iterator
from typing import Any, Literal, NamedTuple

from trainwright.backend.data.omissions import is_bookkeeping
from trainwright.backend.data.schemas.image_slots import IMAGE
from trainwright.backend.data.schemas.messages import REASONING, Message
from trainwright.backend.data.tokenize.dialect import END_THINK

Kind = Literal["text", "reasoning", "call", "argument", "key", "tool", "description"]

TOOLS = -1
"""In place of a turn's number, for the tools on offer."""

_PREFIX = "9047153862"  # No end of it begins it, so digits of the text cannot run into a mark.
_MARK = re.compile(_PREFIX + r"(\d{7})")
# Templates look for tags and switches such as /nothink at the ends of a text, so the marks go inside those.
_LEADING = re.compile(r"(?:\s+|<[^<>\s]{1,40}>)*")
_TRAILING_REVERSED = re.compile(r"(?:\s+|>[^<>\s]{1,40}<|\w{1,20}/)*")
_UNMARKED = ("role", "weight", "tool_call_id")


class Part(NamedTuple):
    """Part n lies between the marks 2n and 2n + 1."""

    turn: int
    kind: Kind
    name: str
    text: str
    edges: tuple[str, str]
    """What its text has before the first mark, and after the second."""


class Marked:
    """A chat with marks around its parts, or around those that are `only` given."""

    def __init__(self, messages: list[Message], tools: list[Any] | None, only: Container[int] | None = None) -> None:
        self.parts: list[Part] = []
        self._only = only
        self.messages = [self._message(turn, message) for turn, message in enumerate(messages)]
        self.tools = tools and [self._tool(tool) for tool in tools]

    def _around(self, text: str, turn: int, kind: Kind, name: str = "") -> str:
        if IMAGE in text:  # Templates move an image, and look at whether a turn begins with one.
            return IMAGE.join(self._around(piece, turn, kind, name) for piece in text.split(IMAGE))
        start, end = _edge(_LEADING, text), len(text) - _edge(_TRAILING_REVERSED, text[:-200:-1])
        if start >= end:
            start, end = len(text) - len(text.lstrip()), len(text.rstrip())
            if start >= end or kind == "reasoning":
                return text
        return self._between(text, start, end, turn, kind, name)

    def _between(self, text: str, start: int, end: int, turn: int, kind: Kind, name: str) -> str:
        number = len(self.parts)
        self.parts.append(Part(turn, kind, name, text[start:end], (text[:start], text[end:])))
        if self._only is not None and number not in self._only:
            return text
        return f"{text[:start]}{_PREFIX}{2 * number:07}{text[start:end]}{_PREFIX}{2 * number + 1:07}{text[end:]}"

    def _message(self, turn: int, message: Message) -> Message:
        marked = dict(message)
        for key, value in message.items():
            if key == "content" and message["role"] == "assistant" and END_THINK in value:
                reasoning, tag, answer = value.rpartition(END_THINK)
                marked[key] = self._around(reasoning, turn, "reasoning") + tag + self._around(answer, turn, "text")
            elif key == "content" and message["role"] == "tool" and not value.strip():
                marked[key] = self._between(value, 0, 0, turn, "text", "")  # Its frame must stay out of the loss.
            elif key in ("content", REASONING):
                marked[key] = self._around(value, turn, "text" if key == "content" else "reasoning")
            elif key == "tool_calls":
                marked[key] = [self._call(turn, call) for call in value]
            elif is_own_key(message, key):
                marked[key] = self._within(value, turn, "key", key)
        return marked

    def _call(self, turn: int, call: dict[str, Any]) -> dict[str, Any]:
        name = call["function"]["name"]
        marked = {"name": self._around(name, turn, "call", name)}
        return call | {
            "function": marked | {"arguments": self._within(call["function"]["arguments"], turn, "argument")}
        }

    def _within(self, value: Any, turn: int, kind: Kind, name: str = "") -> Any:
        if isinstance(value, str):
            return self._around(value, turn, kind, name)
        if isinstance(value, list):
            return [self._within(item, turn, kind, name) for item in value]
        if not isinstance(value, dict):
            return value
        marked = {}
        for key, item in value.items():
            inner = self._within(item, turn, kind, name or key)
            # A number cannot take a mark, so its key does: at its end, since templates sort by key.
            unseen = kind == "argument" and inner == item
            marked[self._between(key, len(key), len(key), turn, kind, name or key) if unseen else key] = inner
        return marked

    def _tool(self, tool: Any) -> Any:
        function = tool["function"]
        if not isinstance(function, dict) or not isinstance(name := function.get("name"), str):
            return tool
        return tool | {"function": self._described(function) | {"name": self._around(name, TOOLS, "tool", name)}}

    def _described(self, schema: Any) -> Any:
        if not isinstance(schema, dict):
            return schema
        return {
            key: self._around(value, TOOLS, "description")
            if key == "description" and isinstance(value, str)
            else self._described(value)
            for key, value in schema.items()
        }


def is_own_key(message: Message, key: str) -> bool:
    """Whether it is a key that has no meaning here, and that is no bookkeeping. A template may still write it."""
    if key in (*_UNMARKED, "content", "tool_calls", REASONING):
        return False
    # A result's name is that of its call.
    return not (key == "name" and message["role"] == "tool") and not is_bookkeeping((key,), message[key])


def _edge(pattern: re.Pattern[str], text: str) -> int:
    found = pattern.match(text)
    return found.end() if found else 0


class PlacedMark(NamedTuple):
    mark: int
    at: int
    """In the text without marks."""


class Unmarked:
    """A rendering without its marks, and where they stood."""

    def __init__(self, rendered: str) -> None:
        pieces, at = _MARK.split(rendered), 0
        self.text = "".join(pieces[::2])
        self.found: list[PlacedMark] = []
        self.places: dict[int, list[int]] = {}
        for piece, mark in zip(pieces[::2], pieces[1::2], strict=False):
            at += len(piece)
            self.found.append(PlacedMark(int(mark), at))
            self.places.setdefault(int(mark), []).append(at)

    def written(self, part: int) -> Iterator[str]:
        """Each text that stands between its marks."""
        for start, end in zip(self.places.get(2 * part, ()), self.places.get(2 * part + 1, ()), strict=False):
            yield self.text[start:end]
