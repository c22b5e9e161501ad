"""Removing, renaming and annotating runs, and freeing what nothing needs."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from trainwright.backend.manager.actions.lookup import RunLookup
from trainwright.backend.manager.tidying.cleaning import CleanReport, clean
from trainwright.backend.manager.tidying.labels import names_after, notes_after, relabel
from trainwright.backend.manager.tidying.removal import (
    Removal,
    Removals,
    removal_of,
    removals_of,
    remove_run,
    remove_runs,
)
from trainwright.backend.manager.tidying.usage import Usage, usage_of
from trainwright.backend.store.summaries import RunInfo


class TidyingActions(RunLookup):
    if TYPE_CHECKING:

        def show(self, run: str) -> RunInfo: ...

    def removal(self, run: str) -> Removal:
        """What removing the run would free, and what stands in the way. Nothing is deleted."""
        return removal_of(self.runs_dir, self._to_delete(run))

    def remove(self, run: str, *, force: bool = False) -> Removal:
        """Delete the run with its checkpoints. Its kept exports stay.

        Refused while it is active, has a pinned checkpoint or is used by a job; and, unless `force`, while another
        run or a kept export needs a file in its folder.
        """
        self._require_writable()
        return remove_run(self.runs_dir, self._to_delete(run), force)

    def removals(self, runs: Sequence[str], *, force: bool = False) -> Removals:
        """What `remove_runs` would do. Nothing is deleted."""
        return removals_of(self.runs_dir, self._folders(runs, to_delete=True), force)

    def remove_runs(self, runs: Sequence[str], *, force: bool = False) -> Removals:
        """Delete each run that nothing stands in the way of, and report the others. One that goes is no obstacle."""
        self._require_writable()
        return remove_runs(self.runs_dir, self._folders(runs, to_delete=True), force)

    def rename(self, run: str, name: str) -> RunInfo:
        """Also while it trains. Its id and folder stay."""
        return self.relabel(run, name=name)

    def annotate(self, run: str, note: str) -> RunInfo:
        """Replace the run's note, which may have several lines. Empty text clears it."""
        return self.relabel(run, note=note)

    def relabel(self, run: str, *, name: str | None = None, note: str | None = None) -> RunInfo:
        """Both at once. None leaves one as it is."""
        self._require_writable()
        folder = self._folder(run)
        relabel({folder: (name, note)})
        return self.show(folder.id)

    def new_names(self, runs: Sequence[str], pattern: str) -> list[str]:
        """The names that `relabel_runs` would give."""
        return names_after(self._folders(runs), pattern)

    def relabel_runs(
        self, runs: Sequence[str], *, name: str | None = None, note: str | None = None, append: bool = False
    ) -> list[RunInfo]:
        """Rename or annotate several runs: all of them, or if one is refused, none.

        `name` may hold `{name}`, `{id}`, `{n}` for the run's place in `runs`, and config keys such as `{lora.rank}`.
        With `append`, the note is added to each run's own.
        """
        self._require_writable()
        folders = self._folders(runs)
        names = [None] * len(folders) if name is None else names_after(folders, name)
        notes = notes_after(folders, note) if append and note is not None else [note] * len(folders)
        relabel(dict(zip(folders, zip(names, notes, strict=True), strict=True)))
        return [self.show(folder.id) for folder in folders]

    def clean(self, *, yes: bool = False, only: str | Sequence[str] = (), in_forms: bool = False) -> CleanReport:
        """What nothing needs, in groups; with `yes`, it is deleted.

        `only` names the groups. With `in_forms`, what only a New run form has lately named goes too.
        """
        if yes:
            self._require_writable()
        return clean(self.runs_dir, self._cache, [only] if isinstance(only, str) else only, in_forms, yes)

    def storage(self) -> Usage:
        """What takes the room, with hard links counted once."""
        return usage_of(self.runs_dir, self._cache)
