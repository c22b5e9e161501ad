"""Choosing the micro-batch size, and how activations are kept: the fastest settings that fit."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import product

from trainwright.backend.config.schema import ComputeConfig
from trainwright.backend.errors import Problem
from trainwright.backend.preflight.memory import Workload, estimate_memory
from trainwright.backend.store.records import OFFLOAD_PAGE_BYTES, Compute, Estimate
from trainwright.backend.units import counted, size

ACTIVATION_KEYS = ("activation_checkpointing", "checkpointed_blocks", "tiled_mlp", "activation_offloading")

_MICRO_BATCH_TOKENS = {"cpu": (1280, 768, 512, 256), "cuda": (16384, 8192, 4096, 2048, 1024)}
_SAFE_SHARE = 0.85
_PINNED_SHARE = 0.5
"""Of the free main memory, the most that `auto` pins. It cannot be swapped out, and saves need room too."""
_WORTH_TILING = 1024

# These rank the settings by their share of a pass's time. They are reasoned, not measured.
_TOKENS_OF_OVERHEAD = {"cpu": 48, "cuda": 192}
"""What a pass costs whatever its size, in launches and in reading the weights."""
_FORWARD_SHARE = 1 / 3
_TILING_COST = 0.03
_OFFLOADING_COST = 0.1


def activation_errors(asked: ComputeConfig) -> Iterator[Problem]:
    needing = {
        "checkpointed_blocks": asked.checkpointed_blocks != "auto",
        "activation_offloading": asked.activation_offloading is True,
    }
    for key in (key for key, applies in needing.items() if applies and asked.activation_checkpointing is False):
        message = "needs activation checkpointing, which is off. Set compute.activation_checkpointing to auto."
        yield Problem(f"compute.{key}", message, ("compute.activation_checkpointing=auto",))
    if asked.tiled_mlp is True and (obstacle := _tiling_obstacle(asked)):
        yield Problem("compute.tiled_mlp", f"{obstacle}. Set compute.tiled_mlp to auto.", ("compute.tiled_mlp=auto",))


def _tiling_obstacle(asked: ComputeConfig) -> str | None:
    if asked.compile is True:
        return "cannot be used with compute.compile, since the compiler must have each block whole"
    if asked.strategy == "zero3":
        return "cannot be used with zero3, which would gather the weights again for each tile. fsdp can"
    return None


def activation_warnings(work: Workload, compute: Compute, memory_bytes: int) -> Iterator[Problem]:
    asked, tokens = work.config.compute, work.tokens_at_once(compute)
    if asked.tiled_mlp is True and (tile := compute.tile_tokens(work.model.hidden_size, tokens)) >= tokens:
        message = f"saves nothing here, since a tile has {counted(tile, 'token')} and no micro-batch has more."
        yield Problem("compute.tiled_mlp", message, ("compute.tiled_mlp=auto",))
    if (needed := _main_memory_bytes(work, compute)) > memory_bytes and compute.activation_offloading:
        message = (
            f"needs {size(needed)} of main memory for the {counted(compute.processes, 'process', 'processes')} of a "
            f"node, but {size(memory_bytes)} is free. Set it to auto, or lower data.max_length."
        )
        yield Problem("compute.activation_offloading", message, ("compute.activation_offloading=auto",))


def _main_memory_bytes(work: Workload, compute: Compute) -> int:
    """What the ranks of one node offload: their blocks' inputs, beside any weights and optimizer state."""
    stream = work.model.hidden_size * work.stream_bytes(compute)
    pages = -(-work.tokens_at_once(compute) * stream // OFFLOAD_PAGE_BYTES)
    inputs = compute.blocks_recomputed(work.model.layers) * pages * OFFLOAD_PAGE_BYTES
    state = work.config.compute.offload * (16 * work.recipe.trainable_parameters + 2 * work.frozen_parameters)
    return compute.processes * (inputs + state // compute.shards)


def fits_safely(estimate: Estimate) -> bool:
    return estimate.available_bytes is None or estimate.peak_bytes <= _SAFE_SHARE * estimate.available_bytes


def fit_activations(work: Workload, layout: Compute, available: int | None, spare: int) -> tuple[Compute, Estimate]:
    """`layout`, with the fastest of these settings that fit, or else the leanest. `spare` is main memory."""
    asked, layers = work.config.compute, work.model.layers
    counts = _block_counts(asked, layers)

    def with_blocks(choice: Compute, count: int) -> Compute:
        blocks = count if 0 < count < layers else None
        return choice.model_copy(update={"activation_checkpointing": count > 0, "checkpointed_blocks": blocks})

    def estimate(choice: Compute) -> Estimate:
        return estimate_memory(work, choice, available)

    def with_fewest_blocks(choice: Compute) -> tuple[Compute, bool]:
        def fits(count: int) -> bool:
            return fits_safely(estimate(with_blocks(choice, count)))

        at = 0 if fits(counts[0]) else bisect_left(counts, True, lo=1, key=fits) if fits(counts[-1]) else None
        return with_blocks(choice, counts[-1 if at is None else at]), at is not None

    best: Compute | None = None
    too_large = []
    for choice in _choices(work, layout):
        if best and _cost(work, with_blocks(choice, counts[0])) >= _cost(work, best):
            continue
        found, fits = with_fewest_blocks(choice)
        if found.activation_offloading and asked.activation_offloading == "auto" and not _may_pin(work, found, spare):
            continue
        if not fits:
            too_large.append(found)
        elif not best or _cost(work, found) < _cost(work, best):
            best = found
    chosen = best or min(too_large, key=lambda each: estimate(each).peak_bytes)
    return chosen.model_copy(update={"reasons": chosen.reasons | _reasons(work, chosen)}), estimate(chosen)


def _block_counts(asked: ComputeConfig, layers: int) -> list[int]:
    if asked.activation_checkpointing is False:
        return [0]
    if asked.checkpointed_blocks != "auto":
        return [min(asked.checkpointed_blocks, layers)]
    if asked.activation_checkpointing is True or asked.activation_offloading is True:
        return [layers]
    return list(range(layers + 1))


def _choices(work: Workload, layout: Compute) -> Iterator[Compute]:
    asked = work.config.compute
    sizes = _MICRO_BATCH_TOKENS[layout.device] if asked.micro_batch_tokens == "auto" else [asked.micro_batch_tokens]
    offloading = (False, True) if asked.activation_offloading == "auto" else (asked.activation_offloading,)
    for offloads, tokens in product(offloading if layout.device == "cuda" else (False,), sizes):
        choice = layout.model_copy(update={"micro_batch_tokens": tokens, "activation_offloading": offloads})
        if asked.tiled_mlp != "auto":
            tiling = [asked.tiled_mlp]
        elif not _tiles_would_help(work, choice, work.tokens_at_once(choice)):
            tiling = [False]
        else:
            tiling = [True] if _wants_least_memory(work, choice) else [False, True]
        yield from (choice.model_copy(update={"tiled_mlp": tiled}) for tiled in tiling)


def _tiles_would_help(work: Workload, compute: Compute, tokens: int) -> bool:
    are_many = tokens >= _WORTH_TILING and tokens > compute.tile_tokens(work.model.hidden_size, tokens)
    return are_many and not _tiling_obstacle(work.config.compute)


def _may_pin(work: Workload, compute: Compute, spare: int) -> bool:
    is_possible = compute.device == "cuda" and compute.activation_checkpointing
    return is_possible and _main_memory_bytes(work, compute) <= _PINNED_SHARE * spare


def further_savings(work: Workload, compute: Compute, spare: int) -> list[str]:
    """The keys that are off and would save more, the cheapest first, where blocks are checkpointed already."""
    helps = {
        "tiled_mlp": _tiles_would_help(work, compute, work.tokens_at_once(compute)),
        "activation_offloading": _may_pin(work, compute, spare),
    }
    return [key for key, would_help in helps.items() if would_help and not getattr(compute, key)]


def _wants_least_memory(work: Workload, compute: Compute) -> bool:
    """Where every block is recomputed anyway, tiles add no matmul. A long row cannot be split in any other way."""
    asked, longest = work.config.compute, work.data.longest_row
    is_long = _tiles_would_help(work, compute, longest)
    return is_long and asked.activation_checkpointing is True and asked.checkpointed_blocks == "auto"


def _cost(work: Workload, compute: Compute) -> float:
    """The time that a pass takes beyond its forward and backward matmuls, as a share of theirs."""
    model, recomputed = work.model, compute.blocks_recomputed(work.model.layers) / work.model.layers
    # In a block that is not checkpointed, tiles run the MLP again. The longer the row, the less that is of the block.
    attention = model.layers * model.hidden_size * work.data.longest_row
    mlps = 0.75 * work.active_parameters / (work.active_parameters + attention)
    again = recomputed + compute.tiled_mlp * (1 - recomputed) * mlps
    overhead = _TOKENS_OF_OVERHEAD[compute.device] / compute.micro_batch_tokens
    extras = _TILING_COST * compute.tiled_mlp + _OFFLOADING_COST * compute.activation_offloading
    return overhead + _FORWARD_SHARE * again + extras


def _reasons(work: Workload, compute: Compute) -> dict[str, str]:
    asked, needed = work.config.compute, "it is part of the fastest way to fit"
    implied = [key for key in ("checkpointed_blocks", "activation_offloading") if getattr(asked, key) != "auto"]
    implied = [key for key in implied if getattr(asked, key)]
    checkpointing = f"compute.{implied[0]} needs it" if implied else needed
    tiling = "rows are long, and every block is recomputed anyway" if _wants_least_memory(work, compute) else needed
    reasons = {"activation_checkpointing": checkpointing if compute.activation_checkpointing else "not needed to fit"}
    reasons |= {"checkpointed_blocks": "the fewest with which it fits"} if compute.checkpointed_blocks else {}
    reasons |= {"tiled_mlp": tiling} if compute.tiled_mlp else {}
    reasons |= {"activation_offloading": needed} if compute.activation_offloading else {}
    return {key: reason for key, reason in reasons.items() if getattr(asked, key) == "auto"}
