"""A global batch that leaves the GPUs waiting for the host and for each other."""

import math

from trainwright.backend.errors import Problem
from trainwright.backend.preflight.memory import Workload
from trainwright.backend.preflight.recipe import total_steps
from trainwright.backend.store.records import Compute

_FILLING_TOKENS = 8192
"""For each GPU in a step. Launching kernels, the optimizer and exchanging weights cost as much for few as for many."""
_STARVED_SHARE = 1 / 4
_FEWEST_STEPS = 10


def batch_warnings(work: Workload, compute: Compute, partial: bool) -> list[Problem]:
    """Of `partial` data only the start was read, so its steps are not known."""
    train, recipe, items = work.config.train, work.recipe, work.data.packs or work.data.train_rows
    per_item = work.data.train_tokens / items
    # Past a micro-batch, more rows only add passes of the same size.
    now, wanted = per_item * train.batch_size / compute.ranks, min(_FILLING_TOKENS, compute.micro_batch_tokens)
    if compute.device != "cuda" or now >= _STARVED_SHARE * wanted:
        return []
    size = compute.ranks * max(1, round(wanted / per_item))
    steps = total_steps(work.config, math.ceil(items / size))
    fix = [f"train.batch_size={size}"]
    if train.steps:  # So that it trains on as many rows as before.
        fix.append(f"train.steps={(steps := math.ceil(train.steps * train.batch_size / size))}")
    if size > items or steps < _FEWEST_STEPS:
        return []
    who, them = ("the GPU", "it") if compute.ranks == 1 else (f"each of the {compute.ranks} GPUs", "them")
    fewer = "fewer steps" if partial else f"{steps:,} steps instead of {recipe.steps:,}"
    message = (
        f"{train.batch_size:,} gives {who} about {now:,.0f} tokens a step, too few to keep {them} busy. {size:,} would "
        f"fill {them}, with about {per_item * size / compute.ranks:,.0f}. That changes what is learned: the run takes "
        f"{fewer}, and may need a higher learning rate or more epochs."
    )
    return [Problem("train.batch_size", message, tuple(fix))]
