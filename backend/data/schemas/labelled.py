"""Rows that are a text, or a pair of texts, with labels or a score; and words with a tag each."""

import ast
import json
import math
import re
import unicodedata
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from trainwright.backend.data.rows import DataError
from trainwright.backend.data.schemas.fields import checked_text, shown
from trainwright.backend.data.schemas.parts import Parts

_LONGEST_WRITTEN_LIST = 200_000
"""In characters, for Python's parser, which needs a hundred times as much memory."""
_LARGEST_SCORE = 1e18
"""Its square still fits fp32."""
_NUMPY_ITEM = r"""(?:'[^']*'|"[^"]*"|[\d.]+)"""
_NUMPY_LIST = re.compile(rf"\[\s*(?:{_NUMPY_ITEM}\s+)+{_NUMPY_ITEM}\s*\]")
"""It has no commas, so Python would join its strings into one."""


@dataclass(frozen=True)
class Labelled:
    text: str
    label: str | tuple[str, ...] | float
    """A class, a list as the row gives it, or a score."""
    pair: str = ""


@dataclass(frozen=True)
class Tagged:
    words: tuple[str, ...]
    tags: tuple[str, ...]

    @property
    def text(self) -> str:
        """Tokenised as running text, which is what the model will be given once it is trained."""
        return " ".join(self.words)


def as_number(value: Any) -> float | None:
    if isinstance(value, int | float | str) and not isinstance(value, bool):
        with suppress(ValueError, OverflowError):
            return number if math.isfinite(number := float(value)) else None
    return None


def as_items(value: Any) -> list[Any] | None:
    """Of a list, also one that a table holds as text: as JSON, or as Python or numpy prints it."""
    if isinstance(value, str) and value.lstrip()[:1] == "[":
        with suppress(ValueError, RecursionError):
            return list(json.loads(value))
        if len(value) > _LONGEST_WRITTEN_LIST:
            return None
        if _NUMPY_LIST.fullmatch(value := value.strip()):
            value = f"[{','.join(re.findall(_NUMPY_ITEM, value))}]"
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = ast.literal_eval(value)
    return value if isinstance(value, list) else None


def _label(name: str, value: Any) -> str:
    if isinstance(value, float) and value.is_integer():  # As pandas writes a column that has a gap.
        value = int(value)
    if isinstance(value, int | float) and value == value:
        value = json.dumps(value)
    if not (label := unicodedata.normalize("NFC", checked_text(name, value).strip())):
        raise DataError(f'"{name}" is empty. Give the row a label ([] for none of several), or remove it.')
    if re.search("[\ud800-\udfff]", label):
        raise DataError(f'"{name}" holds half of a Unicode character. Mend or remove the row.')
    return label


def _pair(parts: Parts) -> str:
    return parts.text("text_pair") if parts.names.get("text_pair") else ""


def read_labelled(parts: Parts) -> Labelled:
    name, value = parts.required("label")
    if (items := as_items(value)) is None:
        if re.fullmatch(r"\[.*,.*\]", label := _label(name, value)):
            raise DataError(f'"{name}" holds {label:.40}, which is no valid list. Put each label in quotes.')
        return Labelled(parts.text("text"), label, _pair(parts))
    if any(isinstance(item, float) and not item.is_integer() for item in items):
        raise DataError(f'"{name}" holds {shown(items)}, but a label is there or not. Round each to 0 or 1.')
    return Labelled(parts.text("text"), tuple(_label(name, item) for item in items), _pair(parts))


def read_scored(parts: Parts) -> Labelled:
    name, value = parts.required("label")
    if (score := as_number(value)) is None:
        raise DataError(f'"{name}" holds {shown(value)}, not a number like 3.5. Mend it or, for classes, use classify.')
    if abs(score) > _LARGEST_SCORE:
        raise DataError(f'"{name}" holds {score:g}, whose squared error would overflow. Scale the scores down.')
    return Labelled(parts.text("text"), score, _pair(parts))


def as_words(value: Any) -> list[Any] | None:
    """A list, or a text with spaces between its items."""
    items = as_items(value)
    return value.split() if items is None and isinstance(value, str) else items


def read_tagged(parts: Parts) -> Tagged:
    (words_name, words), (tags_name, tags) = (_listed(parts, role) for role in ("text", "label"))
    if len(words) != len(tags):
        raise DataError(
            f'"{words_name}" has {len(words):,} words, but "{tags_name}" has {len(tags):,} tags. Give each word one.'
        )
    if any((as_number(tag) or 0) < 0 for tag in tags):
        raise DataError(f'"{tags_name}" holds a number below 0, which stands for no tag. Give each word a tag.')
    return Tagged(
        tuple(checked_text(words_name, word).strip() for word in words), tuple(_label(tags_name, tag) for tag in tags)
    )


def _listed(parts: Parts, role: str) -> tuple[str, list[Any]]:
    name, value = parts.required(role)
    if (items := as_words(value)) is None:
        raise DataError(f'"{name}" holds {shown(value)}, not a list. Mend or remove the row.')
    return name, items
