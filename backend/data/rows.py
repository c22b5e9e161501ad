"""Rows, and the open file that they come from. Every row knows its place, so that a fault can be named by it."""

import gzip
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, cast

from trainwright.backend.errors import InputError, Problem
from trainwright.backend.text import TextStream, is_encoding

MOST_ROW_CHARACTERS = 8_000_000
MOST_NESTING = 100
MOST_COLUMNS = 16_384
"""As many as Excel has."""
MOST_BLANK_CHARACTERS = 1_100_000
"""A little more than the rows of a sheet, all of which Excel may write out."""

MOST_EXPANSION = 200
HARMLESS_BYTES = 1 << 27
"""What a compressed file may unpack to: so many times its size, or so many bytes."""

_BLOCK_CHARACTERS = 2048
_GZIP = b"\x1f\x8b"


class DataError(ValueError):
    """Data that cannot be used. Each line of the message gives a cause and its next step."""

    def __init__(self, message: str, *fix: str) -> None:
        super().__init__(message)
        self.fix = fix


class UnfitDataError(DataError):
    """A row shows that the data does not suit the model or the task. It is no bad row, and is never skipped."""


@contextmanager
def blamed_on(key: str) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        *lines, last = str(error).split("\n")
        raise InputError(*(Problem(key, line) for line in lines), Problem(key, last, error.fix)) from None


@dataclass(frozen=True, slots=True)
class Row:
    line: int
    value: Any
    continues: bool = False
    """A later block of the same long text."""
    fault: str | None = None
    """Why the row could not be parsed. Reading goes on, so that all bad rows are reported together."""
    in_long_text: bool = False
    """Whether the lines of its text are those of the file."""


def kind_of(file: Path) -> str:
    """The suffix that names its format, under any `.gz`."""
    return Path(file.name.lower().removesuffix(".gz")).suffix


def place(file: Path, line: int) -> str:
    return f"{file.name}, {'row' if kind_of(file) in ('.parquet', '.arrow', '.xlsx') else 'line'} {line}"


def too_long(file: Path, line: int) -> DataError:
    return DataError(
        f"{place(file, line)}: the row is over the limit of {MOST_ROW_CHARACTERS:,} characters. Split it, or look "
        "for a quote or a line ending that is missing."
    )


def too_wide(file: Path, line: int) -> DataError:
    return DataError(
        f"{place(file, line)}: the row is over the limit of {MOST_COLUMNS:,} columns. Remove the columns that are "
        "not needed, or look for line endings that are missing."
    )


def too_blank(file: Path, line: int) -> DataError:
    return DataError(f"{place(file, line)}: the file is almost all blank up to here. Remove its blank lines.")


class DataText(TextStream):
    """Stops at a flood of blank space, of which a small gzip file can hold gigabytes."""

    def __init__(self, file: Path, raw: IO[bytes], encoding: str | None) -> None:
        super().__init__(raw, encoding)
        self._file, self._blank = file, 0

    def read(self, most: int = -1) -> str:
        text = super().read(most)
        if text.isspace() or text.count("\n") + text.count(" ") > 0.99 * len(text):
            self._blank += len(text)
            if self._blank > max(MOST_BLANK_CHARACTERS, 0.9 * self.characters_read):
                raise too_blank(self._file, self.line)
        return text

    def lines(self) -> Iterator[str]:
        """Without their endings."""
        rest = ""
        while True:
            line = self.line
            if not (block := self.read(max(_BLOCK_CHARACTERS, min(len(rest), MOST_ROW_CHARACTERS // 8)))):
                break
            self.refuse_if_mixed()  # Files of lines are the ones that get joined or appended to.
            *whole, rest = (rest + block).split("\n")
            if len(whole[0] if whole else rest) > MOST_ROW_CHARACTERS:
                raise too_long(self._file, line)
            yield from whole
        if rest:
            yield rest


class Source(ExitStack):
    """A file that is being read, and what its reader has noticed."""

    def __init__(self, file: Path, encoding: str | None = None) -> None:
        super().__init__()
        self.file, self.encoding = file, encoding
        self.stated_rows: int | None = None
        """For a format that states their number."""
        self.lines_read: int | None = None
        """For one long text, which has lines in place of rows."""
        self.headerless = False
        self.share_of_part: Callable[[], float] | None = None
        """For rows that lie in one part of an archive, how much of that part has been read."""
        self.cell_characters = 0
        """For a workbook, the length of the texts read so far."""
        self._notes: dict[str, None] = {}
        self._raw: IO[bytes] | None = None
        self._stream: DataText | None = None

    def note(self, text: str) -> None:
        """Something that was decided for the user, who should know of it."""
        self._notes[text] = None

    @property
    def notes(self) -> list[str]:
        return [f"{self.file.name}: {note}" for note in (*self._encoding_note(), *self._notes)]

    def _encoding_note(self) -> list[str]:
        if not (self._stream and self._stream.examples):
            return []
        passages = " and ".join(f'line {line} has "{passage}"' for line, passage in self._stream.examples.items())
        shown = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in passages)
        advice = f"If that is wrong, {'change or remove' if self.encoding else 'set'} data.encoding."
        if self._stream.utf8_line:
            advice += f" Line {self._stream.utf8_line} looks like UTF-8, which this garbles."
        return [f"read as {self._stream.encoding}, in which {shown}. {advice}"]

    def binary(self) -> IO[bytes]:
        """From the start, each time."""
        self._raw = raw = self.enter_context(self.file.open("rb"))
        compressed = raw.read(2) == _GZIP
        raw.seek(0)
        return self.enter_context(cast(IO[bytes], gzip.GzipFile(fileobj=raw))) if compressed else raw

    def seekable(self) -> IO[bytes]:
        """For a format that is read from its end, which inside gzip would mean unpacking it again at each seek."""
        content = self.binary()
        if content is self._raw:
            return content
        unpacked = self.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        while block := content.read(1 << 20):
            unpacked.write(block)
            if unpacked.tell() > max(HARMLESS_BYTES, MOST_EXPANSION * self.bytes_read):
                raise DataError(
                    f"{self.file.name} unpacks to over {MOST_EXPANSION} times its size. Check it, and unpack it first."
                )
        unpacked.seek(0)
        return unpacked

    def text(self) -> DataText:
        """From the start, each time."""
        if self.encoding and not is_encoding(self.encoding):
            message = f"data.encoding is {self.encoding!r:.40}, which names no encoding. Use one such as cp1250."
            raise DataError(message, "data.encoding=null")
        self._stream = DataText(self.file, self.binary(), self.encoding)
        return self._stream

    @property
    def bytes_read(self) -> int:
        return self._raw.tell() if self._raw and not self._raw.closed else 0

    @property
    def unpacked_read(self) -> int:
        """About how much has come out of the file, which for one that is compressed is more than `bytes_read`."""
        return max(self.bytes_read, self._stream.characters_read if self._stream else self.cell_characters)

    def share_read(self, rows: int) -> float:
        if self.stated_rows:
            return min(1.0, rows / self.stated_rows)
        if self.share_of_part:
            return self.share_of_part()
        return self.bytes_read / max(1, self.file.stat().st_size)
