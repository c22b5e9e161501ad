"""Where a workspace is, and finding a run or a checkpoint in it."""

import os
from pathlib import Path
from typing import Literal

from trainwright.backend.checkpoints.catalogue import list_checkpoints
from trainwright.backend.errors import Problem, RunNotFoundError, refusal
from trainwright.backend.manager.run_info import open_index
from trainwright.backend.preflight.hardware.machine import cache_of
from trainwright.backend.store.run_folder import PLAIN_NAME, RunFolder, run_folders
from trainwright.backend.store.summaries import CheckpointInfo

Step = int | Literal["best"] | None
"""None is the newest checkpoint that is not damaged."""
Place = str | os.PathLike[str]

NONE_SAVED = "has saved no checkpoint, or has none left."
SEE_LIST = "See `trainwright checkpoints`."


class RunLookup:
    def __init__(self, runs_dir: str | os.PathLike[str] | None = None) -> None:
        self.runs_dir = Path(runs_dir or os.environ.get("TRAINWRIGHT_RUNS") or "runs").expanduser().resolve()
        self._cache = cache_of(self.runs_dir)

    def _folder(self, run: str, absent: str = "no such run") -> RunFolder:
        if PLAIN_NAME.fullmatch(run) and (whole := RunFolder(self.runs_dir / run)).spec_file.is_file():
            return whole
        # Any other text is only ever compared, never joined to a path.
        folders = run_folders(self.runs_dir)
        matches = [folder for folder in folders if folder.id == run]
        if not matches and run:
            named = {info.id for info in open_index(self.runs_dir).runs() if info.name == run}
            matches = [folder for folder in folders if folder.id in named] or [
                folder for folder in folders if folder.id.startswith(run) or folder.id.endswith(run)
            ]
        if len(matches) > 1:
            raise refusal(run, f"matches {len(matches)} runs. Give a full id, such as {matches[0].id}.")
        if not matches:
            raise RunNotFoundError(Problem(run, f"{absent} in {self.runs_dir}. See `trainwright list`."))
        return matches[0]

    def _undamaged(self, run: str, step: Step) -> CheckpointInfo:
        folder = self._folder(run)
        info = self._choose(folder, self._choose(folder, step).step, settle=True)
        if info.ok is False:
            raise refusal(f"step {info.step}", f"is damaged, and cannot be used. {info.problems[0]}")
        return info

    def _choose(self, folder: RunFolder, step: Step, settle: bool = False) -> CheckpointInfo:
        found = list_checkpoints(folder, folder.spec(), settle)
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


def absolute(place: Place) -> Path:
    return Path(place).expanduser().resolve()
