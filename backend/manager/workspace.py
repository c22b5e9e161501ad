"""`Workspace`: the one object behind the console, the command line, the HTTP API and Python."""

import builtins
import contextlib
import io
import math
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from trainwright.backend.checkpoints.disk_use import checkpoint_bytes
from trainwright.backend.checkpoints.leftovers import sweep_workspace
from trainwright.backend.checkpoints.salvage import spec_or_stand_in
from trainwright.backend.checkpoints.side_files import verify_and_record
from trainwright.backend.config.loading import ConfigSource
from trainwright.backend.data.holds import Hold, mark_for_form
from trainwright.backend.data.tokenize.ingestion import OnProgress
from trainwright.backend.errors import InputError, Problem, refusal
from trainwright.backend.importers import Imported, import_config
from trainwright.backend.manager.actions.checkpoints import CheckpointActions
from trainwright.backend.manager.actions.exports import ExportActions
from trainwright.backend.manager.actions.handover import HandoverActions
from trainwright.backend.manager.actions.jobs import JobActions
from trainwright.backend.manager.actions.playground import PlaygroundActions
from trainwright.backend.manager.actions.tidying import TidyingActions
from trainwright.backend.manager.actions.verification import VerificationActions
from trainwright.backend.manager.damage import rebuild
from trainwright.backend.manager.diagnostics import dry_run
from trainwright.backend.manager.diagnostics.doctor import DoctorReport, examine
from trainwright.backend.manager.gpu_report.report import GpuReport
from trainwright.backend.manager.gpu_report.runner import FILE, MINUTES, write_report
from trainwright.backend.manager.jobs.control import sweep_jobs
from trainwright.backend.manager.locks import is_supervised, queue_lock
from trainwright.backend.manager.run_info import (
    STRANDED,
    RunDetails,
    open_index,
    read_details,
    read_history,
    read_timeline,
)
from trainwright.backend.manager.scheduling import slurm
from trainwright.backend.manager.scheduling.devices import other_program
from trainwright.backend.manager.scheduling.launcher import training_environment
from trainwright.backend.manager.scheduling.leases import Say, silent
from trainwright.backend.manager.scheduling.owners import gpus_with_owners
from trainwright.backend.manager.scheduling.queue import (
    begin_attempt,
    dispatch,
    least_used_gpus,
    mark_the_dead,
    move_in_queue,
    state_now,
)
from trainwright.backend.manager.scheduling.submission import create_run, requeue, respecified, revive
from trainwright.backend.manager.scratch import sweep_scratch
from trainwright.backend.manager.supervision.attempt import final_checkpoint
from trainwright.backend.manager.supervision.supervisor import supervise
from trainwright.backend.paths import absolute, user_path
from trainwright.backend.preflight.check import CheckReport, Plan, preflight
from trainwright.backend.preflight.models import fetch_weights
from trainwright.backend.preflight.survey import DataReport, examine_data, field_names, survey
from trainwright.backend.store.claims import turn_holder
from trainwright.backend.store.events import StepMetrics
from trainwright.backend.store.files import DamagedRecordError
from trainwright.backend.store.history import History
from trainwright.backend.store.records import ACTIVE, Notice, RunSpec
from trainwright.backend.store.run_folder import RunFolder, run_folders
from trainwright.backend.store.summaries import RunInfo
from trainwright.backend.store.work_dir import is_full
from trainwright.backend.telemetry.gpus import nvml_fault
from trainwright.backend.telemetry.host import HostMonitor
from trainwright.backend.telemetry.readings import GpuReading, HostReading, RankReading, TelemetrySample, spread_samples

if TYPE_CHECKING:
    from trainwright.backend.store.index import CheckpointPage, RunPage
    from trainwright.backend.store.queries import CheckpointQuery

_POLL_SECONDS = 0.2
_STRANDED_SECONDS = 1


@dataclass
class ConfigPreview:
    """A quick check, which reads only the start of large files. Its plan is to be shown, never submitted."""

    report: CheckReport
    plan: Plan | None
    data: DataReport | None = None
    data_fault: str | None = None
    """Why the row cannot be shown."""


@dataclass(frozen=True)
class MachineStatus:
    host: HostReading
    gpus: list[GpuReading]
    gpu_fault: str | None
    users: dict[str, str | None]
    """What other than a run is using each GPU, by UUID."""
    runs: dict[str, tuple[RunInfo, list[RankReading]]]
    """The active runs by id, in queue order."""


class Workspace(
    CheckpointActions,
    VerificationActions,
    ExportActions,
    PlaygroundActions,
    JobActions,
    TidyingActions,
    HandoverActions,
):
    """A folder of runs. It keeps no run in memory, so any number of processes may use one folder at once.

    A `run` argument is a run's id, a unique start or end of it, or its name. A `config` is the path of a file or a
    mapping, and `overrides` are `key=value` texts. `on_progress` is called with the fraction of the data that is
    tokenized. Refused input raises `InputError`.
    """

    def check(
        self,
        config: ConfigSource,
        overrides: Sequence[str] = (),
        *,
        rehearse: bool = False,
        on_progress: OnProgress | None = None,
    ) -> CheckReport:
        """Every problem at once. No run is created, and no weights are loaded unless `rehearse` asks for a dry run.

        A dry run trains three real steps, one on the longest rows, then saves and verifies.
        """
        report, plan = self.plan(config, overrides, on_progress=on_progress)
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
        data: str | os.PathLike[str] | Sequence[Any],
        overrides: Sequence[str] = (),
        *,
        row: int | None = None,
        whole: bool = False,
        on_progress: OnProgress | None = None,
    ) -> DataReport:
        """How data, or a list of sources, would be read. `overrides` may set `task`, `model.name` and any `data` key.

        Unless `whole`, only as much of a large file is examined as a moment allows.
        """
        sources = os.fspath(data) if isinstance(data, os.PathLike) else data
        with Hold.on_inputs(self.runs_dir, self._cache):
            return examine_data(sources, overrides, self._cache, row, whole, on_progress, self.runs_dir)

    def columns(self, data: str, encoding: str | None = None) -> builtins.list[str]:
        """The column names of the first rows; none if the data cannot be read."""
        with Hold.on_inputs(self.runs_dir, self._cache):
            return field_names(data, encoding, self._cache, self.runs_dir)

    def preview(self, config: ConfigSource, row: int) -> ConfigPreview:
        """A check that is quick enough to follow each edit of a form, with one row as the model will see it."""
        mark_for_form(self.runs_dir, config)
        report, plan = preflight(config, (), self.runs_dir, self._cache, glance=True)
        try:
            data = survey(plan.config, plan.files, plan.encoder, plan.data, row) if plan else None
        except InputError as error:
            return ConfigPreview(report, plan, data_fault=error.problems[0].message)
        return ConfigPreview(report, plan, data)

    def import_config(self, *files: str | os.PathLike[str]) -> Imported:
        """Convert another tool's config, and list every key that was not carried over."""
        return import_config([user_path(file) for file in files])

    def train(self, config: ConfigSource, overrides: Sequence[str] = (), *, foreground: bool = False) -> RunInfo:
        """Queue a run and return at once; or, with `foreground`, skip the queue and supervise it here to its end."""
        self._require_writable()
        report, plan = self.plan(config, overrides)
        if plan is None:
            raise InputError(*report.errors)
        return self.submit(plan, foreground=foreground)

    def plan(
        self, config: ConfigSource, overrides: Sequence[str] = (), *, on_progress: OnProgress | None = None
    ) -> tuple[CheckReport, Plan | None]:
        """The first half of `train`: the check and, unless that found an error, the plan to `submit`."""
        return preflight(config, overrides, self.runs_dir, self._cache, progress=on_progress)

    def submit(
        self, plan: Plan, *, foreground: bool = False, on_created: Callable[[str], None] | None = None
    ) -> RunInfo:
        """The second half of `train`. `on_created` gets the run's id before training starts."""
        self._require_writable()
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
        if plan.hold:
            plan.hold.release()  # The run has its own tokens now, and names all else that it needs.
        if on_created:
            on_created(folder.id)
        if descriptor is None:
            dispatch(self.runs_dir)
        else:
            supervise(folder, descriptor)
        return self.show(folder.id)

    def list(self) -> builtins.list[RunInfo]:
        """All runs, newest first."""
        runs = open_index(self.runs_dir).runs()
        return [self.show(info.id) if info.status in ACTIVE else info for info in runs]

    def find_runs(self, words: str, start: int, most: int, seconds: float = math.inf) -> "RunPage":
        """One page of a search, newest first. It spends at most `seconds` on runs that are new to the index."""
        return open_index(self.runs_dir).find_runs(words, start, most, seconds)

    def find_checkpoints(self, query: "CheckpointQuery", start: int, most: int, seconds: float) -> "CheckpointPage":
        page = open_index(self.runs_dir).find_checkpoints(query, start, most, seconds)
        for info in page.items:  # A link to its files comes and goes with no sign in the run's folder.
            info.disk_bytes, info.freed_bytes = checkpoint_bytes(Path(info.dir))
        return page

    def show(self, run: str) -> RunInfo:
        """`run` is an id, a unique start or end of one, or a name."""
        return self.details(run).info

    def details(self, run: str) -> RunDetails:
        folder = self._folder(run)
        return read_details(folder, state_now(folder))

    def progress(self, run: str) -> RunInfo:
        """As `show`, for whoever waits for the run to end: one that can never start is refused."""
        if (details := self.details(run)).stranded:
            time.sleep(_STRANDED_SECONDS)  # Somebody who may write there could be about to start it.
            if (details := self.details(run)).stranded:
                raise refusal(details.info.id, f"is queued. {STRANDED}")
        return details.info

    def spec(self, run: str) -> RunSpec:
        """The config, and all that was resolved from it when the run was created. A stand-in if that is lost."""
        return spec_or_stand_in(self._folder(run))

    def history(self, run: str) -> History:
        """The steps as a table, which is far smaller than `metrics` for a long run, and the evaluations."""
        return read_history(self._folder(run))

    def telemetry(self, run: str, node: int = 0) -> builtins.list[TelemetrySample]:
        """A few hundred samples at most, spread over the whole run."""
        return spread_samples(self._folder(run).telemetry_file(node))

    def metrics(self, run: str) -> builtins.list[StepMetrics]:
        """One entry a step. A step that was trained again after a resume appears once."""
        return self.history(run).steps

    def timeline(self, run: str) -> builtins.list[Notice]:
        """Each start, save, alert, stall, restart and end, oldest first."""
        return read_timeline(self._folder(run))

    def logs(self, run: str) -> str:
        with self.open_log(run) as log:
            return log.read().decode(errors="replace")

    def open_log(self, run: str) -> BinaryIO:
        """For reading part of a large log. It is empty until the run has started."""
        path = self._folder(run).log_file
        return path.open("rb") if path.exists() else io.BytesIO()

    def wait(self, run: str, timeout: float | None = None) -> RunInfo:
        """Return when the run has ended. Raises TimeoutError after `timeout` seconds, and the run continues."""
        folder, began = self._folder(run), time.monotonic()
        while (info := self.progress(folder.id)).status in ACTIVE:
            if timeout is not None and time.monotonic() - began > timeout:
                raise TimeoutError(f"Run {info.id} is still {info.status} after {timeout:g} s.")
            time.sleep(_POLL_SECONDS)
        return info

    def stop(self, run: str, *, force: bool = False, wait: bool = True) -> RunInfo:
        """Save after the current step and stop; with `force`, kill the run at once. A queued run is cancelled."""
        folder = self._folder(run)
        self._require_writable()
        if folder.state_or_guess().status == "running":
            self.show(folder.id)  # Its supervisor may be gone.
        with queue_lock(self.runs_dir):
            state = folder.state_or_guess()
            if state.status == "interrupted":  # So that the console does not resume it.
                with contextlib.suppress(DamagedRecordError):  # Then nothing resumes it by itself.
                    folder.update_state(status="stopped")
            elif state.status == "queued":
                folder.update_state(status="stopped" if state.attempt else "cancelled", ended_at=time.time())
                if state.slurm_job:
                    slurm.cancel(state.slurm_job, folder)
            elif state.status == "running":
                folder.ask_to_stop(force)
        dispatch(self.runs_dir)
        return self.wait(folder.id) if wait else self.show(folder.id)

    def resume(self, run: str, overrides: Sequence[str] = ()) -> RunInfo:
        """Queue the run again under its id, from its newest undamaged checkpoint. Only `compute` keys may change.

        A damaged run's state is first rebuilt from its folder. If the run had finished, that is all.
        """
        folder = self._folder(run)
        self._require_writable()
        if (details := self.details(folder.id)).info.status == "damaged" and not self._rebuild(folder, details):
            return self.show(folder.id)
        spec = respecified(folder, overrides)
        with queue_lock(self.runs_dir):
            state, final = folder.state_or_guess(), final_checkpoint(folder, spec)
            if state.status in ACTIVE or (state.status == "finished" and final and final.ok):
                raise refusal(folder.id, f"is {state.status}, so there is nothing to resume.")
            anew = {"queued_at": time.time(), "restarts_forgiven": state.restarts}
            requeue(folder, spec, **anew, environment=training_environment())
        dispatch(self.runs_dir)
        return self.show(folder.id)

    def _rebuild(self, folder: RunFolder, details: RunDetails) -> bool:
        """Returns whether it is left to be queued."""
        if details.spec_is_lost:
            raise refusal(folder.id, f"cannot be resumed. {details.info.diagnosis}")
        final = final_checkpoint(folder, details.spec)
        is_whole = final is not None and verify_and_record(Path(final.dir)).ok
        with queue_lock(self.runs_dir):
            if not is_supervised(folder):
                rebuild(folder, details.history, details.info.step, final.created_at if final and is_whole else None)
            status = folder.state_or_guess().status
        return status not in ACTIVE and not (status == "finished" and is_whole)

    def move(self, run: str, position: int) -> RunInfo:
        """Move a queued run to another position in the queue; 1 is the next to start."""
        folder = self._folder(run)
        self._require_writable()
        if position < 1:
            raise refusal("position", f"{position} is not a position in the queue. Use 1 for the first.")
        if not move_in_queue(self.runs_dir, folder, position):
            raise refusal(folder.id, "is not waiting in this machine's queue, so it cannot be moved.")
        return self.show(folder.id)

    def recover(self) -> builtins.list[RunInfo]:
        """Queue each interrupted run again, in its old place, as one of its restarts. The console does on starting."""
        if not os.access(self.runs_dir, os.W_OK) or is_full(self.runs_dir):
            return []
        with queue_lock(self.runs_dir):
            mark_the_dead(self.runs_dir)
            revived = [folder for folder in run_folders(self.runs_dir) if revive(folder)]
        dispatch(self.runs_dir)
        return [self.show(folder.id) for folder in revived]

    def sweep(self) -> None:
        """Delete the drafts that killed processes left behind."""
        sweep_workspace(self.runs_dir)
        if self.runs_dir.is_dir() and not self.read_only:
            sweep_scratch(self.runs_dir)
        sweep_jobs(self.runs_dir)

    def machine(self, seconds: float = math.inf) -> MachineStatus:
        """CPU load is measured between two calls, so the first has none. `seconds` is as for `find_runs`."""
        folders = [RunFolder(self.runs_dir / run) for run in self.find_runs("", 0, 0, seconds).active]
        states = [(folder, state_now(folder)) for folder in folders]
        active = sorted((entry for entry in states if entry[1].status in ACTIVE), key=lambda entry: entry[1].queued_at)
        runs = {
            folder.id: (self.show(folder.id), self._monitor.ranks(folder.heartbeats(state.attempt), folder))
            for folder, state in active
        }
        gpus = gpus_with_owners(active)
        users = {gpu.uuid: turn_holder(self.runs_dir, gpu.uuid) or other_program(gpu) for gpu in gpus}
        return MachineStatus(self._monitor.host(), gpus, nvml_fault(), users, runs)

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
        return write_report(self.runs_dir, absolute(to), only, minutes, say)

    @cached_property
    def _monitor(self) -> HostMonitor:
        return HostMonitor(self.runs_dir)
