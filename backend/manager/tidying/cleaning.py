"""`clean`: deciding which of the candidates nothing needs, and freeing them."""

import contextlib
import os
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from trainwright.backend.checkpoints.disk_use import DiskUse, Tally
from trainwright.backend.config.loading import is_hub_data
from trainwright.backend.data.holds import FORM_MARK, STARTING_POINTS, unless_held
from trainwright.backend.data.hub import remembered_file
from trainwright.backend.data.images import IMAGE_SUFFIXES
from trainwright.backend.data.sources import SPLITS, UPLOADS
from trainwright.backend.errors import Problem, disk_problem, refusal, spelt_out
from trainwright.backend.manager.locks import is_supervised, queue_lock
from trainwright.backend.manager.scheduling.queue import dispatch
from trainwright.backend.manager.tidying import candidates
from trainwright.backend.manager.tidying.candidates import Candidate
from trainwright.backend.manager.tidying.deleting import delete, hide
from trainwright.backend.manager.tidying.dependents import Dependent, Dependents, entries_of, place_of, titles
from trainwright.backend.store.claims import active_runs
from trainwright.backend.store.work_dir import is_read_only
from trainwright.backend.units import first_listed, listed

GroupName = Literal["caches", "starting-points", "uploads", "drafts", "jobs"]
GROUPS: dict[GroupName, str] = {
    "caches": "Caches",
    "starting-points": "Starting points",
    "uploads": "Uploads",
    "drafts": "Drafts of killed work",
    "jobs": "Ended jobs",
}
_FORM_SECONDS = 24 * 3600
_PATIENCE_SECONDS = 3.0
"""Long enough for the check that follows an edit of a form."""
_GLANCE_SECONDS = 0.1
"""Long enough for another process that only looks at the same lock."""
_IN_FORM = "A New run form named it in the last day."
_IN_CHECK = "It may be in use: a check, an upload or a merge is under way. Clean again when that has ended."


class CleanItem(BaseModel):
    title: str
    count: int = 0
    """Things of one kind, such as the cache's entries, make one item."""
    paths: list[str] = []
    size_bytes: int = 0
    freed_bytes: int = 0
    kept_for: str | None = None
    """Why it stays, if it does."""
    in_form: bool = False
    """Whether it stays only for a form, so that `in_forms` would take it."""


class CleanGroup(BaseModel):
    name: GroupName
    title: str
    freed_bytes: int
    items: list[CleanItem]
    """What goes, largest first."""
    kept: list[CleanItem]


class CleanReport(BaseModel):
    ok: bool
    cleaned: bool
    """If not, it says what would go."""
    freed_bytes: int
    groups: list[CleanGroup]
    problems: list[Problem]
    """What could not be deleted."""


@dataclass
class _Decision:
    group: GroupName
    candidate: Candidate
    kept_for: str | None
    left: list[Path]
    """Where its files are now."""
    use: DiskUse | None = None


def clean(root: Path, cache: Path, only: Collection[str], in_forms: bool, yes: bool) -> CleanReport:
    if unknown := [name for name in only if name not in GROUPS]:
        raise refusal("only", f"{unknown[0]!r:.60} is not a group. Choose among {listed(GROUPS)}.")
    chosen = [name for name in GROUPS if name in only or not only]
    if any(state.status == "running" and not is_supervised(run) for run, state in active_runs(root)):
        dispatch(root)  # As any look at the workspace does.
    problems: list[Problem] = []
    with contextlib.ExitStack() as locks:
        # In the order in which a check takes them, and before the queue's lock, as a check does.
        folders = [root / UPLOADS, root / STARTING_POINTS, *candidates.caches_of(root, cache)]
        deadline, busy = time.monotonic() + _PATIENCE_SECONDS * yes, set()
        for folder in folders:
            patience = max(_GLANCE_SECONDS, deadline - time.monotonic())
            if not locks.enter_context(unless_held(folder, patience)):
                busy.add(folder)
        if not yes:
            locks.close()
        elif root.exists():  # No run or job can begin to need anything meanwhile.
            locks.enter_context(queue_lock(root))
        judge = _Judge(root, cache, busy, in_forms, keeps_jobs="jobs" not in chosen)
        decisions = [*judge.decide(chosen)]
        going = [each for each in decisions if each.kept_for is None]
        for each in going:
            if yes and not each.candidate.is_hidden:
                with _reported(each, problems), _unused(each.candidate) as is_unused:
                    each.left = [*map(hide, each.candidate.paths)] if is_unused else []
    # All are measured before any is deleted, which would change the counts of links.
    taken, kept = Tally(), Tally()
    for each in decisions:
        each.use = (kept if each.kept_for else taken).add(*each.left)
    for each in going if yes else ():
        still_locked = _unused(each.candidate) if each.candidate.is_hidden else contextlib.nullcontext(True)
        with _reported(each, problems), still_locked as is_unused:
            each.left = each.left if is_unused else []
            for path in () if each.kept_for else each.left:
                delete(path)
    groups = [_group(name, [each for each in decisions if each.group == name and each.left]) for name in chosen]
    freed = sum(group.freed_bytes for group in groups)
    return CleanReport(ok=not problems, cleaned=yes, freed_bytes=freed, groups=groups, problems=problems)


@contextlib.contextmanager
def _reported(decision: _Decision, problems: list[Problem]) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:  # Another process was quicker.
        decision.left = []
    except OSError as error:
        decision.kept_for = f"It could not be deleted: {error.strerror}."
        problems.append(Problem(str(decision.candidate.paths[0]), disk_problem(error).message))


@contextlib.contextmanager
def _unused(candidate: Candidate) -> Iterator[bool]:
    with contextlib.ExitStack() as locks:
        yield all(locks.enter_context(unless_held(lock)) for lock in candidate.locks)


class _Judge:
    def __init__(self, root: Path, cache: Path, busy: set[Path], in_forms: bool, keeps_jobs: bool) -> None:
        self._root, self._cache, self._busy = root, cache, busy
        self._in_forms, self._keeps_jobs = in_forms, keeps_jobs

    def decide(self, chosen: list[GroupName]) -> Iterator[_Decision]:
        root = self._root
        found = {
            "caches": candidates.cache_entries(root, self._cache),
            "starting-points": candidates.inputs_in(root / STARTING_POINTS),
            "uploads": candidates.inputs_in(root / UPLOADS),
            "drafts": candidates.leftovers(root, self._cache),
            "jobs": candidates.ended_jobs(root),
        }
        for group in chosen:
            for each in found[group]:
                with _unused(each) as is_unused:
                    is_at_work = not is_unused or each.within in self._busy
                if group in ("drafts", "jobs") and is_at_work:
                    continue
                reason = None if group in ("drafts", "jobs") else self._need_of(each, group)
                if not reason and is_read_only(each.paths[0].parent):  # There, a lock file cannot even be tried.
                    reason = "Its folder is read-only."
                reason = reason or (_IN_CHECK if is_at_work else None)
                if not reason and not self._in_forms and group in ("uploads", "starting-points") and _in_form(each):
                    reason = _IN_FORM
                yield _Decision(group, each, reason, each.paths)

    def _need_of(self, candidate: Candidate, group: GroupName) -> str | None:
        users = [user for path in candidate.paths for user in self._users.get(place_of(path), ())]
        if group == "uploads" and (sizes := _image_sizes(candidate.paths[0])):
            users += [run for run, shown in self._images if sizes & shown]
        if users:
            return f"It is needed by {first_listed(titles(users), 2)}."
        if group != "caches" and (unknown := [each for each in self._dependents if not each.is_known]):
            named = first_listed(titles(unknown), 2)
            return f"It may be needed by {named}, whose record cannot be read. Restore or remove that."
        return None

    @cached_property
    def _reading(self) -> Dependents:
        return Dependents(self._root)

    @cached_property
    def _dependents(self) -> list[Dependent]:
        return [each for each in self._reading.all if self._keeps_jobs or not each.has_ended]

    @cached_property
    def _users(self) -> dict[Path, list[Dependent]]:
        users: dict[Path, list[Dependent]] = {}
        for each in self._dependents:
            # With no network, what the Hub last answered is the only way to the files that were downloaded.
            splits = each.spec.config.data.by_split.items() if each.spec else ()
            on_hub = [(item.path, SPLITS[split]) for split, items in splits for item in items if is_hub_data(item.path)]
            answers = [place_of(remembered_file(*named, self._cache)) for named in on_hub]
            for place in (*self._reading.inputs(each), *answers):
                users.setdefault(place, []).append(each)
        return users

    @cached_property
    def _images(self) -> list[tuple[Dependent, set[int]]]:
        return [(each, each.image_sizes()) for each in self._dependents if each.kind == "run"]


def _image_sizes(upload: Path) -> set[int]:
    """Rows in a file elsewhere may name an image that was uploaded by itself."""
    with contextlib.suppress(OSError):
        return {file.stat().st_size for file in entries_of(upload) if file.suffix.lower() in IMAGE_SUFFIXES}
    return set()


def _in_form(candidate: Candidate) -> bool:
    try:
        return time.time() - os.path.getmtime(candidate.paths[0] / FORM_MARK) < _FORM_SECONDS  # noqa: PTH204
    except OSError:
        return False


def _group(name: GroupName, decisions: list[_Decision]) -> CleanGroup:
    items: dict[tuple[str, str | None], CleanItem] = {}
    for each in decisions:
        title, use = spelt_out(each.candidate.title), each.use or DiskUse()
        blank = CleanItem(title=title, kept_for=each.kept_for, in_form=each.kept_for == _IN_FORM)
        item = items.setdefault((title, each.kept_for), blank)
        item.count += 1
        item.paths += [spelt_out(str(path)) for path in each.candidate.paths]
        item.size_bytes += use.size_bytes
        item.freed_bytes += 0 if each.kept_for else use.freed_bytes
    ordered = sorted(items.values(), key=lambda item: (-item.freed_bytes, -item.size_bytes))
    going, kept = [item for item in ordered if not item.kept_for], [item for item in ordered if item.kept_for]
    freed = sum(item.freed_bytes for item in going)
    return CleanGroup(name=name, title=GROUPS[name], freed_bytes=freed, items=going, kept=kept)
