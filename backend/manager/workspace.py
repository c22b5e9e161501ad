"""`Workspace`: the one object behind the console, the command line, the HTTP API and Python."""

import builtins
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from trainwright.backend.config.loading import ConfigSource
from trainwright.backend.errors import InputError, Problem, refusal
from trainwright.backend.importers import Imported, import_config
from trainwright.backend.manager.checkpoint_actions import CheckpointActions
from trainwright.backend.manager.diagnostics import dry_run
from trainwright.backend.manager.diagnostics.doctor import DoctorReport, examine
from trainwright.backend.manager.gpu_report.report import GpuReport
from trainwright.backend.manager.gpu_report.runner import FILE, MINUTES, write_report
from trainwright.backend.manager.locks import is_supervised, queue_lock
from trainwright.backend.manager.run_info import open_index, read_history, read_run, read_timeline
from trainwright.backend.manager.scheduling import slurm
from trainwright.backend.manager.scheduling.launcher import training_environment
from trainwright.backend.manager.scheduling.leases import Say, silent
from trainwright.backend.manager.scheduling.queue import (
    begin_attempt,
    dispatch,
    is_watched,
    least_used_gpus,
    mark_the_dead,
    move_in_queue,
)
from trainwright.backend.manager.scheduling.submission import create_run, requeue, respecified, revive
from trainwright.backend.manager.supervision.attempt import final_checkpoint
from trainwright.backend.manager.supervision.supervisor import supervise
from trainwright.backend.preflight.check import CheckReport, Plan, preflight
from trainwright.backend.preflight.models import fetch_weights
from trainwright.backend.preflight.survey import DataReport, examine_data
from trainwright.backend.store.events import StepMetrics
from trainwright.backend.store.files import read_from
from trainwright.backend.store.records import ACTIVE, Notice
from trainwright.backend.store.run_folder import RunFolder, run_folders
from trainwright.backend.store.summaries import RunInfo

_POLL_SECONDS = 0.2


class Workspace(CheckpointActions):
    """A folder of runs. It keeps nothing in memory, so any number of processes may use one folder at once.

    A `run` argument is a run's id, a unique start or end of it, or its name. A `config` is the path of a file or a
    mapping, and `overrides` are `key=value` texts. Refused input raises `InputError`.
    """

    def check(self, config: ConfigSource, overrides: Sequence[str] = (), *, rehearse: bool = False) -> CheckReport:
        """Every problem at once. No run is created, and no weights are loaded unless it is to `rehearse`.

        A rehearsal trains three real steps, one on the longest rows, then saves and verifies.
        """
        report, plan = self._preflight(config, overrides)
        if plan and rehearse:
            try:
                report.rehearsal = dry_run.rehearse(self.runs_dir, plan)
                report.errors += [Problem("rehearsal", cause) for cause in [report.rehearsal.diagnosis] if cause]
            except InputError as error:
                report.errors += error.problems
            report.ok = not report.errors
        return report

    def data(
        self,
        data: str | os.PathLike[str],
        overrides: Sequence[str] = (),
        *,
        row: int | None = None,
        whole: bool = False,
    ) -> DataReport:
        """How data would be read. `overrides` may set `task`, `model.name` and any `data` key.

        Unless `whole`, only as much of a large file is examined as a moment allows.
        """
        return examine_data(os.fspath(data), overrides, self._cache, row, whole, self._progress)

    def import_config(self, *files: str | os.PathLike[str]) -> Imported:
        """Our config for those of another tool, with every key that was not carried over."""
        return import_config([Path(file).expanduser() for file in files])

    def train(self, config: ConfigSource, overrides: Sequence[str] = (), *, foreground: bool = False) -> RunInfo:
        """Queue a run and return at once; or, with `foreground`, skip the queue and supervise it here to its end."""
        report, plan = self._preflight(config, overrides)
        if plan is None:
            raise InputError(*report.errors)
        return self._submit(plan, foreground)

    def list(self) -> builtins.list[RunInfo]:
        """All runs, newest first."""
        runs = open_index(self.runs_dir).runs()
        return [self._report(RunFolder(Path(info.dir))) if info.status in ACTIVE else info for info in runs]

    def show(self, run: str) -> RunInfo:
        return self._report(self._folder(run))

    def metrics(self, run: str) -> builtins.list[StepMetrics]:
        """One entry a step. A step that was trained again after a resume appears once."""
        return read_history(self._folder(run)).steps

    def timeline(self, run: str) -> builtins.list[Notice]:
        """Each start, save, alert, stall, restart and end, oldest first."""
        return read_timeline(self._folder(run))

    def logs(self, run: str) -> str:
        return read_from(self._folder(run).log_file, 0).decode(errors="replace")

    def wait(self, run: str, timeout: float | None = None) -> RunInfo:
        """Return when the run has ended. Raises TimeoutError after `timeout` seconds, and the run goes on."""
        folder, began = self._folder(run), time.monotonic()
        while (info := self._report(folder)).status in ACTIVE:
            if timeout is not None and time.monotonic() - began > timeout:
                raise TimeoutError(f"Run {info.id} is still {info.status} after {timeout:g} s.")
            time.sleep(_POLL_SECONDS)
        return info

    def stop(self, run: str, *, force: bool = False, wait: bool = True) -> RunInfo:
        """Save after the current step and stop; with `force`, kill the run at once. A queued run is cancelled."""
        folder = self._folder(run)
        if folder.state().status == "running":
            self._report(folder)  # Its supervisor may be gone.
        with queue_lock(self.runs_dir):
            state = folder.state()
            if state.status == "interrupted":  # So that the console does not resume it.
                folder.update_state(status="stopped")
            elif state.status == "queued":
                folder.update_state(status="stopped" if state.attempt else "cancelled", ended_at=time.time())
                if state.slurm_job:
                    slurm.cancel(state.slurm_job)
            elif state.status == "running":
                (folder.kill_file if force else folder.stop_file).touch()
        dispatch(self.runs_dir)
        return self.wait(folder.id) if wait else self._report(folder)

    def resume(self, run: str, overrides: Sequence[str] = ()) -> RunInfo:
        """Queue the run again under its id, from its newest whole checkpoint. Only `compute` keys may change."""
        folder = self._folder(run)
        self._report(folder)
        spec = respecified(folder, overrides)
        with queue_lock(self.runs_dir):
            state, final = folder.state(), final_checkpoint(folder, spec)
            if state.status in ACTIVE or (state.status == "finished" and final and final.ok):
                raise refusal(folder.id, f"is {state.status}, so there is nothing to resume.")
            anew = {"queued_at": time.time(), "restarts_forgiven": state.restarts}
            requeue(folder, spec, **anew, environment=training_environment())
        dispatch(self.runs_dir)
        return self._report(folder)

    def move(self, run: str, position: int) -> RunInfo:
        """Give a queued run another place in the queue; 1 is the next to start."""
        folder = self._folder(run)
        if position < 1:
            raise refusal("position", f"{position} is no place in the queue. Use 1 for the first.")
        if not move_in_queue(self.runs_dir, folder, position):
            raise refusal(folder.id, "is not waiting in this machine's queue, so it cannot be moved.")
        return self._report(folder)

    def recover(self) -> builtins.list[RunInfo]:
        """Queue each interrupted run again, in its old place, as one of its restarts. The console does on starting."""
        if not os.access(self.runs_dir, os.W_OK):
            return []
        with queue_lock(self.runs_dir):
            mark_the_dead(self.runs_dir)
            revived = [folder for folder in run_folders(self.runs_dir) if revive(folder)]
        dispatch(self.runs_dir)
        return [self._report(folder) for folder in revived]

    def doctor(self, *, selftest: bool = False) -> DoctorReport:
        """Examine the machine; with `selftest`, also prove on it that every strategy trains the same model."""
        return examine(self.runs_dir, selftest)

    def gpu_report(
        self,
        to: str | os.PathLike[str] = FILE,
        *,
        only: Sequence[str] = (),
        minutes: float = MINUTES,
        say: Say = silent,
    ) -> GpuReport:
        """Test and time this machine's GPU within `minutes`, and keep a Markdown report up to date in the file `to`.

        `only` names the parts to run. The workspace lends its disk, and gains no run.
        """
        return write_report(self.runs_dir, Path(to).expanduser().resolve(), only, minutes, say)

    def _preflight(
        self, config: ConfigSource, overrides: Sequence[str] = (), glance: bool = False
    ) -> tuple[CheckReport, Plan | None]:
        return preflight(config, overrides, self.runs_dir, self._cache, glance, self._progress)

    def _submit(self, plan: Plan, foreground: bool, announce: Callable[[str], None] | None = None) -> RunInfo:
        on_slurm = plan.config.compute.launcher == "slurm"
        if on_slurm and foreground:
            raise refusal(
                "compute.launcher", "slurm submits a job, but foreground trains here. Inside an allocation, use local."
            )
        if on_slurm and not plan.config.model.from_scratch:
            fetch_weights(plan.source)
        with queue_lock(self.runs_dir):
            folder = create_run(self.runs_dir, plan)
            descriptor = begin_attempt(folder, least_used_gpus(self.runs_dir, plan.compute)) if foreground else None
        if announce:
            announce(folder.id)
        if descriptor is None:
            dispatch(self.runs_dir)
        else:
            supervise(folder, descriptor)
        return self._report(folder)

    def _report(self, folder: RunFolder) -> RunInfo:
        status = folder.state().status
        if (status == "queued" and not is_watched(self.runs_dir)) or (
            status == "running" and not is_supervised(folder)
        ):
            dispatch(self.runs_dir)
        return read_run(folder)
