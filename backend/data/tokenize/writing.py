"""Writing tokenised rows to a folder."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from trainwright.backend.data.images import RowImage
from trainwright.backend.data.tokenize.encoding import EncodedRow
from trainwright.backend.data.tokenize.tokens import (
    EXTRAS,
    IMAGE_BYTES,
    IMAGE_ENTRY,
    IMAGE_TABLE,
    PROMPTS,
    ROW,
    TokenSummary,
)


class TokenWriter(ExitStack):
    def __init__(self, folder: Path, files: Sequence[Path]) -> None:
        super().__init__()
        self.summary = TokenSummary(files=[file.name for file in files], exact_lines=True)
        self.tokens = self._rows = 0
        self._image_offsets: dict[bytes, int] = {}
        self._labels: dict[str, int] = {}
        self._lengths: Counter[int] = Counter()
        self._ids, self._learned, self._table = (
            self.enter_context((folder / name).open("wb")) for name in ("ids.bin", "learned.bin", "rows.bin")
        )
        self._folder = folder
        self._extras: dict[str, IO[bytes]] = {}
        self.callback(self._conclude)

    def add(self, file: int, rows: Iterable[EncodedRow]) -> None:
        entries = []
        for row in rows:
            self._lengths[row.uncut_length] += 1
            self.summary.rows_cut += row.cut
            self.summary.words_lost += row.words_lost
            if row.cuts_image:
                self.summary.rows_with_cut_images += 1
                self.summary.longest_with_cut_image = max(self.summary.longest_with_cut_image, row.uncut_length)
            if not (targets := row.targets):
                self.summary.rows_dropped += 1
                continue
            label = -1 if row.label is None else self._number(row.label)
            self._ids.write(row.ids.astype("<i4").tobytes())
            self._learned.write(row.learned.tobytes())
            self._add_extras(row)
            for image in row.images:
                self._add_image(image)
            self._rows += 1
            digests = (row.digest, row.prompt_digest)
            entries.append((self.tokens, len(row.ids), row.split, targets, *digests, file, row.line, label, row.cut))
            self.tokens += len(row.ids)
        self._table.write(np.array(entries, dtype=ROW).tobytes())

    def _number(self, label: str) -> int:
        return self._labels.setdefault(label, len(self._labels))

    def _add_extras(self, row: EncodedRow) -> None:
        if row.types is not None:
            self._add_extra("types", row.types)
        if row.score is not None:
            self._add_extra("scores", np.array([row.score]))
        if row.prompt:
            content = self._file(PROMPTS)
            self._add_extra("prompt_spans", np.array([content.tell(), len(row.prompt)]))
            content.write(row.prompt + b"\n")
        if row.tags:
            tags = np.full(len(row.ids), -1)
            tags[row.learned] = list(map(self._number, row.tags))
            self._add_extra("tags", tags)

    def _add_extra(self, name: str, values: NDArray[Any]) -> None:
        self._file(f"{name}.bin").write(values.astype(EXTRAS[name]).tobytes())

    def _add_image(self, image: RowImage) -> None:
        content = self._file(IMAGE_BYTES)
        offset = self._image_offsets.setdefault(hashlib.sha256(image.data).digest(), content.tell())
        if offset == content.tell():
            content.write(image.data)
        entry = (self._rows, offset, len(image.data), image.width, image.height, image.start, image.end)
        self._file(IMAGE_TABLE).write(np.array([entry], dtype=IMAGE_ENTRY).tobytes())
        self.summary.max_image_pixels = image.max_pixels

    def _file(self, name: str) -> IO[bytes]:
        """One that only some data has."""
        if name not in self._extras:
            self._extras[name] = self.enter_context((self._folder / name).open("wb"))
        return self._extras[name]

    def _conclude(self) -> None:
        self.summary.labels, self.summary.lengths = list(self._labels), dict(self._lengths)
