"""What a `Workspace` does with checkpoints."""

import builtins
import os
import time
from pathlib import Path

from trainwright.backend.checkpoints.catalogue import list_checkpoints, verify_and_record
from trainwright.backend.checkpoints.verification import Verdict, verify_folder
from trainwright.backend.errors import Problem, RunNotFoundError
from trainwright.backend.manager.lookup import RunLookup
from trainwright.backend.manager.reports import open_index
from trainwright.backend.store.run_folder import RunFolder
from trainwright.backend.store.summaries import CheckpointInfo


class CheckpointActions(RunLookup):
    def checkpoints(self, run: str | None = None) -> builtins.list[CheckpointInfo]:
        """Those of one run, oldest first; or those of all runs, newest first."""
        if run is None:
            return open_index(self.runs_dir).checkpoints()
        folder = self._folder(run)
        return list_checkpoints(folder, folder.spec())

    def verify(self, target: str | os.PathLike[str], step: int | None = None) -> Verdict:
        """Check a model folder from any tool; or each checkpoint of a run, or that of one `step`."""
        path = Path(target).expanduser().resolve()
        if RunFolder(path).spec_file.exists():
            folder = RunFolder(path)
        elif os.fspath(target) and path.is_dir():
            return verify_folder(path)
        else:
            folder = self._folder(os.fspath(target), "no such folder, and no such run")
        verdicts = {
            each: verify_and_record(folder.checkpoint(each))
            for each in folder.checkpoint_steps()
            if step in (None, each)
        }
        # A running run may have pruned one while it was being read.
        verdicts = {each: verdict for each, verdict in verdicts.items() if folder.checkpoint(each).exists()}
        if not verdicts:
            raise RunNotFoundError(Problem(folder.id, "has no such checkpoint. See `trainwright checkpoints`."))
        return Verdict(
            ok=all(verdict.ok for verdict in verdicts.values()),
            problems=[f"step {each}: {line}" for each, verdict in verdicts.items() for line in verdict.problems],
            checked=[f"step {each}: {line}" for each, verdict in verdicts.items() for line in verdict.checked],
            verified_at=time.time(),
        )
