"""A chat template as a table: what is written for each message, given its place in the chat.

`probe` fills the table from the trained template, and `go_template` writes it out for Ollama. `Layout.prompt` gives the
text that Ollama will, so that `proof` can compare it with the trained template's.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from functools import partial
from typing import Any, NamedTuple, Protocol

from trainwright.backend.data.schemas.messages import REASONING, Message
from trainwright.backend.data.tokenize.dialect import END_THINK, THINK

REFUSED, SKIPPED = "\ue002refused", "\ue002skipped"
"""In place of a text: Ollama answers with an error, or leaves the message out."""
HOLE = re.compile("\ue000([^\ue000\ue001]+)\ue001")
TRIMS = {"none": "", "newlines": "\n", "spaces": "".join(filter(str.isspace, map(chr, range(0x3001))))}


class Render(Protocol):
    def __call__(
        self, messages: list[Message], tools: list[Any] | None, add_generation_prompt: bool, /, **variables: Any
    ) -> str: ...


@dataclass(frozen=True)
class OllamaChat:
    render: Render
    """The trained template's text, as transformers renders it with these variables. It may raise."""
    added_bos: str | None = None
    """The BOS, if the engine adds that token itself."""

    def tried(self, messages: list[Message], tools: list[Any] | None = None, unthinking: bool = False) -> str | None:
        """What Ollama's template must write, or None if the trained one refuses the chat."""
        is_prefill = bool(messages) and kind(messages[-1]) == "reply"
        variables = {"enable_thinking": False} if unthinking else {}
        try:
            return self.render(messages, tools, not is_prefill, **variables).removeprefix(self.added_bos or "")
        except Exception:  # A template is a program, and may raise anything.
            return None


class Place(NamedTuple):
    role: str
    """Or "end", for what follows the last message."""
    before: str
    """The `kind` of the message before, or "start". A system message that opens the chat is part of the start."""
    tools: bool
    system: bool
    unthinking: bool
    """The request turned thinking off."""
    calls: bool
    only_calls: bool
    thought: bool
    current: bool
    """No user message follows."""


@dataclass(frozen=True)
class Tools:
    only_function: bool
    """Each tool is written without the {"type": "function"} around it."""
    indent: int | None
    between_tools: str
    after_name: str
    """Between a call's name and its arguments."""
    between_calls: str
    tag: str
    """What tells Ollama's parser that a call begins."""

    def written(self, tools: Sequence[Any]) -> str:
        return self.between_tools.join(
            as_json(tool["function"] if self.only_function else tool, self.indent) for tool in tools
        )

    def called(self, calls: Sequence[Any]) -> str:
        functions = [call["function"] for call in calls]
        return self.between_calls.join(
            each["name"] + self.after_name + as_json(each["arguments"]) for each in functions
        )


@dataclass(frozen=True)
class Layout:
    texts: dict[Place, str]
    """Each runs from the end of what the message before said to the end of what this one says, and has `hole`s."""
    tools: Tools | None
    after_thought: str | None = None
    """If reasoning that is sent inside a reply is taken out of it, the trim of what follows."""

    @property
    def thinks(self) -> bool:
        return any(THINK in text or END_THINK in text for text in self.texts.values())

    def prompt(self, messages: list[Message], tools: list[Any] | None = None, unthinking: bool = False) -> str | None:
        """None if Ollama will refuse the chat."""
        system = messages[0]["content"] if messages[0]["role"] == "system" else None
        turns = [*messages[system is not None :], {"role": "end", "content": ""}]
        values = dates() | {"system": system or "", "tools": self.tools.written(tools or ()) if self.tools else ""}
        prompt, before = "", "start"
        for index, message in enumerate(map(self._split, turns)):
            current = all(later["role"] != "user" for later in turns[index + 1 :])
            at = place(message, before, bool(tools), system is not None, unthinking, current)
            if (text := self.texts.get(at, REFUSED)) == SKIPPED:
                continue
            values |= {"content": message["content"], "thought": message.get(REASONING, "")}
            values["calls"] = self.tools.called(message.get("tool_calls", ())) if self.tools else ""
            prompt += HOLE.sub(partial(_filled, values), text)
            before = kind(message)
        return None if REFUSED in prompt else prompt

    def _split(self, message: Message) -> Message:
        thought, end, said = message["content"].rpartition(END_THINK)
        if not (end and self.after_thought and message["role"] == "assistant") or message.get(REASONING):
            return message
        return message | {
            REASONING: thought.removeprefix(THINK).strip("\n"),
            "content": said.lstrip(TRIMS[self.after_thought]),
        }


def kind(message: Message) -> str:
    if message["role"] == "assistant":
        return "call" if message.get("tool_calls") else "reply"
    return str(message["role"])


def place(message: Message, before: str, tools: bool, system: bool, unthinking: bool, current: bool) -> Place:
    calls, thought = bool(message.get("tool_calls")), bool(message.get(REASONING))
    only_calls = calls and not message["content"]
    return Place(message["role"], before, tools, system, unthinking, calls, only_calls, thought, current)


def hole(name: str, *treatment: str) -> str:
    """`treatment` is nothing, "json", or the `TRIMS` of its left and its right."""
    return f"\ue000{' '.join((name, *treatment))}\ue001"


def dates() -> dict[str, str]:
    """What Ollama can write of the day of the request."""
    today = date.today()
    fields = {field: today.strftime(field) for field in ("%Y", "%m", "%d", "%b", "%B")}
    return fields | {"yesterday": str(today - timedelta(days=1))}


def as_json(value: Any, indent: int | None = None) -> str:
    """As transformers' `tojson` writes it."""
    return json.dumps(value, ensure_ascii=False, indent=indent)


def _filled(values: dict[str, str], found: re.Match[str]) -> str:
    match found[1].split():
        case [name, "json"]:
            return as_json(values[name])
        case [name, left, right]:
            return values[name].lstrip(TRIMS[left]).rstrip(TRIMS[right])
    return values[found[1]]
