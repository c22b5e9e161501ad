"""Which devices are free. On a machine with no GPU, its cores together are the one device."""

import contextlib
from pathlib import Path

from trainwright.backend.errors import InputError
from trainwright.backend.manager.locks import is_held
from trainwright.backend.store.records import ACTIVE, RunState
from trainwright.backend.store.run_folder import RunFolder, run_folders
from trainwright.backend.telemetry.gpus import read_gpus
from trainwright.backend.telemetry.readings import GpuReading

CPU = "cpu"

# A desktop, or an idle notebook's context, is no reason to wait all night.
_IDLE_BYTES = 1 << 30


def active_runs(root: Path) -> list[tuple[RunFolder, RunState]]:
    """In the order in which they were queued."""
    found = []
    for run in run_folders(root):
        with contextlib.suppress(InputError):  # One damaged folder must not hold up the others.
            if (state := run.state()).status in ACTIVE:
                found.append((run, state))
    return sorted(found, key=lambda entry: entry[1].queued_at)


def turn_file(root: Path, device: str) -> Path:
    return root / f".turn-{device.replace('/', '-')}.lock"


def _in_use(gpu: GpuReading) -> bool:
    """From inside a container, other people's processes cannot be seen, but their memory can."""
    if gpu.memory_used_bytes is None:
        return bool(gpu.pids)
    return gpu.memory_used_bytes > _IDLE_BYTES or (bool(gpu.pids) and (gpu.load_percent or 0) > 10)


def devices_in_use(root: Path) -> dict[str, str]:
    """Each with its user in words. A run's GPUs are among them, so ask the runs first."""
    users = {CPU: "a rehearsal"} if is_held(turn_file(root, CPU)) else {}
    for gpu in read_gpus():
        if is_held(turn_file(root, gpu.uuid)):
            users[gpu.uuid] = "a rehearsal, a verification or the playground"
        elif _in_use(gpu):
            users[gpu.uuid] = f"another program, on GPU {gpu.index}"
    return users


def devices_claimed(root: Path) -> set[str]:
    """Those that a run here is using or waiting for."""
    claimed: set[str] = set()
    for run, state in active_runs(root):
        with contextlib.suppress(InputError):
            if not state.slurm_job:
                claimed.update((state.gpus if state.status == "running" else run.spec().compute.gpus) or [CPU])
    return claimed
