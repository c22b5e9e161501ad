"""Holding rows out for evaluation."""

import numpy as np
from numpy.typing import NDArray

from trainwright.backend.data.tokenize.tokens import TokenRows


def hold_out(rows: TokenRows, count: int, seed: int) -> tuple[TokenRows, TokenRows]:
    """The rest, and about `count` rows, each in their order. Every label gives its share, and keeps a row to train on.

    Rows with the same prompt stay on one side. Where the prompts are too few for that, copies of a row still do.
    """
    held = _choose(rows, "prompt_digest", count, seed)
    if 2 * held.sum() < count:
        held = _choose(rows, "digest", count, seed)
    return rows.select(np.flatnonzero(~held)), rows.select(np.flatnonzero(held))


def _choose(rows: TokenRows, by: str, count: int, seed: int) -> NDArray[np.bool_]:
    _, first, group, sizes = np.unique(rows.table[by], return_index=True, return_inverse=True, return_counts=True)
    # Unlike numpy's newer generators, RandomState promises the same stream in every release.
    random = np.random.RandomState(seed)
    labels = rows.table["label"] + 1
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
