"""Which devices the workspace's own work holds or waits for. With no GPU, the cores together are the one device."""

import contextlib
import fcntl
import os
from pathlib import Path
from typing import IO

from trainwright.backend.errors import InputError
from trainwright.backend.store.files import is_held, is_held_here, read_from
from trainwright.backend.store.records import ACTIVE, RunState
from trainwright.backend.store.run_folder import RunFolder, run_folders
from trainwright.backend.store.work_dir import is_full, is_read_only, work_dir, work_dirs

CPU = "cpu"


def active_runs(root: Path) -> list[tuple[RunFolder, RunState]]:
    """In the order in which they were queued."""
    found = []
    for run in run_folders(root):
        with contextlib.suppress(InputError, OSError):  # One damaged folder must not hold up the others.
            if (state := run.state_or_guess()).status in ACTIVE:
                found.append((run, state))
    return sorted(found, key=lambda entry: entry[1].queued_at)


def watcher_file(root: Path) -> Path:
    return root / ".watcher.lock"


def is_watched(root: Path) -> bool:
    """Whether a process looks after the queue."""
    return is_held_here(watcher_file(root))


def is_stranded(run: RunFolder) -> bool:
    """Whether no process is at hand that could write to a queued run's folder, and so start it."""
    root = run.path.parent
    return (is_read_only(root) or is_read_only(run.path)) and not (is_read_only(root) and is_watched(root))


def _holds_devices(run: RunFolder, state: RunState) -> bool:
    """Where the disk is read-only or full, the queue can neither start a run nor always record that one has died."""
    if state.slurm_job:
        return False
    return run.is_supervised() if state.status == "running" else not (is_stranded(run) or is_full(run.path))


def devices_claimed(root: Path) -> dict[str, str]:
    """Those that a run here is using or waiting for, each with the run that has it first, in words."""
    claimed: dict[str, str] = {}
    for run, state in sorted(active_runs(root), key=lambda entry: entry[1].status != "running"):
        with contextlib.suppress(InputError):
            if _holds_devices(run, state):
                for device in (state.gpus if state.status == "running" else run.spec().compute.gpus) or [CPU]:
                    claimed.setdefault(device, f"run {run.id}")
    return claimed


def gpus_running(root: Path) -> set[str]:
    """Those on which a run here is training now."""
    running = [(run, state) for run, state in active_runs(root) if state.status == "running"]
    return {gpu for run, state in running if state.slurm_job or run.is_supervised() for gpu in state.gpus}


def turn_file(root: Path, device: str) -> Path:
    return root / f".turn-{device.replace('/', '-')}.lock"


def hold_turn(root: Path, device: str, work: str) -> IO[str]:
    """Under the queue lock. The device is held for `work`, such as "the playground", until the file is closed."""
    file = turn_file(work_dir(root), device).open("w+", encoding="utf-8")
    print(work, end="", file=file, flush=True)
    fcntl.flock(file, fcntl.LOCK_SH)
    return file


def turn_holder(root: Path, device: str) -> str | None:
    for file in (turn_file(folder, device) for folder in work_dirs(root)):
        if os.access(file, os.R_OK) and is_held(file):
            return read_from(file, 0).decode() or "other work"
    return None
