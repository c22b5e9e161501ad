"""Removing a run: what that would free, what stands in the way, and doing it."""

# ruff: noqa: PTH110, PTH112  # pathlib's tests raise in a folder that cannot be read.

import contextlib
import os
import re
from collections.abc import Sequence
from pathlib import Path

from pydantic import BaseModel

from trainwright.backend.checkpoints.base.location import PARENT_MODEL
from trainwright.backend.checkpoints.disk_use import disk_use
from trainwright.backend.checkpoints.manifest import MODEL_FOLDER
from trainwright.backend.checkpoints.side_files import pin_file, pin_lock
from trainwright.backend.checkpoints.verify.model_files import ADAPTER_FILE
from trainwright.backend.data.holds import FORM_MARK, inputs_named
from trainwright.backend.errors import InputError, Problem, RunNotFoundError, spelt_out
from trainwright.backend.manager.evaluation.kept import kept_in
from trainwright.backend.manager.jobs import control
from trainwright.backend.manager.jobs.folder import JobFolder
from trainwright.backend.manager.locks import is_supervised, queue_lock
from trainwright.backend.manager.scheduling.queue import state_now
from trainwright.backend.manager.tidying.deleting import delete, hide
from trainwright.backend.manager.tidying.dependents import EXPORTS, Dependent, Dependents, entries_of, titles
from trainwright.backend.manager.tidying.labels import name_of
from trainwright.backend.store.files import NewerRecordError
from trainwright.backend.store.records import ACTIVE
from trainwright.backend.store.run_folder import RunFolder
from trainwright.backend.store.work_dir import is_read_only
from trainwright.backend.units import counted, first_listed, listed

_NAMED = 3
_CANCEL_SECONDS = 30


class Removal(BaseModel):
    ok: bool = True
    """Whether nothing stands in the way."""
    removed: bool = False
    run_id: str
    name: str
    checkpoints: int
    size_bytes: int = 0
    freed_bytes: int = 0
    """Less than `size_bytes` by the files that have a hard link elsewhere, as its tokens have in the cache."""
    exports: list[str]
    """Its kept exports, which stay."""
    link_to: str | None
    """If its folder is a symbolic link, where that leads. Only the link goes."""
    warnings: list[str] = []
    obstacles: list[Problem] = []
    can_force: bool = False
    """Whether `force` overcomes all of them."""
    is_active: bool = False
    pinned_steps: list[int] = []
    jobs: list[str] = []
    """The ids of the active jobs that use it."""
    needed_by: list[str] = []
    """The ids of the runs, and the names of the kept exports, that need a file in its folder."""


class Removals(BaseModel):
    removed: bool = False
    """Whether any run was."""
    runs: list[Removal]
    """Those that are `ok` go, and the others stay."""
    freed_bytes: int
    """By all that go. It is more than the sum of their own, if they share files."""
    problems: list[Problem]
    """What keeps each of the others."""


def removal_of(root: Path, run: RunFolder) -> Removal:
    removal, use = _judged(root, run, _dependents(root, [run]).on_run(run)), disk_use(run.path)
    removal.size_bytes, removal.freed_bytes = use.size_bytes, use.freed_bytes
    return removal


def removals_of(root: Path, runs: Sequence[RunFolder], force: bool) -> Removals:
    found = _in_turn(root, runs, force, _dependents(root, runs))
    for run, removal in found.items():
        use = disk_use(run.path)
        removal.size_bytes, removal.freed_bytes = use.size_bytes, use.freed_bytes
    return _summed(found, disk_use(*(run.path for run, removal in found.items() if removal.ok)).freed_bytes)


def remove_run(root: Path, run: RunFolder, force: bool) -> Removal:
    (removal,) = remove_runs(root, [run], force).runs
    if not removal.removed:
        raise InputError(*removal.obstacles)
    return removal


def remove_runs(root: Path, runs: Sequence[RunFolder], force: bool) -> Removals:
    found = _in_turn(root, runs, force, dependents := _dependents(root, runs))
    going = [run for run, removal in found.items() if removal.ok]
    for job in (JobFolder(each.folder) for run in going for each in _checks(run, dependents.all)):
        control.cancel(job)
        control.wait_for(job, _CANCEL_SECONDS)
    hidden: dict[RunFolder, Path | None] = {}
    try:
        # Under this lock no run is resumed or created, and no job begins.
        with queue_lock(root) if going else contextlib.nullcontext():
            found |= _in_turn(root, going, force, Dependents(root), hidden) if going else {}
    finally:  # Those that are hidden are gone, whatever became of the others.
        for run, folder in hidden.items():
            _delete(folder, found[run])
    return _summed(found, sum(found[run].freed_bytes for run in hidden))


def _dependents(root: Path, runs: Sequence[RunFolder]) -> Dependents:
    for run in runs:
        _notice_death(run)
    return Dependents(root)


def _in_turn(
    root: Path,
    runs: Sequence[RunFolder],
    force: bool,
    dependents: Dependents,
    hidden: dict[RunFolder, Path | None] | None = None,
) -> dict[RunFolder, Removal]:
    """Judge each run once those that need it have gone. With `hidden`, they really go, into that."""
    found, gone = dict[RunFolder, Removal](), set[Path]()
    needing, waiting = {run: dependents.on_run(run) for run in runs}, list(runs)
    while waiting:
        for run in waiting:
            if len(runs) == 1 and not run.path.exists():
                raise RunNotFoundError(Problem(run.id, "has been removed."))
            firm = _firmly_kept(run)
            with contextlib.nullcontext() if hidden is None or firm or is_read_only(run.path) else pin_lock(run):
                removal = found[run] = _judged(root, run, [each for each in needing[run] if each.folder not in gone])
                if firm:
                    removal.ok, removal.can_force, removal.obstacles = False, False, [Problem(run.id, firm)]
                elif removal.ok or (force and removal.can_force):
                    removal.ok = True
                    gone.add(run.path)
                    if hidden is not None:
                        hidden[run] = _hide(root, run, removal)
        if not (gone & {run.path for run in waiting}):
            break
        waiting = [run for run in waiting if run.path not in gone]
    return found


def _firmly_kept(run: RunFolder) -> str | None:
    if not run.path.exists():
        return "has been removed."
    if is_read_only(run.path) and not run.path.is_symlink():
        return "has a folder that is read-only, so it cannot be removed. Make that writable."
    return None


def _hide(root: Path, run: RunFolder, removal: Removal) -> Path | None:
    """Returns the folder that is left to delete, which a link has not."""
    _spend_form_marks(root, run)
    is_link, place = run.path.is_symlink(), os.path.realpath(run.path)
    other_names = [each for each in entries_of(root) if each.is_symlink() and os.path.realpath(each) == place]
    use, hidden = disk_use(run.path), None if is_link else hide(run.path)
    for link in other_names:
        link.unlink()
    removal.size_bytes, removal.freed_bytes = use.size_bytes, use.freed_bytes
    removal.removed, removal.obstacles, removal.can_force = True, [], False
    return hidden


def _delete(hidden: Path | None, removal: Removal) -> None:
    if hidden is None:
        return
    removal.freed_bytes = disk_use(hidden).freed_bytes  # It may have shared files with one that went before it.
    try:
        delete(hidden)
    except OSError as error:  # The run is gone all the same, and a refusal would say that nothing had changed.
        removal.freed_bytes -= disk_use(hidden).freed_bytes
        removal.warnings.append(f"Some of its files could not be deleted ({error.strerror}), and are left in {hidden}.")


def _summed(found: dict[RunFolder, Removal], freed_bytes: int) -> Removals:
    runs = list(found.values())
    problems = [obstacle for removal in runs if not removal.ok for obstacle in removal.obstacles]
    return Removals(removed=any(each.removed for each in runs), runs=runs, freed_bytes=freed_bytes, problems=problems)


def _notice_death(run: RunFolder) -> None:
    """A run whose supervisor was killed is active only on paper."""
    with contextlib.suppress(InputError):
        state_now(run)


def _spend_form_marks(root: Path, run: RunFolder) -> None:
    """The form that the run was started from has no more use for its uploads and its starting point."""
    with contextlib.suppress(InputError):
        spec = run.spec()
        for mark in (root / each / FORM_MARK for each in inputs_named(spec.config.model_dump_json())):
            with contextlib.suppress(OSError):
                if mark.stat().st_mtime < spec.created_at:
                    mark.unlink()


def _is_active(run: RunFolder) -> bool:
    """The lock speaks for a run whose state is damaged."""
    try:
        return run.state().status in ACTIVE
    except InputError:
        return is_supervised(run)


def _checks(run: RunFolder, dependents: Sequence[Dependent]) -> list[Dependent]:
    """The jobs that verify it, as one does after each run. They are no obstacle, since their verdicts go too."""
    return [
        each
        for each in dependents
        if each.job and not each.has_ended and (each.job.kind, each.job.run_id) == ("verify", run.id)
    ]


def _judged(root: Path, run: RunFolder, dependents: Sequence[Dependent]) -> Removal:
    steps, checks = run.checkpoint_steps(), _checks(run, dependents)
    jobs = [each for each in dependents if each.kind == "job" and each not in checks]
    others = [each for each in dependents if each.kind != "job"]
    of_run = re.compile(rf"{re.escape(run.id)}-step-\d+(-\w+)*")
    removal = Removal(
        run_id=run.id,
        name=name_of(run),
        checkpoints=len(steps),
        exports=[each.name for each in entries_of(root / EXPORTS) if of_run.fullmatch(each.name)],
        link_to=spelt_out(os.path.realpath(run.path)) if run.path.is_symlink() else None,
        is_active=_is_active(run),
        pinned_steps=[step for step in steps if pin_file(run.checkpoint(step)).exists()],
        jobs=[each.folder.name for each in jobs],
        needed_by=[spelt_out(each.folder.name) for each in others],
    )
    firm = ["is queued or running. Stop it first."] * removal.is_active
    if pinned := [*map(str, removal.pinned_steps)]:
        many = len(pinned) > 1
        firm.append(f"has step{'s' * many} {listed(pinned)} pinned. Unpin {'them' if many else 'it'} first.")
    if jobs:
        firm.append(f"is in use by {first_listed(titles(jobs), _NAMED)}. Wait for that to end, or cancel it.")
    if training := [each for each in others if each.kind == "run" and _is_active(RunFolder(each.folder))]:
        named = first_listed(titles(training), _NAMED)
        firm.append(f"holds the model or data of {named}, which is queued or running. Stop that, or let it end.")
    forcible = _from_a_newer_release(run)
    if idle := [each for each in others if each not in training]:
        forcible.append(
            f"holds the model or data of {first_listed(titles(idle), _NAMED)}, which may not resume, export or train "
            "again without it. Remove that first, or force the removal."
        )
    removal.obstacles = [Problem(run.id, message) for message in firm + forcible]
    removal.ok, removal.can_force = not removal.obstacles, bool(forcible) and not firm
    if (evaluations := kept_in(run.path)) and not removal.link_to:
        removal.warnings.append(f"It takes {counted(len(evaluations), 'kept evaluation')} with it.")
    adapter = run.checkpoint(max(steps, default=0)) / MODEL_FOLDER / ADAPTER_FILE
    if os.path.isdir(run.path / PARENT_MODEL) and os.path.exists(adapter):
        removal.warnings.append(
            "Its folder holds the base model of its adapter. A copy of the adapter outside the workspace needs that, "
            "unless it was merged."
        )
    return removal


def _from_a_newer_release(run: RunFolder) -> list[str]:
    for read in (run.spec, run.state):
        try:
            read()
        except InputError as error:
            if isinstance(error, NewerRecordError):
                return ["is from a newer Trainwright, which may know of reasons to keep it. Upgrade, or force it."]
    return []
