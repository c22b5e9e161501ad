"""The processes on each GPU, the ranks of the workspace's runs, and whatever keeps the CPU busy."""

import contextlib
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from trainwright.backend.store.records import RunSpec, RunState
from trainwright.backend.store.run_folder import RunFolder
from trainwright.backend.telemetry.host import HostMonitor, rank_process
from trainwright.backend.telemetry.readings import GpuReading
from trainwright.backend.telemetry.use import is_busy
from trainwright.backend.workers import program_of

_FIRST_PID_NAMESPACE = 0xEFFFFFFC
_DRIVER_BYTES = 1 << 30
_CROWDED_PERCENT, _BUSY_PERCENT, _MOST_BUSY = 75, 25, 5
_SCRIPT = re.compile(r"[\w.-]+\.py")
_MODULE = re.compile(r"[A-Za-z_][\w.]*")
_PLAIN_FLAG = re.compile(r"-[uPOBsSEI]+")


@dataclass
class ProcessInfo:
    gpu: str | None
    """Such as "GPU 0". None for a process on the CPU alone."""
    pid: int | None
    """None where memory is held, but the driver lists no process."""
    gpu_memory_bytes: int | None
    visible: bool = False
    """False for a process of another container, or of the host, of which only the driver's figures are known."""
    user: str | None = None
    command: str | None = None
    """Without its arguments, which may hold secrets."""
    cpu_percent: float | None = None
    """100 is one whole core."""
    memory_bytes: int | None = None
    run_id: str | None = None
    rank: int | None = None
    job_id: str | None = None


def list_processes(
    root: Path, gpus: Sequence[GpuReading], runs: Sequence[tuple[RunFolder, RunSpec, RunState]], monitor: HostMonitor
) -> list[ProcessInfo]:
    """In the order of their GPUs. A process that uses several has an entry for each."""
    ranks = [
        (run, beat, state.gpus[beat.rank % spec.compute.processes :][:1])
        for run, spec, state in runs
        for beat in run.heartbeats(state.attempt)
        if rank_process(beat, run)
    ]
    ours = {beat.pid: (run.id, beat.rank) for run, beat, _ in ranks}
    found = []
    for gpu in gpus:
        held = dict(gpu.process_bytes)
        hidden = [pid for pid in held if pid not in ours and not _is_visible(pid)]
        for _, beat, given in ranks:
            if gpu.uuid in given and beat.pid not in held:
                # In a container the driver knows the rank by the host's pid, if it lists it at all.
                held[beat.pid] = held.pop(hidden.pop()) if len(hidden) == 1 else 0
        found += [ProcessInfo(gpu.label, pid, size or None, pid not in hidden) for pid, size in held.items()]
        if rest := _unexplained_bytes(gpu, held):
            found.append(ProcessInfo(gpu.label, None, rest))
    found += [ProcessInfo(None, pid, None, True) for pid in ours if all(each.pid != pid for each in found)]
    found += [ProcessInfo(None, pid, None, True) for pid in _busiest(monitor, {each.pid for each in found})]
    for each in found:
        if each.visible and each.pid:
            each.run_id, each.rank = ours.get(each.pid, (None, None))
            _describe(each, root, monitor)
    return found


def _busiest(monitor: HostMonitor, listed: set[int | None]) -> list[int]:
    """Only while the CPU is crowded, since that takes a look at every process."""
    loads, host = {}, monitor.host().cpu_percent
    for process in psutil.process_iter() if host is None or host >= _CROWDED_PERCENT else ():
        with contextlib.suppress(psutil.Error):
            if process.pid not in (*listed, os.getpid()) and (load := monitor.load_of(process) or 0) >= _BUSY_PERCENT:
                loads[process.pid] = load
    return sorted(loads, key=loads.__getitem__, reverse=True)[:_MOST_BUSY]


def _unexplained_bytes(gpu: GpuReading, held: Mapping[int, int]) -> int:
    """Memory that no listed process accounts for, if that is a sign of one more. The driver keeps some for itself."""
    used = gpu.memory_used_bytes or 0
    rest = max(0, used - max(sum(held.values()), gpu.display_bytes))
    if held:
        return rest if all(held.values()) and rest > _DRIVER_BYTES + used // 20 else 0
    return rest if is_busy(gpu) and not gpu.run_id else 0


def _is_visible(pid: int) -> bool:
    """In a container the driver may give the host's pids, and a process here may have the same by chance."""
    if not psutil.pid_exists(pid):
        return False
    with contextlib.suppress(OSError):
        if Path("/proc/self/ns/pid").stat().st_ino != _FIRST_PID_NAMESPACE:
            return bool(re.search(rb"nvidia|libcuda", Path(f"/proc/{pid}/maps").read_bytes()))
    return True


def _describe(info: ProcessInfo, root: Path, monitor: HostMonitor) -> None:
    """Another user's process may refuse any of these, and any may end meanwhile."""
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(info.pid)
        found = process.as_dict(["username", "name", "cmdline", "memory_info"])
        info.user, info.memory_bytes = found["username"], found["memory_info"] and found["memory_info"].rss
        info.command = safe_command(found["name"] or "", found["cmdline"] or [])
        info.cpu_percent = monitor.load_of(process)
        if info.run_id is None and program_of(found["cmdline"] or []):
            for words in (each.cmdline() for each in (process, *process.parents()[:2])):
                if program_of(words) == "job" and words[-2] == str(root):
                    info.job_id = Path(words[-1]).name


def safe_command(name: str, words: Sequence[str]) -> str:
    """The program, and the script or module that Python runs. No pattern could tell every secret, so the rest goes."""
    if (program := program_of(words)) and _MODULE.fullmatch(program.replace("-", "_")):
        return f"trainwright {program}"
    shown, rest = name.split()[:1], list(words[1:])  # A program may have put its arguments in its title.
    if words and os.path.basename(words[0]).startswith("python"):  # noqa: PTH119
        while rest and _PLAIN_FLAG.fullmatch(rest[0]):
            del rest[0]
        script = Path(rest[0]).name if rest and not rest[0].startswith("-") else ""
        if rest[:1] == ["-m"] and rest[1:] and _MODULE.fullmatch(rest[1]):
            shown, rest = shown + rest[:2], rest[2:]
        elif script and (script == name or _SCRIPT.fullmatch(script)):
            shown, rest = shown + [script] * (script != name), rest[1:]
    return " ".join(shown + ["…"] * bool(rest)).encode(errors="replace").decode()
