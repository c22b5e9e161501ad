"""Which devices the workspace's own work holds or waits for. With no GPU, the cores together are the one device."""

import contextlib
import fcntl
from pathlib import Path
from typing import IO

from trainwright.backend.errors import InputError
from trainwright.backend.store.files import is_held, read_from
from trainwright.backend.store.records import ACTIVE, RunState
from trainwright.backend.store.run_folder import RunFolder, run_folders

CPU = "cpu"


def active_runs(root: Path) -> list[tuple[RunFolder, RunState]]:
    """In the order in which they were queued."""
    found = []
    for run in run_folders(root):
        with contextlib.suppress(InputError):  # One damaged folder must not hold up the others.
            if (state := run.state()).status in ACTIVE:
                found.append((run, state))
    return sorted(found, key=lambda entry: entry[1].queued_at)


def devices_claimed(root: Path) -> dict[str, str]:
    """Those that a run here is using or waiting for, each with the run that has it first, in words."""
    claimed: dict[str, str] = {}
    for run, state in sorted(active_runs(root), key=lambda entry: entry[1].status != "running"):
        with contextlib.suppress(InputError):
            if not state.slurm_job:
                for device in (state.gpus if state.status == "running" else run.spec().compute.gpus) or [CPU]:
                    claimed.setdefault(device, f"run {run.id}")
    return claimed


def gpus_running(root: Path) -> set[str]:
    """Those on which a run here is training now."""
    return {gpu for _, state in active_runs(root) if state.status == "running" for gpu in state.gpus}


def turn_file(root: Path, device: str) -> Path:
    return root / f".turn-{device.replace('/', '-')}.lock"


def hold_turn(root: Path, device: str, work: str) -> IO[str]:
    """Under the queue lock. The device is held for `work`, such as "the playground", until the file is closed."""
    file = turn_file(root, device).open("w+", encoding="utf-8")
    print(work, end="", file=file, flush=True)
    fcntl.flock(file, fcntl.LOCK_SH)
    return file


def turn_holder(root: Path, device: str) -> str | None:
    file = turn_file(root, device)
    return (read_from(file, 0).decode() or "other work") if is_held(file) else None
