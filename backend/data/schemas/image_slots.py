"""The images that a row names or holds, and where in its chat each belongs. Nothing is opened here."""

import ast
import posixpath
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from trainwright.backend.data.images import IMAGE_SUFFIXES
from trainwright.backend.data.rows import DataError
from trainwright.backend.data.schemas.fields import shown
from trainwright.backend.units import counted

IMAGE = "\ufdd0\ufdd1"
"""Stands where an image is in a turn's text. Unicode keeps these characters for a program's own use."""
SLOTS = "Image slots"
"""Where a turn that is being read has one `Slot` for each `IMAGE` in its text. `field_name` gives no such key."""
MARKER = "<image>"
TEXT_ALONE = "data.columns.images=none"
ADDRESS = re.compile(r"(?!file:)[a-z][a-z0-9+.-]+://", re.IGNORECASE)

_PART_TYPES = ("image", "image_url", "input_image", "output_image")
_PATH_KEYS = ("image", "image_url", "url", "path", "source", "src", "value", "content")
_CONTENT_KEYS = ("bytes", "base64", "data")
_ENCODED = re.compile(r"data:[\w/+.-]*[;,]|(iVBORw0KGgo|/9j/|UklGR|R0lGOD)[\w+/=\s]{24}")
"""A data URI, or how PNG, JPEG, WebP and GIF begin in base64."""
_PLACE = re.compile(f"{IMAGE}|{MARKER}")


@dataclass(frozen=True)
class GivenImage:
    path: str | None = None
    """Or an address. Beside `content` it is only a name."""
    content: bytes | str | None = field(default=None, repr=False)
    """A text is base64, perhaps as a data URI."""


Slot = GivenImage | int | None
"""A part's own image; or else its number in the row's list, or None for the next one."""


def is_image_part(part: Any) -> bool:
    if not isinstance(part, dict):
        return False
    if part.get("type"):
        return part["type"] in _PART_TYPES
    return not part.get("text") and any(part.get(key) for key in _PART_TYPES)


def slot_of(part: dict[str, Any]) -> Slot:
    index = part.get("index")
    return _given(part) or (index if type(index) is int else None)


def _given(value: Any) -> GivenImage | None:
    if isinstance(value, bytes):
        return GivenImage(content=value)
    if isinstance(value, str) and (text := value.strip()) not in ("", MARKER):
        return GivenImage(content=text) if _ENCODED.match(text) else GivenImage(text)
    if not isinstance(value, dict):
        return None
    named = next(filter(None, (_given(value.get(key)) for key in _PATH_KEYS)), None)
    content = next((each for key in _CONTENT_KEYS if isinstance(each := value.get(key), bytes | str)), None)
    return GivenImage(named.path if named else None, content) if content else named


def _items(value: Any) -> list[Any]:
    if isinstance(value, str) and value.lstrip().startswith(('["', "['", "[]")):  # A list in a table's cell.
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = ast.literal_eval(value.strip().replace("\\/", "/"))
    items = value if isinstance(value, list) else [value]
    # pandas writes an empty cell as NaN.
    return [item for item in items if item == item and not _is_blank(item)]


def _is_blank(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(_is_blank, value.values()))
    return value is None or (isinstance(value, str) and not value.strip())


def images_in(name: str, value: Any) -> list[GivenImage]:
    images = []
    for item in _items(value):
        if (image := _given(item)) is None:
            raise DataError(f'"{name}" holds {shown(item)}, not the path or the bytes of an image. Mend the row.')
        images.append(image)
    return images


def looks_like_images(value: Any, any_address: bool = True) -> bool:
    return any(
        image.path is None
        or image.content
        or image.path.lower().endswith(IMAGE_SUFFIXES)
        or (any_address and ADDRESS.match(image.path))
        for image in filter(None, map(_given, _items(value)))
    )


def asks_for_images(value: Any, markers: bool = True) -> bool:
    """Whether there is an image part, or a marker, anywhere in it."""
    if isinstance(value, dict):
        return value.get("type") in _PART_TYPES or asks_for_images([*value.values()], markers)
    if isinstance(value, list):
        return any(asks_for_images(item, markers) for item in value)
    return markers and isinstance(value, str) and MARKER in value


Turns = list[dict[str, Any]]


def with_images(turns: Turns, listed: Sequence[GivenImage], name: str | None) -> tuple[Turns, tuple[GivenImage, ...]]:
    """The turns with an `IMAGE` at each place, and their images. `name` is the field that lists the file's images.

    Where there is no such field and no image part, a marker is text like any other.
    """
    if any(turn["content"].count(IMAGE) != len(turn.get(SLOTS, ())) for turn in turns):
        raise DataError("its text holds U+FDD0, which is no character. Mend or remove the row.")
    if name is None and not any(SLOTS in turn for turn in turns):
        return turns, ()
    slots: list[Slot] = []
    for turn in turns:
        own = iter(turn.get(SLOTS, ()))
        slots += [next(own) if found == IMAGE else None for found in _PLACE.findall(turn["content"])]
    turns = _rewritten(turns, IMAGE)
    if listed and not slots:  # As in TRL, they come before the first request.
        first = next((turn for turn in turns if turn["role"] == "user"), None)
        if first is None:
            raise DataError(f'it has no user turn to show the images of "{name}" in. Add one, or remove the row.')
        first["content"] = IMAGE * len(listed) + first["content"]
        return turns, tuple(listed)
    return turns, _filled(slots, listed, name)


def _filled(slots: list[Slot], listed: Sequence[GivenImage], name: str | None) -> tuple[GivenImage, ...]:
    empty = [slot for slot in slots if not isinstance(slot, GivenImage)]
    if not empty and len(listed) == len(slots):
        return _as_named([slot for slot in slots if isinstance(slot, GivenImage)], listed)
    indices = sorted({slot for slot in empty if slot is not None})  # Some count from 0, and some from 1.
    if None not in empty and len(indices) == len(listed):
        by_index = dict(zip(indices, listed, strict=True))
        listed = [by_index[index] for index in empty if index is not None]
    if len(empty) != len(listed):
        has = f'"{name}" has {counted(len(listed), "image")}' if name else "no field holds its images"
        step = "Give each image one" if name else "Name that field in data.columns.images"
        raise DataError(f"it has {counted(len(empty), 'image marker')} to fill, but {has}. {step}, or remove the row.")
    rest = iter(listed)
    return tuple(slot if isinstance(slot, GivenImage) else next(rest) for slot in slots)


def _as_named(own: list[GivenImage], listed: Sequence[GivenImage]) -> tuple[GivenImage, ...]:
    """Both the parts and the list have the images, perhaps in different orders. The parts say where each belongs."""
    if not any(image.content for image in own):
        for name_of in (str, posixpath.basename):
            by_name = {name_of(image.path or ""): image for image in listed}
            names = [name_of(image.path or "") for image in own]
            if len(by_name) == len(set(listed)) and by_name.keys() >= set(names):
                return tuple(by_name[name] for name in names)
    # Otherwise the list is the parts' content, as when those have the addresses that it was downloaded from.
    return tuple(image if image.content else other for image, other in zip(own, listed, strict=True))


def without_images(turns: Turns) -> tuple[Turns, list[Any]]:
    """And what was taken out of them."""
    taken = [each for turn in turns for each in (*turn.get(SLOTS, ()), *_PLACE.findall(turn["content"]))]
    return _rewritten(turns, ""), taken


def _rewritten(turns: Turns, at_each_place: str) -> Turns:
    # A marker often has a line to itself, which goes with it.
    pattern = _PLACE if at_each_place else re.compile(f"\\A(?:(?:{_PLACE.pattern})\\s*)+|\n?(?:{_PLACE.pattern})")
    return [
        {key: value for key, value in turn.items() if key != SLOTS}
        | {"content": pattern.sub(at_each_place, turn["content"])}
        for turn in turns
    ]
