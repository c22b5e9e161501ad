"""Tokenised rows on disk, which every rank maps into its memory, and their split into training and validation."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from trainwright.backend.data.images import RowImage
from trainwright.backend.data.omissions import LeftOut
from trainwright.backend.data.rows import place
from trainwright.backend.data.tokenize.encoding import EncodedRow
from trainwright.backend.store.files import Versioned, link_tree, read_record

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
EXTRAS = {"types": "u1", "tags": "<i4", "scores": "<f8"}
"""Files that only some tasks have. `scores` has a value for each row, and the others one for each token."""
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


def mapped_rows(folder: Path) -> tuple[NDArray[Any], NDArray[np.int64] | None]:
    """The table of all rows in a folder of tokens, and those that are selected. Both stay on the disk until used."""
    table, file = np.asarray(np.memmap(folder / "rows.bin", dtype=ROW, mode="r")), folder / _SELECTION
    return table, np.asarray(np.load(file, mmap_mode="r")) if file.exists() else None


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
    def open(cls, folder: Path, only: list[int] | None = None) -> Self:
        """With `only`, just those of the selected rows, and nothing is read of the others."""
        table, selection = mapped_rows(folder)
        if only is not None:
            selection = np.array(only, dtype=np.int64) if selection is None else selection[only]
        has_images = (folder / IMAGE_TABLE).exists()
        return cls(
            folder,
            read_record(folder / SUMMARY_FILE, TokenSummary),
            np.array(table) if selection is None else table[selection],
            np.arange(len(table)) if selection is None else np.array(selection),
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
        )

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
