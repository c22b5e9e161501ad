"""Sweeping away what killed processes left in a run's folder."""

import contextlib
from pathlib import Path

from trainwright.backend.checkpoints.side_files import behaviour_file, pin_file, verdict_file
from trainwright.backend.errors import InputError
from trainwright.backend.store.drafts import remove_folder, sweep_drafts
from trainwright.backend.store.records import ACTIVE
from trainwright.backend.store.run_folder import RunFolder, run_folders


def sweep_run(run: RunFolder, ranks_ended: bool = False) -> None:
    """Safe at any time, unless `ranks_ended`, which only the run's supervisor or the queue can know."""
    if not ranks_ended and _may_be_at_work_elsewhere(run):
        return
    for path in (run.spec_file, run.state_file, run.reference):
        sweep_drafts(run.path, path.name)
    sweep_drafts(run.ranks, "*")
    sweep_drafts(run.checkpoints, "step-*")
    sweep_drafts(run.checkpoints, run.drafts.name)
    # A pin stays while a rank replaces its checkpoint.
    kinds = (verdict_file, behaviour_file, *[pin_file] * ranks_ended)
    with contextlib.suppress(OSError):  # A workspace may be read-only.
        for file in run.checkpoints.glob("step-*.*"):
            checkpoint = file.with_name(file.name.partition(".")[0])
            if not checkpoint.exists() and file in [kind(checkpoint) for kind in kinds]:
                file.unlink(missing_ok=True)
        if ranks_ended and run.drafts.exists():
            remove_folder(run.drafts)


def _may_be_at_work_elsewhere(run: RunFolder) -> bool:
    """On a network disk, a folder's lock is seen only by the host that holds it."""
    try:
        state = run.state()
    except InputError:
        return True
    return bool(state.slurm_job) and state.status in ACTIVE


def sweep_workspace(root: Path) -> None:
    """Also the runs that were never finished being created, and the exports that were half deleted."""
    sweep_drafts(root, f"{'[0-9]' * 6}-{'[0-9]' * 4}-??????")
    sweep_drafts(root / "exports", "*")
    for run in run_folders(root):
        sweep_run(run)
