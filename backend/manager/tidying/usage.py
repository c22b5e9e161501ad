"""What takes the room in a workspace."""

import shutil
from pathlib import Path

from pydantic import BaseModel

from trainwright.backend.checkpoints.disk_use import Tally, disk_use
from trainwright.backend.checkpoints.leftovers import workspace_draft_places
from trainwright.backend.data.holds import STARTING_POINTS
from trainwright.backend.data.sources import UPLOADS
from trainwright.backend.manager.evaluation.kept import kept_in
from trainwright.backend.manager.jobs.folder import JOBS_FOLDER
from trainwright.backend.manager.recorder import HISTORY_FOLDER
from trainwright.backend.manager.tidying.candidates import cache_entries
from trainwright.backend.manager.tidying.dependents import EXPORTS
from trainwright.backend.manager.tidying.labels import name_of
from trainwright.backend.store.drafts import drafts_in
from trainwright.backend.store.evaluations import EVALUATIONS_FOLDER
from trainwright.backend.store.run_folder import RunFolder, run_folders

_LARGEST = 10


class RunUsage(BaseModel):
    run_id: str
    name: str
    checkpoints: int
    size_bytes: int
    freed_bytes: int
    """By removing it."""


class Usage(BaseModel):
    size_bytes: int
    parts: dict[str, int]
    """A file with several hard links counts in the first part that has one."""
    runs: int
    largest_runs: list[RunUsage]
    disk_free_bytes: int
    disk_total_bytes: int


def usage_of(root: Path, cache: Path) -> Usage:
    tally, runs = Tally(), sorted(run_folders(root), key=lambda run: run.id)
    sizes = {run: tally.add(run.path).size_bytes for run in runs}
    drafts = [
        each
        for folder, names in workspace_draft_places(root)
        if folder in (root, root / EVALUATIONS_FOLDER)
        for each in drafts_in(folder, names)
    ]
    own_cache = root / ".cache"
    entries = [path for each in cache_entries(root, cache) if each.within != own_cache for path in each.paths]
    places = {
        "Exports": _with_target(root / EXPORTS),
        "Evaluations outside runs": [each.folder.path for each in kept_in(root)],
        "Starting points": _with_target(root / STARTING_POINTS),
        "Uploads": _with_target(root / UPLOADS),
        "Caches": [*_with_target(own_cache), *entries, root / HISTORY_FOLDER],
        "Jobs, drafts and the index": [root / JOBS_FOLDER, root / "index.db", *root.glob(".scratch-*"), *drafts],
    }
    parts = {"Runs": sum(sizes.values())} | {title: tally.add(*paths).size_bytes for title, paths in places.items()}
    disk = shutil.disk_usage(next(folder for folder in (root, *root.parents) if folder.exists()))
    largest = map(_of_run, sorted(runs, key=lambda run: -sizes[run])[:_LARGEST])
    return Usage(
        size_bytes=sum(parts.values()),
        parts=parts,
        runs=len(runs),
        largest_runs=sorted(largest, key=lambda run: -run.size_bytes),
        disk_free_bytes=disk.free,
        disk_total_bytes=disk.total,
    )


def _with_target(folder: Path) -> list[Path]:
    """One of the workspace's own folders may have been moved to a larger disk, and linked."""
    return [folder, folder.resolve()] if folder.is_symlink() and folder.exists() else [folder]


def _of_run(run: RunFolder) -> RunUsage:
    use, steps = disk_use(run.path), run.checkpoint_steps()
    return RunUsage(
        run_id=run.id, name=name_of(run), checkpoints=len(steps), size_bytes=use.size_bytes, freed_bytes=use.freed_bytes
    )
