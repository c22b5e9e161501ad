"""Tokenising files once, into a cache."""

import hashlib
import json
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from filelock import FileLock
from pydantic import BaseModel

from trainwright.backend.data.reading import BadRows, Reading
from trainwright.backend.data.rows import DataError, Row
from trainwright.backend.data.sources import Found, files_of
from trainwright.backend.data.tokenize.encoding import EncodedRow, Encoder, Rendered
from trainwright.backend.data.tokenize.tokens import SUMMARY_FILE, TokenRows, TokenSummary
from trainwright.backend.data.tokenize.writing import TokenWriter
from trainwright.backend.store.drafts import remove_folder
from trainwright.backend.store.files import Versioned, building, read_record, write_record
from trainwright.backend.store.records import DataFile
from trainwright.backend.store.seals import damaged_file, seal, sha256_of

OnProgress = Callable[[float], None]
"""Is told the share of the work that is done."""

_MASKING_VERSION = 4
"""Raised when the same inputs would be tokenised or masked differently, so that old cache entries are not reused."""
_TALLIES = "sources.json"
_SMALL_BYTES = 2 << 20
_BATCH_ROWS = 256
_BATCH_CHARACTERS = 1 << 18


def is_small(files: Sequence[Path]) -> bool:
    return sum(file.stat().st_size for file in files) <= _SMALL_BYTES


def fingerprint(file: Path) -> DataFile:
    try:
        return DataFile(path=str(file), sha256=sha256_of(file))
    except OSError as error:
        raise DataError(f"{file} cannot be read ({error.strerror}). Check the file.") from None


class Tally(BaseModel):
    """How much of one source was read."""

    rows_read: int = 0
    """Of a plain text, its lines."""
    rows: int = 0
    """As `max_rows` counts them: of a plain text, those that it is cut into."""
    partial: bool = False
    columns: dict[str, str] = {}


class _Tallies(Versioned):
    sources: list[Tally]


def tallies(rows: TokenRows) -> list[Tally]:
    return read_record(rows.folder / _TALLIES, _Tallies).sources


class SourceReading(Reading):
    """A file of a source, of which only so many rows are still wanted."""

    def __init__(self, file: Path, encoding: str | None, wanted: int | None) -> None:
        super().__init__(file, encoding)
        self._wanted = wanted

    def rows(self) -> Iterator[Row]:
        return islice(super().rows(), self._wanted if self.lines_read is None else None)


@dataclass
class _Work:
    """What lasts from one file of a split to the next."""

    writer: TokenWriter
    sizes: list[int]
    seconds: float
    """For each source, so that a glance shows them all."""
    deadline: float = math.inf
    tokens_before: int = 0
    asked: Found | None = None
    bad: BadRows = field(default_factory=BadRows)
    shapes: dict[str, None] = field(default_factory=dict)


@dataclass(frozen=True)
class Tokeniser:
    encoder: Encoder
    skip_bad_rows: bool
    cache: Path
    progress: OnProgress | None = None
    encoding: str | None = None

    def whole(self, sources: Sequence[Found]) -> tuple[TokenRows, list[DataFile]]:
        """From the cache, if the files' bytes and all settings are as they were. Also those bytes' hashes."""
        files = files_of(sources)
        times, records = [file.stat().st_mtime_ns for file in files], [*map(fingerprint, files)]

        def require_unchanged() -> None:
            for file, written, record in zip(files, times, records, strict=True):
                if fingerprint(file) != record or file.stat().st_mtime_ns != written:
                    raise DataError(f"{file} changed while it was read. Try again once it is complete, or use a copy.")

        return self._cached(sources, [record.sha256 for record in records], math.inf, require_unchanged), records

    def glance(self, sources: Sequence[Found], spent: float = 0) -> TokenRows:
        """As many rows as a moment allows. Hashing a large file would take longer, so its size and time stand in."""
        files = files_of(sources)
        stamps = [(str(file), file.stat().st_size, file.stat().st_ctime_ns) for file in files]
        # Small data gets longer, since it may well be read to its end, and then needs no counting.
        # The seconds that the caller has `spent` already come out of that.
        return self._cached(sources, stamps, max(0.4, 1.5 - spent) if is_small(files) else 0.2, lambda: None)

    def _cached(
        self, sources: Sequence[Found], identity: object, seconds: float, after_reading: Callable[[], None]
    ) -> TokenRows:
        settings = [_MASKING_VERSION, self.encoder.fingerprint, self.skip_bad_rows, self.encoding]
        asked = [
            [[file.name for file in each.files], each.columns, each.item.columns is None, each.item.max_rows]
            for each in sources
        ]
        key = json.dumps([settings, asked, identity])
        folder = self.cache / "tokens" / hashlib.sha256(key.encode()).hexdigest()[:32]
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if folder.exists() and damaged_file(folder):
                remove_folder(folder)  # Never mended in place, since runs hold links to its files.
            if not folder.exists():
                with building(folder) as draft:
                    with TokenWriter(draft, files_of(sources)) as writer:
                        read = self._read(sources, writer, seconds)
                    after_reading()
                    write_record(draft / SUMMARY_FILE, writer.summary, durable=False)
                    write_record(draft / _TALLIES, _Tallies(sources=read), durable=False)
                    seal(draft)
            return TokenRows.open(folder)

    def _read(self, sources: Sequence[Found], writer: TokenWriter, seconds: float) -> list[Tally]:
        summary, sizes = writer.summary, [file.stat().st_size for file in files_of(sources)]
        work = _Work(writer, sizes, seconds / len(sources))
        self.encoder.special_met.clear()
        read, first = [], 0
        for source in sources:
            read.append(tally := Tally())
            work.deadline, work.tokens_before = math.inf, writer.tokens
            for number, file in enumerate(source.files, first):
                if not (tally.partial or tally.rows == source.item.max_rows):
                    with source.advised():
                        self._read_file(source, file, number, tally, work)
            first += len(source.files)
        summary.rows_read, summary.partial = sum(each.rows_read for each in read), any(each.partial for each in read)
        bad = work.bad
        if bad.count and not (self.skip_bad_rows and writer.tokens):
            raise bad.as_error(skippable=bad.count < summary.rows_read)
        if not writer.tokens:
            raise DataError(f"no row has a token to learn: {self._why_nothing(summary)}.")
        summary.shape, summary.rows_skipped, summary.skipped = ", ".join(work.shapes), bad.count, bad.first
        summary.special_tokens = dict(self.encoder.special_met.most_common(3))
        return read

    def _read_file(self, source: Found, file: Path, number: int, tally: Tally, work: _Work) -> None:
        encoder, writer, bad, summary = self.encoder, work.writer, work.bad, work.writer.summary
        most, examined = source.item.max_rows, 0
        with SourceReading(file, self.encoding, most and most - tally.rows) as reading:
            layout = reading.layout(encoder.task, source.columns)
            # The first file's question is the caller's to ask, who may want to show the rows beside it.
            if layout.question and not (number == 0 or work.asked is source):
                raise DataError(f"{file.name}: {layout.question}", *layout.question.fix)
            work.asked = source if layout.question else work.asked
            is_text = reading.lines_read is not None

            def add(rows: Iterable[EncodedRow]) -> None:
                if is_text:
                    rows = list(rows)[: most and most - tally.rows]
                    tally.rows += len(rows)
                writer.add(number, rows)

            work.deadline = min(work.deadline, time.monotonic() + work.seconds)
            for batch in _batches(reading.examples(layout, encoder.render, bad)):
                has_seen_some = writer.tokens > work.tokens_before or bad.count > (0 if writer.tokens else _BATCH_ROWS)
                tally.partial = has_seen_some and time.monotonic() > work.deadline
                if tally.partial:
                    break
                # Past a bad row that will not be skipped, only the other bad rows are of interest.
                add(encoder.encode(batch if self.skip_bad_rows or not bad.count else ()))
                examined = reading.rows_read
                if self.progress:
                    done = sum(work.sizes[:number]) + work.sizes[number] * reading.share_read(reading.rows_read)
                    self.progress(done / sum(work.sizes))
                if tally.rows == most:
                    break
            add(encoder.finish())
        work.shapes[layout.name] = None
        tally.rows_read += examined
        tally.rows += 0 if is_text else examined
        tally.columns = layout.columns | tally.columns
        summary.long_text |= is_text
        summary.notes += reading.notes
        summary.left_out += map(source.fitted, reading.left_out)
        summary.columns = layout.columns | summary.columns
        summary.unused_fields = list(dict.fromkeys([*summary.unused_fields, *layout.unused]))

    def _why_nothing(self, summary: TokenSummary) -> str:
        if not summary.rows_cut:
            return "each text or reply is empty, or the chat template leaves it out. Check the rows and the template"
        return (
            f"{summary.rows_cut:,} of {summary.rows_dropped:,} are cut at {self.encoder.max_length:,} tokens before "
            "the reply begins. Raise data.max_length"
        )


def _batches(items: Iterable[tuple[Row, Rendered | None]]) -> Iterable[list[tuple[Row, Rendered]]]:
    batch: list[tuple[Row, Rendered]] = []
    rows = characters = 0
    for row, item in items:
        rows += 1
        if item:
            batch.append((row, item))
            characters += (
                len(item.example) if isinstance(item.example, list) else sum(len(text) for text, _ in item.texts)
            )
        if rows == _BATCH_ROWS or characters >= _BATCH_CHARACTERS:
            yield batch
            batch, rows, characters = [], 0, 0
    if rows:
        yield batch
