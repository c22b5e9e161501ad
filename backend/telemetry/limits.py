"""The memory and CPU time that this process may use: the tightest limit of its cgroup and of those above it.

Containers, systemd and Slurm all set limits in this way, under version 1 or 2, or with controllers of both.
"""

import contextlib
import functools
import math
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import psutil

PROC = Path("/proc")


def _text(file: Path) -> str:
    try:
        return os.fsdecode(file.read_bytes())
    except OSError:
        return ""


def _numbers(*files: Path) -> list[int]:
    """Without `max` and -1, which stand for no limit."""
    return [int(word) for file in files for word in _text(file).split() if word.isdecimal()]


def _counters(file: Path) -> dict[str, int]:
    return {name: int(value) for name, value in re.findall(r"^(\w+) (\d+)$", _text(file), re.MULTILINE)}


def _unescaped(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), field)


def cgroups(controller: str, pid: int | None = None) -> list[Path]:
    """The folder of a process's cgroup, then those of its ancestors as far up as they are mounted."""
    entries = (line.split(":", 2) for line in _text(PROC / str(pid or "self") / "cgroup").splitlines())
    places = {name: PurePosixPath(place) for _, names, place in entries for name in names.split(",")}
    is_first_version = controller in places
    if (place := places.get(controller if is_first_version else "")) is None:
        return []
    chains = []
    for line in _text(PROC / "self/mountinfo").splitlines():
        mount, _, disk = (part.split(" ") for part in line.partition(" - "))
        if (disk[0] == "cgroup" and controller in disk[-1].split(",")) if is_first_version else disk[0] == "cgroup2":
            root, top = _unescaped(mount[3]), Path(_unescaped(mount[4]))
            # Some containers name the host's cgroup, and mount only their own.
            below = place.relative_to(root) if place.is_relative_to(root) and ".." not in place.parts else Path()
            chains.append([top / each for each in (below, *below.parents) if (top / each).is_dir()])
    return max(chains, key=len, default=[])


@dataclass(frozen=True)
class Memory:
    """Of the machine, or of one cgroup."""

    total_bytes: int
    used_bytes: int
    """Without the cache of files, which the kernel gives up when it must."""
    cgroup: Path | None = None

    @property
    def spare_bytes(self) -> int:
        return max(0, self.total_bytes - self.used_bytes)


def memories() -> list[Memory]:
    """Each that limits this process, from its own cgroup's to the machine's."""
    machine, found = psutil.virtual_memory(), []
    chain = cgroups("memory")
    for folder in chain:
        counters = _counters(folder / "memory.stat")
        # Above `memory.high` a process is not killed, but all but stopped.
        limits = _numbers(*(folder / f"memory.{name}" for name in ("max", "high", "limit_in_bytes")))
        if folder == chain[-1] and "hierarchical_memory_limit" in counters:  # Of ancestors that are not mounted.
            limits.append(counters["hierarchical_memory_limit"])
        if (limit := min(limits, default=machine.total)) < machine.total:
            charged = sum(_numbers(folder / "memory.current", folder / "memory.usage_in_bytes"))
            caches = ("active_file", "inactive_file", "slab_reclaimable")
            cached = sum(counters.get(f"total_{name}", counters.get(name, 0)) for name in caches)
            found.append(Memory(limit, min(limit, max(0, charged - cached)), folder))
    return [*found, Memory(machine.total, machine.total - machine.available)]


def memory_after(ending: Mapping[int, int]) -> int:
    """What could be taken once some processes, given by pid with their bytes, have ended."""
    places = {pid: cgroups("memory", pid) for pid in ending}

    def freed(memory: Memory) -> int:
        return sum(size for pid, size in ending.items() if memory.cgroup in (None, *places[pid]))

    return min(min(memory.total_bytes, memory.spare_bytes + freed(memory)) for memory in memories())


def _quotas() -> Iterator[tuple[float, Path]]:
    for folder in cgroups("cpu"):
        found = _numbers(*(folder / f"cpu.{name}" for name in ("max", "cfs_quota_us", "cfs_period_us")))
        if len(found) == 2:
            yield found[0] / found[1], folder


@dataclass(frozen=True)
class Cpus:
    share: float
    """How many CPUs' worth of time it may take."""
    allowed: list[int]
    """Those that it may run on, which is also how a cpuset shows."""
    cgroup: Path | None
    """The one whose quota is tighter than that."""

    def busy_seconds(self) -> float:
        """Spent so far by all who share them."""
        if self.cgroup is None:
            times = psutil.cpu_times(percpu=True)
            # A container may number its CPUs afresh.
            own = [times[cpu] for cpu in self.allowed] if max(self.allowed) < len(times) else times
            return sum(each.user + each.nice + each.system for each in own)
        if (microseconds := _counters(self.cgroup / "cpu.stat").get("usage_usec")) is not None:
            return microseconds / 1e6
        if nanoseconds := _numbers(self.cgroup / "cpuacct.usage"):
            return nanoseconds[0] / 1e9
        seconds = 0.0  # Version 1 counts time only where `cpuacct` is mounted with `cpu`.
        for pid in _numbers(*(Path(folder, "cgroup.procs") for folder, _, _ in os.walk(self.cgroup))):
            with contextlib.suppress(psutil.Error):
                seconds += sum(psutil.Process(pid).cpu_times()[:4])
        return seconds


def cpus() -> Cpus:
    allowed = sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))
    quota, folder = min(_quotas(), default=(math.inf, None))
    return Cpus(quota, allowed, folder) if quota < len(allowed) else Cpus(len(allowed), allowed, None)


def usable_cores() -> int:
    """How many threads can compute at once. A core's second hardware thread adds nothing to a matmul."""
    most = math.ceil(cpus().share)
    return min(most, psutil.cpu_count(logical=False) or most)


@functools.cache
def cpu_has_bf16() -> bool:
    return not {"avx512_bf16", "amx_bf16"}.isdisjoint(_text(PROC / "cpuinfo").split())
