"""Rows that are a text with a label."""

import json
import re
import unicodedata
from dataclasses import dataclass

from trainwright.backend.data.rows import DataError
from trainwright.backend.data.schemas.fields import checked_text
from trainwright.backend.data.schemas.parts import Parts


@dataclass(frozen=True)
class Labelled:
    text: str
    label: str


def read_labelled(parts: Parts) -> Labelled:
    name, value = parts.required("label")
    if isinstance(value, float) and value.is_integer():  # As pandas writes a column that has a gap.
        value = int(value)
    if isinstance(value, int | float) and value == value:
        value = json.dumps(value)
    if not (label := unicodedata.normalize("NFC", checked_text(name, value).strip())):
        raise DataError(f'"{name}" is empty. Give the row a label, or remove it.')
    if re.fullmatch(r"\[.*,.*\]", label):
        raise DataError(f'"{name}" holds the list {label:.40}, but a row has one label. Keep one, or remove the row.')
    return Labelled(parts.text("text"), label)
