"""Counting what a file's rows hold against what is read of them.

Nothing here knows what a reader ignores. A value is changed and the row is read again: if the example is the same, the
value reaches no token. That is done once for each form of row, and every row of that form is then counted.
"""

import contextlib
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from trainwright.backend.config.tasks import TASKS, VARIANTS
from trainwright.backend.data.omissions import LeftOut, Omission, is_bookkeeping, unheeded_flag
from trainwright.backend.data.rows import DataError, Row, place
from trainwright.backend.data.schemas.calls import ARGUMENTS
from trainwright.backend.data.schemas.chats import Chat, Pair
from trainwright.backend.data.schemas.examples import Example
from trainwright.backend.data.schemas.fields import TEMPLATE_KWARGS, TOOLS, field_name, fields_of, unpacked
from trainwright.backend.data.schemas.image_slots import MARKER
from trainwright.backend.data.schemas.labelled import Labelled
from trainwright.backend.data.schemas.mapping import ColumnMapping
from trainwright.backend.data.schemas.messages import FLAGS, WRITTEN_TURNS
from trainwright.backend.units import listed

Route = tuple[Any, ...]
"""The way to a value: keys, and for an item of a list, whether it is the first, with its kind."""

_LATER_ITEMS = ("later items",)
_PASSED_ON = frozenset((*TOOLS, TEMPLATE_KWARGS))
"""These go to the chat template whole, as a call's arguments do, and are accounted for there."""
_MEDIA = re.compile(r"(?:.*_)?(?:(image|img|picture|photo)|video|audio)s?(?:_.*)?")
_ABOUT_AN_IMAGE = re.compile(r"(.*\.)?(image(s|_url)?|source|content)\.(detail|media_type|mime_type|width|height)")
_TEXT_ALONE = Omission(
    "data.columns.images is none, so the images are left out, and the model learns to give these replies without "
    "seeing them. Remove that key to train on them.",
    "data.columns.images",
)
_BARE_MARKER = Omission(
    f"a request begins or ends with {MARKER}, which is trained on as text, since no field was read as its image. If "
    "one holds it, name that in data.columns.images."
)
_MOST_FORMS, _MOST_KINDS, _MOST_NAMED = 10_000, 100, 20
_LEAST_REQUEST = 8
_UNUSED = Omission("")
"""Stands for all unused fields, which make one warning."""


class Ledger:
    def __init__(self, file: Path, layout: ColumnMapping) -> None:
        self._file, self._layout = file, layout
        self._has_template = bool(layout.task and VARIANTS[layout.task].uses_chat_template)
        self._has_rewards = bool(layout.task and VARIANTS[layout.task].has_rewards)
        self._unread: dict[frozenset[Route], list[Route]] = {}
        self._unused: dict[str, None] = {}
        self.for_rewards: dict[str, None] = {}
        """The fields that only a reward could still use. Whether one does is known once the rewards are."""
        self._first: dict[Omission, str] = {}
        self._rows: Counter[Omission] = Counter()

    def enter(self, row: Row, example: Example, omissions: Iterable[Omission]) -> None:
        """`omissions` are those of the step from the example to its text."""
        found = dict.fromkeys(omissions)
        if isinstance(example, Chat) and not self._has_template:
            found |= dict.fromkeys(_beside_the_texts(example, str(self._layout.task)))
        chat = example.chosen if isinstance(example, Pair) else example
        if isinstance(chat, Chat):
            if chat.images_left_out:
                found[_TEXT_ALONE] = None
            for turn in chat.messages:
                if MARKER in (text := turn["content"]) and turn["role"] == "user" and _has_bare_marker(text):
                    found[_BARE_MARKER] = None
        if isinstance(example, Labelled) and self._layout.names.get("text_pair") and not example.pair.strip():
            found[Omission("the pair's second text is empty, so the first is trained on alone. Check the rows.")] = None
        for route, value in self._lost(row, example):
            name, keys = _shown(route), _keys(route)
            if route[-1] == _LATER_ITEMS and ".".join(keys) == self._layout.learned[1]:
                found[Omission(f"{name} lists alternatives, and only the first of each row is learned.")] = None
            elif keys[-1] in FLAGS:
                found[unheeded_flag(name)] = None
            elif _has_images(chat) and _ABOUT_AN_IMAGE.fullmatch(".".join(keys)):
                continue
            elif _is_media(route, value):
                found[self._of_media(keys[0])] = None
            elif self._wraps_the_request(row, value):
                message = (
                    f"{name} has the request with more around it, and is not used. To train on that wording, name it "
                    "in data.columns.prompt."
                )
                found[Omission(message)] = None
            elif self._has_rewards and keys[0] != self._layout.learned[1]:
                self.for_rewards[keys[0]] = None
            else:
                self._unused[name] = found[_UNUSED] = None
        for omission in found:
            if omission not in self._first and (len(self._first) < _MOST_KINDS or omission is _UNUSED):
                self._first[omission] = place(self._file, row.line)
            if omission in self._first:
                self._rows[omission] += 1

    @property
    def left_out(self) -> list[LeftOut]:
        worded = {omission: self._of_unused() if omission is _UNUSED else omission for omission in self._first}
        return [
            LeftOut(each.key, each.message, each.fix, self._rows[omission], self._first[omission])
            for omission, each in worded.items()
        ]

    def _of_media(self, field: str) -> Omission:
        name, media = f'"{field:.80}"', _MEDIA.fullmatch(field)
        if not (media and media[1]):
            return Omission(
                f"video and audio are not supported, so {name} is never shown to the model, which would learn to "
                "answer without it. Remove the rows that depend on it."
            )
        lost = f"any images in {name} are never shown to the model, which would learn to answer without seeing them."
        if not (self._layout.task and VARIANTS[self._layout.task].takes_images):
            tasks = listed([task.name for task in TASKS.values() if task.takes_images])
            return Omission(f"{lost} Only {tasks} train on images.")
        return Omission(
            f"{lost} To train on them, name that field in data.columns.images.", fix=(f"data.columns.images={field}",)
        )

    def _wraps_the_request(self, row: Row, value: Any) -> bool:
        if not isinstance(value, str) or not {"prompt", "completion"} <= self._layout.shape.needs.keys():
            return False
        request, reply = (fields_of(row).get(self._layout.names[role][0]) for role in ("prompt", "completion"))
        return (
            isinstance(request, str) and len(request) > _LEAST_REQUEST and request in value and str(reply) not in value
        )

    def _of_unused(self) -> Omission:
        names, more = list(self._unused)[:_MOST_NAMED], len(self._unused) - _MOST_NAMED
        role = next((role for role in ("input", "text_pair") if role in self._layout.shape.may_have), None)
        step = f"name it in data.columns.{role}, or add it to the text" if role else "add it to the text"
        verb, one = ("is", "it") if len(names) == 1 else ("are", "one")
        fields = listed(names + [f"{more:,} more fields"] * (more > 0))
        return Omission(f"{fields} {verb} never shown to the model. If the answer depends on {one}, {step}.")

    def _lost(self, row: Row, example: Example) -> Iterator[tuple[Route, Any]]:
        if isinstance(row.value, str):
            return
        values: dict[Route, list[Any]] = {}
        _each_value(row.value, (), lambda route, value: values.setdefault(route, []).append(value))
        if (unread := self._unread.get(form := frozenset(values))) is None:
            unread = list(self._without_effect(row, example, list(values)))
            if len(self._unread) < _MOST_FORMS:
                self._unread[form] = unread
        texts: set[str] | None = None
        for route in unread:
            for value in values[route]:
                if _is_media(route, value) or _keys(route)[-1] in FLAGS or not is_bookkeeping(_keys(route), value):
                    texts = texts or set(_texts(example))
                    copies = value if isinstance(value, list) else [value]
                    if not all(isinstance(copy, str) and copy.strip() in texts for copy in copies):
                        yield route, value
                        break

    def _without_effect(self, row: Row, example: Example, routes: list[Route]) -> Iterator[Route]:
        """By halves, so that a wide table needs few readings."""
        chosen = set(routes)
        changed = _each_value(row.value, (), lambda route, value: _other(value) if route in chosen else None)
        try:
            same = self._layout.example(replace(row, value=changed)) == example
        except DataError:
            same = False
        if same:
            yield from routes
        elif len(routes) > 1:
            yield from self._without_effect(row, example, routes[: len(routes) // 2])
            yield from self._without_effect(row, example, routes[len(routes) // 2 :])


def _each_value(value: Any, route: Route, visit: Callable[[Route, Any], Any]) -> Any:
    """A copy in which each value that is not empty is what `visit` makes of it, unless that is None."""
    if isinstance(value, str) and len(route) == 1 and WRITTEN_TURNS.match(value):
        with contextlib.suppress(DataError):
            value = unpacked("", value)
    if isinstance(value, dict) and not _is_passed_on(route):
        return {key: _each_value(item, (*route, key), visit) for key, item in value.items()}
    if isinstance(value, list) and value and not _is_passed_on(route):
        if isinstance(value[0], dict | list):
            return [_each_value(item, (*route, (not at, *_kind(item))), visit) for at, item in enumerate(value)]
        later = visit((*route, _LATER_ITEMS), value[1:]) if len(value) > 1 else None
        return [_each_value(value[0], route, visit), *(later or value[1:])]
    if value is None or value != value or value in ([], {}) or (isinstance(value, str) and not value.strip()):
        return value
    return value if (other := visit(route, value)) is None else other


def _has_images(example: Example) -> bool:
    return isinstance(example, Chat) and bool(example.images or example.images_left_out)


def _has_bare_marker(text: str) -> bool:
    """That is where data sets put it. Inside a sentence it is more likely a tag that is being talked about."""
    return text.lstrip().startswith(MARKER) or text.rstrip().endswith(MARKER)


def _is_media(route: Route, value: Any) -> bool:
    return bool(_MEDIA.fullmatch(_keys(route)[0])) and bool(value)


def _is_passed_on(route: Route) -> bool:
    return bool(route) and (route[-1] in _PASSED_ON or (len(route) > 2 and route[-1] in ARGUMENTS))


def _kind(item: Any) -> tuple[Any, ...]:
    if not isinstance(item, dict):
        return ()
    return str(item.get("role") or item.get("from") or item.get("type")), *item


def _other(value: Any) -> Any:
    if isinstance(value, list):
        return [*value[:-1], _other(value[-1])]
    if isinstance(value, dict):
        return value | {"changed": True}
    if isinstance(value, int | float):
        return type(value)(not value) if value in (0, 1) else value + 1
    return f"{value}~"


@lru_cache(maxsize=4096)
def _keys(route: Route) -> tuple[str, ...]:
    return tuple(field_name(key) for key in route if isinstance(key, str)) or ("messages",)


def _shown(route: Route) -> str:
    return f'"{".".join(_keys(route)):.80}"'


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value.strip()
    elif isinstance(value, list | tuple | dict) or hasattr(value, "__dataclass_fields__"):
        items = (
            value if isinstance(value, list | tuple) else (value if isinstance(value, dict) else vars(value)).values()
        )
        for item in items:
            yield from _texts(item)


def _beside_the_texts(chat: Chat, task: str) -> Iterator[Omission]:
    """With no chat template, only what the turns say is read."""
    names = [name for name, value in (("tools", chat.tools), (TEMPLATE_KWARGS, chat.template_kwargs)) if value]
    for message in chat.messages:
        names += [
            key
            for key, value in message.items()
            if key not in ("role", "content") and not is_bookkeeping((key,), value)
        ]
    return (
        Omission(f'{task} reads only the text of each turn, so "{name:.60}" is left out. Use sft to keep it.')
        for name in names
    )
