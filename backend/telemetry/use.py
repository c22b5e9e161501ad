"""Whether a GPU is free. The queue, device leases, the check, `doctor` and Machine all take the answer from here."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from trainwright.backend.store.claims import turn_holder
from trainwright.backend.telemetry.readings import GpuReading
from trainwright.backend.units import size

UseKind = Literal["free", "run", "work", "other"]
"""`work` is the workspace's own, such as an export, which makes way for a run. `other` may never leave."""
Processes = Mapping[int, int]
"""The bytes that each holds, by pid; 0 where the driver does not say."""

_MOST_DISPLAY_BYTES = 3 << 30
_USUAL_DISPLAY_BYTES = 3 << 29
# An idle notebook's context is no reason to wait all night.
_IDLE_BYTES = 1 << 30
_IDLE_PERCENT = 10
_MOST_DISPLAY_PERCENT = 80
_LEAST_CONTEXT_BYTES = 64 << 20
"""Nothing computes in less. A card reports load with none while it scrubs its memory, or after a crash."""


@dataclass(frozen=True)
class GpuUse:
    kind: UseKind
    user: str | None = None
    """In words, such as "another program (pid 4242)". None if the GPU is free."""
    evidence: str | None = None
    """Where the readings alone would leave a person in doubt."""


def display_bytes(used: int, is_active: bool, drawing: Processes, computing: Processes) -> int:
    """A container or WSL hides the desktop's processes, so memory that nothing else accounts for is taken for its."""
    if not (is_active or drawing):
        return 0
    seen, rest = sum(drawing.values()), max(0, used - sum(computing.values()))
    if seen:  # More than any desktop takes is a game's or a renderer's.
        return min(seen, _MOST_DISPLAY_BYTES)
    return rest if rest <= _MOST_DISPLAY_BYTES else _USUAL_DISPLAY_BYTES


def use_of(root: Path, gpu: GpuReading, runs: Mapping[str, str]) -> GpuUse:
    """`runs` names the run that trains on each GPU, by UUID."""
    if gpu.uuid in runs:
        return GpuUse("run", runs[gpu.uuid])
    if work := turn_holder(root, gpu.uuid):
        return GpuUse("work", work)
    if is_busy(gpu):
        if gpu.pids:
            return GpuUse("other", f"another program (pid {', '.join(map(str, gpu.pids[:4]))})")
        signs = [f"{gpu.load_percent}% load"] * bool(gpu.load_percent)
        signs += [f"{size(gpu.memory_used_bytes)} held"] * bool(gpu.memory_used_bytes)
        return GpuUse("other", "another program", f"{' and '.join(signs)}, by no process that can be seen from here")
    if gpu.memory_used_bytes is None and gpu.pids is None:
        return GpuUse("free", evidence="the driver shows neither its memory nor its processes")
    if (gpu.load_percent or 0) > _IDLE_PERCENT and not gpu.display_bytes:
        return GpuUse("free", evidence="it reports load, but no program holds memory on it")
    if gpu.display_bytes >= _LEAST_CONTEXT_BYTES:
        return GpuUse("free", evidence=f"the display uses {size(gpu.display_bytes)}")
    return GpuUse("free")


def is_busy(gpu: GpuReading) -> bool:
    """With anything but a display. A container hides other people's processes, but not their load and memory."""
    only_draws = gpu.display_bytes and not gpu.pids
    is_loaded = (gpu.load_percent or 0) > (_MOST_DISPLAY_PERCENT if only_draws else _IDLE_PERCENT)
    if gpu.memory_used_bytes is None:
        return bool(gpu.pids) or is_loaded
    has_context = bool(gpu.pids) or gpu.memory_used_bytes >= _LEAST_CONTEXT_BYTES
    return gpu.memory_used_bytes - gpu.display_bytes > _IDLE_BYTES or (is_loaded and has_context)
