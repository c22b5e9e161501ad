"""CSV and TSV, whose separator and quoting are told from the content."""

import contextlib
import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import Any

from trainwright.backend.data.formats.table import SAMPLE_ROWS, Cells, Record, known_names, table_rows
from trainwright.backend.data.rows import (
    MOST_COLUMNS,
    MOST_ROW_CHARACTERS,
    DataError,
    Row,
    Source,
    kind_of,
    place,
    too_long,
)

_SAMPLE_CHARACTERS = 1 << 20
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\n', re.IGNORECASE)
_QUOTED_CELL = re.compile(r'(?<![^\t\n])"(?:[^"]++|"")*+"(?![^\t\n])')

csv.field_size_limit(MOST_ROW_CHARACTERS)


def is_tabbed(source: Source) -> bool:
    """Whether a `.txt` file is a table, as Excel's "Unicode text" is."""
    rows = _sample_rows(source.text().read(_SAMPLE_CHARACTERS), "\t")[:20]
    regular = len(rows) > 2 and len(rows[0]) > 1 and all(len(cells) == len(rows[0]) and cells[0] for cells in rows)
    return regular or any(len(cells) > 1 and known_names(cells) > 1 for cells in rows)


def _sample_rows(sample: str, separator: str) -> list[Cells]:
    rows: list[Cells] = []
    with contextlib.suppress(csv.Error):
        rows += islice(filter(any, csv.reader(io.StringIO(sample), delimiter=separator)), SAMPLE_ROWS)
    return [cells[: MOST_COLUMNS + 1] for cells in rows]


def _separator(sample: str, usual: str) -> str:
    """The one under which the most columns have names that we know, or else the most rows are of one width."""

    def evidence(separator: str) -> tuple[int, float]:
        rows = _sample_rows(sample, separator)
        width, count = Counter(map(len, rows)).most_common(1)[0] if rows else (0, 0)
        named = max((known_names(cells) for cells in rows[:20] if len(cells) == width), default=0)
        regular = count / len(rows) if width > 1 else 0
        return named, regular if regular > 0.5 else 0

    return max(dict.fromkeys([usual, ",", "\t", ";", "|"]), key=evidence)


def _quotes_are_text(sample: str) -> bool:
    """In a tab-separated file they often are. A writer that quotes leaves no quote outside a quoted cell."""
    whole = sample[: sample.rfind("\n") + 1] or sample
    needed = sum(bool(re.search('["\t\n]', cell[1:-1])) for cell in _QUOTED_CELL.findall(whole))
    bare = sum('"' in line for line in _QUOTED_CELL.sub("", whole).split("\n"))
    return bare > needed


def _could_be_rows(cells: Cells, breaks: int) -> bool:
    """Whether a quoted cell holds just the tabs that its lines would have as rows of their own."""
    return len(cells) > 1 and sum(cell.count("\t") for cell in cells) == breaks * (len(cells) - 1)


def read_delimited(source: Source) -> Iterator[Row]:
    sample = source.text().read(_SAMPLE_CHARACTERS)
    hint = _EXCEL_HINT.match(sample)
    separator = hint[1] if hint else _separator(sample, "," if kind_of(source.file) == ".csv" else "\t")
    dialect: dict[str, Any] = {"delimiter": separator, "strict": True}
    if separator == "\t" and _quotes_are_text(sample):
        dialect["quoting"] = csv.QUOTE_NONE
    elif separator != "\t":
        # As in `text, label`, where the space belongs to the separator.
        wide = [cells for cells in _sample_rows(sample, separator) if len(cells) > 1][:3]
        dialect["skipinitialspace"] = len(wide) > 1 and all(
            any(cell.startswith(" ") for cell in cells[1:]) for cells in wide
        )
    return table_rows(source, _records(source, dialect, skip=bool(hint)), ragged=False)


def _records(source: Source, dialect: dict[str, Any], skip: int) -> Iterator[Record]:
    end, length, doubted = 0, 0, False

    def lines() -> Iterator[str]:
        nonlocal length
        for line in source.text().lines():
            length += len(line) + 1
            if length > MOST_ROW_CHARACTERS + 1:  # Quotes may join any number of lines into one row.
                raise too_long(source.file, end + 1)
            yield line + "\n"

    reader = csv.reader(lines(), **dialect)
    try:
        for cells in reader:
            line, end, length = end + 1, reader.line_num, 0
            if end > line and not doubted and dialect["delimiter"] == "\t" and _could_be_rows(cells, end - line):
                doubted = True
                source.note(f"quotes join lines {line} to {end} into one row. If each is a row, remove the quotes.")
            if cells and line > skip:
                yield line, cells
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_long(source.file, end + 1) from None
        cause = "its quotes do not pair up. Close the quote, and write any quote inside a quoted cell twice."
        raise DataError(f"{place(source.file, end + 1)}: {cause}") from None
