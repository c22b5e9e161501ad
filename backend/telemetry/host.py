"""Readings of the host and of each rank, through psutil."""

import contextlib
import math
import socket
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import psutil

from trainwright.backend.store.records import Heartbeat
from trainwright.backend.store.run_folder import RunFolder
from trainwright.backend.telemetry.limits import cpus, memories, memory_after
from trainwright.backend.telemetry.readings import HostReading, RankReading
from trainwright.backend.telemetry.sensors import Sensors
from trainwright.backend.workers import program_of

HOST = socket.gethostname()
LEAST_SECONDS = 0.25
"""Between the two moments of a reading of load."""

_STALE_SECONDS = 30


def spare_memory_bytes() -> int:
    """What a new process could take now, without swapping."""
    return memory_after({})


def memory_of_ranks() -> dict[int, int]:
    """By pid, of every run on this machine, with their launchers. It is free again when they end."""
    held = {}
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if program_of(process.cmdline()) in ("rank", "torchrun"):
                held[process.pid] = process.memory_info().rss
    return held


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


def living_rank(beat: Heartbeat) -> psutil.Process | None:
    """Whichever folder it trains. A pid alone could by now be someone else's."""
    try:
        process = psutil.Process(beat.pid)
        same = beat.host == HOST and abs(process.create_time() - beat.pid_created_at) < 2
        return process if same and process.status() != psutil.STATUS_ZOMBIE else None
    except psutil.Error:
        return None


def working_folder(process: psutil.Process) -> Path | None:
    """A path to it that holds through a rename, and from outside its container."""
    try:
        return Path(f"/proc/{process.pid}/cwd" if sys.platform == "linux" else process.cwd())
    except psutil.Error:
        return None


def works_in(process: psutil.Process, folder: Path) -> bool:
    return _is_same(working_folder(process), folder)


def _is_same(place: Path | None, folder: Path) -> bool:
    try:
        return place is not None and place.samefile(folder)
    except OSError:
        return False


def rank_process(beat: Heartbeat, run: RunFolder) -> psutil.Process | None:
    """The rank's process, if it lives and trains this very folder: a copy of the folder has its heartbeats too.

    Every release starts its ranks in the run's folder.
    """
    if not (process := living_rank(beat)) or works_in(process, run.path):
        return process
    with contextlib.suppress(OSError):
        if (place := working_folder(process)) and RunFolder(place).spec_file.exists():
            return None
    # It is another user's, or a model's own code has changed its working folder.
    with contextlib.suppress(psutil.Error):
        words = process.cmdline()
        if program_of(words) == "rank" and _is_same(Path(words[-1]), run.path):
            return process
    return None


class HostMonitor:
    """CPU load is a difference between two moments, so the first reading of it, or after a long pause, is None."""

    def __init__(self, disk: Path) -> None:
        self._disk, self._sensors = disk, Sensors()
        self._clocks: dict[int | None, tuple[float, float, float | None]] = {}

    def host(self) -> HostReading:
        """Within the limits of this process, where those are tighter than the machine's."""
        limits, own = memories(), cpus()
        total, spare = min(each.total_bytes for each in limits), min(each.spare_bytes for each in limits)
        disk = psutil.disk_usage(_nearest_existing(self._disk))
        load = self._percent(None, own.busy_seconds() / own.share)
        return HostReading(
            cores=math.ceil(own.share),
            cpu_percent=None if load is None else min(max(load, 0), 100),
            memory_used_bytes=total - spare,
            memory_total_bytes=total,
            disk_free_bytes=disk.free,
            disk_total_bytes=disk.used + disk.free,
            temperature_celsius=self._sensors.celsius(),
            power_watts=self._sensors.watts(),
        )

    def ranks(self, beats: Sequence[Heartbeat], run: RunFolder) -> list[RankReading]:
        readings = []
        for beat in beats:
            try:
                if process := rank_process(beat, run):
                    load = self.load_of(process)
                    if memory := process.memory_info().rss:  # One that is ending has let go of it all.
                        readings.append(
                            RankReading(rank=beat.rank, pid=beat.pid, cpu_percent=load, memory_bytes=memory)
                        )
            except psutil.Error:
                continue  # It ended between two calls.
        return readings

    def load_of(self, process: psutil.Process) -> float | None:
        times = process.cpu_times()
        return self._percent(process.pid, times.user + times.system)

    def _percent(self, pid: int | None, busy_seconds: float) -> float | None:
        # psutil's own cpu_percent keeps its last moment for each thread, and the console answers from many.
        now = time.monotonic()
        if pid is None:
            self._clocks = {key: each for key, each in self._clocks.copy().items() if now - each[0] < _STALE_SECONDS}
        then, busy_then, percent = self._clocks.setdefault(pid, (now, busy_seconds, None))
        if now - then >= LEAST_SECONDS:
            percent = round(100 * (busy_seconds - busy_then) / (now - then), 1)
            self._clocks[pid] = (now, busy_seconds, percent)
        return percent
