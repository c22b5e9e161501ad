"""Verifying and repairing checkpoints and model folders."""

import os
from contextlib import suppress
from pathlib import Path

from trainwright.backend.checkpoints.repair import repair
from trainwright.backend.checkpoints.verify.gguf_folder import is_gguf, unverifiable
from trainwright.backend.checkpoints.verify.reloading import joined
from trainwright.backend.checkpoints.verify.verdict import Verdict
from trainwright.backend.checkpoints.verify.verification import gguf_manifest
from trainwright.backend.errors import InputError, refusal
from trainwright.backend.manager.actions.jobs import JobActions, base_given
from trainwright.backend.manager.actions.lookup import Place, Step, absolute
from trainwright.backend.manager.jobs.control import follow
from trainwright.backend.manager.jobs.folder import JobInfo
from trainwright.backend.manager.jobs.kinds.verify import check_later, start_verifying, verify_target
from trainwright.backend.manager.kept_exports import export_named
from trainwright.backend.manager.scheduling.leases import Say, silent
from trainwright.backend.store.run_folder import RunFolder, is_run, run_folders

_NO_RELOAD = (
    "is a GGUF export, whose behaviour was proved when it was made, while the trained model was at hand. Verify it "
    "without reloading to see that proof, or export it again to repeat it."
)


class VerificationActions(JobActions):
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
        """Check a model folder from any tool, or a kept export; or each checkpoint of a run, or that of one `step`.

        With `behaviour` it also waits for a device, and reloads the model in a fresh process. `base` is the folder of
        the model that it was trained from, where that is unknown or has moved. With `cpu` it waits for no GPU.
        """
        asked = self._to_verify(target, step, behaviour, base, cpu, say)
        if not behaviour:
            return verify_target(self.runs_dir, *asked)
        return Verdict.model_validate(follow(start_verifying(self.runs_dir, *asked, behaviour, cpu, False), say))

    def verify_folder_later(
        self,
        target: Place,
        step: Step = None,
        *,
        behaviour: bool = False,
        base: Place | None = None,
        cpu: bool = False,
        share: bool = True,
    ) -> JobInfo:
        """As `verify`, but it returns a job at once."""
        asked = self._to_verify(target, step, behaviour, base, cpu, silent)
        return self._describe(start_verifying(self.runs_dir, *asked, behaviour, cpu, share))

    def verify_later(self, run: str, step: Step, *, cpu: bool = False) -> JobInfo:
        """All three levels, as a job. The verdict shows in `checkpoints`."""
        return self._describe(check_later(self.runs_dir, Path(self._choose(self._folder(run), step).dir), cpu))

    def repair(self, folder: Place, to: Place) -> Verdict:
        """Write a repaired copy of a model folder, if no data was lost, and return the verdict on the copy."""
        if is_gguf(absolute(folder)):
            raise refusal(os.fspath(folder), "is GGUF, which cannot be repaired. Export or download it again.")
        if not absolute(folder).is_dir():
            raise refusal(os.fspath(folder), "is not a folder. Give a model folder or a checkpoint folder.")
        return joined(repair(absolute(folder), absolute(to), self._cache), None)

    def _to_verify(
        self, target: Place, step: Step, behaviour: bool, base: Place | None, cpu: bool, say: Say
    ) -> tuple[Path, int | None, Path | None]:
        """The folder of the run or the model, the step's number and the base's folder."""
        name, base_path = os.fspath(target), base_given(base)
        try:
            path = absolute(name)
        except InputError:
            if os.sep in name:
                raise
            path = self._folder(name).path  # A run's name may begin with ~.
        if cpu and not behaviour:
            raise refusal("cpu", "affects only the reload check. Add behaviour, or leave it out.")
        if not os.path.lexists(path):
            path = export_named(self.runs_dir, name) or path
        if is_run(path):
            folder = RunFolder(path)
        elif name and path.is_dir():
            if step is not None:
                raise refusal("step", f"chooses among a run's checkpoints, but {path} is one model. Leave it out.")
            if behaviour and gguf_manifest(path):
                raise refusal(str(path), _NO_RELOAD)
            if os.sep not in name and run_folders(self.runs_dir):
                with suppress(InputError):
                    say(f"Verifying the folder {path}. For the run of that name, give {self._folder(name).id}.")
            return path, None, base_path
        elif name and is_gguf(path):
            raise unverifiable(path)
        else:
            folder = self._folder(name, "no such folder, and no such run")
        return folder.path, None if step is None else self._choose(folder, step).step, base_path
