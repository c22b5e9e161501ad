"""Tools and calls of them, in any dialect, as chat templates take them."""

import json
from typing import Any

from trainwright.backend.data.rows import DataError
from trainwright.backend.data.schemas.fields import shown, unpacked

ARGUMENTS = ("arguments", "parameters", "args", "input")


class Arguments(dict[str, Any]):
    """Those that were given as JSON text. Most templates write the JSON themselves, and a few want that text."""

    text: str


def arguments_as_text(arguments: Any) -> str:
    return (
        arguments.text if isinstance(arguments, Arguments) else json.dumps(arguments, ensure_ascii=False, default=str)
    )


def read_calls(value: Any) -> list[dict[str, Any]]:
    calls = unpacked("tool_calls", value)
    return [_call(call) for call in (calls if isinstance(calls, list) else [calls])]


def _call(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise DataError(f'the tool call {shown(call)} has no "name". Mend or remove the row.')
    known = (*ARGUMENTS, "name", "id", "type", "index")
    given: Any = next(filter(None, map(function.get, ARGUMENTS)), {})
    if not given and (others := [key for key, value in function.items() if value and key not in known]):
        raise DataError(f'a tool call has "{others[0]}" and no "arguments". Rename it.')
    arguments = unpacked("arguments", given)
    if isinstance(given, str) and isinstance(arguments, dict):
        arguments = Arguments(arguments)
        arguments.text = given
    identity = {"id": call["id"]} if call.get("id") else {}
    return identity | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def read_tools(name: str, value: Any) -> list[dict[str, Any]] | None:
    tools = unpacked(name, value or None) or []
    tools = [unpacked(name, tool) for tool in tools] if isinstance(tools, list) else [tools]
    if not all(isinstance(tool, dict) for tool in tools):
        raise DataError(f'"{name}" must be a list of function schemas. Mend or remove it.')
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools] or None
