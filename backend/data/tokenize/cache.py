"""Tokenising files once, into a cache."""

import hashlib
import json
import math
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from trainwright.backend.data.image_files import ImageFiles
from trainwright.backend.data.rows import DataError
from trainwright.backend.data.sources import Found, files_of
from trainwright.backend.data.tokenize.encoding import Encoder
from trainwright.backend.data.tokenize.ingestion import Ingestion, OnProgress, SourceCount
from trainwright.backend.data.tokenize.tokens import SUMMARY_FILE, TokenRows
from trainwright.backend.data.tokenize.writing import TokenWriter
from trainwright.backend.store.drafts import drafting, remove_folder, replace_file
from trainwright.backend.store.files import Versioned, read_record, write_record
from trainwright.backend.store.records import DataFile
from trainwright.backend.store.seals import damaged_file, seal, sha256_of

_MASKING_VERSION = 6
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
        """From the cache, if the bytes of the files and images, and all settings, are as they were.

        Also the hashes of the files, or of the archives that they came in.
        """
        files = files_of(sources)
        times, records = [file.stat().st_mtime_ns for file in files], {file: fingerprint(file) for file in files}

        def require_unchanged() -> None:
            for file, written in zip(files, times, strict=True):
                if fingerprint(file) != records[file] or file.stat().st_mtime_ns != written:
                    raise DataError(f"{file} changed while it was read. Try again once it is complete, or use a copy.")

        rows = self._cached(sources, [records[file].sha256 for file in files], math.inf, require_unchanged)
        named = [file for each in sources for file in ([each.archive] if each.archive else each.files)]
        return rows, [records.get(file) or fingerprint(file) for file in named]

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
        """Which image files the rows name is known only once they are read, so that is kept beside the entries."""
        settings = [_MASKING_VERSION, self.encoder.fingerprint, self.skip_bad_rows, self.encoding]
        asked = [
            [[file.name for file in each.files], each.columns, each.item.columns is None, each.item.max_rows]
            + [image.name for image in each.images_beside]
            for each in sources
        ]
        key, is_whole = [settings, asked, identity], seconds == math.inf
        base = self._entry(key)
        base.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(base.with_suffix(".lock")):
            readers = [source.images_of(file) for source in sources for file in source.files]
            identify = ImageFiles.sha256 if is_whole else ImageFiles.stamp
            named = _named_images(list_file := base.with_suffix(".images.json"))
            folder = self._entry(key, *(identify(readers[file], path) for file, path in named))
            if _is_sound(folder):
                return TokenRows.open(folder)
            with drafting(base) as draft:
                read = self._write(sources, draft, seconds)
                after_reading()
                seal(draft)
                if named := [(file, path) for file, reader in read.items() for path in reader.hashes]:
                    replace_file(list_file, json.dumps(named).encode(), durable=False)
                folder = self._entry(
                    key, *(read[file].hashes[path] if is_whole else read[file].stamp(path) for file, path in named)
                )
                if not _is_sound(folder):
                    draft.rename(folder)
            return TokenRows.open(folder)

    def _entry(self, *key: object) -> Path:
        return self.cache / "tokens" / hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]

    def _write(self, sources: Sequence[Found], folder: Path, seconds: float) -> dict[int, ImageFiles]:
        with TokenWriter(folder, files_of(sources)) as writer, closing(self.encoder.images):
            ingestion = Ingestion(sources, self.encoder, writer, self.skip_bad_rows, self.encoding, self.progress)
            read = ingestion.run(seconds)
        write_record(folder / SUMMARY_FILE, writer.summary, durable=False)
        write_record(folder / _COUNTS_FILE, _Counts(sources=read), durable=False)
        return ingestion.image_files


def _named_images(list_file: Path) -> list[tuple[int, str]]:
    """Each with the number of its data file."""
    try:
        return [(file, path) for file, path in json.loads(list_file.read_bytes())]
    except (OSError, ValueError, TypeError):
        return []


def _is_sound(entry: Path) -> bool:
    if entry.exists() and damaged_file(entry):
        remove_folder(entry)  # Never mended in place, since runs hold links to its files.
    return entry.exists()
