"""The process in charge of one attempt: it starts the ranks, samples telemetry, and looks after the checkpoints."""

import contextlib
import os
import shutil
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from trainwright.backend.checkpoints.catalogue import discard, list_checkpoints, surplus, verify_and_record
from trainwright.backend.checkpoints.manifest import STATE_FOLDER
from trainwright.backend.errors import InputError, refusal
from trainwright.backend.manager.diagnosis import diagnose, own_failure
from trainwright.backend.manager.node import AllNodes, Node
from trainwright.backend.manager.queue import dispatch
from trainwright.backend.manager.reports import open_index
from trainwright.backend.preflight.models import weights_fingerprint
from trainwright.backend.store.records import Notice, Status
from trainwright.backend.store.run_folder import RunFolder

_POLL_SECONDS = 0.2


class Supervisor:
    def __init__(self, run: RunFolder) -> None:
        self.run = run
        self.spec = run.spec()
        self.state = run.state()
        self._killed = False

    def supervise(self) -> tuple[Status, str | None]:
        # Verifying takes as long as reading the files, so it has its own thread and a stop is not kept waiting.
        points: list[dict[str, object]] = []
        choosing = threading.Thread(target=lambda: points.append(self._resume_point()), daemon=True)
        choosing.start()
        while choosing.is_alive():
            if self._must_kill():
                return "stopped", None
            choosing.join(_POLL_SECONDS)
        self.state = self.run.update_state(**points[0])
        self._require_same_base_model()
        self.run.ranks.mkdir(exist_ok=True)
        # A job of one node goes through srun too, since Slurm's warning of pre-emption reaches only job steps.
        work = AllNodes(self.run) if self.spec.compute.nodes > 1 or self.state.slurm_job else Node(self.run, 0)
        try:
            self._watch(work)
        finally:
            status = work.end()
        shutil.rmtree(self.run.drafts, ignore_errors=True)
        self._tend_checkpoints()
        return self._outcome(status)

    def _require_same_base_model(self) -> None:
        source, is_read = self.spec.model, self.spec.recipe.adapter or not self.state.resume_step
        if is_read and source.fingerprint and source.fingerprint != weights_fingerprint(Path(source.name)):
            raise refusal(
                "model.name", f"{source.name} no longer has the weights that this run began with. Put them back."
            )

    def _resume_point(self) -> dict[str, object]:
        """The newest checkpoint that is whole now, and a notice for each newer one."""
        notices = list(self.state.notices)
        for step in reversed(self.run.checkpoint_steps()):
            checkpoint = self.run.checkpoint(step)
            verdict = verify_and_record(checkpoint)
            if verdict.ok and (checkpoint / STATE_FOLDER).exists():
                return {"resume_step": step, "notices": notices}
            cause = verdict.problems[0] if verdict.problems else "Its resume state was deleted."
            message = f"This checkpoint was passed over, and the run went on from before it. {cause}"
            notices.append(Notice(time=time.time(), step=step, kind="alert", message=message))
        return {"resume_step": 0, "notices": notices}

    def _watch(self, work: Node | AllNodes) -> None:
        tended: list[int] = self.run.checkpoint_steps()
        tending: Future[None] | None = None
        with ThreadPoolExecutor(1) as pool:
            while work.goes_on():
                if self._must_kill():
                    self._killed = True
                    work.end()
                elif (tending is None or tending.done()) and (steps := self.run.checkpoint_steps()) != tended:
                    tended, tending = steps, pool.submit(self._tend_checkpoints)

    def _must_kill(self) -> bool:
        """A stop that comes before any step has nothing to save, so it need not wait for the model to load."""
        if self.run.kill_file.exists():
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
            for info in surplus(checkpoints, self.spec.config.checkpoint.keep):
                discard(Path(info.dir))
        if not self.state.slurm_job:  # Only the submitting host opens SQLite.
            open_index(self.run.path.parent).refresh()

    def _outcome(self, exit_status: int) -> tuple[Status, str | None]:
        checkpoints = list_checkpoints(self.run, self.spec)
        final = next((info for info in checkpoints if info.step == self.spec.recipe.steps), None)
        if final and final.ok:
            return "finished", None
        if self._killed or (exit_status == 0 and self.run.stop_file.exists() and not final):
            return "stopped", None
        beats = self.run.heartbeats(self.state.attempt)
        if self.run.pause_file.exists() and not final and not own_failure(beats):
            return "queued", None
        if final and exit_status == 0:
            return (
                "failed",
                f"The final checkpoint did not verify. {final.problems[0]} Resume to train its steps again.",
            )
        return "failed", diagnose(self.run, beats, exit_status)


@contextlib.contextmanager
def _signals_ask_for_a_stop(run: RunFolder, request: Path) -> Iterator[None]:
    """The first signal saves and stops; a second Ctrl-C does not wait."""

    def ask(number: int, _frame: object) -> None:
        (run.kill_file if number == signal.SIGINT and request.exists() else request).touch()

    on_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if on_main_thread else ()
    previous = {number: signal.signal(number, ask) for number in numbers if signal.getsignal(number) != signal.SIG_IGN}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def run_attempt(run: RunFolder, descriptor: int) -> None:
    """`descriptor` holds the run's supervision lock, which is let go once the outcome is recorded."""
    request = run.pause_file if run.state().slurm_job else run.stop_file
    with os.fdopen(descriptor), _signals_ask_for_a_stop(run, request):
        try:
            status, diagnosis = Supervisor(run).supervise()
        except InputError as error:
            status, diagnosis = "failed", str(error)
        except Exception as error:
            traceback.print_exc()
            status, diagnosis = "failed", f"The supervisor failed with {type(error).__name__}: {error}"
        state = run.state()
        peaks = [state.peak_bytes or 0, *(beat.peak_bytes for beat in run.heartbeats(state.attempt))]
        ended_at = None if status == "queued" else time.time()
        run.update_state(status=status, diagnosis=diagnosis, ended_at=ended_at, peak_bytes=max(peaks) or None)


def supervise(run: RunFolder, descriptor: int) -> None:
    """Run one attempt to its end, then hand the devices on."""
    run_attempt(run, descriptor)
    dispatch(run.path.parent)
    open_index(run.path.parent).refresh()


if __name__ == "__main__":
    supervise(RunFolder(Path(sys.argv[1])), int(sys.argv[2]))
