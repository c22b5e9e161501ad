"""Collators: rows as tensors, packed padding-free or padded for the architectures that need it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from trainwright.backend.core.batching.packed_attention import RowLayout, Span
from trainwright.backend.core.device import Group

Ids = NDArray[np.int32]
Places = NDArray[np.int64]

_WORTH_SHARING = 0.98


@dataclass(frozen=True)
class Batch:
    inputs: dict[str, Any]
    """The model's keyword arguments."""
    positions: Tensor
    """Where the targets are predicted, counted along the flattened batch."""
    targets: Tensor
    extras: dict[str, Tensor] = field(default_factory=dict)
    """Whatever else a task's loss needs."""
    image_tokens: int = 0
    used: Tensor | None = None
    """The distinct `positions`, where the last block's MLP is to run at no others."""
    skipped_weights: int = 0
    """That MLP's, once for each token at which it does not run."""
    teacher: "Batch | None" = None
    """The same rows, as a teacher takes them."""

    @property
    def spared_tokens(self) -> int:
        """Those that are not computed, because an earlier row begins with the same."""
        layout = self.inputs.get("row_layout")
        return sum(layout.lengths) - self.inputs["input_ids"].numel() if layout else 0


def unpadded_inputs(
    rows: Sequence[Ids], group: Group, eager: bool, share: bool = False
) -> tuple[dict[str, Any], list[Places]]:
    """The model's arguments, and the flat position of each row's tokens.

    With `share`, tokens that begin several rows, such as a system prompt or the prompt of a pair, are there once.
    """
    lengths = [len(row) for row in rows]
    bounds = np.cumsum([0, *lengths], dtype=np.int32)
    ids, positions = np.concatenate(rows, dtype=np.int64), np.concatenate([np.arange(length) for length in lengths])
    layout = RowLayout(
        lengths, group.upload(bounds), eager, [Span(slice(*ends), None) for ends in pairwise(bounds.tolist())]
    )
    spread = np.arange(len(ids))
    if share:
        kept, shared = np.unique(_first_appearances(rows, bounds), return_inverse=True)
        if len(kept) < _WORTH_SHARING * len(ids):
            ids, positions, spread = ids[kept], positions[kept], shared
            layout.spread, layout.kept = group.upload(spread), group.upload(kept)
            own = pairwise(np.searchsorted(kept, bounds).tolist())
            layout.spans = [
                Span(slice(start, end), whole if end - start < len(whole) else None)
                for (start, end), whole in zip(own, layout.spread.split(lengths), strict=True)
                if start < end
            ]
    inputs = {"input_ids": group.upload(ids[None]), "position_ids": group.upload(positions[None]), "row_layout": layout}
    return inputs, np.split(spread, bounds[1:-1])


def _first_appearances(rows: Sequence[Ids], bounds: NDArray[np.int32]) -> Places:
    """For each token, the place of the one that stands for all with the same tokens up to it."""
    places = np.arange(bounds[-1])
    for before, row in pairwise(sorted(range(len(rows)), key=lambda row: rows[row].tobytes())):
        most = min(len(rows[before]), len(rows[row]))
        common = int(np.append(rows[before][:most] == rows[row][:most], False).argmin())
        places[bounds[row] : bounds[row] + common] = places[bounds[before] : bounds[before] + common]
    return places


def padded_inputs(rows: Sequence[Ids], group: Group, pad_id: int = 0) -> tuple[dict[str, Any], list[Places]]:
    """As `unpadded_inputs`. Padding is known by position, never by id: the id may be a real EOS."""
    width = max(map(len, rows))
    ids, mask = np.full((len(rows), width), pad_id, dtype=np.int64), np.zeros((len(rows), width), dtype=np.int64)
    for number, row in enumerate(rows):
        ids[number, : len(row)], mask[number, : len(row)] = row, 1
    inputs = {"input_ids": group.upload(ids), "attention_mask": group.upload(mask)}
    return inputs, [number * width + np.arange(len(row)) for number, row in enumerate(rows)]
