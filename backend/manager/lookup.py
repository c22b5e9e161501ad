"""Where a workspace is, and finding a run in it."""

import os
import re
from pathlib import Path

from trainwright.backend.errors import Problem, RunNotFoundError, refusal
from trainwright.backend.manager.run_info import open_index
from trainwright.backend.preflight.hardware.machine import cache_of
from trainwright.backend.store.run_folder import RunFolder, run_folders

PLAIN_NAME = re.compile(r"\w[\w-]{0,199}", re.ASCII)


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
