"""One pass over the sources of a split: each row is read, encoded and written, and what became of it is counted."""

import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path

from pydantic import BaseModel

from trainwright.backend.config.tasks import VARIANTS
from trainwright.backend.data.image_files import ImageFiles
from trainwright.backend.data.reading import BadRows, Reading
from trainwright.backend.data.rows import DataError, Row
from trainwright.backend.data.sources import Found, files_of
from trainwright.backend.data.tokenize.encoding import EncodedRow, Encoder, Rendered
from trainwright.backend.data.tokenize.tokens import TokenSummary
from trainwright.backend.data.tokenize.writing import TokenWriter
from trainwright.backend.units import counted

OnProgress = Callable[[float], None]
"""Is told the share of the work that is done."""

FEWER_IMAGE_TOKENS = (
    "Raise data.max_length, or give images fewer tokens with data.max_image_pixels or model.processor_kwargs"
)

_BATCH_ROWS = 256
_BATCH_CHARACTERS = 1 << 18
_IMAGE_BATCH_ROWS = 8
"""A row with an image takes far longer to read than its text suggests, and far more memory."""


class SourceCount(BaseModel):
    """How much of one source was read."""

    rows_read: int = 0
    """Of a plain text, its lines."""
    rows: int = 0
    """As `max_rows` counts them: of a plain text, those that it is cut into."""
    partial: bool = False
    columns: dict[str, str] = {}


class SourceReading(Reading):
    """A file of a source, of which only so many rows are still wanted."""

    def __init__(self, file: Path, encoding: str | None, wanted: int | None) -> None:
        super().__init__(file, encoding)
        self._wanted = wanted

    def rows(self) -> Iterator[Row]:
        return islice(super().rows(), self._wanted if self.lines_read is None else None)


class Ingestion:
    def __init__(
        self,
        sources: Sequence[Found],
        encoder: Encoder,
        writer: TokenWriter,
        skip_bad_rows: bool,
        encoding: str | None,
        progress: OnProgress | None,
    ) -> None:
        self._sources, self._encoder, self._writer = sources, encoder, writer
        self._skip_bad_rows, self._encoding, self._progress = skip_bad_rows, encoding, progress
        self._sizes = [file.stat().st_size for file in files_of(sources)]
        self._deadline, self._tokens_before = math.inf, 0
        self._asked: Found | None = None
        self._bad = BadRows()
        self._shapes: dict[str, None] = {}
        self.image_files: dict[int, ImageFiles] = {}
        """By the number of the data file."""

    def run(self, seconds: float) -> list[SourceCount]:
        """The sources share the seconds, so that a glance shows them all."""
        writer, summary, bad = self._writer, self._writer.summary, self._bad
        self._encoder.special_met.clear()
        read, first = [], 0
        for source in self._sources:
            read.append(count := SourceCount())
            self._deadline, self._tokens_before = math.inf, writer.tokens
            for number, file in enumerate(source.files, first):
                if not (count.partial or count.rows == source.item.max_rows):
                    with source.advised():
                        self._read_file(source, file, number, count, seconds / len(self._sources))
            self._note_unnamed_images(source, first, count)
            first += len(source.files)
        summary.rows_read, summary.partial = sum(each.rows_read for each in read), any(each.partial for each in read)
        if bad.count and not (self._skip_bad_rows and writer.tokens):
            raise bad.as_error(skippable=bad.count < summary.rows_read)
        if not writer.tokens:
            raise DataError(f"no row has a token to learn: {self._why_nothing(summary)}.")
        summary.shape, summary.rows_skipped, summary.skipped = ", ".join(self._shapes), bad.count, bad.first
        summary.special_tokens = dict(self._encoder.special_met.most_common(3))
        return read

    def _note_unnamed_images(self, source: Found, first: int, count: SourceCount) -> None:
        if count.partial or source.item.max_rows or not source.images_beside:
            return
        readers = [self.image_files[number] for number in range(first, first + len(source.files))]
        named = {reader.real_path(path) for reader in readers for path, found in reader.hashes.items() if found}
        if unnamed := [file for file in source.images_beside if os.path.realpath(file) not in named]:
            self._writer.summary.notes.append(
                f"{Path(source.item.path).name} holds {counted(len(unnamed), 'image')} that no row uses, such as "
                f"{unnamed[0].name}. To train on an image, give its path in a row."
            )

    def _read_file(self, source: Found, file: Path, number: int, count: SourceCount, seconds: float) -> None:
        encoder, writer, bad, summary = self._encoder, self._writer, self._bad, self._writer.summary
        most, examined, met_images = source.item.max_rows, 0, False
        render = partial(encoder.render, files=self.image_files.setdefault(number, source.images_of(file)))
        with SourceReading(file, self._encoding, most and most - count.rows) as reading:
            layout = reading.layout(encoder.task, source.columns)
            # The first file's question is the caller's to ask, who may want to show the rows beside it.
            if layout.question and not (number == 0 or self._asked is source):
                raise DataError(f"{file.name}: {layout.question}", *layout.question.fix)
            self._asked = source if layout.question else self._asked
            is_text = reading.lines_read is not None

            def add(rows: Iterable[EncodedRow]) -> None:
                if is_text:
                    rows = list(rows)[: most and most - count.rows]
                    count.rows += len(rows)
                writer.add(number, rows)

            self._deadline = min(self._deadline, time.monotonic() + seconds)
            for batch in _batches(reading.examples(layout, render, bad)):
                has_seen_some = writer.tokens > self._tokens_before or bad.count > (0 if writer.tokens else _BATCH_ROWS)
                if not met_images and (met_images := any(item.expanded for _, item in batch)):
                    self._deadline = time.monotonic() + seconds  # They may have waited for a processor to start.
                count.partial = has_seen_some and time.monotonic() > self._deadline
                if count.partial:
                    break
                # Past a bad row that will not be skipped, only the other bad rows are of interest.
                add(encoder.encode(batch if self._skip_bad_rows or not bad.count else ()))
                examined = reading.rows_read
                if self._progress:
                    done = sum(self._sizes[:number]) + self._sizes[number] * reading.share_read(reading.rows_read)
                    self._progress(done / sum(self._sizes))
                if count.rows == most:
                    break
            add(encoder.finish())
        self._shapes[layout.name] = None
        count.rows_read += examined
        count.rows += 0 if is_text else examined
        count.columns = layout.columns | count.columns
        summary.long_text |= is_text
        summary.notes += reading.notes
        summary.left_out += map(source.fitted, reading.left_out)
        summary.for_rewards = list(dict.fromkeys([*summary.for_rewards, *reading.for_rewards]))
        summary.columns = layout.columns | summary.columns
        summary.unused_fields = list(dict.fromkeys([*summary.unused_fields, *layout.unused]))

    def _why_nothing(self, summary: TokenSummary) -> str:
        if summary.rows_with_cut_images:
            return (
                f"{summary.rows_with_cut_images:,} of {summary.rows_dropped:,} would lose an image to the cut, and the "
                f"longest of those has {summary.longest_with_cut_image:,} tokens. {FEWER_IMAGE_TOKENS}"
            )
        if summary.rows_cut and VARIANTS[self._encoder.task].samples:
            return f"each prompt has over {self._encoder.max_length:,} tokens, and none is cut. Raise data.max_length"
        if not summary.rows_cut:
            return "each text or reply is empty, or the chat template leaves it out. Check the rows and the template"
        return (
            f"{summary.rows_cut:,} of {summary.rows_dropped:,} are cut at {self._encoder.max_length:,} tokens before "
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
            characters += bool(item.expanded) * _BATCH_CHARACTERS // _IMAGE_BATCH_ROWS
        if rows == _BATCH_ROWS or characters >= _BATCH_CHARACTERS:
            yield batch
            batch, rows, characters = [], 0, 0
    if rows:
        yield batch
