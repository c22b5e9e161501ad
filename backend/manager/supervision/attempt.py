"""One attempt at a run: it starts the ranks, watches them, and looks after the checkpoints."""

import contextlib
import os
import sqlite3
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path

from trainwright.backend.checkpoints.catalogue import list_checkpoints, prune, verify_and_record
from trainwright.backend.checkpoints.leftovers import sweep_run
from trainwright.backend.checkpoints.manifest import STATE_FOLDER, read_manifest
from trainwright.backend.checkpoints.side_files import pin_file
from trainwright.backend.errors import InputError
from trainwright.backend.manager.run_info import open_index
from trainwright.backend.manager.scheduling.submission import lost_takeover, ready_base
from trainwright.backend.manager.supervision.diagnosis import Failure, diagnose, log_bytes, own_failure
from trainwright.backend.manager.supervision.node import AllNodes, Node
from trainwright.backend.manager.supervision.stalls import StallClock, investigate
from trainwright.backend.manager.sweeps.pruning import Pruner
from trainwright.backend.store.records import Heartbeat, RunSpec, Stall, Status
from trainwright.backend.store.run_folder import HeldRun, RunFolder
from trainwright.backend.store.summaries import CheckpointInfo
from trainwright.backend.telemetry.findings import findings_of
from trainwright.backend.telemetry.host import kernel_memory_kills

_POLL_SECONDS = 0.2
_LOOK_SECONDS = 1.0
_JUDGE_SECONDS = 5.0
_RESERVE_BYTES = 1 << 19


def final_checkpoint(run: RunFolder, spec: RunSpec) -> CheckpointInfo | None:
    for info in reversed(list_checkpoints(run, spec)):
        with contextlib.suppress(InputError):
            is_own = info.step > spec.inherited_steps
            if info.step == spec.recipe.steps or (is_own and read_manifest(Path(info.dir)).progress.ended_early):
                return info
    return None


class Attempt:
    def __init__(self, run: HeldRun, was_moved: Callable[[], object] = lambda: False) -> None:
        self.run, self._was_moved = run, was_moved
        self.spec = run.spec()
        self.state = run.state()
        self._killed = False
        self._stall: Stall | None = None
        self._log_start = log_bytes(run)
        self._noted: set[tuple[str, str]] = set()
        self._judge_at = 0.0
        self._pruner = Pruner(run, self.spec, self.state)

    def make(self) -> Status | Failure:
        # Verifying takes as long as reading the files, so it has its own thread and a stop is not kept waiting.
        point: Future[tuple[int, dict[int, str]]] = Future()

        def choose() -> None:
            try:
                point.set_result(self._resume_point())
            except Exception as error:
                point.set_exception(error)

        threading.Thread(target=choose, daemon=True).start()
        while not wait([point], _POLL_SECONDS).done:
            if self._must_kill():
                return "stopped"
        step, passed_over = point.result()
        if (final := final_checkpoint(self.run, self.spec)) and final.ok and not final.resumable:
            self.run.update_state(resume_step=final.step)
            return "finished"  # No step is left that would need its state.
        if problems := lost_takeover(self.spec, [step]):
            raise InputError(*problems)
        for each, cause in passed_over.items():
            self.run.note("alert", each, f"This checkpoint was passed over, to go on from step {step:,}. {cause}")
        self.state = self.run.update_state(resume_step=step)
        ready_base(self.run, self.spec, has_checkpoint=bool(step))
        self.run.ranks.mkdir(exist_ok=True)
        sweep_run(self.run, ranks_ended=True)  # Of an attempt whose supervisor was killed.
        self.run.reserve_file.write_bytes(os.urandom(_RESERVE_BYTES))  # Zeros might be compressed away.
        kills = kernel_memory_kills()
        # A job of one node goes through srun too, since Slurm's warning of pre-emption reaches only job steps.
        work = AllNodes(self.run) if self.spec.compute.nodes > 1 or self.state.slurm_job else Node(self.run, 0)
        try:
            self._watch(work)
        finally:
            status = work.end()
            self.run.reserve_file.unlink(missing_ok=True)
        if self._was_moved():
            return "interrupted"
        sweep_run(self.run, ranks_ended=True)
        self._tend_checkpoints()
        return self._outcome(status, kernel_memory_kills() > kills)

    def _resume_point(self) -> tuple[int, dict[int, str]]:
        """The newest checkpoint whose model and state are whole now, and what is wrong with each newer one."""
        passed_over: dict[int, str] = {}
        for step in reversed(self.run.checkpoint_steps()):
            checkpoint = self.run.checkpoint(step)
            verdict = verify_and_record(checkpoint)
            if verdict.ok and (checkpoint / STATE_FOLDER).exists():
                return step, passed_over
            if not verdict.model_ok:
                passed_over[step] = verdict.model_problems[0]
            else:
                fate = f"is damaged: {verdict.state_problems[0]}" if verdict.state_problems else "was deleted."
                passed_over[step] = f"Its model is whole, but its resume state {fate}"
        return 0, passed_over

    def _watch(self, work: Node | AllNodes) -> None:
        tended: list[int] = self.run.checkpoint_steps()
        tending: Future[None] | None = None
        clock, looked_at = StallClock(self.spec.config.recovery.stall_seconds), 0.0
        with ThreadPoolExecutor(1) as pool:
            while work.goes_on():
                if self._must_kill():
                    self._killed = True
                    work.end()
                elif (tending is None or tending.done()) and (steps := self.run.checkpoint_steps()) != tended:
                    tended, tending = steps, pool.submit(self._tend_checkpoints)
                if time.monotonic() - looked_at > _LOOK_SECONDS and not self._killed:
                    looked_at = time.monotonic()
                    with contextlib.suppress(OSError):  # A full disk is the ranks' to report.
                        self._look(work, clock)

    def _look(self, work: Node | AllNodes, clock: StallClock) -> None:
        self.run.mend()
        beats = self.run.heartbeats(self.state.attempt)
        step = min((beat.step for beat in beats), default=self.state.resume_step)
        if quiet := clock.stalled_for(beats, work.any_stopped):
            stall = self._stall = investigate(self.run, self.state.attempt, self.spec.compute.ranks, quiet)
            work.end()
            with self.run.log_file.open("a", encoding="utf-8", errors="backslashreplace") as log:
                log.writelines(f"Stack of rank {rank.rank}:\n{rank.stack or 'no answer'}\n" for rank in stall.ranks)
            self.run.update_state(stall=stall, diagnosis=stall.summary)
        self._pruner.look()
        if time.monotonic() >= self._judge_at:
            self._judge_at = time.monotonic() + _JUDGE_SECONDS
            for finding in findings_of(self.run, self.spec, self.state):
                if subjects := {(finding.kind, device) for device in finding.devices} - self._noted:
                    self._noted |= subjects
                    self.run.note("alert", step, finding.message)

    def _must_kill(self) -> bool:
        """A stop that comes before any step has nothing to save, so it need not wait for the model to load."""
        if self.run.kill_file.exists() or self._was_moved():
            return True
        if not self.run.stop_file.exists():
            return False
        return all(beat.step == self.state.resume_step for beat in self.run.heartbeats(self.state.attempt))

    def _tend_checkpoints(self) -> None:
        for info in list_checkpoints(self.run, self.spec):
            if info.ok is None:
                verify_and_record(Path(info.dir))
        # Nothing is pruned until this attempt has saved, by when it no longer reads the one it resumed from.
        checkpoints = list_checkpoints(self.run, self.spec)
        if any(info.created_at > (self.state.started_at or 0) for info in checkpoints):
            prune(self.run, self.spec)
        if not self.state.slurm_job:  # Only the submitting host opens SQLite.
            with contextlib.suppress(OSError, sqlite3.OperationalError):  # On a full disk it catches up later.
                open_index(self.run.path.parent).refresh()

    def _ended_on_a_pin(self, beat: Heartbeat) -> bool:
        """Early stopping can come at a step whose pinned checkpoint, of an earlier attempt, does not record it."""
        return beat.phase == "done" and pin_file(self.run.checkpoint(beat.step)).exists()

    def _outcome(self, exit_status: int, kernel_killed: bool) -> Status | Failure:
        final = final_checkpoint(self.run, self.spec)
        if final and final.ok:
            return "finished"
        if self._killed or (exit_status == 0 and self.run.stop_file.exists() and not final):
            return "stopped"
        beats = self.run.heartbeats(self.state.attempt)
        if self.run.pause_file.exists() and not final and not own_failure(beats):
            return "queued"
        if not final and exit_status == 0 and beats and all(self._ended_on_a_pin(beat) for beat in beats):
            return "finished"
        if final and exit_status == 0:
            cause = f"The final checkpoint did not verify. {final.problems[0]} Resume to train its steps again."
            return Failure(cause, "lasting")
        return diagnose(self.run, beats, exit_status, kernel_killed, self._stall, self._log_start)
