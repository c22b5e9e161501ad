"""The turns and tools of a chat, in any dialect, as the messages that chat templates take."""

import json
import re
from typing import Any

from trainwright.backend.data.rows import DataError
from trainwright.backend.data.schemas.fields import checked_text, field_name, shown

Message = dict[str, Any]

WRITTEN_TURNS = re.compile(
    r"""\[\s*\{\s*["'](role|from)["']|\[\s*\{\s*["'](content|value)["'].*["'](role|from)["']\s*:""", re.DOTALL
)
"""The start of a chat that was written into a text."""

_ARGUMENTS = ("arguments", "parameters", "args", "input")
_CALL = "function_call"
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", _CALL)},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("observation", "function", "ipython", "tool_response", "function_response"), "tool"),
    "tool_call": _CALL,
}
_CARRIED = ("name", "tool_call_id", "reasoning_content", "thinking", "reasoning")


def is_turns(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and any(field_name(key) in ("role", "from") for key in first)


def unpacked(name: str, value: Any) -> Any:
    """Many data sets keep JSON inside a string."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise DataError(f'"{name}" holds {shown(value)}, which is not valid JSON. Mend or remove the row.') from None


def read_turns(name: str, value: Any) -> list[Message]:
    turns = unpacked(name, value)
    turns = [turns] if isinstance(turns, dict) else turns
    if not isinstance(turns, list) or not turns or not all(isinstance(turn, dict) for turn in turns):
        raise DataError(f'"{name}" must be a list of turns, each with "role" and "content". Mend or remove the row.')
    messages = []
    for number, turn in enumerate(turns, 1):
        try:
            messages.append(_message({field_name(key): item for key, item in turn.items() if item is not None}))
        except DataError as error:
            raise DataError(f'in turn {number} of "{name}", {error}') from None
    return messages


def _message(turn: dict[str, Any]) -> Message:
    written = turn.get("role", turn.get("from"))
    role = _ROLES.get(field_name(written)) if isinstance(written, str) else None
    if role is None:
        raise DataError(f"the role is {shown(written)}. Use system, user, assistant or tool.")
    key = next((key for key in ("content", "value", "text", "parts") if key in turn), "content")
    content, calls = turn.get(key), turn.get("tool_calls") or turn.get(_CALL)
    if role == _CALL:
        role, content, calls = "assistant", "", content
    if content is None and not calls:
        raise DataError(f'"{key}" is missing or null. Add the text or remove the row.')
    message: Message = {"role": role, "content": "" if content is None else _content(key, content)}
    if calls:
        calls = unpacked("tool_calls", calls)
        message["tool_calls"] = [*map(_call, calls if isinstance(calls, list) else [calls])]
    if turn.get("weight", 1) not in (0, 1):
        raise DataError(f'"weight" is {shown(turn["weight"])}, but a turn is trained on or not. Use 1 or 0.')
    if turn.get("weight") == 0 or turn.get("train") is False:
        message["weight"] = 0
    return message | {key: turn[key] for key in _CARRIED if key in turn}


def _content(name: str, content: Any) -> str:
    if not isinstance(content, list):
        return checked_text(name, content)
    parts = [{"text": part} if isinstance(part, str) else part for part in content]
    for part in parts:
        is_text = isinstance(part, dict) and str(part.get("type") or "text").endswith("text")
        if not is_text or not isinstance(part.get("text"), str):
            kind = part.get("type", part) if isinstance(part, dict) else part
            raise DataError(f'"{name}" has a part that is {shown(kind)}, and only text is trained. Remove the row.')
    return "".join(part["text"] for part in parts)


def _call(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise DataError(f'the tool call {shown(call)} has no "name". Mend or remove the row.')
    known = (*_ARGUMENTS, "name", "id", "type", "index")
    given: Any = next(filter(None, map(function.get, _ARGUMENTS)), {})
    if not given and (others := [key for key, value in function.items() if value and key not in known]):
        raise DataError(f'a tool call has "{others[0]}" and no "arguments". Rename it.')
    # Templates write the arguments as JSON themselves, so a string would be quoted twice.
    arguments = unpacked("arguments", given)
    identity = {"id": call["id"]} if call.get("id") else {}
    return identity | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def read_tools(name: str, value: Any) -> list[dict[str, Any]] | None:
    tools = unpacked(name, value or None) or []
    tools = [unpacked(name, tool) for tool in tools] if isinstance(tools, list) else [tools]
    if not all(isinstance(tool, dict) for tool in tools):
        raise DataError(f'"{name}" must be a list of function schemas. Mend or remove it.')
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools] or None
