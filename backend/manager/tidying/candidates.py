"""Finding all that `clean` might take. A file counts only if it has a name and a place that Trainwright gives."""

# ruff: noqa: PTH112  # pathlib's tests raise in a folder that cannot be read.

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path

from trainwright.backend.checkpoints.leftovers import REMOVED, DraftPlace, draft_places, workspace_draft_places
from trainwright.backend.data.holds import STARTING_POINTS
from trainwright.backend.data.sources import UPLOADS
from trainwright.backend.errors import InputError
from trainwright.backend.manager.jobs.folder import job_draft_places, job_folders
from trainwright.backend.manager.jobs.listing import settled_state
from trainwright.backend.manager.jobs.names import RunNames
from trainwright.backend.manager.kept_exports import title_of
from trainwright.backend.manager.locks import is_supervised
from trainwright.backend.manager.scratch import abandoned_scratch
from trainwright.backend.manager.tidying.dependents import EXPORTS, entries_of
from trainwright.backend.manager.tidying.labels import name_of
from trainwright.backend.store.drafts import drafts_in, is_draft
from trainwright.backend.store.model_description import DESCRIPTION_FILE
from trainwright.backend.store.records import ACTIVE
from trainwright.backend.store.run_folder import RunFolder, run_folders
from trainwright.backend.store.work_dir import work_dirs
from trainwright.backend.units import first_listed

_LOCK = ".lock"
_INPUT = re.compile(r"[0-9a-f]{12}")
_ENTRY = re.compile(r"([0-9a-f]{32}|[0-9a-f]{16})(\.lock|\.json|\.images\.json)?")
_CACHE_KINDS = {
    "tokens": ("Tokenized data", "rows.bin"),
    "archives": ("Unpacked archives", None),
    "hub-previews": ("Previews of datasets on the Hub", "answer.json"),
    "models": ("Model descriptions", DESCRIPTION_FILE),
    "architectures": ("Architecture checks", None),
    "kernels": ("Kernel timings", None),
    "torch": ("What torch sees of the GPUs", None),
}
"""Each folder of the cache, with its title and a file that each of its entries holds."""


@dataclass
class Candidate:
    title: str
    paths: list[Path]
    """They go together, and in this order."""
    locks: list[Path] = field(default_factory=list)
    """While one of these is held, it is in use."""
    within: Path | None = None
    """The folder that a check or an upload holds while it may be using this."""
    is_hidden: bool = False
    """Whether it has a draft's name and no way back into use, so that it needs no rename."""


def cache_entries(root: Path, cache: Path) -> Iterator[Candidate]:
    for folder in caches_of(root, cache):
        for kind, (title, sign) in _CACHE_KINDS.items():
            named = [path for path in entries_of(folder / kind) if _ENTRY.fullmatch(path.name)]
            for key, group in groupby(named, lambda path: path.name.partition(".")[0]):
                paths = [path for path in group if not path.is_symlink()]
                if paths and (folder == root / ".cache" or _are_ours(paths, sign)):
                    yield Candidate(title, paths, [folder / kind / f"{key}{_LOCK}"], folder)


def caches_of(root: Path, cache: Path) -> list[Path]:
    """The workspace's own may be left from before `TRAINWRIGHT_CACHE` named another."""
    own = root / ".cache"
    return [own] if os.path.realpath(own) == os.path.realpath(cache) else [cache, own]


def _are_ours(paths: list[Path], sign: str | None) -> bool:
    """In a folder that other programs may use too, a hash for a name is not proof enough."""
    has_lock = any(path.suffix == _LOCK for path in paths)
    try:
        for path in paths:
            if path.is_dir():
                is_ours = not path.suffix and (has_lock or bool(sign and (path / sign).exists()))
            elif path.suffix == ".json":
                with path.open("rb") as file:
                    is_ours = has_lock or b'"format_version"' in file.read(32)
            else:
                is_ours = path.suffix == _LOCK and not path.stat().st_size
            if not is_ours:
                return False
    except OSError:
        return False
    return True


def inputs_in(folder: Path) -> Iterator[Candidate]:
    """The uploads or the starting points."""
    for path in entries_of(folder):
        is_ours = _INPUT.fullmatch(path.name) and not path.is_symlink()
        if is_ours and (names := [each.name for each in entries_of(path) if each.name[0] != "."]):
            if folder.name == STARTING_POINTS:
                names = [title_of(name, RunNames(folder.parent)) for name in names]
            yield Candidate(first_listed(names, 2), [path], [path / _LOCK], folder)


def ended_jobs(root: Path) -> Iterator[Candidate]:
    titles = {"done": "Jobs that are done", "failed": "Jobs that failed", "cancelled": "Jobs that were cancelled"}
    for job in job_folders(root):
        if title := titles.get(settled_state(job).status):
            yield Candidate(title, [job.path], [job.path])


def leftovers(root: Path, cache: Path) -> Iterator[Candidate]:
    """The drafts that may be of killed work. Those whose locks are held are of work in progress."""
    yield from _drafts("Runs, exports and evaluations that were being created or deleted", workspace_draft_places(root))
    for run in run_folders(root):
        if not run.path.is_symlink():
            yield from _in_run(run)
    for scratch, tied in abandoned_scratch(root):
        is_found_below = tied and tied.parent.parent in (root / EXPORTS, root / STARTING_POINTS)
        if tied and not is_found_below and os.path.isdir(tied) and not tied.is_symlink():
            yield Candidate(f"An unfinished export in {tied.parent}", [tied, scratch], [tied], is_hidden=True)
        elif not scratch.is_symlink():
            yield Candidate("Scratch folders", [scratch], is_hidden=True)
    for folder in entries_of(root / EXPORTS):
        yield from _unfinished("Unfinished exports", folder, None)
    for folder in (root / UPLOADS, root / STARTING_POINTS):
        title = "Unfinished uploads" if folder.name == UPLOADS else "Unfinished starting points"
        for path in entries_of(folder):
            if _INPUT.fullmatch(path.name):
                yield from _unfinished(title, path, folder)
            elif re.fullmatch(rf"\.\w{{8}}|\.{REMOVED}\.\w{{8}}", path.name) and os.path.isdir(path):
                yield Candidate(title, [path], within=folder)
    waiting = [(folder / ".waiting", "work") for folder in work_dirs(root)]
    yield from _drafts("Records of killed jobs", [*job_draft_places(root), *waiting])
    for folder in caches_of(root, cache):
        places = [(folder / kind, names) for kind in _CACHE_KINDS for names in (f"{'[0-9a-f]' * 16}*", REMOVED)]
        yield from _drafts("Unfinished cache entries", places)


def _drafts(title: str, places: list[DraftPlace]) -> Iterator[Candidate]:
    for folder, names in places:
        for draft in drafts_in(folder, names):
            yield Candidate(title, [draft], [draft], is_hidden=True)


def _in_run(run: RunFolder) -> Iterator[Candidate]:
    found = [*_drafts("", draft_places(run))]
    # The ranks hold no lock on a checkpoint that they are writing.
    if os.path.isdir(run.drafts) and not is_supervised(run) and not _may_have_ranks(run) and entries_of(run.drafts):
        found.append(Candidate("", [run.drafts]))
    for each in found:
        each.title = f"Unfinished files of the run “{name_of(run)}”"
    yield from found


def _may_have_ranks(run: RunFolder) -> bool:
    with contextlib.suppress(InputError):
        return run.state().status in ACTIVE
    with contextlib.suppress(InputError):
        return run.spec().config.compute.launcher != "local"
    return True


def _unfinished(title: str, folder: Path, within: Path | None) -> Iterator[Candidate]:
    """The folder, if nothing in it was ever published; or else only its drafts."""
    if folder.name[0] == "." or folder.is_symlink() or not (os.access(folder, os.R_OK | os.X_OK) and folder.is_dir()):
        return
    entries = entries_of(folder)
    if not all(is_draft(each) or each.name == _LOCK or (within and each.name[0] == ".") for each in entries):
        yield from _drafts(title, [(folder, "*")])
    elif entries or within:
        yield Candidate(title, [folder], [folder / _LOCK, *filter(is_draft, entries)], within)
