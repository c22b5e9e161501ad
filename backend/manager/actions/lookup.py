"""Where a workspace is, and finding a run or a checkpoint in it."""

import os
import re
from collections.abc import Sequence
from typing import Literal

from trainwright.backend.checkpoints.catalogue import list_checkpoints
from trainwright.backend.checkpoints.salvage import spec_or_stand_in
from trainwright.backend.errors import Problem, RunNotFoundError, refusal
from trainwright.backend.manager.run_info import open_index
from trainwright.backend.paths import absolute as absolute
from trainwright.backend.paths import is_plain_name, shown_path
from trainwright.backend.preflight.hardware.machine import cache_of
from trainwright.backend.store.run_folder import RunFolder, is_run, run_folders
from trainwright.backend.store.summaries import CheckpointInfo
from trainwright.backend.store.work_dir import is_read_only, temporary_dir

Step = int | Literal["best"] | None
"""None is the newest checkpoint that is not damaged."""
Place = str | os.PathLike[str]

NONE_SAVED = "has saved no checkpoint, or has none left."
SEE_LIST = "See `trainwright checkpoints`."
_WHOLE_ID = re.compile(r"\d{6}-\d{4}-[0-9a-f]{6}")


class RunLookup:
    def __init__(self, runs_dir: str | os.PathLike[str] | None = None) -> None:
        self.runs_dir = absolute(runs_dir or os.environ.get("TRAINWRIGHT_RUNS") or "runs")
        temporary_dir()  # Before any library looks for one.
        self._cache = cache_of(self.runs_dir)

    @property
    def read_only(self) -> str | None:
        """Why nothing in the workspace can be changed, if that is so."""
        if not is_read_only(self.runs_dir):
            return None
        mounted = os.statvfs(self.runs_dir).f_flag & os.ST_RDONLY
        return f"The workspace is read-only: {'it is mounted so' if mounted else 'this user may not write to it'}."

    def _require_writable(self) -> None:
        if cause := self.read_only:
            raise refusal(str(self.runs_dir), f"{cause} Make it writable, or work in a copy of it.")

    def _folder(self, run: str, absent: str = "no such run") -> RunFolder:
        if is_plain_name(run) and is_run(path := self.runs_dir / run):
            is_second_name = path.is_symlink() and path.resolve().parent == self.runs_dir
            return RunFolder(path.resolve() if is_second_name else path)
        # Any other text is only ever compared, never joined to a path.
        folders, matches = run_folders(self.runs_dir), []
        if run:
            named = {info.id for info in open_index(self.runs_dir).runs() if info.name == run}
            matches = [folder for folder in folders if folder.id in named] or [
                folder for folder in folders if folder.id.startswith(run) or folder.id.endswith(run)
            ]
        if len(matches) > 1:
            raise refusal(run, f"matches {len(matches)} runs. Give a full id, such as {matches[0].id}.")
        if not matches:
            raise RunNotFoundError(Problem(shown_path(run), f"{absent} in {self.runs_dir}. See `trainwright list`."))
        return matches[0]

    def _to_delete(self, run: str) -> RunFolder:
        """A whole id is not taken as part of a longer one: once its run is gone, it would name a copy."""
        folder = self._folder(run)
        if _WHOLE_ID.search(run) and run in folder.id and run != folder.id:
            advice = f"If you mean {folder.id}, give that id in full."
            raise RunNotFoundError(Problem(run, f"no such run in {self.runs_dir}. {advice}"))
        return folder

    def _folders(self, runs: Sequence[str], to_delete: bool = False) -> list[RunFolder]:
        """Each once."""
        find = self._to_delete if to_delete else self._folder
        return list(dict.fromkeys(map(find, [runs] if isinstance(runs, str) else runs)))

    def _undamaged(self, run: str, step: Step) -> CheckpointInfo:
        folder = self._folder(run)
        info = self._choose(folder, self._choose(folder, step).step, settle=True)
        if info.ok is False:
            raise refusal(f"step {info.step}", f"is damaged, and cannot be used. {info.problems[0]}")
        return info

    def _choose(self, folder: RunFolder, step: Step, settle: bool = False) -> CheckpointInfo:
        found = list_checkpoints(folder, spec_or_stand_in(folder), settle)
        if step is None and not found:
            lack = NONE_SAVED
        elif step is None:
            found, lack = [info for info in found if info.ok is not False], "has no undamaged checkpoint."
        elif step == "best":
            found, lack = [info for info in found if info.best], "has no best checkpoint, since none has a score."
        else:
            found = [info for info in found if info.step == step]
            lack = f"has no checkpoint of step {step}. It may have been pruned."
        if not found:
            raise RunNotFoundError(Problem(folder.id, f"{lack} {SEE_LIST}"))
        return found[-1]
