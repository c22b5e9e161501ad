"""The rows of an epoch: each source by its weight, and documents in packs."""

import bisect
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from trainwright.backend.data.rows import DataError

Indices = NDArray[np.int64]

_MOST_ADDED_ROWS = 20_000_000


def weighted(owners: Indices, weights: Sequence[float], seed: int) -> Indices:
    """The rows of an epoch, given each row's source. What a weight has above a whole number is a seeded sample."""
    sources = [np.flatnonzero(owners == number) for number in range(len(weights))]
    if sum(len(rows) * weight for rows, weight in zip(sources, weights, strict=True)) > len(owners) + _MOST_ADDED_ROWS:
        raise DataError(f"the weights would add over {_MOST_ADDED_ROWS:,} rows. Lower them, and raise train.epochs.")
    parts = []
    for number, (rows, weight) in enumerate(zip(sources, weights, strict=True)):
        if len(rows):
            copies, rest = divmod(max(1, math.floor(len(rows) * weight + 0.5)), len(rows))
            # Unlike numpy's newer generators, RandomState promises the same stream in every release.
            sample = np.random.RandomState([seed, number, 1]).permutation(len(rows))[:rest]
            parts += [np.tile(rows, copies), np.sort(rows[sample])]
    return np.concatenate(parts)


def pack_bounds(lengths: NDArray[np.int32], capacity: int) -> Indices:
    """Where each pack begins, and the last one ends. A pack is as many rows in a run as fit in `capacity` tokens."""
    ends = np.cumsum(lengths, dtype=np.int64)
    reach = np.searchsorted(ends, ends - lengths + capacity, "right")
    bounds = [0]
    while (start := bounds[-1]) < len(lengths):
        bounds.append(max(start + 1, int(reach[start])))
    return np.array(bounds)


def packing_order(lengths: NDArray[np.int32], capacity: int, seed: int) -> Indices:
    """An order in which `pack_bounds` leaves little room: each row, drawn at random, joins the fullest pack it fits."""
    drawn = np.random.RandomState([seed, 0, 2]).permutation(len(lengths))
    packs_by_room: dict[int, list[int]] = {}
    rooms: list[int] = []
    packs = np.empty(len(lengths), dtype=np.int64)
    for turn, length in enumerate(lengths[drawn].tolist()):
        room, pack = capacity, turn
        if (at := bisect.bisect_left(rooms, length)) < len(rooms):
            room = rooms[at]
            pack = packs_by_room[room].pop()
            if not packs_by_room[room]:
                del rooms[at]
        packs[turn] = pack
        if (room := room - length) > 0:
            if not packs_by_room.setdefault(room, []):
                bisect.insort(rooms, room)
            packs_by_room[room].append(pack)
    return drawn[np.argsort(packs, kind="stable")]
