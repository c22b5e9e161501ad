"""Starting, stopping and resuming runs, and their order in the queue."""

import builtins
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from trainwright.backend.checkpoints.catalogue import list_checkpoints
from trainwright.backend.checkpoints.salvage import spec_or_stand_in
from trainwright.backend.checkpoints.side_files import verify_and_record
from trainwright.backend.config.loading import ConfigSource
from trainwright.backend.errors import InputError, refusal
from trainwright.backend.manager.actions.checking import CheckingActions
from trainwright.backend.manager.actions.lookup import Step
from trainwright.backend.manager.actions.runs import RunActions
from trainwright.backend.manager.damage import rebuild
from trainwright.backend.manager.extension.creation import create_extension
from trainwright.backend.manager.extension.planning import ExtensionPlan, ExtensionPreview, plan_extension
from trainwright.backend.manager.locks import is_supervised, queue_lock
from trainwright.backend.manager.run_info import (
    RunDetails,
    open_index,
)
from trainwright.backend.manager.scheduling.launcher import training_environment
from trainwright.backend.manager.scheduling.queue import (
    begin_attempt,
    dispatch,
    halt,
    least_used_gpus,
    mark_the_dead,
    move_in_queue,
)
from trainwright.backend.manager.scheduling.standby import expected_run, standing_by
from trainwright.backend.manager.scheduling.submission import create_run, requeue, respecified, revive
from trainwright.backend.manager.supervision.attempt import final_checkpoint
from trainwright.backend.manager.supervision.supervisor import supervise
from trainwright.backend.preflight.check import Plan
from trainwright.backend.preflight.models import fetch_models
from trainwright.backend.store.records import ACTIVE
from trainwright.backend.store.run_folder import RunFolder, run_folders
from trainwright.backend.store.summaries import RunInfo
from trainwright.backend.store.work_dir import is_full
from trainwright.backend.units import listed

_POLL_SECONDS = 0.2


def _fix_of(run: RunInfo) -> list[str]:
    if run.status in (*ACTIVE, "finished"):
        raise refusal(run.id, f"is {run.status}, so there is nothing to resume.")
    if not run.fix:
        raise refusal(run.id, "has no diagnosis that advises a change. Resume it as it is, or name the changes.")
    if run.fix_needs_new_run:
        message = f"needs {listed(run.fix)}, but a resume may change only compute keys. Start a new run with that."
        raise refusal(run.id, message, *run.fix)
    return run.fix


class TrainingActions(CheckingActions, RunActions):
    def train(self, config: ConfigSource, overrides: Sequence[str] = (), *, foreground: bool = False) -> RunInfo:
        """Queue a run and return at once; or, with `foreground`, skip the queue and supervise it here to its end."""
        self._require_writable()
        with standing_by(self.runs_dir, foreground):
            report, plan = self.plan(config, overrides)
            if plan is None:
                raise InputError(*report.errors)
            return self.submit(plan, foreground=foreground)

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
        if on_slurm:
            fetch_models(plan.config, plan.source, plan.recipe)
        with queue_lock(self.runs_dir):
            folder = create_run(self.runs_dir, plan, run=expected_run())
            descriptor = None
            if foreground:
                gpus = least_used_gpus(self.runs_dir, plan.compute.gpus, plan.compute.processes)
                descriptor = begin_attempt(folder, gpus)
        if plan.hold:
            plan.hold.release()  # The run has its own tokens now, and names all else that it needs.
        if on_created:
            on_created(folder.id)
        if descriptor is None:
            dispatch(self.runs_dir)
        else:
            supervise(folder, descriptor)
        return self.show(folder.id)

    def wait(self, run: str, timeout: float | None = None) -> RunInfo:
        """Return when the run has ended. Raises TimeoutError after `timeout` seconds, and the run continues."""
        folder, began = self._folder(run), time.monotonic()
        while (info := self.progress(folder.id)).status in ACTIVE:
            if timeout is not None and time.monotonic() - began > timeout:
                raise TimeoutError(f"Run {info.id} is still {info.status} after {timeout:g} s.")
            time.sleep(_POLL_SECONDS)
        return info

    def stop(self, run: str, *, force: bool = False, wait: bool = True) -> RunInfo:
        """Save after the current step and stop; with `force`, kill the run at once.

        A queued run is cancelled. An interrupted one becomes `stopped`, so that no console queues it again.
        """
        folder = self._folder(run)
        self._require_writable()
        if folder.state_or_guess().status == "running":
            self.show(folder.id)  # Its supervisor may be gone.
        with queue_lock(self.runs_dir):
            halt(folder, force)
        dispatch(self.runs_dir)
        return self.wait(folder.id) if wait else self.show(folder.id)

    def resume(self, run: str, overrides: Sequence[str] = (), *, fix: bool = False) -> RunInfo:
        """Queue the run again under its id, from its newest undamaged checkpoint. Only `compute` keys may change.

        With `fix`, the change that its diagnosis advises is made too, before any `overrides`.
        A damaged run's state is first rebuilt from its folder. If the run had finished, that is all.
        """
        folder = self._folder(run)
        self._require_writable()
        details = self.details(folder.id)
        overrides = [*(_fix_of(details.info) if fix else ()), *overrides]
        if details.info.status == "damaged" and not self._rebuild(folder, details):
            return self.show(folder.id)
        spec = respecified(folder, overrides)
        with queue_lock(self.runs_dir):
            state, final = folder.state_or_guess(), final_checkpoint(folder, spec)
            if state.status in ACTIVE or (state.status == "finished" and final and final.ok):
                more = " To train it for longer, extend it." * (state.status == "finished")
                raise refusal(folder.id, f"is {state.status}, so there is nothing to resume.{more}")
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

    def extend(self, run: str, overrides: Sequence[str] = (), *, step: Step = None) -> RunInfo:
        """Queue a new run that goes on from one that has ended, to a new total of `train.epochs` or `train.steps`.

        It has the same weights or adapter, optimizer state and data order. It starts from the checkpoint of `step`,
        or else from the newest that has its optimizer state. The parent is not changed, and is not needed afterwards.
        """
        self._require_writable()
        plan = self._plan_extension(run, overrides, step, settle=True)
        folder = create_extension(plan, self._cache)
        dispatch(self.runs_dir)
        return self.show(folder.id)

    def preview_extension(self, run: str, overrides: Sequence[str] = (), *, step: Step = None) -> ExtensionPreview:
        """The checkpoint, total and learning rate schedule that `extend` would take. Nothing is started."""
        return self._plan_extension(run, overrides, step, settle=False).preview

    def _plan_extension(self, run: str, overrides: Sequence[str], step: Step, settle: bool) -> ExtensionPlan:
        folder = self._folder(run)
        if settle and folder.state_or_guess().status not in ACTIVE:  # No stale verdict may choose the checkpoint.
            list_checkpoints(folder, spec_or_stand_in(folder), settle=True)
        return plan_extension(self.details(folder.id), overrides, None if step is None else self._choose(folder, step))

    def extensions(self, run: str) -> builtins.list[RunInfo]:
        """The runs that extend this one, newest first."""
        parent, runs = self._folder(run).id, open_index(self.runs_dir).runs()
        found = (info for info in runs if info.extension and info.extension.parent_id == parent)
        return sorted(found, key=lambda info: -info.created_at)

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
