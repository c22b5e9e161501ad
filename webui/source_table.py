"""`data.train` as the table of the New run form, with a row for each source."""

from collections.abc import Mapping, Sequence
from typing import Any

from trainwright.backend.config.documents import parse_value
from trainwright.backend.config.keys import SOURCE_KEYS
from trainwright.webui.form import as_text

HEADERS = [key.title for key in SOURCE_KEYS.values()]

Table = Sequence[Sequence[Any]]


def to_table(text: str) -> list[list[str]]:
    """It ends in a blank row, for the next source."""
    items = map(_settings, _items(text))
    return [[_cell(item.get(name), key.default) for name, key in SOURCE_KEYS.items()] for item in [*items, {}]]


def _cell(value: Any, default: Any) -> str:
    text = "" if value == default else as_text(value)
    return text[1:-1] if isinstance(value, Mapping) else text


def from_table(table: Table) -> str:
    """A cell that makes no sense stays as it was typed, for the check to name."""
    items: list[Any] = []
    for row in table:
        cells = {name: text for name, cell in zip(SOURCE_KEYS, row, strict=False) if (text := str(cell or "").strip())}
        if "path" in cells:
            item = {name: _value(name, text) for name, text in cells.items()}
            items.append(item if len(item) > 1 else item["path"])
    return as_text(items) if items else ""


def with_upload(text: str, *paths: str) -> str:
    """Uploads take the place of a lone path, and join a mixture."""
    items = _items(text)
    if len(items) < 2 and not any(isinstance(item, Mapping) for item in items):
        return as_text([*paths])
    new = [path for path in paths if all(_settings(item).get("path") != path for item in items)]
    return as_text([*items, *new]) if new else text


def _items(text: str) -> list[Any]:
    value = parse_value("data.train", text.strip()) or []
    return value if isinstance(value, list) else [value]


def _settings(item: Any) -> Mapping[str, Any]:
    return item if isinstance(item, Mapping) else {"path": item}


def _value(name: str, text: str) -> Any:
    if name == "path":
        return text
    return parse_value(name, f"{{{text}}}" if name == "columns" and not text.startswith("{") else text)
