"""The plan for a step's rows: in which micro-batches, on which rank. Every rank derives the same one."""

import numpy as np
from numpy.typing import NDArray

Rows = list[int]

_MOST_TRIED = 64


def micro_batches(rows: Rows, lengths: NDArray[np.int32], ranks: int, budget: int, padded: bool) -> list[list[Rows]]:
    """For each rank, its micro-batches of at most `budget` tokens, padding included; a longer row goes alone.

    Ranks are balanced by tokens, and all get the same number of micro-batches: a sharded strategy would hang
    otherwise. An empty one stands for a filler of zero weight.
    """
    plans: list[list[Rows]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    rooms: list[list[int]] = [[] for _ in range(ranks)]
    for row in sorted(rows, key=lambda row: -lengths[row]):
        rank = loads.index(min(loads))
        plan, room, length = plans[rank], rooms[rank], int(lengths[row])
        # The first with room for it. Padded, a row costs as much as the longest beside it, so only the last is tried.
        cost = int(lengths[plan[-1][0]]) if padded and plan else length
        tried = range(max(0, len(plan) - (1 if padded else _MOST_TRIED)), len(plan))
        number = next((number for number in tried if room[number] >= cost), len(plan))
        if number == len(plan):
            plan.append([])
            room.append(budget)
            cost = length
        plan[number].append(row)
        room[number] -= cost
        loads[rank] += length
    most = max(map(len, plans))
    return [plan + [[] for _ in range(most - len(plan))] for plan in plans]


def step_seed(seed: int, step: int, rank: int) -> int:
    """Dropout is seeded anew for each step, so a resume needs no saved random state."""
    return int(np.random.SeedSequence([seed, step, rank]).generate_state(1, np.uint64)[0])
