"""The turns of a chat, in any dialect, as the messages that chat templates take."""

import json
import re
from collections.abc import Iterator
from typing import Any

from trainwright.backend.data.rows import DataError
from trainwright.backend.data.schemas.calls import read_calls
from trainwright.backend.data.schemas.fields import checked_text, field_name, is_texts, shown, unpacked
from trainwright.backend.data.schemas.image_slots import (
    IMAGE,
    MARKER,
    SLOTS,
    GivenImage,
    images_in,
    is_image_part,
    looks_like_images,
    slot_of,
)
from trainwright.backend.units import counted

Message = dict[str, Any]
"""`role` and `content`, which is text; perhaps `reasoning_content`, `tool_calls`, `weight`, and keys of its own."""

WRITTEN_TURNS = re.compile(
    r"""\[\s*\{\s*["'](role|from)["']|\[\s*\{\s*["'](content|value)["'].*["'](role|from)["']\s*:""", re.DOTALL
)
"""The start of a chat that was written into a text."""
REASONING = "reasoning_content"
REASONING_KEYS = (REASONING, "thinking", "reasoning")

_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")
_CALL = "function_call"
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", _CALL)},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("observation", "function", "ipython", "tool_response", "function_response"), "tool"),
    "tool_call": _CALL,
}
_CONTENTS = ("content", "value", "text", "parts")
FLAGS = {
    **dict.fromkeys(("weight", "loss_weight", "loss_scale", "loss", "train", "training", "trainable"), True),
    "masked": False,
}
"""Each with the value that has a turn trained on."""
_SWITCH = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
_PART_KINDS = {
    **dict.fromkeys(("reasoning", "thinking", "reasoning_text"), REASONING),
    **dict.fromkeys(("tool_call", "tool_use", "function_call"), "call"),
    **dict.fromkeys(("tool_result", "tool_response"), "result"),
}


def is_turns(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and any(field_name(key) in ("role", "from") for key in first)


def is_transcript(value: Any) -> bool:
    """A chat as one text, with `Human:` and `Assistant:` after blank lines."""
    return isinstance(value, str) and value.lstrip().startswith("Human:") and "\n\nAssistant:" in value


def read_turns(name: str, value: Any) -> list[Message]:
    if is_transcript(value):
        pieces = _SPEAKER.split(value)[1:]
        value = [{"role": role, "content": text} for role, text in zip(pieces[::2], pieces[1::2], strict=True)]
    turns = unpacked(name, value)
    turns = [turns] if isinstance(turns, dict) else turns
    if not isinstance(turns, list) or not turns or not all(isinstance(turn, dict) for turn in turns):
        raise DataError(f'"{name}" must be a list of turns, each with "role" and "content". Mend or remove the row.')
    messages: list[Message] = []
    for number, turn in enumerate(turns, 1):
        try:
            # pandas writes NaN where Arrow writes null.
            given = {field_name(key): item for key, item in turn.items() if item is not None and item == item}
            for message in _messages(given):
                _append(messages, message)
        except DataError as error:
            raise DataError(f'in turn {number} of "{name}", {error}') from None
    return messages


def _append(messages: list[Message], message: Message) -> None:
    """A call that is a turn of its own belongs to the reply before it, which must not end without it."""
    if "tool_calls" in message and not message["content"] and messages and messages[-1]["role"] == "assistant":
        reply = messages[-1]
        others = {key: value for key, value in message.items() if key not in ("content", "tool_calls")}
        if reply.get("weight") == message.get("weight") and all(
            reply.get(key, each) == each for key, each in others.items()
        ):
            messages[-1] = reply | others | {"tool_calls": [*reply.get("tool_calls", ()), *message["tool_calls"]]}
            return
    messages.append(message)


def _messages(turn: dict[str, Any]) -> Iterator[Message]:
    """One, unless the turn has tool results inside it. Keys are taken out of `turn` as they are understood."""
    written = turn.pop("role" if "role" in turn else "from", None)
    role = _ROLES.get(field_name(written)) if isinstance(written, str) else None
    if role is None:
        raise DataError(f"the role is {shown(written)}. Use system, user, assistant or tool.")
    key = next((key for key in _CONTENTS if key in turn), "content")
    content = turn.pop(key, None)
    if len(turn) == 0 and role != _CALL and isinstance(content, str):
        yield {"role": role, "content": content}
        return
    calls = turn.pop("tool_calls", None) or turn.pop(_CALL, None)
    if role == _CALL:
        role, content, calls = "assistant", None, content or calls
    results, weight = turn.pop("tool_responses", None), _weight(role, turn)
    thoughts = [turn.pop(each, None) for each in REASONING_KEYS]
    reasoning = [
        "\n".join(each) if is_texts(each) else each for each in thoughts if isinstance(each, str) or is_texts(each)
    ]
    listing = next((each for each in ("images", "image") if each in turn and looks_like_images(turn[each])), None)
    if content is None and not (calls or results or listing or any(reasoning)):
        raise DataError(f'"{key}" is missing or null. Add the text or remove the row.')
    parts: list[tuple[str, Any]] = [(REASONING, "\n\n".join(dict.fromkeys(filter(None, reasoning))))]
    if results:  # As Gemma has them: the content is what is said once they are known.
        parts += [
            ("call", calls),
            *(("result", each) for each in (results if isinstance(results, list) else [results])),
        ]
        calls = None
    said = list(_parts(key, content, role))
    parts += [*(_among(said, images_in(listing, turn.pop(listing))) if listing else said), ("call", calls)]
    yield from _assembled({"role": role, "content": ""} | weight, parts, turn)


def _among(parts: list[tuple[str, Any]], images: list[GivenImage]) -> list[tuple[str, Any]]:
    """With those that the turn itself lists, as Ollama's do: at its markers, or else before its text."""
    placed: list[tuple[str, Any]] = []
    for kind, value in parts:
        pieces = value.split(MARKER) if kind == "content" else [value]
        placed += [part for piece in pieces for part in (("image", None), (kind, piece))][1:]
    places = sum(kind == "image" for kind, _ in placed)
    if not places:
        return [*(("image", image) for image in images), *placed]
    if places != len(images):
        raise DataError(
            f"it has {counted(places, 'image marker')} for {counted(len(images), 'image')}. Give each image one."
        )
    rest = iter(images)
    return [(kind, next(rest) if kind == "image" else value) for kind, value in placed]


def _assembled(blank: Message, parts: list[tuple[str, Any]], others: dict[str, Any]) -> list[Message]:
    messages, message = [], dict(blank)
    for kind, value in parts:
        if kind == "result":
            messages += [message] * (message != blank) + [_result(value)]
            message = dict(blank)
        elif kind == "call":
            if value and (calls := read_calls(value)):
                message["tool_calls"] = [*message.get("tool_calls", ()), *calls]
        elif kind == "image":
            message |= {"content": message["content"] + IMAGE, SLOTS: [*message.get(SLOTS, ()), value]}
        elif value:
            message[kind] = message.get(kind, "") + value
    messages += [message] * (message != blank or not messages)
    return [others | messages[0], *messages[1:]]


def _weight(role: str, turn: dict[str, Any]) -> Message:
    trained = []
    for flag in FLAGS.keys() & turn.keys():
        if (value := _SWITCH.get(str(given := turn.pop(flag)).lower())) is None:
            raise DataError(f'"{flag}" is {shown(given)}, but a turn is trained on or not. Use 1 or 0.')
        trained.append(value == FLAGS[flag])
    if not trained or (all(trained) and role == "assistant"):
        return {}
    return {"weight": int(all(trained))}


def _parts(name: str, content: Any, role: str) -> Iterator[tuple[str, Any]]:
    if role == "tool" and content is not None:
        yield from _result_parts(name, content)
        return
    if not isinstance(content, list):
        yield "content", "" if content is None else checked_text(name, content)
        return
    for part in content:
        if isinstance(part, str):
            yield "content", part
            continue
        if is_image_part(part):
            yield "image", slot_of(part)
            continue
        written = str(part.get("type") or "text") if isinstance(part, dict) else None
        kind = written and _PART_KINDS.get(written, "content" if written.endswith("text") else None)
        text = kind and next(
            (part[key] for key in ("text", "value", "content", written) if part.get(key) is not None), None
        )
        if kind == "call":
            yield kind, part if text is None else text
        elif kind == "result":
            yield kind, part
        elif kind and isinstance(text, str):
            yield REASONING if part.get("thought") is True else kind, text
        else:
            what = part.get("type", part) if isinstance(part, dict) else part
            raise DataError(
                f'"{name}" has a part that is {shown(what)}, and only text and images are trained on. Remove the row.'
            )


def _result(result: Any) -> Message:
    given = {key: value for key, value in result.items() if value is not None} if isinstance(result, dict) else {}
    key = next((key for key in ("response", "output", *_CONTENTS) if key in given), None)
    names = {"name": given.get("name"), "tool_call_id": given.get("tool_use_id", given.get("tool_call_id"))}
    parts = _result_parts("content", given[key] if key else result)
    return _assembled({"role": "tool", "content": ""}, parts, {})[0] | {
        name: value for name, value in names.items() if value
    }


def _result_parts(name: str, result: Any) -> list[tuple[str, Any]]:
    """A tool may answer with any JSON value."""
    if isinstance(result, str):
        return [("content", result)]
    kinds = (
        [part.get("type") if isinstance(part, dict) else None for part in result] if isinstance(result, list) else []
    )
    if kinds and all(str(kind).endswith(("text", "image", "image_url")) for kind in kinds):
        return [(kind if kind == "image" else "content", value) for kind, value in _parts(name, result, "user")]
    return [("content", json.dumps(result, ensure_ascii=False, default=str))]
