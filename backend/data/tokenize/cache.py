"""Tokenising files once, into a cache."""

import hashlib
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from trainwright.backend.data.rows import DataError
from trainwright.backend.data.sources import Found, files_of
from trainwright.backend.data.tokenize.encoding import Encoder
from trainwright.backend.data.tokenize.ingestion import Ingestion, OnProgress, SourceCount
from trainwright.backend.data.tokenize.tokens import SUMMARY_FILE, TokenRows
from trainwright.backend.data.tokenize.writing import TokenWriter
from trainwright.backend.store.drafts import remove_folder
from trainwright.backend.store.files import Versioned, building, read_record, write_record
from trainwright.backend.store.records import DataFile
from trainwright.backend.store.seals import damaged_file, seal, sha256_of

_MASKING_VERSION = 4
"""Raised when the same inputs would be tokenised or masked differently, so that old cache entries are not reused."""
_COUNTS_FILE = "sources.json"
_SMALL_BYTES = 2 << 20


def is_small(files: Sequence[Path]) -> bool:
    return sum(file.stat().st_size for file in files) <= _SMALL_BYTES


def fingerprint(file: Path) -> DataFile:
    try:
        return DataFile(path=str(file), sha256=sha256_of(file))
    except OSError as error:
        raise DataError(f"{file} cannot be read ({error.strerror}). Check the file.") from None


class _Counts(Versioned):
    sources: list[SourceCount]


def source_counts(rows: TokenRows) -> list[SourceCount]:
    return read_record(rows.folder / _COUNTS_FILE, _Counts).sources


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
                        read = Ingestion(
                            sources, self.encoder, writer, self.skip_bad_rows, self.encoding, self.progress
                        ).run(seconds)
                    after_reading()
                    write_record(draft / SUMMARY_FILE, writer.summary, durable=False)
                    write_record(draft / _COUNTS_FILE, _Counts(sources=read), durable=False)
                    seal(draft)
            return TokenRows.open(folder)
