"""Telling the copy of an active run from its original, whose processes, job and place in the queue it only names."""

import contextlib
import os
from pathlib import Path
from typing import Any

import psutil

from trainwright.backend.checkpoints.leftovers import sweep_run
from trainwright.backend.errors import spelt_out
from trainwright.backend.store.drafts import drafting, replace_file
from trainwright.backend.store.records import RunState
from trainwright.backend.store.run_folder import RunFolder
from trainwright.backend.telemetry.host import living_rank, working_folder


def home_of(run: RunFolder) -> str:
    """For `RunState.home`."""
    return spelt_out(str(run.path.resolve()))


def is_another_run(place: Path, run: RunFolder) -> bool:
    """Not if `place` is only another path to the same folder, or the one from which it was moved."""
    try:
        return RunFolder(place).spec_file.is_file() and not (place.samefile(run.path) or _shows_writes_to(place, run))
    except OSError:
        return False


def _shows_writes_to(place: Path, run: RunFolder) -> bool:
    """A second mount of a network or FUSE disk gives the same folder another device and inode."""
    with contextlib.suppress(OSError), drafting(run.path / "probe.json") as probe:
        return (place / probe.name).exists()
    return False


def original_of(run: RunFolder, state: RunState) -> Path | None:
    """The folder that this one was copied from while the run was active there, if that is still to be found."""
    # Its ranks tell where earlier releases recorded no home, and where the original has been moved since.
    ranks = filter(None, map(living_rank, run.heartbeats(state.attempt) if state.status == "running" else ()))
    places = [*([Path(state.home)] if state.home else []), *filter(None, map(working_folder, ranks))]
    return next((place.resolve() for place in places if is_another_run(place, run)), None)


def moved_to(run: RunFolder, descriptor: int) -> RunFolder | None:
    """Where the folder whose lock this process holds is now, if no longer at its path. A copy may have taken that."""
    with contextlib.suppress(OSError):  # It is asked several times a second.
        if (held := os.fstat(descriptor)).st_nlink == 1 and os.path.samestat(held, run.lock_file.stat()):
            return None
    for file in psutil.Process().open_files():
        # By path, since a disk that fails to answer for a moment, or renumbers its inodes, has moved nothing.
        if file.fd == descriptor and (place := Path(file.path).parent) != run.path.resolve():
            with contextlib.suppress(OSError):
                if not (run.path.exists() and place.samefile(run.path)) and RunFolder(place).spec_file.exists():
                    return RunFolder(place)
    return None


def as_a_copy(run: RunFolder, state: RunState, original: Path) -> dict[str, Any]:
    """The changes that end a copy's state. Looking at a backup must not start training in it."""
    home = home_of(RunFolder(original))
    cause = f"This is a copy of {home}, made while that was {state.status}."
    return {
        "status": "interrupted",
        "ended_at": max((beat.time for beat in run.heartbeats(state.attempt)), default=state.queued_at),
        "diagnosis": f"{cause} The original is not affected. Resume the copy to train it here too.",
        "home": home,
        "slurm_job": None,
        "gpus": [],
    }


def mark_as_copy(run: RunFolder, state: RunState, original: Path) -> None:
    """Under the queue lock."""
    changes = as_a_copy(run, state, original)
    step = max((beat.step for beat in run.heartbeats(state.attempt)), default=state.resume_step)
    run.note("ended", step, changes["diagnosis"], **changes)
    sweep_run(run, ranks_ended=True)
    run.reserve_file.unlink(missing_ok=True)
    unshare(run)


def unshare(run: RunFolder) -> None:
    """Gives it its own of each file that is written in place. After `cp -al`, they are the other folder's too."""
    telemetry = run.path.glob(f"{run.telemetry_file(0).stem}*.jsonl")
    for file in (run.events_file, run.log_file, *telemetry, *run.path.glob("trackers/**/*")):
        if file.is_file() and file.stat().st_nlink > 1:
            replace_file(file, file.read_bytes(), durable=True)
