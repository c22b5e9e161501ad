"""Which of a machine's GPUs `auto` takes, and how many."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from trainwright.backend.store.claims import devices_claimed, gpus_running
from trainwright.backend.telemetry.readings import GpuReading
from trainwright.backend.telemetry.use import use_of
from trainwright.backend.units import listed

_LIKE_MEMORY = 0.9
"""Error correction, which can be switched, takes a sixteenth of some cards' memory."""


@dataclass(frozen=True)
class Occupancy:
    """GPUs by UUID."""

    ours: Collection[str] = ()
    """Held or waited for by the workspace's runs."""
    theirs: Collection[str] = ()
    """Held by other programs, which may never leave."""


def occupancy(root: Path, gpus: Sequence[GpuReading], claimed: Collection[str] | None = None) -> Occupancy:
    """A GPU on which other work of ours has its turn counts as free, since that makes way for a run."""
    busy = {gpu.uuid for gpu in gpus if use_of(root, gpu, {}).kind == "other"}
    if claimed is None:
        claimed = devices_claimed(root) if len(gpus) > 1 else ()  # With one, there is nothing to choose.
    return Occupancy(claimed, busy and busy - gpus_running(root))


def best_kind(gpus: Sequence[GpuReading]) -> list[GpuReading]:
    """Ranks go at the slowest one's pace, in the smallest one's memory, so unlike cards would only hold these back."""
    if not gpus:
        return []
    largest = max(map(_memory, gpus))
    # bf16 is worth some memory, but not more than half.
    best = max(
        (gpu for gpu in gpus if 2 * _memory(gpu) >= _LIKE_MEMORY * largest),
        key=lambda gpu: (gpu.has_bf16, not gpu.is_slice, round(_memory(gpu) / (1 << 30)), gpu.capability or (0, 0)),
    )
    return [
        gpu
        for gpu in gpus
        if (gpu.capability, gpu.is_slice) == (best.capability, best.is_slice)
        and _memory(gpu) >= _LIKE_MEMORY * _memory(best)
    ]


def _memory(gpu: GpuReading) -> int:
    return gpu.memory_total_bytes or 0


def count_for_auto(pool: Sequence[GpuReading], taken: Occupancy) -> tuple[int, str]:
    """With the reason. It would rather wait for our own runs, which end, than train at under half its speed."""
    if pool[0].is_slice:
        return 1, "a MIG slice trains alone"
    possible = [gpu for gpu in pool if gpu.uuid not in taken.theirs]
    free = [gpu for gpu in possible if gpu.uuid not in taken.ours]
    if len(free) == len(pool):
        return len(pool), "one for each GPU"
    if not possible and len(pool) == 1:
        return 1, f"{pool[0].label} is in use by another program, so the run waits for it"
    if not possible:
        return len(pool), "other programs hold every GPU of the best kind, so it takes those that come free"
    chosen = free if 2 * len(free) >= len(possible) else possible
    others = [gpu.label for gpu in pool if gpu not in chosen]
    words = "one for each free GPU" if chosen is free else "one for each GPU that is free after the runs ahead of it"
    return len(chosen), words + (f"; {listed(others)} {'is' if len(others) == 1 else 'are'} in use" if others else "")
