"""Sweeping away what killed processes left in a run's folder."""

import contextlib
from pathlib import Path

from trainwright.backend.checkpoints.base.location import PARENT_MODEL
from trainwright.backend.checkpoints.side_files import behaviour_file, pin_file, verdict_file
from trainwright.backend.errors import InputError
from trainwright.backend.store.drafts import remove_folder, sweep_drafts
from trainwright.backend.store.evaluations import EVALUATIONS_FOLDER
from trainwright.backend.store.records import ACTIVE
from trainwright.backend.store.run_folder import RunFolder, run_folders
from trainwright.backend.store.work_dir import work_dirs

REMOVED = "removed"
"""What is being deleted is a draft of this name, whatever its own was."""
ANY_ID = f"{'[0-9]' * 6}-{'[0-9]' * 4}-{'[0-9a-f]' * 6}"
"""A glob for the id of a run or a job."""

DraftPlace = tuple[Path, str]
"""A folder, and a glob for the names that drafts in it may be of."""


def draft_places(run: RunFolder) -> list[DraftPlace]:
    """None while locks cannot tell them from work in progress."""
    return [] if _may_be_at_work_elsewhere(run) else _draft_places(run)


def _draft_places(run: RunFolder) -> list[DraftPlace]:
    own = ("*.json", run.name_file.name, run.note_file.name, run.reference.name, PARENT_MODEL)
    inner = (run.ranks, run.checkpoints, run.base_model, run.kernels, run.path / EVALUATIONS_FOLDER)
    return [*((run.path, name) for name in own), *((folder, "*") for folder in inner)]


def workspace_draft_places(root: Path) -> list[DraftPlace]:
    """The workspace may be a folder that holds other things too, such as `.env.20260101`."""
    evaluations = [(each / EVALUATIONS_FOLDER, names) for each in work_dirs(root) for names in (ANY_ID, REMOVED)]
    return [(root, ANY_ID), (root, REMOVED), (root / "exports", "*"), *evaluations]


def sweep_run(run: RunFolder, ranks_ended: bool = False) -> None:
    """Safe at any time, unless `ranks_ended`, which only the run's supervisor or the queue can know."""
    if not ranks_ended and _may_be_at_work_elsewhere(run):
        return
    for folder, names in _draft_places(run):
        sweep_drafts(folder, names)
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
    """Also the runs that were never finished being created or removed, and unfinished exports and evaluations."""
    for folder, names in workspace_draft_places(root):
        sweep_drafts(folder, names)
    for run in run_folders(root):
        sweep_run(run)
