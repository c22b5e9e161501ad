"""Tokenised rows on disk: written once, then memory-mapped by every rank."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from trainwright.backend.data.encoding import EncodedRow, Encoder
from trainwright.backend.data.rows import DataError, place
from trainwright.backend.store.files import Versioned, building, link_tree, read_record, sync, write_record
from trainwright.backend.store.records import DataFile

_MASKING_VERSION = 1
"""Raised when the same inputs would be tokenised or masked differently, so that old cache entries are not reused."""

_ROW = np.dtype(
    [
        ("offset", "<i8"),
        ("length", "<i4"),
        ("targets", "<i4"),
        ("digest", "<u8"),
        ("file", "<i4"),
        ("line", "<i4"),
        ("label", "<i4"),
        ("cut", "?"),
    ]
)
_SELECTION = "selection.npy"


class TokenSummary(Versioned):
    shape: str
    files: list[str]
    rows_cut: int
    rows_dropped: int
    labels: list[str]
    """In the order in which they were met."""


@dataclass(frozen=True)
class TokenRows:
    """Some or all of the rows in a folder of tokens."""

    folder: Path
    summary: TokenSummary
    table: NDArray[Any]
    selection: NDArray[np.int64]
    ids: NDArray[np.int32]
    learned: NDArray[np.bool_]

    @classmethod
    def open(cls, folder: Path) -> Self:
        table = np.fromfile(folder / "rows.bin", dtype=_ROW)
        rows = cls(
            folder,
            read_record(folder / "summary.json", TokenSummary),
            table,
            np.arange(len(table)),
            np.memmap(folder / "ids.bin", dtype="<i4", mode="r"),
            np.memmap(folder / "learned.bin", dtype=np.bool_, mode="r"),
        )
        return rows.select(np.load(folder / _SELECTION)) if (folder / _SELECTION).exists() else rows

    def select(self, rows: NDArray[np.int64]) -> Self:
        return replace(self, table=self.table[rows], selection=self.selection[rows])

    def copy_to(self, folder: Path) -> None:
        link_tree(self.folder, folder)
        np.save(folder / _SELECTION, self.selection)

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, index: int) -> EncodedRow:
        row = self.table[index]
        span = slice(row["offset"], row["offset"] + row["length"])
        return EncodedRow(
            np.asarray(self.ids[span]),
            np.asarray(self.learned[span]),
            int(row["line"]),
            bool(row["cut"]),
            self.summary.labels[row["label"]] if row["label"] >= 0 else None,
        )

    @property
    def lengths(self) -> NDArray[np.int32]:
        return self.table["length"]

    @property
    def targets(self) -> NDArray[np.int32]:
        return self.table["targets"]

    @cached_property
    def shortest(self) -> int:
        return int(self.lengths.argmin())

    def count_also_in(self, other: Self) -> int:
        return int(np.isin(self.table["digest"], other.table["digest"]).sum())

    def place(self, index: int) -> str:
        return place(Path(self.summary.files[self.table[index]["file"]]), int(self.table[index]["line"]))


def fingerprint(file: Path) -> DataFile:
    try:
        with file.open("rb") as content:
            return DataFile(path=str(file), sha256=hashlib.file_digest(content, "sha256").hexdigest())
    except OSError as error:
        raise DataError(f"{file} cannot be read ({error.strerror}). Check the file.") from None


def tokenise(files: Sequence[DataFile], encoder: Encoder, cache: Path) -> TokenRows:
    """All rows of `files`, from the cache if their bytes and everything in the encoder are as they were."""
    key = [_MASKING_VERSION, encoder.fingerprint, [(Path(file.path).name, file.sha256) for file in files]]
    folder = cache / "tokens" / hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            with building(folder) as draft:
                write_tokens([Path(file.path) for file in files], encoder, draft)
                for file in draft.iterdir():
                    sync(file)
    return TokenRows.open(folder)


def write_tokens(files: Sequence[Path], encoder: Encoder, folder: Path, limit: int | None = None) -> None:
    offset = cut = dropped = 0
    labels: dict[str, int] = {}
    encoder.shapes.clear()
    with (
        (folder / "ids.bin").open("wb") as ids,
        (folder / "learned.bin").open("wb") as learned,
        (folder / "rows.bin").open("wb") as table,
    ):
        for number, file in enumerate(files):
            for row in encoder.encode_file(file, limit):
                cut += row.cut
                if not row.targets:
                    dropped += 1
                    continue
                content = row.ids.astype("<i4").tobytes()
                digest = int.from_bytes(hashlib.blake2b(content, digest_size=8).digest())
                label = -1 if row.label is None else labels.setdefault(row.label, len(labels))
                ids.write(content)
                learned.write(row.learned.tobytes())
                entry = (offset, len(row.ids), row.targets, digest, number, row.line, label, row.cut)
                table.write(np.array(entry, dtype=_ROW).tobytes())
                offset += len(row.ids)
    if not offset:
        cause = (
            f"{cut:,} of {dropped:,} are cut at {encoder.max_length:,} tokens before the reply begins. Raise "
            "data.max_length"
            if cut
            else "each text or reply is empty, or the chat template leaves it out. Check the rows and the template"
        )
        raise DataError(f"no row has a token to learn: {cause}.")
    names = [file.name for file in files]
    summary = TokenSummary(
        shape=", ".join(encoder.shapes), files=names, rows_cut=cut, rows_dropped=dropped, labels=list(labels)
    )
    write_record(folder / "summary.json", summary)


def hold_out(rows: TokenRows, count: int, seed: int) -> tuple[TokenRows, TokenRows]:
    """About `count` rows for evaluation, and the rest. Copies of a row stay together, and the order is kept."""
    _, group, sizes = np.unique(rows.table["digest"], return_inverse=True, return_counts=True)
    chosen, total = [], 0
    # Unlike numpy's newer generators, RandomState promises the same stream in every release.
    for candidate in np.random.RandomState(seed).permutation(len(sizes)):
        if total >= count:
            break
        if total + sizes[candidate] <= min(2 * count, len(rows) - 1):
            chosen.append(candidate)
            total += sizes[candidate]
    held = np.isin(group, chosen)
    return rows.select(np.flatnonzero(~held)), rows.select(np.flatnonzero(held))
