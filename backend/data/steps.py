"""What each step trains on. The ranks follow this plan, and it tells afterwards which rows a step had."""

import functools
import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from trainwright.backend.data.mixing import Indices, pack_bounds
from trainwright.backend.data.tokenize.encoding import EncodedRow
from trainwright.backend.store.records import RunSpec


@functools.lru_cache(maxsize=1)
def _epoch_order(count: int, seed: int, epoch: int) -> NDArray[np.uint32]:
    order = np.arange(count, dtype=np.uint32)
    # Unlike numpy's newer generators, RandomState promises the same stream in every release.
    np.random.RandomState([seed, epoch]).shuffle(order)
    return order


def step_rows(step: int, count: int, batch_size: int, seed: int | None) -> tuple[int, list[int]]:
    """The epoch (from 0) and rows of a step (from 1). With no seed, rows come in order. An epoch may end short."""
    epoch, batch = divmod(step - 1, math.ceil(count / batch_size))
    start, end = batch * batch_size, min(count, (batch + 1) * batch_size)
    return epoch, list(range(start, end)) if seed is None else _epoch_order(count, seed, epoch)[start:end].tolist()


def step_packs(step: int, bounds: Indices, batch_size: int, seed: int | None) -> tuple[int, list[int]]:
    """As `step_rows`, for packs with these bounds. Their documents stay rows, so none attends to another."""
    epoch, packs = step_rows(step, len(bounds) - 1, batch_size, seed)
    return epoch, [row for pack in packs for row in range(bounds[pack], bounds[pack + 1])]


@dataclass(frozen=True)
class StepOrder:
    """The rows of each step of a run, whatever its ranks and however often it was resumed."""

    count: int
    batch_size: int
    seed: int | None
    packs: Indices | None

    @classmethod
    def of(cls, spec: RunSpec, lengths: NDArray[np.int32]) -> Self:
        """`lengths` are those of an epoch's rows."""
        config = spec.config
        packs = pack_bounds(lengths, spec.recipe.max_length) if spec.data.packs else None
        return cls(len(lengths), config.train.batch_size, config.seed if config.data.shuffle else None, packs)

    def rows(self, step: int) -> tuple[int, list[int]]:
        """After the epoch, from 0."""
        if self.packs is None:
            return step_rows(step, self.count, self.batch_size, self.seed)
        return step_packs(step, self.packs, self.batch_size, self.seed)


def masked_counts(maskable: NDArray[np.int32]) -> Indices:
    """15% of each row and at least one. Fixed, so that a step's count is known without drawing its masks."""
    return np.maximum(1, (maskable.astype(np.int64) * 15 + 50) // 100)


@dataclass(frozen=True)
class Masking:
    """BERT's recipe, from the seed, epoch and row alone, so that a row is masked alike on any rank and in any batch."""

    seed: int
    mask_id: int
    vocabulary_size: int

    def draw(self, example: EncodedRow, epoch: int, row: int) -> tuple[NDArray[np.int32], Indices]:
        """The ids that the model is shown, and the places at which it is to give the true ones."""
        random, maskable = np.random.RandomState([self.seed, epoch, row]), np.flatnonzero(example.learned)
        count = int(masked_counts(np.array(len(maskable))))
        places = random.choice(maskable, count, replace=False)
        fates, ids = random.random_sample(count), example.ids.copy()
        others = np.where(fates < 0.9, random.randint(self.vocabulary_size, size=count), ids[places])
        ids[places] = np.where(fates < 0.8, self.mask_id, others)
        return ids, places
