"""Rows as tensors: end to end, or padded for the architectures that need it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from trainwright.backend.core.attention import RowLayout
from trainwright.backend.core.device import Group

Ids = NDArray[np.int32]


@dataclass(frozen=True)
class Batch:
    inputs: dict[str, Any]
    """The model's keyword arguments."""
    positions: Tensor
    """Where the targets are predicted, counted along the flattened batch."""
    targets: Tensor
    extras: dict[str, Tensor] = field(default_factory=dict)
    """Whatever else a task's loss needs."""


def unpadded_inputs(rows: Sequence[Ids], group: Group, eager: bool) -> tuple[dict[str, Any], list[int]]:
    """The model's arguments, and the flat position at which each row starts."""
    lengths = [len(row) for row in rows]
    bounds = np.cumsum([0, *lengths], dtype=np.int32)
    inputs = {
        "input_ids": group.upload(np.concatenate(rows, dtype=np.int64)[None]),
        "position_ids": group.upload(np.concatenate([np.arange(length) for length in lengths])[None]),
        "row_layout": RowLayout(lengths, group.upload(bounds), eager),
    }
    return inputs, bounds[:-1].tolist()


def padded_inputs(rows: Sequence[Ids], group: Group, pad_id: int = 0) -> tuple[dict[str, Any], list[int]]:
    """As `unpadded_inputs`. Padding is known by position, never by id: the id may be a real EOS."""
    width = max(map(len, rows))
    ids, mask = np.full((len(rows), width), pad_id, dtype=np.int64), np.zeros((len(rows), width), dtype=np.int64)
    for number, row in enumerate(rows):
        ids[number, : len(row)], mask[number, : len(row)] = row, 1
    inputs = {"input_ids": group.upload(ids), "attention_mask": group.upload(mask)}
    return inputs, list(range(0, ids.size, width))
