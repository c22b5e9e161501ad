"""From the cells of a table to rows with named fields: finding the header, or that there is none."""

import ast
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from trainwright.backend.data.rows import MOST_COLUMNS, MOST_ROW_CHARACTERS, DataError, Row, Source, too_blank, too_wide
from trainwright.backend.data.schemas.fields import KNOWN, field_name
from trainwright.backend.data.schemas.messages import WRITTEN_TURNS
from trainwright.backend.text import likely_slip
from trainwright.backend.units import counted

Cells = list[str]
Record = tuple[int, Cells]
"""With the line on which it begins."""

SAMPLE_ROWS = 200
_MOST_TITLE_ROWS = 20
_SAMPLE_CELLS = 100_000
# Excel may write out every row of a sheet, filled or not.
_MOST_BLANK_ROWS = 1 << 20
_MOST_BLANK_CELLS = 1 << 25
_NO_NAME = re.compile(r"[-+]?[\d.,]+|.{41,}|.*[.!?]|(\S+\s+){4}.*", re.DOTALL)


class ErrorCell(str):
    """One in which a spreadsheet shows an error, such as #REF!."""


@dataclass(frozen=True)
class _Unusable:
    """Being no text, it makes a bad row of any that would use it."""

    shown: str

    def __str__(self) -> str:
        return f"the spreadsheet error {self.shown}"


def _filled(cells: Cells) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def known_names(cells: Cells) -> int:
    return sum(len(cell) < 64 and field_name(cell) in KNOWN for cell in cells)


def _recurs(cells: Cells, later: Sequence[Cells]) -> bool:
    """As a label does, and a column's name does not."""
    return any(
        cell.strip() and cell == below for row in later if row != cells for cell, below in zip(cells, row, strict=False)
    )


def _find_header(rows: Sequence[Cells]) -> tuple[int, bool]:
    """The first row that is no title, and whether it names the columns."""
    usual = Counter(map(_filled, reversed(rows))).most_common(1)[0][0]
    start = next((at for at, cells in enumerate(rows[:_MOST_TITLE_ROWS]) if _filled(cells) >= min(2, usual)), 0)
    if start and len(above := rows[start - 1]) == usual and not above[0].strip() and known_names(above):
        return start - 1, True  # pandas gives its index no name.
    for at in range(start, min(len(rows), _MOST_TITLE_ROWS)):
        known, under_titles = known_names(rows[at]), all(_filled(cells) < max(2, usual) for cells in rows[:at])
        if known > 1 or (known and under_titles and not _recurs(rows[at], rows[at + 1 :])):
            return at, True
    cells = rows[start]
    return start, not (any(_NO_NAME.fullmatch(cell.strip()) for cell in cells) or _recurs(cells, rows[start + 1 :]))


def _value(cell: str) -> Any:
    """Text, but for a chat that was written into the cell as JSON or, as pandas does it, as Python."""
    if isinstance(cell, ErrorCell):
        return _Unusable(str(cell))
    for parse in (json.loads, ast.literal_eval) if cell[:1] == "[" and WRITTEN_TURNS.match(cell) else ():
        try:
            return parse(cell)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return cell


def filled_records(source: Source, records: Iterator[Record]) -> Iterator[Record]:
    filled = blank_rows = blank_cells = 0
    for record in records:
        line, cells = record
        if len(cells) > MOST_COLUMNS:
            raise too_wide(source.file, line)
        if "".join(cells).strip():
            filled += 1
            yield record
            continue
        blank_rows, blank_cells = blank_rows + 1, blank_cells + len(cells)
        if blank_rows > 10 * filled and (blank_rows > _MOST_BLANK_ROWS or blank_cells > _MOST_BLANK_CELLS):
            raise too_blank(source.file, line)


def first_records(records: Iterator[Record], most: int) -> list[Record]:
    """Fewer if they are very large."""
    taken: list[Record] = []
    characters = cells = 0
    for record in records:
        taken.append(record)
        characters, cells = characters + sum(map(len, record[1])), cells + len(record[1])
        if len(taken) == most or characters > 2 * MOST_ROW_CHARACTERS or cells > _SAMPLE_CELLS:
            break
    return taken


def table_rows(source: Source, records: Iterator[Record], ragged: bool) -> Iterator[Row]:
    """With `ragged`, a record may leave out its empty last cells."""
    records = filled_records(source, records)
    sample = first_records(records, SAMPLE_ROWS)
    if not sample:
        return
    start, has_header = _find_header([cells for _, cells in sample])
    line, header = sample[start]
    if start:
        source.note(f"{counted(start, 'line')} above line {line} left out, as a title.")
    if not has_header:
        source.headerless = True
        source.note("it has no header, so its columns are named column_1, column_2 and so on.")
        widths = [len(cells) for _, cells in sample[start:]]
        header = [""] * (max(widths) if ragged else Counter(widths).most_common(1)[0][0])
    elif ragged:  # A column may have cells and no name.
        header = header + [""] * (max(len(cells) for _, cells in sample[start:]) - len(header))
    names = [field_name(cell) or f"column_{number}" for number, cell in enumerate(header, 1)]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise DataError(f'{source.file.name} has two columns named "{repeated[0]}". Rename one.')
    needed = max((number for number, cell in enumerate(header, 1) if cell.strip()), default=len(names))
    for line, cells in chain(sample[start + has_header :], records):
        cells += [""] * (len(names) - len(cells)) * ragged
        if cells == header:
            source.note("its header is repeated further down, and is left out there.")
        elif ragged or (len(cells) >= needed and not _filled(cells[len(names) :])):
            cells += [""] * (len(names) - len(cells))
            yield Row(line, dict(zip(names, map(_value, cells), strict=False)))
        else:
            fault = (
                f"it has {counted(len(cells), 'cell')}, but the table has {len(names)} columns. Put quotes around any "
                "cell that holds the separator or a line break."
            )
            slip = likely_slip(cells[0]) if len(cells) == 1 else None
            yield Row(line, None, fault=f"{slip}." if slip else fault)
