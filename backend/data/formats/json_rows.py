"""JSON Lines, a JSON array, or objects one after another. Each is read a row at a time.

The standard library parses each row. Streaming parsers such as ijson would refuse the NaN and the raw line breaks that
real files hold, and can neither name a row's line nor go on after a bad one.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from trainwright.backend.data.rows import (
    MOST_COLUMNS,
    MOST_NESTING,
    MOST_ROW_CHARACTERS,
    DataError,
    Row,
    Source,
    place,
    too_long,
)
from trainwright.backend.data.schemas.fields import CHATS, field_name, shown
from trainwright.backend.data.schemas.messages import is_turns
from trainwright.backend.text import likely_slip

_CHUNK_CHARACTERS = 1 << 18
_SPACE = re.compile(r"[\s\ufeff]*")
_BETWEEN = re.compile(r"\s*,?[\s\ufeff]*")
_WRAPPER = re.compile(
    r'\{(?:\s*"[^"]*"\s*:\s*(?:"[^"]*"|[\w.+-]+)\s*,)*\s*'
    r'"(data|rows|train|examples|items|records|instances|samples)"\s*:\s*(?=\[)',
    re.IGNORECASE,
)
_TOO_DEEP = f"it is nested too deeply, past {MOST_NESTING} levels, to be training data. Check the file."
_TOO_WIDE = f"it has over {MOST_COLUMNS:,} fields. Write the file as a list of rows, each with only the fields to use."


class _Parser(json.JSONDecoder):
    def __init__(self) -> None:
        super().__init__(object_pairs_hook=self._object, strict=False)
        self._repeated: str | None = None

    def _object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        value = dict(pairs)
        if len(value) < len(pairs):  # A plain parser would silently keep the last.
            self._repeated = Counter(name for name, _ in pairs).most_common(1)[0][0]
        return value

    def row(self, line: int, text: str, start: int) -> tuple[Row, int]:
        """And where it ends."""
        self._repeated = None
        value, end = self.raw_decode(text, start)
        if self._repeated is not None:
            return Row(line, None, fault=f"{shown(self._repeated)} is given twice. Keep one of the two."), end
        if isinstance(value, dict) and len(value) > MOST_COLUMNS:
            return Row(line, None, fault=_TOO_WIDE), end
        brackets = text.count("[", start, end) + text.count("{", start, end)
        level = [value] if brackets > MOST_NESTING and isinstance(value, dict | list) else []
        for _ in range(MOST_NESTING if level else 0):
            inner = (item.values() if isinstance(item, dict) else item for item in level)
            level = [item for items in inner for item in items if isinstance(item, dict | list)]
        return Row(line, None, fault=_TOO_DEEP) if level else Row(line, value), end


def _first_lines(source: Source) -> list[str]:
    return [line for line in source.text().read(_CHUNK_CHARACTERS).split("\n", 50) if line.strip()][:3]


def _parses(text: str) -> bool:
    try:
        json.loads(text, strict=False)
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


def _invalid(error: ValueError, with_column: bool) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return "it holds a number that is far too long. Mend or remove the row."
    if slip := likely_slip(error.doc[error.pos : error.pos + 8]):
        return f"{slip}."
    column = f" at column {error.colno}" * with_column
    return f"this is not valid JSON ({error.msg.removesuffix(' at')}{column}). Mend or remove the row."


def _read_lines(source: Source) -> Iterator[Row]:
    parser = _Parser()
    for number, line in enumerate(source.text().lines(), 1):
        if not (text := line.rstrip()):
            continue
        # Files that were joined with `cat` keep their byte-order marks, and may lack a line ending between them.
        rows = []
        try:
            end = _past(_SPACE, text, 0)
            while end < len(text):
                row, end = parser.row(number, text, end)
                rows.append(row)
                if (end := _past(_BETWEEN, text, end)) < len(text) and text[end] != "{":
                    raise json.JSONDecodeError("Extra data", text, end)
        except RecursionError:
            rows = [Row(number, None, fault=_TOO_DEEP)]
        except ValueError as error:
            rows = [Row(number, None, fault=_invalid(error, with_column=True))]
        yield from rows


def _past(pattern: re.Pattern[str], text: str, start: int) -> int:
    return match.end() if (match := pattern.match(text, start)) else start


def _by_column(value: Any) -> list[dict[str, Any]] | None:
    """The rows of an object that holds whole columns, as pandas and `Dataset.to_dict` write them."""
    if not isinstance(value, dict) or not value:
        return None
    if any(field_name(name) in CHATS and is_turns(column) for name, column in value.items()):
        return None  # It is one chat, which happens to have as many images or tools as turns.
    first, *others = columns = list(value.values())
    if isinstance(first, dict) and first and all(key.isdecimal() for key in first):
        if not all(isinstance(column, dict) and column.keys() == first.keys() for column in others):
            return None
        columns = [[column[key] for key in first] for column in columns]
    elif not all(isinstance(column, list) and len(column) == len(first) > 1 for column in columns) or not any(
        isinstance(column[0], str | list) for column in columns
    ):
        return None
    return [dict(zip(value, cells, strict=True)) for cells in zip(*columns, strict=True)]


class _Document:
    """Holds only the part of the file around the row that is being read."""

    def __init__(self, source: Source) -> None:
        self._source, self._stream, self._parser = source, source.text(), _Parser()
        self._text, self._at, self._line = "", 0, 1

    def rows(self) -> Iterator[Row]:
        wrapper = _WRAPPER.match(self._text, self._at) if self._next() == "{" else None
        if wrapper:
            self._advance(wrapper.end())
        in_array, is_first = self._take("["), True
        while not self._take("]") if in_array else self._next():
            row = self._item()
            if is_first and not in_array and not self._next() and (rows := _by_column(row.value)):
                self._source.note("it holds one list for each field, and each place in those lists is read as a row.")
                yield from (Row(row.line, value) for value in rows)
            else:
                yield row
            is_first = False
            if not self._take(",") and in_array and self._next() != "]":
                raise self._fault("this is not valid JSON (a comma or the closing bracket is missing). Mend the file.")
        if wrapper:
            self._source.note(f'the rows are those under "{wrapper[1]}"; anything else in the file is not used.')
        elif self._next():
            slip = likely_slip(self._text[self._at : self._at + 8])
            raise self._fault(f"{slip or 'there is text after the end of the array. Mend the file'}.")

    def _item(self) -> Row:
        while True:
            try:
                row, end = self._parser.row(self._line, self._text, self._at)
            except RecursionError:
                raise self._fault(_TOO_DEEP) from None
            except ValueError as error:
                position = getattr(error, "pos", self._at)
                cut_short = str(error).startswith("Unterminated") or position > len(self._text) - 16
                if cut_short and len(self._text) - self._at > MOST_ROW_CHARACTERS:
                    raise too_long(self._source.file, self._line) from None
                if not (cut_short and self._more()):
                    self._advance(position)
                    raise self._fault(_invalid(error, with_column=False)) from None
            else:
                if end - self._at > MOST_ROW_CHARACTERS:
                    raise too_long(self._source.file, self._line)
                self._advance(end)
                return row

    def _next(self) -> str:
        """The next character that is not space; empty at the end of the file."""
        while True:
            self._advance(_past(_SPACE, self._text, self._at))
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
