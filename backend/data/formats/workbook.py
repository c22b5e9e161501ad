"""Excel workbooks. Each cell becomes the text that a CSV of the sheet would hold."""

import datetime
import warnings
from collections.abc import Iterator
from itertools import islice
from typing import Any
from xml.etree.ElementTree import ParseError
from zipfile import BadZipFile

from trainwright.backend.data.formats.table import Record, known_names, table_rows
from trainwright.backend.data.rows import DataError, Row, Source


def _text(value: object) -> str:
    from openpyxl.utils.escape import unescape

    if isinstance(value, str):
        return unescape(value).replace("\r\n", "\n")
    if isinstance(value, float):
        return f"{value:.15g}"  # All the digits that Excel keeps.
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    return "" if value is None else str(value).lower()


def _records(sheet: Any) -> Iterator[Record]:
    for number, cells in enumerate(sheet.iter_rows(values_only=True), 1):
        yield number, [*map(_text, cells)]


def read_workbook(source: Source) -> Iterator[Row]:
    import openpyxl

    name = source.file.name
    try:
        with warnings.catch_warnings(action="ignore"):  # Of styles and extensions, which are not read.
            book = openpyxl.load_workbook(source.seekable(), read_only=True, data_only=True)
        sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
        stated = {sheet: sheet.max_row for sheet in sheets}
        for sheet in sheets:
            sheet.reset_dimensions()  # Some writers state too few rows.
        tops = {sheet: [cells for _, cells in islice(_records(sheet), 50) if any(cells)] for sheet in sheets}
        filled = [sheet for sheet in sheets if tops[sheet]]
        headed = [sheet for sheet in filled if any(known_names(cells) > 1 for cells in tops[sheet])]
        if len(chosen := headed or filled) > 1:
            titles = ", ".join(f'"{sheet.title}"' for sheet in chosen)
            raise DataError(f"{name} has rows on several sheets ({titles}). Save the one to use as a file of its own.")
        for sheet in chosen:
            if len(filled) > 1:
                source.note(f'only the sheet "{sheet.title}" is read, since no other has columns with known names.')
            if (stated[sheet] or 0) > 5000:  # Too many to count in a preview.
                source.stated_rows = stated[sheet] - 1
            yield from table_rows(source, _records(sheet), ragged=True)
    except (BadZipFile, KeyError, ParseError):
        raise DataError(f"{name} is not a whole Excel workbook. Save it again as .xlsx, or as CSV.") from None
