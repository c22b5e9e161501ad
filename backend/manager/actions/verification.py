"""Verifying and repairing checkpoints and model folders."""

import os
from contextlib import suppress
from pathlib import Path

from trainwright.backend.checkpoints.leftovers import sweep_run
from trainwright.backend.checkpoints.repair import repair
from trainwright.backend.checkpoints.side_files import (
    kept_verdict,
    verify_and_record,
)
from trainwright.backend.checkpoints.verify.caveats import with_caveats
from trainwright.backend.checkpoints.verify.reloading import joined
from trainwright.backend.checkpoints.verify.verdict import Verdict, combined
from trainwright.backend.checkpoints.verify.verification import folder_caveats, locate, verify_folder
from trainwright.backend.errors import InputError, Problem, RunNotFoundError, refusal
from trainwright.backend.manager.actions.lookup import NONE_SAVED, SEE_LIST, Place, RunLookup, Step, absolute
from trainwright.backend.manager.jobs.reload_check import check_folder, check_later, check_when_free
from trainwright.backend.manager.scheduling.leases import Say, silent
from trainwright.backend.store.run_folder import RunFolder, run_folders


class VerificationActions(RunLookup):
    def verify(
        self,
        target: Place,
        step: Step = None,
        *,
        behaviour: bool = False,
        base: Place | None = None,
        cpu: bool = False,
        say: Say = silent,
    ) -> Verdict:
        """Check a model folder from any tool; or each checkpoint of a run, or that of one `step`.

        With `behaviour` it also waits for a device, and reloads the model in a fresh process. `base` is the folder of
        the model that it was trained from, where that is unknown or has moved. With `cpu` it waits for no GPU.
        """
        path, base_path = absolute(target), None if base is None else absolute(base)
        if cpu and not behaviour:
            raise refusal("cpu", "affects only the reload check. Add behaviour, or leave it out.")
        if base_path and not (base_path / "config.json").is_file():
            raise refusal(str(base_path), "has no config.json. Give the base model's folder.")
        if RunFolder(path).spec_file.exists():
            folder = RunFolder(path)
        elif os.fspath(target) and path.is_dir():
            if step is not None:
                raise refusal("step", f"chooses among a run's checkpoints, but {path} is one model. Leave it out.")
            if os.sep not in (name := os.fspath(target)) and run_folders(self.runs_dir):
                with suppress(InputError):
                    say(f"Verifying the folder {path}. For the run of that name, give {self._folder(name).id}.")
            files = verify_folder(path, self._cache, base_path)
            reloads = behaviour and files.ok
            third = check_folder(self.runs_dir, locate(path).model, base_path, say, cpu=cpu) if reloads else None
            return with_caveats(joined(files, third), folder_caveats(path, self._cache, base_path))
        else:
            folder = self._folder(os.fspath(target), "no such folder, and no such run")
        sweep_run(folder)
        verdicts = {}
        for each in folder.checkpoint_steps() if step is None else [self._choose(folder, step).step]:
            checkpoint = folder.checkpoint(each)
            verdict = verify_and_record(checkpoint)
            if behaviour:
                check_when_free(self.runs_dir, checkpoint, base_path, say, cpu)
                verdict = kept_verdict(checkpoint) or verdict
            if checkpoint.exists():  # A running run may have pruned it while it was being read.
                verdicts[each] = verdict
        if not verdicts:
            raise RunNotFoundError(
                Problem(folder.id, f"{NONE_SAVED if step is None else 'has no such checkpoint.'} {SEE_LIST}")
            )
        return combined(verdicts)

    def verify_later(self, run: str, step: Step, *, cpu: bool = False) -> None:
        """All three levels, in a detached process. The verdict shows in `checkpoints`."""
        check_later(self.runs_dir, Path(self._choose(self._folder(run), step).dir), cpu)

    def repair(self, folder: Place, to: Place) -> Verdict:
        """Write a repaired copy of a model folder, if no data was lost, and return the verdict on the copy."""
        if not absolute(folder).is_dir():
            raise refusal(os.fspath(folder), "is not a folder. Give a model folder or a checkpoint folder.")
        return joined(repair(absolute(folder), Path(to).expanduser(), self._cache), None)
