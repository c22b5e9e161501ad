"""Finding a template's layout, by rendering marks in every place that a message can have."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import replace
from datetime import date
from typing import Any

from trainwright.backend.checkpoints.ollama.layout import (
    REFUSED,
    SKIPPED,
    Layout,
    OllamaChat,
    Place,
    Tools,
    as_json,
    dates,
    hole,
    kind,
    place,
)
from trainwright.backend.data.schemas.messages import REASONING_KEYS, Message
from trainwright.backend.data.tokenize.dialect import END_THINK, THINK

_LINES = "\n" * 7
"""More than any template writes itself. What is left of these and a tab, around a mark, shows how it is trimmed."""
_PADDED = re.compile(f"({_LINES})?(\t)?\ue000(content|thought|system)\ue001(\t)?({_LINES})?")
_BEFORE = "\ue003before\ue003"
_DATES = ("%Y-%m-%d", "%d %b %Y", "%d %B %Y", "%B %d, %Y")
_OPENING = re.compile(r'(<[^<>]+>|\[[A-Z_]+\])?\s*\[?(\{"name": ")?$')


def said(role: str, content: str = "text", thought: str = "", *calls: tuple[str, dict[str, Any]]) -> Message:
    message: Message = {"role": role, "content": content, **dict.fromkeys(REASONING_KEYS if thought else (), thought)}
    if calls:
        message["tool_calls"] = [
            {"id": f"call0000{number}", "type": "function", "function": {"name": name, "arguments": arguments}}
            for number, (name, arguments) in enumerate(calls)
        ]
    return message | {"tool_call_id": "call00000"} if role == "tool" else message


def tool(name: str, description: str, properties: dict[str, Any], required: list[str]) -> dict[str, Any]:
    parameters = {"type": "object", "properties": properties} | ({"required": required} if required else {})
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def _padded(name: str) -> str:
    return f"{_LINES}\t{hole(name)}\t{_LINES}"


_TOOLS = [tool(name, "text", {"key": {"type": "string", "description": "text"}}, ["key"]) for name in ("one", "two")]
_CALL, _OTHER_CALL = ("tool_one", {"key": "one"}), ("tool_two", {"key": "two"})
_USER, _REPLY, _RESULT = said("user"), said("assistant"), said("tool")
_ASKS = said("assistant", "", "", _OTHER_CALL)
_LEADS = {
    "start": [],
    "user": [said("user", _BEFORE)],
    "reply": [_USER, said("assistant", _BEFORE)],
    "system": [_USER, _REPLY, said("system", _BEFORE)],
    "call": [_USER, said("assistant", "", "", ("tool_two", {"key": _BEFORE}))],
    "tool": [_USER, _ASKS, said("tool", _BEFORE)],
}
"""For each kind of message, a chat that ends with one."""
_FOLLOWERS = {
    "user": ([], [_REPLY, _USER]),
    "reply": ([], [_USER]),
    "system": ([], [_USER]),
    "call": ([_RESULT], [_RESULT, _REPLY, _USER]),
    "tool": ([], [_REPLY, _USER]),
    "end": ([],),
}
"""What comes after each, in the current turn and in an earlier one."""


def writes_tools(chat: OllamaChat) -> bool:
    return chat.tried([_USER], _TOOLS) not in (None, chat.tried([_USER]))


def probed(chat: OllamaChat, with_tools: bool) -> Layout:
    tools = _tools(chat) if with_tools else None
    texts: dict[Place, str] = {}
    for offered, system, unthinking in itertools.product(
        (False, True)[: 1 + bool(tools)], (False, True), (False, True)
    ):
        opening = [said("system", _padded("system"))] if system else []
        for before, message, after, current in _places(bool(tools)):
            whole = [*opening, *_LEADS[before], *([] if message["role"] == "end" else [message]), *after]
            text = chat.tried(whole, _TOOLS if offered else None, unthinking)
            at = place(message, before, offered, system, unthinking, current)
            texts[at] = _part(at, text and _with_holes(text, tools))
    layout = Layout(texts, tools)
    inline = [_USER, said("assistant", f"{THINK}\nthought\n{END_THINK}\n\ntext"), _USER]
    tries = (replace(layout, after_thought=trim) for trim in (None, "newlines", "none", "spaces"))
    return next((each for each in tries if each.prompt(inline) == chat.tried(inline)), layout)


def _places(with_tools: bool) -> Iterator[tuple[str, Message, list[Message], bool]]:
    content, thoughts = _padded("content"), ("", _padded("thought"))
    messages = [said("user", content), said("system", content), said("end", "")]
    messages += [said("assistant", content, thought) for thought in thoughts]
    if with_tools:
        messages += [said("assistant", text, thought, _CALL) for text in (content, "") for thought in thoughts]
        messages.append(said("tool", content))
    for (before, lead), message in itertools.product(_LEADS.items(), messages):
        # Ollama joins two messages of one role, except results.
        is_joined = message["role"] == (lead[-1]["role"] if lead else "system") != "tool"
        if not is_joined and (with_tools or before not in ("call", "tool")):
            for is_earlier, after in enumerate(_FOLLOWERS[kind(message)]):
                yield before, message, after, not is_earlier


def _with_holes(text: str, tools: Tools | None) -> str:
    def trim(lines: str | None, tab: str | None) -> str:
        return "none" if lines else "newlines" if tab else "spaces"

    text = text.replace(as_json(_padded("content")), hole("content", "json"))
    text = _PADDED.sub(lambda at: hole(at[3], trim(at[1], at[2]), trim(at[5], at[4])), text)
    for pattern in _DATES:
        text = text.replace(date.today().strftime(pattern), re.sub("%.", lambda field: hole(field[0]), pattern))
    text = text.replace(dates()["yesterday"], hole("yesterday"))
    if tools:
        text = text.replace(tools.written(_TOOLS), hole("tools"))
        text = text.replace(_CALL[0] + tools.after_name + as_json(_CALL[1]), hole("calls"))
    return text.replace(as_json({"key": _BEFORE}), _BEFORE).replace(as_json(_BEFORE) if tools else _BEFORE, _BEFORE)


def _part(at: Place, text: str | None) -> str:
    if (at.before, at.role) == ("reply", "end"):
        return ""  # Ollama's way: a reply that ends the chat is continued.
    if text is None:
        # Ollama cuts a long chat at any message, so it can begin with one that the template takes only later.
        return SKIPPED if at.before == "start" and at.role in ("assistant", "tool") else REFUSED
    start, found, part = ("", "start", text) if at.before == "start" else text.partition(_BEFORE)
    own = list(re.finditer("\ue000(content|calls)[ a-z]*\ue001", part))
    if not found or "\ue000content" in start:
        return REFUSED
    if at.role != "end":
        if not own:
            return SKIPPED if at.role == "system" else REFUSED
        part = part[: own[-1].end()]
    return part


def _tools(chat: OllamaChat) -> Tools | None:
    """None unless tools and calls are written as JSON, which is all that Ollama's parser reads."""
    offered = chat.tried([_USER], _TOOLS) or ""
    called = chat.tried([_USER, said("assistant", "", "", _CALL), _RESULT], _TOOLS) or ""
    twice = chat.tried([_USER, said("assistant", "", "", _CALL, _OTHER_CALL), _RESULT, _RESULT], _TOOLS) or ""
    after_name = _between(called, _CALL[0], as_json(_CALL[1]))
    opening = _OPENING.search(called.partition(_CALL[0])[0][-100:])
    if after_name is None or opening is None:
        return None
    tag = opening[1] if opening[1] and opening[1] != END_THINK and opening[1] not in offered[-60:] else None
    if not (after_name in ('", "arguments": ', '", "parameters": ') if opening[2] else tag and "{" not in after_name):
        return None
    between_calls = _between(twice, as_json(_CALL[1]), _OTHER_CALL[0])
    for only_function, indent in itertools.product((False, True), (None, 2, 4)):
        one, two = (as_json(each["function"] if only_function else each, indent) for each in _TOOLS)
        if (between := _between(offered, one, two)) is not None:
            return Tools(
                only_function,
                indent,
                between,
                after_name,
                REFUSED if between_calls is None else between_calls,
                tag or "{",
            )
    return None


def _between(text: str, first: str, second: str) -> str | None:
    between, found, _ = text.partition(first)[2].partition(second)
    return between if found else None
