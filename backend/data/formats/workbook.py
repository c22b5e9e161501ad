"""Excel workbooks. Each cell becomes the text that a CSV of the sheet would hold.

openpyxl's `load_workbook` reads every string of a workbook before the first row, and may scan a whole sheet for its
size. Its parts are used here instead, so that the first rows of a large file come at once.
"""

import datetime
import warnings
import zlib
from collections.abc import Iterator
from itertools import islice
from typing import IO, Any
from xml.etree.ElementTree import ParseError, iterparse
from zipfile import BadZipFile

from trainwright.backend.data.formats.table import ErrorCell, Record, known_names, table_rows
from trainwright.backend.data.rows import DataError, Row, Source

_XML = "{http://schemas.openxmlformats.org/spreadsheetml/2006/main}"
_DAMAGE = (BadZipFile, LookupError, ParseError, OSError, EOFError, ValueError, TypeError, RuntimeError, zlib.error)


def _text(value: object) -> str:
    from openpyxl.utils.escape import unescape

    if isinstance(value, str):
        return unescape(value).replace("\r\n", "\n")
    if isinstance(value, float):
        return f"{value:.15g}"  # All the digits that Excel keeps.
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    return "" if value is None else str(value).lower()


class _Strings:
    """The texts that cells refer to by number, read only as far as they are asked for."""

    def __init__(self, part: IO[bytes]) -> None:
        self._elements = (element for _, element in iterparse(part) if element.tag == f"{_XML}si")
        self._known: list[str] = []

    def __getitem__(self, number: int) -> str:
        for element in islice(self._elements, max(0, number + 1 - len(self._known))):
            runs = [*element.findall(f"{_XML}t"), *element.findall(f"{_XML}r/{_XML}t")]
            self._known.append("".join(run.text or "" for run in runs))
            element.clear()
        return self._known[number]


class _Book:
    def __init__(self, source: Source) -> None:
        from openpyxl.reader.excel import ExcelReader
        from openpyxl.styles.stylesheet import apply_stylesheet
        from openpyxl.xml.constants import SHARED_STRINGS

        reader: Any = ExcelReader(source.seekable(), read_only=True, keep_links=False)
        self._source, self._archive = source, source.enter_context(reader.archive)
        with warnings.catch_warnings(action="ignore"):  # Of styles and extensions, which are not read.
            reader.read_manifest()
            reader.read_workbook()
            apply_stylesheet(reader.archive, reader.wb)  # Only its style tells a date from a number.
            self.sheets: dict[str, str] = {
                sheet.name: link.target
                for sheet, link in reader.parser.find_sheets()
                if sheet.state == "visible" and "chartsheet" not in link.Type
            }
        strings = reader.package.find(SHARED_STRINGS)
        self._strings = _Strings(self._archive.open(strings.PartName[1:])) if strings else None
        self._book = reader.wb

    def records(self, title: str) -> Iterator[Record]:
        from openpyxl.worksheet._reader import WorkSheetParser

        book: Any = self._book
        strings: Any = self._strings
        part = self._source.enter_context(self._archive.open(self.sheets[title]))
        size = self._archive.getinfo(self.sheets[title]).file_size
        self._source.share_of_part = lambda: part.tell() / size
        parser = WorkSheetParser(part, strings, True, book.epoch, book._date_formats, book._timedelta_formats)
        for number, cells in parser.parse():
            texts = {
                cell["column"]: (ErrorCell if cell["data_type"] == "e" else _text)(cell["value"])
                for cell in cells
                if cell["value"] is not None
            }
            parser.row_dimensions.clear()
            if texts:
                yield number, [texts.get(column, "") for column in range(1, max(texts) + 1)]


def read_workbook(source: Source) -> Iterator[Row]:
    name = source.file.name
    try:
        book = _Book(source)
        tops = {title: [cells for _, cells in islice(book.records(title), 50) if any(cells)] for title in book.sheets}
        filled = [title for title, top in tops.items() if top]
        headed = [title for title in filled if any(known_names(cells) > 1 for cells in tops[title])]
        if len(chosen := headed or filled) > 1:
            titles = ", ".join(f'"{title}"' for title in chosen)
            raise DataError(f"{name} has rows on several sheets ({titles}). Save the one to use as a file of its own.")
        for title in chosen:
            if len(filled) > 1:
                source.note(f'only the sheet "{title}" is read, since no other has columns with known names.')
            yield from table_rows(source, book.records(title), ragged=True)
    except DataError:
        raise
    except _DAMAGE:
        raise DataError(f"{name} is not a whole Excel workbook. Save it again as .xlsx, or as CSV.") from None
