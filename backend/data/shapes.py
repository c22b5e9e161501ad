"""Recognising what a row is, and reading it as a chat, a text or token ids."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from trainwright.backend.config.schema import TaskName
from trainwright.backend.data.rows import DataError

Fields = dict[str, Any]
Message = dict[str, Any]

_ROLES = ("system", "developer", "user", "assistant", "tool")


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    first_learned: int = 0
    """Replies before this message belong to the prompt."""
    tools: list[Any] | None = None

    @property
    def learned_replies(self) -> list[int]:
        return [
            index
            for index, message in enumerate(self.messages)
            if index >= self.first_learned and message["role"] == "assistant" and message.get("weight") != 0
        ]


@dataclass(frozen=True)
class Labelled:
    text: str
    label: str


Example = Chat | Labelled | str | list[int]


@dataclass(frozen=True)
class Shape:
    name: str
    tasks: tuple[TaskName, ...]
    fields: tuple[str, ...]
    read: Callable[[Fields], Example]

    def example(self, value: Any) -> Example:
        row = _fields(value)
        for name in self.fields:
            if name not in row:
                raise DataError(f'"{name}" is missing, though the first row has it. Add it or remove the row.')
        if "sft" in self.tasks and row.get("label") == 0:
            raise DataError('"label" is false, which marks an unwanted reply that sft would teach. Remove such rows.')
        return self.read(row)


def recognise(value: Any, task: TaskName) -> Shape:
    """The shape of a file, from its first row."""
    row = _fields(value)
    fitting = [shape for shape in _SHAPES if all(name in row for name in shape.fields)]
    for shape in fitting:
        if task in shape.tasks:
            return shape
    if fitting:
        raise DataError(
            f"these are {fitting[0].name} rows, which {task} cannot use. Choose other data, or set task to "
            f"{' or '.join(fitting[0].tasks)}."
        )
    if "conversations" in row:
        raise DataError(
            'this is ShareGPT, which is not read. Convert it to "messages", each with "role" and "content".'
        )
    wanted = "; ".join(" + ".join(shape.fields) for shape in _SHAPES if task in shape.tasks)
    raise DataError(f"the fields are {', '.join(row):.200}, but {task} needs one of: {wanted}. Rename the fields.")


def _fields(value: Any) -> Fields:
    if not isinstance(value, dict):
        raise DataError(f"the row is {json.dumps(value):.40}, not an object with named fields. Mend or remove it.")
    return value


def _text(row: Fields, name: str, optional: bool = False) -> str:
    value = row.get(name)
    if value is None and optional:
        return ""
    if isinstance(value, int | float) and not isinstance(value, bool) and value == value:
        return str(value)
    if not isinstance(value, str):
        raise DataError(f'"{name}" holds {json.dumps(value, default=str):.40}, not text. Mend or remove the row.')
    try:
        value.encode()
    except UnicodeEncodeError:
        raise DataError(f'"{name}" holds half of a Unicode character. Mend or remove the row.') from None
    return value


def _messages(row: Fields, name: str) -> list[Message]:
    turns = row[name]
    if not isinstance(turns, list) or not turns or not all(isinstance(turn, dict) for turn in turns):
        raise DataError(f'"{name}" must be a list of turns, each with "role" and "content". Mend or remove the row.')
    messages = []
    for number, turn in enumerate(turns, 1):
        if turn.get("role") not in _ROLES:
            raise DataError(f'turn {number} of "{name}" has the role {turn.get("role")!r}. Use {", ".join(_ROLES)}.')
        message = {key: value for key, value in turn.items() if value is not None}
        messages.append(message | {"content": _text(turn, "content", optional="tool_calls" in message)})
    return messages


def _turns(row: Fields, name: str, role: str) -> list[Message]:
    return _messages(row, name) if isinstance(row[name], list) else [{"role": role, "content": _text(row, name)}]


def _system(row: Fields) -> list[Message]:
    text = _text(row, "system", optional=True)
    return [{"role": "system", "content": text}] if text else []


def _read_messages(row: Fields) -> Chat:
    messages = _messages(row, "messages")
    if not any(message["role"] == "assistant" for message in messages):
        raise DataError(
            '"messages" has no assistant turn, so there is nothing to learn. Add the reply or remove the row.'
        )
    return Chat(messages if messages[0]["role"] == "system" else _system(row) + messages, tools=_tools(row))


def _tools(row: Fields) -> list[Any] | None:
    tools = row.get("tools") or None
    if tools is not None and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise DataError('"tools" must be a list of function schemas. Mend or remove it.')
    return tools


def _pair(prompt: str, reply: str) -> Callable[[Fields], Chat]:
    def read(row: Fields) -> Chat:
        before = _system(row) + _turns(row, prompt, "user")
        return Chat(before + _turns(row, reply, "assistant"), first_learned=len(before), tools=_tools(row))

    return read


def _instruction(request: str, reply: str) -> Callable[[Fields], Chat]:
    def read(row: Fields) -> Chat:
        if row.get("history"):
            raise DataError('"history" holds earlier turns, which would be lost. Write the row as "messages".')
        parts = [_text(row, request), *(_text(row, name, optional=True) for name in ("input", "context"))]
        prompt = {"role": "user", "content": "\n\n".join(part for part in parts if part.strip())}
        return Chat([*_system(row), prompt, {"role": "assistant", "content": _text(row, reply)}])

    return read


def _labelled(text: str, label: str) -> Callable[[Fields], Labelled]:
    def read(row: Fields) -> Labelled:
        name = json.dumps(row[label]) if isinstance(row[label], bool) else _text(row, label).strip()
        if not name:
            raise DataError(f'"{label}" is empty. Give the row a label, or remove it.')
        return Labelled(_text(row, text), name)

    return read


def _read_ids(row: Fields) -> list[int]:
    ids = row["input_ids"]
    if not isinstance(ids, list) or not all(type(token) is int and 0 <= token < 2**31 for token in ids):
        raise DataError('"input_ids" must be a list of token ids, none negative. Mend or remove the row.')
    if (mask := row.get("attention_mask")) is not None:
        if not isinstance(mask, list) or len(mask) != len(ids):
            raise DataError('"attention_mask" is not as long as "input_ids". Mend or remove the row.')
        real = [at for at, shown in enumerate(mask) if shown]
    else:
        real = list(range(len(ids)))
    labels = row.get("labels")
    if isinstance(labels, list) and (len(labels) != len(ids) or any(labels[at] != ids[at] for at in real[1:])):
        raise DataError('"labels" differ from "input_ids", and would be ignored. Remove them to learn every token.')
    return [ids[at] for at in real]


# In order of preference, for rows that fit several.
_SHAPES = (
    Shape("messages", ("sft",), ("messages",), _read_messages),
    Shape("prompt/completion", ("sft",), ("prompt", "completion"), _pair("prompt", "completion")),
    Shape("instruction", ("sft",), ("instruction", "output"), _instruction("instruction", "output")),
    Shape("instruction", ("sft",), ("instruction", "response"), _instruction("instruction", "response")),
    Shape("question/answer", ("sft",), ("question", "answer"), _instruction("question", "answer")),
    *(
        Shape("text with a label", ("classify",), (text, label), _labelled(text, label))
        for label in ("label", "labels", "category", "class", "intent", "sentiment")
        for text in ("text", "sentence")
    ),
    Shape("token ids", ("pretrain", "mlm"), ("input_ids",), _read_ids),
    Shape("text", ("pretrain", "mlm"), ("text",), lambda row: _text(row, "text")),
)
