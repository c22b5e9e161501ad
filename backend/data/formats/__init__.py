"""From a file to its rows, with one module for each family of formats."""

import time
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

from trainwright.backend.data.formats.columnar import read_arrow, read_parquet
from trainwright.backend.data.formats.delimited import is_tabbed, read_delimited
from trainwright.backend.data.formats.json_rows import is_json_lines, read_json
from trainwright.backend.data.formats.long_text import read_long_text
from trainwright.backend.data.formats.table import SAMPLE_ROWS
from trainwright.backend.data.formats.workbook import read_workbook
from trainwright.backend.data.rows import DataError, Row, Source, kind_of
from trainwright.backend.text import TextError

Reader = Callable[[Source], Iterator[Row]]

_BY_SUFFIX: dict[str, Reader] = {
    ".jsonl": read_json,
    ".json": read_json,
    ".ndjson": read_json,
    ".csv": read_delimited,
    ".tsv": read_delimited,
    ".parquet": read_parquet,
    ".arrow": read_arrow,
    ".xlsx": read_workbook,
    ".txt": read_long_text,
    ".md": read_long_text,
    ".markdown": read_long_text,
}
_BY_MAGIC: dict[bytes, Reader] = {b"PAR1": read_parquet, b"PK\x03\x04": read_workbook}
_OTHER_ARCHIVES = (".zip", ".ods", ".docx", ".numbers")
_POINTER = b"version https://git-lfs"
_ENOUGH_ROWS = 5000
_ENOUGH_BYTES = 4 << 20
SUFFIXES = tuple(_BY_SUFFIX)
ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")


def _reader(source: Source) -> Reader:
    """The content overrules the suffix, which so often lies."""
    kind, head = kind_of(source.file), source.binary().read(len(_POINTER))
    if head == _POINTER:
        raise DataError(f"{source.file.name} is a Git LFS pointer, not the data itself. Run `git lfs pull` beside it.")
    if head[:4] in _BY_MAGIC and kind not in _OTHER_ARCHIVES:
        return _BY_MAGIC[head[:4]]
    if source.file.name.lower().endswith(ARCHIVE_SUFFIXES):
        raise DataError(f"{source.file.name} is an archive, which a pattern does not open. List it by its name.")
    if kind not in _BY_SUFFIX:
        raise DataError(
            f"{source.file.name} is not of a kind that can be read. Save it as one of {', '.join(SUFFIXES)}."
        )
    if kind in (".txt", ".csv", ".tsv") and is_json_lines(source):
        return read_json
    return read_delimited if kind == ".txt" and is_tabbed(source) else _BY_SUFFIX[kind]


def read_rows(source: Source) -> Iterator[Row]:
    """A fault that leaves the rest of the file unreadable is raised; any other comes as a row."""
    name = source.file.name
    try:
        yield from _reader(source)(source)
    except TextError as error:
        if source.encoding:
            raise DataError(f"{name}, {error}. Change or remove data.encoding.", "data.encoding=null") from None
        raise DataError(f"{name}, {error}. Save the file as UTF-8, or name its encoding in data.encoding.") from None
    except (EOFError, zlib.error):
        raise DataError(f"{name} is a gzip file that is cut short or damaged. Copy it again.") from None
    except OSError as error:
        raise DataError(f"{source.file} cannot be read ({error.strerror or error}). Check the file.") from None


def count_rows(file: Path, seconds: float, encoding: str | None = None) -> tuple[int, bool]:
    """And whether that is exact. If time runs out, the count so far is scaled by the bytes still unread."""
    deadline, count = time.monotonic() + seconds, 0
    with Source(file, encoding) as source:
        for count, _ in enumerate(read_rows(source), 1):
            if source.stated_rows is not None:
                return source.stated_rows, True
            # Readers run ahead of the rows that they have given, so an estimate from too few would be far too low.
            enough = count > _ENOUGH_ROWS or (count > SAMPLE_ROWS and source.bytes_read > _ENOUGH_BYTES)
            if time.monotonic() > deadline and enough:
                return round((source.lines_read or count) / source.share_read(count)), False
        return source.lines_read or count, True
