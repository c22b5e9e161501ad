"""Readings of the host and of each rank, through psutil."""

import contextlib
import math
import os
import socket
import time
from collections.abc import Sequence
from pathlib import Path

import psutil

from trainwright.backend.store.records import Heartbeat
from trainwright.backend.telemetry.readings import HostReading, RankReading
from trainwright.backend.workers import program_of

HOST = socket.gethostname()

_CGROUP = Path("/sys/fs/cgroup")


def _cgroup_numbers(name: str) -> list[int]:
    """A container's limit; nothing if there is none."""
    try:
        return [int(word) for word in (_CGROUP / name).read_text().split()]
    except (OSError, ValueError):
        return []


def usable_cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores = min(allowed, psutil.cpu_count(logical=False) or allowed)
    quota = _cgroup_numbers("cpu.max")
    return min(cores, math.ceil(quota[0] / quota[1])) if quota else cores


def usable_memory_bytes() -> int:
    limits = [*_cgroup_numbers("memory.max"), *_cgroup_numbers("memory/memory.limit_in_bytes")]
    return min([psutil.virtual_memory().total, *limits])


def spare_memory_bytes() -> int:
    """What a new process could take now, without swapping."""
    return min(psutil.virtual_memory().available, usable_memory_bytes())


def memory_of_ranks() -> int:
    """Of every run on this machine, with their launchers. It is free again when they end."""
    total = 0
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if program_of(process.cmdline()) in ("rank", "torchrun"):
                total += process.memory_info().rss
    return total


def kernel_memory_kills() -> int:
    """How many processes the kernel has ended for lack of memory, in any container, since the machine started."""
    try:
        return int(dict(map(str.split, Path("/proc/vmstat").read_text().splitlines())).get("oom_kill", 0))
    except (OSError, ValueError):
        return 0


def free_disk_bytes(path: Path) -> int:
    return psutil.disk_usage(_nearest_existing(path)).free


def _nearest_existing(path: Path) -> str:
    return str(next(folder for folder in (path, *path.parents) if folder.exists()))


def rank_process(beat: Heartbeat) -> psutil.Process | None:
    """The rank's process if it still lives. A pid alone could by now be someone else's."""
    try:
        process = psutil.Process(beat.pid)
        same = beat.host == HOST and abs(process.create_time() - beat.pid_created_at) < 2
        return process if same and process.status() != psutil.STATUS_ZOMBIE else None
    except psutil.Error:
        return None


class HostMonitor:
    """CPU load is a difference between two moments, so the first reading of it is None."""

    def __init__(self, disk: Path) -> None:
        self._disk = disk
        self._clocks: dict[int | None, tuple[float, float, float | None]] = {}

    def host(self) -> HostReading:
        times, memory = psutil.cpu_times(), psutil.virtual_memory()
        disk = psutil.disk_usage(_nearest_existing(self._disk))
        cores = psutil.cpu_count() or 1
        load = self._percent(None, (times.user + times.nice + times.system) / cores)
        return HostReading(
            cores=cores,
            cpu_percent=None if load is None else min(load, 100),
            memory_used_bytes=memory.total - memory.available,
            memory_total_bytes=memory.total,
            disk_free_bytes=disk.free,
            disk_total_bytes=disk.used + disk.free,
        )

    def ranks(self, beats: Sequence[Heartbeat]) -> list[RankReading]:
        readings = []
        for beat in beats:
            try:
                if process := rank_process(beat):
                    times = process.cpu_times()
                    load = self._percent(beat.pid, times.user + times.system)
                    if memory := process.memory_info().rss:  # One that is ending has let go of it all.
                        readings.append(
                            RankReading(rank=beat.rank, pid=beat.pid, cpu_percent=load, memory_bytes=memory)
                        )
            except psutil.Error:
                continue  # It ended between two calls.
        return readings

    def _percent(self, pid: int | None, busy_seconds: float) -> float | None:
        # psutil's own cpu_percent keeps its last moment for each thread, and the console answers from many.
        now = time.monotonic()
        if pid not in self._clocks:
            self._clocks[pid] = (now, busy_seconds, None)
        then, busy_then, percent = self._clocks[pid]
        if now - then >= 0.25:
            percent = round(100 * (busy_seconds - busy_then) / (now - then), 1)
            self._clocks[pid] = (now, busy_seconds, percent)
        return percent
