"""JSON Lines, a JSON array, or objects one after another. Each is read a row at a time."""

import json
import re
from collections.abc import Iterator
from typing import Any

from trainwright.backend.data.rows import MOST_NESTING, MOST_ROW_CHARACTERS, DataError, Row, Source, place, too_long

_CHUNK_CHARACTERS = 1 << 18
_SPACE = re.compile(r"[\s\ufeff]*")
_WRAPPER = re.compile(
    r'\{(?:\s*"[^"]*"\s*:\s*(?:"[^"]*"|[\w.+-]+)\s*,)*\s*'
    r'"(data|rows|train|examples|items|records|instances|samples)"\s*:\s*(?=\[)',
    re.IGNORECASE,
)
_TOO_DEEP = f"it is nested too deeply, past {MOST_NESTING} levels, to be training data. Check the file."


class _Repeated(dict[str, Any]):
    """An object that gave one name twice, of which a plain parser would silently keep the last."""

    name: str


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        value = _Repeated(pairs)
        value.name = next(name for name, item in pairs if value[name] is not item or pairs.count((name, item)) > 1)
    return value


_DECODER = json.JSONDecoder(object_pairs_hook=_object, strict=False)


def _first_lines(source: Source) -> list[str]:
    return [line for line in source.text().read(_CHUNK_CHARACTERS).split("\n", 50) if line.strip()][:3]


def _parses(text: str) -> bool:
    try:
        _DECODER.decode(text)
    except (ValueError, RecursionError):
        return False
    return True


def is_json_lines(source: Source) -> bool:
    lines = _first_lines(source)
    return bool(lines) and lines[0].startswith('{"') and _parses(lines[0])


def read_json(source: Source) -> Iterator[Row]:
    first, *later = _first_lines(source) or [""]
    after_a_bad_one = not first.lstrip().startswith("[") and any(line[0] == "{" and _parses(line) for line in later)
    return _read_lines(source) if later and (_parses(first) or after_a_bad_one) else _Document(source).rows()


def _row(line: int, value: Any, brackets: int) -> Row:
    if isinstance(value, _Repeated):
        return Row(line, None, fault=f'"{value.name}" is given twice. Keep one of the two.')
    level = [value] if brackets > MOST_NESTING else []
    for _ in range(MOST_NESTING if level else 0):
        inner = (item.values() if isinstance(item, dict) else item for item in level)
        level = [item for items in inner for item in items if isinstance(item, dict | list)]
    return Row(line, None, fault=_TOO_DEEP) if level else Row(line, value)


def _invalid(error: ValueError, column: int | None) -> str:
    cause = error.msg.removesuffix(" at") if isinstance(error, json.JSONDecodeError) else "a number is far too long"
    return f"this is not valid JSON ({cause}{f' at column {column}' if column else ''}). Mend or remove the row."


def _read_lines(source: Source) -> Iterator[Row]:
    stream, number = source.text(), 0
    while line := stream.readline(MOST_ROW_CHARACTERS + 1):
        number += 1
        if len(line) > MOST_ROW_CHARACTERS:
            raise too_long(source.file, number)
        # Files that were joined with `cat` keep their byte-order marks.
        if text := line.lstrip("\ufeff").rstrip():
            try:
                value = _DECODER.decode(text)
            except RecursionError:
                yield Row(number, None, fault=_TOO_DEEP)
            except ValueError as error:
                yield Row(number, None, fault=_invalid(error, getattr(error, "colno", None)))
            else:
                yield _row(number, value, 0 if isinstance(value, str) else text.count("[") + text.count("{"))


class _Document:
    """Holds only the part of the file around the row that is being read."""

    def __init__(self, source: Source) -> None:
        self._source, self._stream = source, source.text()
        self._text, self._at, self._line = "", 0, 1

    def rows(self) -> Iterator[Row]:
        wrapper = _WRAPPER.match(self._text, self._at) if self._next() == "{" else None
        if wrapper:
            self._advance(wrapper.end())
        in_array = self._take("[")
        while not self._take("]") if in_array else self._next():
            yield self._item()
            if not self._take(",") and in_array and self._next() != "]":
                raise self._fault("this is not valid JSON (a comma or the closing bracket is missing). Mend the file.")
        if wrapper:
            self._source.note(f'the rows are those under "{wrapper[1]}"; anything else in the file is not used.')
        elif self._next():
            raise self._fault("this is not valid JSON (there is text after the end of the array). Mend the file.")

    def _item(self) -> Row:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except RecursionError:
                raise self._fault(_TOO_DEEP) from None
            except ValueError as error:
                position = getattr(error, "pos", self._at)
                cut_short = str(error).startswith("Unterminated") or position > len(self._text) - 16
                if cut_short and len(self._text) - self._at > MOST_ROW_CHARACTERS:
                    raise too_long(self._source.file, self._line) from None
                if not (cut_short and self._more()):
                    self._advance(position)
                    raise self._fault(_invalid(error, None)) from None
            else:
                if end - self._at > MOST_ROW_CHARACTERS:
                    raise too_long(self._source.file, self._line)
                brackets = sum(self._text.count(bracket, self._at, end) for bracket in "[{")
                row = _row(self._line, value, 0 if isinstance(value, str) else brackets)
                self._advance(end)
                return row

    def _next(self) -> str:
        """The next character that is not space; empty at the end of the file."""
        while True:
            space = _SPACE.match(self._text, self._at)
            self._advance(space.end() if space else self._at)
            if self._at < len(self._text) or not self._more():
                return self._text[self._at : self._at + 1]

    def _take(self, character: str) -> bool:
        found = self._next() == character
        self._at += found
        return found

    def _advance(self, position: int) -> None:
        self._line += self._text.count("\n", self._at, position)
        self._at = position

    def _more(self) -> bool:
        fresh = self._stream.read(max(_CHUNK_CHARACTERS, len(self._text) - self._at))
        if fresh:
            self._text, self._at = self._text[self._at :] + fresh, 0
        return bool(fresh)

    def _fault(self, cause: str) -> DataError:
        return DataError(f"{place(self._source.file, self._line)}: {cause}")
