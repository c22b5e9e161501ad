"""Telling a desktop's display, which owns no GPU, from a program that does."""

from collections.abc import Mapping

from trainwright.backend.telemetry.readings import GpuReading

Processes = Mapping[int, int]
"""The bytes that each holds, by pid; 0 where the driver does not say."""

_MOST_DISPLAY_BYTES = 3 << 30
_USUAL_DISPLAY_BYTES = 3 << 29
# An idle notebook's context is no reason to wait all night.
_IDLE_BYTES = 1 << 30
_IDLE_PERCENT = 10
_MOST_DISPLAY_PERCENT = 80


def display_bytes(used: int, is_active: bool, drawing: Processes, computing: Processes) -> int:
    """A container or WSL hides the desktop's processes, so memory that nothing else accounts for is taken for its."""
    if not (is_active or drawing):
        return 0
    seen, rest = sum(drawing.values()), max(0, used - sum(computing.values()))
    if seen:  # More than any desktop takes is a game's or a renderer's.
        return min(seen, _MOST_DISPLAY_BYTES)
    return rest if rest <= _MOST_DISPLAY_BYTES else _USUAL_DISPLAY_BYTES


def is_in_use(gpu: GpuReading) -> bool:
    """By anything but a display. From inside a container, other people's processes cannot be seen, but memory can."""
    if gpu.memory_used_bytes is None:
        return bool(gpu.pids)
    load = gpu.load_percent or 0
    return (
        gpu.memory_used_bytes - gpu.display_bytes > _IDLE_BYTES
        or (bool(gpu.pids) and load > _IDLE_PERCENT)
        or (gpu.memory_used_bytes > _IDLE_BYTES and load > _MOST_DISPLAY_PERCENT)
    )
