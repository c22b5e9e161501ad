"""Excel workbooks. Each cell becomes the text that a CSV of the sheet would hold.

This is the one module that uses openpyxl's private names. Its `load_workbook` reads every string of a workbook before
the first row, and calamine reads the whole sheet and turns errors such as #REF! into empty cells. Neither can be
stopped at a limit.
"""

import datetime
import warnings
import zlib
from collections.abc import Iterator
from itertools import islice
from typing import Any
from xml.etree.ElementTree import ParseError, iterparse
from zipfile import BadZipFile, ZipFile, ZipInfo

from trainwright.backend.data.formats.table import (
    ErrorCell,
    Record,
    filled_records,
    first_records,
    known_names,
    table_rows,
)
from trainwright.backend.data.rows import MOST_ROW_CHARACTERS, DataError, Row, Source, place, too_long

_XML = "{http://schemas.openxmlformats.org/spreadsheetml/2006/main}"
_DAMAGE = (BadZipFile, LookupError, ParseError, OSError, EOFError, ValueError, TypeError, RuntimeError, zlib.error)
_MOST_BYTES_AT_ONCE = 2 * MOST_ROW_CHARACTERS
_MOST_TAGS_IN_A_ROW = 120_000
_MOST_EXPANSION = 100
_HARMLESS_BYTES = 1 << 19


def _text(value: object) -> str:
    from openpyxl.utils.escape import unescape

    if isinstance(value, str):
        return unescape(value).replace("\r\n", "\n")
    if isinstance(value, float):
        return f"{value:.15g}"  # All the digits that Excel keeps.
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    return "" if value is None else str(value).lower()


class _TooLargeError(Exception):
    pass


def _is_inflated(part: ZipInfo) -> bool:
    """Spreadsheets number every cell, so what they write packs far less well than this."""
    return part.file_size > max(_HARMLESS_BYTES, _MOST_EXPANSION * part.compress_size)


class _Archive(ZipFile):
    def read(self, name: str | ZipInfo, pwd: bytes | None = None) -> bytes:
        """openpyxl reads the styles and the lists of parts whole."""
        part = self.getinfo(name) if isinstance(name, str) else name
        if _is_inflated(part) or part.file_size > 4 * _MOST_BYTES_AT_ONCE:
            raise _TooLargeError
        return super().read(name, pwd)


class _Part:
    """A sheet or the strings, which stops a parser that has read too much without `progress`."""

    def __init__(self, source: Source, archive: ZipFile, name: str) -> None:
        self._info = archive.getinfo(name)
        self._content = source.enter_context(archive.open(name))
        self._is_inflated = _is_inflated(self._info)
        # What follows the rows, such as merged cells and links, may rightly have more tags than any row.
        self._most_tags = _MOST_TAGS_IN_A_ROW * (1 if self._is_inflated else 4)
        self._bytes = self._tags = 0

    def read(self, size: int = 0) -> bytes:
        # Blocks grow, since the parser scans an unfinished tag again with each.
        block = self._content.read(max(size, 1, self._bytes // 4))
        self._bytes, self._tags = self._bytes + len(block), self._tags + block.count(b"<")
        if self._bytes > _MOST_BYTES_AT_ONCE or self._tags > self._most_tags or b"<!ENTITY" in block:
            raise _TooLargeError
        return block

    def progress(self, useful: bool) -> None:
        if useful or not self._is_inflated:
            self._bytes = self._tags = 0

    def share_read(self) -> float:
        return self._content.tell() / self._info.file_size


class _Strings:
    """The texts that cells refer to by number, read only as far as they are asked for."""

    def __init__(self, part: _Part) -> None:
        self._part = part
        self._elements = (element for _, element in iterparse(part) if element.tag == f"{_XML}si")
        self._known: list[str] = []

    def __getitem__(self, number: int) -> str:
        for element in islice(self._elements, max(0, number + 1 - len(self._known))):
            runs = [*element.findall(f"{_XML}t"), *element.findall(f"{_XML}r/{_XML}t")]
            self._known.append("".join(run.text or "" for run in runs))
            element.clear()
            self._part.progress(useful=len(self._known) > number)
        return self._known[number]


class _Book:
    def __init__(self, source: Source) -> None:
        from openpyxl.reader.excel import ExcelReader
        from openpyxl.styles.stylesheet import apply_stylesheet
        from openpyxl.xml.constants import SHARED_STRINGS

        reader: Any = ExcelReader(content := source.seekable(), read_only=True, keep_links=False)
        self._source, self._archive = source, source.enter_context(_Archive(content))
        reader.archive = self._archive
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
        self._strings = _Strings(_Part(source, self._archive, strings.PartName[1:])) if strings else None
        self._book = reader.wb

    def records(self, title: str) -> Iterator[Record]:
        from openpyxl.worksheet._reader import WorkSheetParser

        book: Any = self._book
        strings: Any = self._strings
        part: Any = _Part(self._source, self._archive, self.sheets[title])
        self._source.share_of_part = part.share_read
        parser = WorkSheetParser(part, strings, True, book.epoch, book._date_formats, book._timedelta_formats)
        number = 0
        try:
            for number, cells in parser.parse():
                parser.row_dimensions.clear()
                cells = [cell for cell in cells if cell["value"] is not None]
                length = sum(len(cell["value"]) for cell in cells if isinstance(cell["value"], str))
                self._source.cell_characters += length
                if length > MOST_ROW_CHARACTERS:
                    raise too_long(self._source.file, number)
                texts = {
                    cell["column"]: (ErrorCell if cell["data_type"] == "e" else _text)(cell["value"]) for cell in cells
                }
                part.progress(useful=any(map(str.strip, texts.values())))
                if texts:
                    yield number, [texts.get(column, "") for column in range(1, max(texts) + 1)]
        except _TooLargeError:
            raise DataError(
                f"{place(self._source.file, number + 1)}: the row is over the limit of {MOST_ROW_CHARACTERS:,} "
                "characters, or follows a flood of empty ones. Split it, or save the sheet as CSV."
            ) from None


def read_workbook(source: Source) -> Iterator[Row]:
    name = source.file.name
    try:
        book = _Book(source)
        filled, headed = [], []
        for title in book.sheets:
            if top := first_records(filled_records(source, book.records(title)), 50):
                filled.append(title)
                headed += [title] * any(known_names(cells) > 1 for _, cells in top)
        if len(chosen := headed or filled) > 1:
            titles = ", ".join(f'"{title}"' for title in chosen)
            raise DataError(f"{name} has rows on several sheets ({titles}). Save the one to use as a file of its own.")
        for title in chosen:
            if len(filled) > 1:
                source.note(f'only the sheet "{title}" is read, since no other has columns with known names.')
            yield from table_rows(source, book.records(title), ragged=True)
    except DataError:
        raise
    except _TooLargeError:
        raise DataError(f"{name} has styles or settings that are too large to read. Save the sheet as CSV.") from None
    except _DAMAGE:
        raise DataError(f"{name} is not a whole Excel workbook. Save it again as .xlsx, or as CSV.") from None
