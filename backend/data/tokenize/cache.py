"""Tokenising files once, into a cache."""

import hashlib
import json
import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from trainwright.backend.data.reading import BadRows, Reading
from trainwright.backend.data.rows import DataError, Row
from trainwright.backend.data.tokenize.encoding import Encoder, Rendered
from trainwright.backend.data.tokenize.tokens import SUMMARY_FILE, TokenRows, TokenSummary
from trainwright.backend.data.tokenize.writing import TokenWriter
from trainwright.backend.store.files import building, sync, write_record
from trainwright.backend.store.records import DataFile

OnProgress = Callable[[float], None]
"""Is told the share of the work that is done."""

_MASKING_VERSION = 3
"""Raised when the same inputs would be tokenised or masked differently, so that old cache entries are not reused."""
_SMALL_BYTES = 2 << 20
_BATCH_ROWS = 256
_BATCH_CHARACTERS = 1 << 18


def is_small(files: Sequence[Path]) -> bool:
    return sum(file.stat().st_size for file in files) <= _SMALL_BYTES


def fingerprint(file: Path) -> DataFile:
    try:
        with file.open("rb") as content:
            return DataFile(path=str(file), sha256=hashlib.file_digest(content, "sha256").hexdigest())
    except OSError as error:
        raise DataError(f"{file} cannot be read ({error.strerror}). Check the file.") from None


@dataclass(frozen=True)
class Tokeniser:
    encoder: Encoder
    columns: Mapping[str, str]
    skip_bad_rows: bool
    cache: Path
    progress: OnProgress | None = None
    encoding: str | None = None

    def whole(self, files: Sequence[DataFile]) -> TokenRows:
        """From the cache, if the files' bytes and all settings are as they were."""
        return self._cached([Path(file.path) for file in files], [file.sha256 for file in files], math.inf)

    def glance(self, files: Sequence[Path], spent: float = 0) -> TokenRows:
        """As many rows as a moment allows. Hashing a large file would take longer, so its size and time stand in."""
        stamps = [(str(file), file.stat().st_size, file.stat().st_ctime_ns) for file in files]
        # Small data gets longer, since it may well be read to its end, and then needs no counting.
        # The seconds that the caller has `spent` already come out of that.
        return self._cached(files, stamps, max(0.4, 1.5 - spent) if is_small(files) else 0.2)

    def _cached(self, files: Sequence[Path], identity: object, seconds: float) -> TokenRows:
        settings = [_MASKING_VERSION, self.encoder.fingerprint, self.columns, self.skip_bad_rows, self.encoding]
        key = json.dumps([settings, [file.name for file in files], identity])
        folder = self.cache / "tokens" / hashlib.sha256(key.encode()).hexdigest()[:32]
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not folder.exists():
                with building(folder) as draft:
                    with TokenWriter(draft, files) as writer:
                        self._read(files, writer, seconds)
                    write_record(draft / SUMMARY_FILE, writer.summary)
                    for file in draft.iterdir():
                        sync(file)
        return TokenRows.open(folder)

    def _read(self, files: Sequence[Path], writer: TokenWriter, seconds: float) -> None:
        encoder, summary, bad = self.encoder, writer.summary, BadRows()
        encoder.special_met.clear()
        sizes, deadline = [file.stat().st_size for file in files], math.inf
        shapes: dict[str, None] = {}
        asked = False
        for number, file in enumerate(files):
            with Reading(file, self.encoding) as reading:
                layout = reading.layout(encoder.task, self.columns)
                # The first file's question is the caller's to ask, who may want to show the rows beside it.
                if layout.question and not (asked := asked or not number):
                    raise DataError(f"{file.name}: {layout.question}", *layout.question.fix)
                deadline, examined = min(deadline, time.monotonic() + seconds), 0
                for batch in _batches(reading.examples(layout, encoder.render, bad)):
                    summary.partial = bool(writer.tokens or bad.count > _BATCH_ROWS) and time.monotonic() > deadline
                    if summary.partial:
                        break
                    # Past a bad row that will not be skipped, only the other bad rows are of interest.
                    writer.add(number, encoder.encode(batch if self.skip_bad_rows or not bad.count else ()))
                    examined = reading.rows_read
                    if self.progress:
                        done = sum(sizes[:number]) + sizes[number] * reading.share_read(reading.rows_read)
                        self.progress(done / sum(sizes))
                writer.add(number, encoder.finish())
            shapes[layout.name] = None
            summary.rows_read += examined
            summary.long_text |= reading.lines_read is not None
            summary.notes += reading.notes
            summary.left_out += reading.left_out
            summary.columns = layout.columns | summary.columns
            summary.unused_fields = list(dict.fromkeys([*summary.unused_fields, *layout.unused]))
            if summary.partial:
                break
        if bad.count and not (self.skip_bad_rows and writer.tokens):
            raise bad.as_error(skippable=bad.count < summary.rows_read)
        if not writer.tokens:
            raise DataError(f"no row has a token to learn: {self._why_nothing(summary)}.")
        summary.shape, summary.rows_skipped, summary.skipped = ", ".join(shapes), bad.count, bad.first
        summary.special_tokens = dict(encoder.special_met.most_common(3))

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
    if batch:
        yield batch
