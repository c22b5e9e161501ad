"""Tokenised rows on disk, which every rank maps into its memory, and their split into training and validation."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from trainwright.backend.data.images import RowImage
from trainwright.backend.data.omissions import LeftOut
from trainwright.backend.data.rows import place
from trainwright.backend.data.tokenize.encoding import EncodedRow
from trainwright.backend.store.files import Versioned, link_tree, read_record
from trainwright.backend.store.prompts import PromptRow

ROW = np.dtype(
    [
        ("offset", "<i8"),
        ("length", "<i4"),
        ("split", "<i4"),
        ("targets", "<i4"),
        ("digest", "<u8"),
        ("prompt_digest", "<u8"),
        ("file", "<i4"),
        ("line", "<i4"),
        ("label", "<i4"),
        ("cut", "?"),
    ]
)
EXTRAS = {"types": "u1", "tags": "<i4", "scores": "<f8", "prompt_spans": "<i8"}
"""Files that only some tasks have. The first two have a value for each token, and `scores` one for each row.

`prompt_spans` has the offset and the size of each row's line in `PROMPTS`.
"""
_BY_ROW = ("scores", "prompt_spans")
PROMPTS = "prompts.jsonl"
IMAGE_ENTRY = np.dtype(
    [
        ("row", "<i8"),
        ("offset", "<i8"),
        ("size", "<i8"),
        ("width", "<i4"),
        ("height", "<i4"),
        ("start", "<i4"),
        ("end", "<i4"),
    ]
)
"""One for each time that a row shows an image. `offset` and `size` are those of its bytes, which are kept once."""
IMAGE_TABLE, IMAGE_BYTES = "images.bin", "image_bytes.bin"
SUMMARY_FILE = "summary.json"
_SELECTION = "selection.npy"


class TokenSummary(Versioned):
    files: list[str]
    shape: str = ""
    columns: dict[str, str] = {}
    unused_fields: list[str] = []
    for_rewards: list[str] = []
    """The fields that have a part which is neither in a prompt nor its reference answer."""
    notes: list[str] = []
    left_out: list[LeftOut] = []
    """The parts of rows that do not reach the tokens."""
    partial: bool = False
    """Whether reading was stopped early."""
    long_text: bool = False
    """Whether `rows_read` counts the lines of a text."""
    exact_lines: bool = False
    """Earlier releases gave a row of a long text the first line of the block that it was read in."""
    rows_read: int = 0
    rows_cut: int = 0
    rows_dropped: int = 0
    words_lost: int = 0
    rows_skipped: int = 0
    skipped: list[str] = []
    """The first few, each with its place and fault."""
    labels: list[str] = []
    """As the rows write them, in the order in which they were met."""
    lengths: dict[int, int] = {}
    """How many rows had each length before they were cut."""
    special_tokens: dict[str, int] = {}
    max_image_pixels: int = 0
    rows_with_cut_images: int = 0
    """Of `rows_dropped`, those in which an image lies past the cut."""
    longest_with_cut_image: int = 0


def read_spans(file: Path, dtype: DTypeLike, spans: Iterable[tuple[int, int]]) -> list[NDArray[Any]]:
    """Each is a first item and a count. Through a map, each would bring up to megabytes around it into memory."""
    size = np.dtype(dtype).itemsize
    with file.open("rb") as content:
        return [np.frombuffer(os.pread(content.fileno(), size * count, size * first), dtype) for first, count in spans]


def some_rows(folder: Path, rows: list[int]) -> tuple[NDArray[Any], NDArray[np.int64]]:
    """The entries of these among the selected rows, and their places in the folder's table."""
    places = np.array(np.load(folder / _SELECTION, mmap_mode="r")[rows])
    entries = read_spans(folder / "rows.bin", np.dtype(f"V{ROW.itemsize}"), ((at, 1) for at in places.tolist()))
    return np.concatenate(entries).view(ROW), places


def selected_lengths(folder: Path) -> NDArray[np.int32]:
    """Without the rest of the table in memory."""
    with (folder / "rows.bin").open("rb") as table:
        blocks = iter(partial(table.read, ROW.itemsize << 15), b"")
        lengths = np.concatenate([np.frombuffer(block, ROW)["length"].copy() for block in blocks])
    return np.asarray(lengths[np.load(folder / _SELECTION)])


@dataclass(frozen=True)
class TokenRows:
    """Some or all of the rows in a folder of tokens."""

    folder: Path
    summary: TokenSummary
    table: NDArray[Any]
    selection: NDArray[np.int64]
    ids: NDArray[np.int32]
    learned: NDArray[np.bool_]
    extras: dict[str, NDArray[Any]]
    images: NDArray[Any]
    """Those of all rows in the folder."""
    image_bytes: NDArray[np.uint8]

    @classmethod
    def open(cls, folder: Path) -> Self:
        table = np.fromfile(folder / "rows.bin", dtype=ROW)
        rows = cls._with(folder, table, np.arange(len(table)))
        return rows.select(np.load(folder / _SELECTION)) if (folder / _SELECTION).exists() else rows

    @classmethod
    def excerpt(cls, folder: Path, rows: list[int]) -> Self:
        """Some of a run's rows, in memory. Nothing is read of the others."""
        mapped = cls._with(folder, *some_rows(folder, rows))
        spans, table = mapped.table[["offset", "length"]].tolist(), mapped.table.copy()
        table["offset"] = np.cumsum(table["length"], dtype=np.int64) - table["length"]

        def read(name: str, values: NDArray[Any]) -> NDArray[Any]:
            return np.concatenate(read_spans(folder / f"{name}.bin", values.dtype, spans))

        extras = {name: values if name in _BY_ROW else read(name, values) for name, values in mapped.extras.items()}
        ids, learned = read("ids", mapped.ids), read("learned", mapped.learned)
        return replace(mapped, table=table, ids=ids, learned=learned, extras=extras)

    @classmethod
    def _with(cls, folder: Path, table: NDArray[Any], selection: NDArray[np.int64]) -> Self:
        has_images = (folder / IMAGE_TABLE).exists()
        return cls(
            folder,
            read_record(folder / SUMMARY_FILE, TokenSummary),
            table,
            selection,
            np.memmap(folder / "ids.bin", dtype="<i4", mode="r"),
            np.memmap(folder / "learned.bin", dtype=np.bool_, mode="r"),
            {
                name: np.memmap(file, dtype=dtype, mode="r")
                for name, dtype in EXTRAS.items()
                if (file := folder / f"{name}.bin").exists()
            },
            np.asarray(np.memmap(folder / IMAGE_TABLE, IMAGE_ENTRY, "r")) if has_images else np.zeros(0, IMAGE_ENTRY),
            np.memmap(folder / IMAGE_BYTES, dtype=np.uint8, mode="r") if has_images else np.zeros(0, np.uint8),
        )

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
        types, tags, scores = (self.extras.get(name) for name in ("types", "tags", "scores"))
        return EncodedRow(
            np.asarray(self.ids[span]),
            np.asarray(self.learned[span]),
            int(row["line"]),
            bool(row["cut"]),
            self.summary.labels[row["label"]] if row["label"] >= 0 else None,
            int(row["split"]),
            types=None if types is None else np.asarray(types[span]),
            score=None if scores is None else float(scores[self.selection[index]]),
            tags=() if tags is None else [self.summary.labels[tag] for tag in tags[span].tolist() if tag >= 0],
            images=self._images_of(index) if len(self.images) else (),
            prompt=self._prompt_of(index) if "prompt_spans" in self.extras else b"",
        )

    def _prompt_of(self, index: int) -> bytes:
        offset, size = self.extras["prompt_spans"].reshape(-1, 2)[self.selection[index]].tolist()
        return read_spans(self.folder / PROMPTS, "u1", [(offset, size)])[0].tobytes()

    def prompt(self, index: int) -> PromptRow:
        return PromptRow.model_validate_json(self._prompt_of(index))

    def prompts(self) -> Iterator[PromptRow]:
        spans = self.extras["prompt_spans"].reshape(-1, 2)[self.selection].tolist()
        with (self.folder / PROMPTS).open("rb") as content:
            yield from (PromptRow.model_validate_json(os.pread(content.fileno(), size, at)) for at, size in spans)

    def _images_of(self, index: int) -> tuple[RowImage, ...]:
        first, last = self._image_bounds[:, index]
        return tuple(
            RowImage(self.image_bytes[offset : offset + size].data, self.summary.max_image_pixels, *rest)
            for _, offset, size, *rest in self.images[first:last].tolist()
        )

    @cached_property
    def _image_bounds(self) -> NDArray[np.int64]:
        """Where each row's images begin in `images`, and where they end."""
        return np.searchsorted(self.images["row"], [self.selection, self.selection + 1])

    @property
    def image_counts(self) -> NDArray[np.int64]:
        """Of each row. A pair counts those of both sides."""
        return np.diff(self._image_bounds, axis=0).ravel()

    @property
    def image_tokens(self) -> NDArray[np.int64]:
        """Of each row."""
        before = np.concatenate([[0], np.cumsum(self.images["end"] - self.images["start"])])
        return np.diff(before[self._image_bounds], axis=0).ravel()

    @property
    def lengths(self) -> NDArray[np.int32]:
        return self.table["length"]

    @property
    def targets(self) -> NDArray[np.int32]:
        return self.table["targets"]

    @property
    def scores(self) -> NDArray[np.float64] | None:
        return self.extras["scores"][self.selection] if "scores" in self.extras else None

    @cached_property
    def shortest(self) -> int:
        return int(self.lengths.argmin())

    @property
    def duplicates(self) -> int:
        """Rows that equal an earlier one."""
        return int(np.count_nonzero(np.diff(np.sort(self.table["digest"])) == 0))

    def count_also_in(self, other: Self, by: str) -> int:
        """`by` is `digest`, or `prompt_digest` for rows that may differ in what is learned from them."""
        known, asked = np.sort(other.table[by]), self.table[by]
        return int(np.count_nonzero(np.searchsorted(known, asked, "right") > np.searchsorted(known, asked)))

    def label_counts(self) -> dict[str, int]:
        """Of rows, or of words for tags."""
        labels = self.table["label"]
        if (tags := self.extras.get("tags")) is not None:
            labels = np.concatenate(
                [tags[start : start + length] for start, length in self.table[["offset", "length"]]]
            )
        counts = np.bincount(labels[labels >= 0], minlength=len(self.summary.labels))
        return dict(zip(self.summary.labels, counts.tolist(), strict=True))

    def place(self, index: int) -> str:
        return place(Path(self.summary.files[self.table[index]["file"]]), int(self.table[index]["line"]))


def spread(count: int, most: int) -> list[int]:
    """At most so many of `count` rows, evenly spaced."""
    return sorted({*np.linspace(0, count - 1, min(count, most)).round().astype(int).tolist()})


def hold_out(rows: TokenRows, count: int, seed: int, stratified: bool = True) -> tuple[TokenRows, TokenRows]:
    """The rest, and about `count` rows, each in their order.

    If `stratified`, every label gives its share, and keeps a row to train on.
    Rows with the same prompt stay on one side. Where the prompts are too few for that, copies of a row still do.
    """
    labels = (rows.table["label"] + 1) * stratified
    held = _choose(rows, "prompt_digest", labels, count, seed)
    if 2 * held.sum() < count:
        held = _choose(rows, "digest", labels, count, seed)
    return rows.select(np.flatnonzero(~held)), rows.select(np.flatnonzero(held))


def _choose(rows: TokenRows, by: str, labels: NDArray[np.int32], count: int, seed: int) -> NDArray[np.bool_]:
    _, first, group, sizes = np.unique(rows.table[by], return_index=True, return_inverse=True, return_counts=True)
    # Unlike numpy's newer generators, RandomState promises the same stream in every release.
    random = np.random.RandomState(seed)
    totals = np.bincount(labels)
    # Rounding the running total, in a random order, makes the shares add up and favours no label.
    order, quotas = random.permutation(len(totals)), np.zeros_like(totals)
    quotas[order] = np.diff(np.rint(np.cumsum(totals[order]) * count / len(rows)), prepend=0)
    limits, taken = np.minimum(2 * quotas, totals - 1), np.zeros_like(totals)
    chosen, unfilled = [], int((quotas > 0).sum())
    for candidate in random.permutation(len(sizes)):
        label = labels[first[candidate]]
        if taken[label] < quotas[label] and taken[label] + sizes[candidate] <= limits[label]:
            chosen.append(candidate)
            taken[label] += sizes[candidate]
            if not (unfilled := unfilled - int(taken[label] >= quotas[label])):
                break
    return np.isin(group, chosen)
