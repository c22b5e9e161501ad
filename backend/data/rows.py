"""From paths to rows. Every row knows its place, so that a fault can be named by file and line."""

import csv
import glob
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from trainwright.backend.text import decode, encoding_of

_TEXT_BLOCK_CHARACTERS = 1 << 20
_SPACE = re.compile(r"\s*")


class DataError(ValueError):
    """Data that cannot be used. The message gives the cause and the next step."""


@dataclass(frozen=True)
class Row:
    file: Path
    line: int
    value: Any
    continues: bool = False
    """A later block of the same long text."""
    fault: str | None = None
    """Why the row could not be parsed. Reading goes on, so that all bad rows are reported together."""

    @property
    def place(self) -> str:
        return place(self.file, self.line)


def place(file: Path, line: int) -> str:
    return f"{file.name}, {'row' if file.suffix.lower() == '.parquet' else 'line'} {line}"


def find_files(patterns: Sequence[str]) -> list[Path]:
    files = []
    for pattern in patterns:
        path = Path(pattern)
        try:
            if path.is_dir():
                found = [
                    file
                    for file in path.rglob("*")
                    if file.suffix.lower() in _READERS and "/." not in f"/{file.relative_to(path)}"
                ]
            else:
                found = [path] if path.exists() else [*map(Path, glob.glob(pattern, recursive=True))]  # noqa: PTH207
        except (OSError, ValueError) as error:
            raise DataError(f"{pattern:.200} cannot be read ({error}). Check the path.") from None
        found = sorted(file for file in found if file.is_file())
        if not found:
            cause = "holds no data files" if path.is_dir() else "does not exist"
            raise DataError(
                f"{pattern} {cause}. Give a path on this machine; in a config file it is relative to that file."
            )
        files += found
    for file in files:
        if file.suffix.lower() not in _READERS:
            raise DataError(f"{file.name} is not of a kind that can be read. Save it as one of {', '.join(SUFFIXES)}.")
    return files


def read_rows(file: Path) -> Iterator[Row]:
    try:
        yield from _READERS[file.suffix.lower()](file)
    except OSError as error:
        raise DataError(f"{file} cannot be read ({error.strerror or error}). Check the file.") from None
    except UnicodeDecodeError:
        try:
            decode(file.read_bytes())
        except ValueError as error:
            raise DataError(f"{file.name}, {error}. Save the file as UTF-8.") from None
        raise
    except RecursionError:
        raise DataError(f"{file.name} is nested too deeply to be training data. Check the file.") from None


def _open_text(file: Path, newline: str | None = None) -> TextIO:
    with file.open("rb") as raw:
        return file.open(encoding=encoding_of(raw.read(4)), newline=newline)


def _read_text(file: Path) -> Iterator[Row]:
    line = 1
    with _open_text(file) as text:
        while block := text.read(_TEXT_BLOCK_CHARACTERS) + text.readline():
            yield Row(file, line, {"text": block}, continues=line > 1)
            line += block.count("\n")


def _read_json(file: Path) -> Iterator[Row]:
    """The content decides between JSON Lines and a JSON document, since the suffix so often lies."""
    with _open_text(file) as text:
        head = [line.strip() for line in text.readlines(1 << 16) if line.strip()][:2]
        text.seek(0)
        if head and (head[0].startswith("[") or not any(line[0] + line[-1] == "{}" and _parses(line) for line in head)):
            yield from _read_json_document(file, text.read())
            return
        for number, line in enumerate(text, 1):
            if not line.strip():
                continue
            try:
                yield Row(file, number, json.loads(line))
            except json.JSONDecodeError as error:
                yield Row(file, number, None, fault=_invalid(error))


def _parses(text: str) -> bool:
    try:
        json.loads(text)
    except ValueError:
        return False
    return True


def _read_json_document(file: Path, text: str) -> Iterator[Row]:
    """An array, or objects one after another, taken an item at a time to learn the line that each begins on."""

    def skip(position: int) -> int:
        match = _SPACE.match(text, position)
        return match.end() if match else position

    decoder = json.JSONDecoder()
    position = skip(0)
    in_array = text.startswith("[", position)
    position = skip(position + in_array)
    line, counted = 1, 0
    try:
        while not text.startswith("]", position) if in_array else position < len(text):
            line, counted = line + text.count("\n", counted, position), position
            value, position = decoder.raw_decode(text, position)
            yield Row(file, line, value)
            position = skip(position)
            if in_array and text.startswith(",", position):
                position = skip(position + 1)
            elif in_array and not text.startswith("]", position):
                raise json.JSONDecodeError("Expecting ',' or ']'", text, position)
        if in_array and skip(position + 1) < len(text):
            raise json.JSONDecodeError("Text after the end of the array", text, skip(position + 1))
    except json.JSONDecodeError as error:
        yield Row(file, error.lineno, None, fault=_invalid(error))


def _invalid(error: json.JSONDecodeError) -> str:
    return f"this is not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno}). Mend or remove the row."


def _read_csv(file: Path) -> Iterator[Row]:
    """The first row names the columns, in any case."""
    csv.field_size_limit(1 << 28)
    with _open_text(file, newline="") as text:
        reader = csv.reader(text, strict=True)
        header: list[str] = []
        end = 0
        try:
            for cells in reader:
                line, end = end + 1, reader.line_num
                if not any(cell.strip() for cell in cells):
                    continue
                if not header:
                    header = [cell.strip().lower() for cell in cells]
                    if repeated := [name for name in header if name and header.count(name) > 1]:
                        raise DataError(f'{file.name} has two columns named "{repeated[0]}". Rename one.')
                elif len(cells) == len(header):
                    yield Row(file, line, dict(zip(header, cells, strict=True)))
                else:
                    fault = f"it has {len(cells)} cells, but the header has {len(header)}. Quote any cell with a comma."
                    yield Row(file, line, None, fault=fault)
        except csv.Error as error:
            yield Row(file, end + 1, None, fault=f"its quotes do not pair up ({error}). Mend the row.")


def _read_parquet(file: Path) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(file).iter_batches(batch_size=256)
        for number, value in enumerate((value for batch in batches for value in batch.to_pylist()), 1):
            yield Row(file, number, value)
    except pyarrow.ArrowException as error:
        raise DataError(f"{file.name} is not a whole Parquet file ({error}). Copy or export it again.") from None


_READERS: dict[str, Callable[[Path], Iterator[Row]]] = {
    ".jsonl": _read_json,
    ".json": _read_json,
    ".csv": _read_csv,
    ".parquet": _read_parquet,
    ".txt": _read_text,
}
SUFFIXES = tuple(_READERS)
