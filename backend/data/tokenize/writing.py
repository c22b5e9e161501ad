"""Writing tokenised rows to a folder."""

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from trainwright.backend.data.tokenize.encoding import EncodedRow
from trainwright.backend.data.tokenize.tokens import ROW, TokenSummary


class TokenWriter(ExitStack):
    def __init__(self, folder: Path, files: Sequence[Path]) -> None:
        super().__init__()
        self.summary = TokenSummary(files=[file.name for file in files])
        self.tokens = 0
        self._labels: dict[str, int] = {}
        self._lengths: Counter[int] = Counter()
        self._ids, self._learned, self._table = (
            self.enter_context((folder / name).open("wb")) for name in ("ids.bin", "learned.bin", "rows.bin")
        )
        self.callback(self._conclude)

    def add(self, file: int, rows: Iterable[EncodedRow]) -> None:
        entries = []
        for row in rows:
            self._lengths[row.uncut_length] += 1
            self.summary.rows_cut += row.cut
            if not (targets := row.targets):
                self.summary.rows_dropped += 1
                continue
            label = -1 if row.label is None else self._labels.setdefault(row.label, len(self._labels))
            self._ids.write(row.ids.astype("<i4").tobytes())
            self._learned.write(row.learned.tobytes())
            digests = (row.digest, row.prompt_digest)
            entries.append((self.tokens, len(row.ids), row.split, targets, *digests, file, row.line, label, row.cut))
            self.tokens += len(row.ids)
        self._table.write(np.array(entries, dtype=ROW).tobytes())

    def _conclude(self) -> None:
        self.summary.labels, self.summary.lengths = list(self._labels), dict(self._lengths)
