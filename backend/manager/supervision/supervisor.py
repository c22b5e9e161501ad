"""The process in charge of a run: it makes attempts until one ends the run, then hands the devices on."""

import contextlib
import errno
import os
import signal
import threading
import time
import traceback
from collections.abc import Iterator
from pathlib import Path

from trainwright.backend.checkpoints.catalogue import list_checkpoints
from trainwright.backend.errors import InputError, disk_full
from trainwright.backend.manager.jobs.kinds.verify import check_later
from trainwright.backend.manager.locks import queue_lock
from trainwright.backend.manager.run_info import open_index, read_run
from trainwright.backend.manager.scheduling.copies import moved_to
from trainwright.backend.manager.scheduling.queue import dispatch
from trainwright.backend.manager.supervision.attempt import Attempt, final_checkpoint
from trainwright.backend.manager.supervision.diagnosis import Failure
from trainwright.backend.manager.supervision.recovery import decide
from trainwright.backend.manager.supervision.webhook import call_webhook
from trainwright.backend.manager.sweeps.pruning import end_reason
from trainwright.backend.store.files import write_record
from trainwright.backend.store.records import ACTIVE, RunSpec, Status
from trainwright.backend.store.run_folder import HeldRun, RunFolder
from trainwright.backend.telemetry.host import free_disk_bytes


@contextlib.contextmanager
def _signals_ask_for_a_stop(run: RunFolder, request: Path) -> Iterator[None]:
    """The first signal saves and stops; a second Ctrl-C does not wait."""

    def ask(number: int, _frame: object) -> None:
        if (at_once := number == signal.SIGINT and request.exists()) or request == run.stop_file:
            run.ask_to_stop(at_once)
        else:
            request.touch()

    on_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if on_main_thread else ()
    previous = {number: signal.signal(number, ask) for number in numbers if signal.getsignal(number) != signal.SIG_IGN}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _attempt(run: HeldRun, descriptor: int) -> Status | Failure:
    try:
        run.mend()
        return Attempt(run, lambda: moved_to(run, descriptor)).make()
    except InputError as error:
        return Failure(str(error), "lasting")
    except Exception as error:
        run.reserve_file.unlink(missing_ok=True)
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            return Failure(disk_full(run.spec().estimate.checkpoint_bytes, free_disk_bytes(run.path)), "lasting")
        traceback.print_exc()
        return Failure(f"The supervisor failed with {type(error).__name__}: {error}", "lasting")


def run_to_its_end(run: RunFolder, descriptor: int, detached: bool = False) -> RunFolder:
    """`descriptor` holds the run's supervision lock, which is let go once the outcome is recorded.

    A signal to a `detached` supervisor is most likely the machine shutting down, and no wish to stop the run.
    Returns the run's folder, which may have been moved meanwhile.
    """
    run = HeldRun(run.path)
    with os.fdopen(descriptor), _signals_ask_for_a_stop(run, run.pause_file if detached else run.signal_file()):
        while True:
            outcome = _attempt(run, descriptor)
            if moved := moved_to(run, descriptor):
                moved.reserve_file.unlink(missing_ok=True)
                _conclude(moved, "interrupted")
                return moved
            with contextlib.suppress(OSError):
                run.mend()
            if not _conclude(run, outcome):
                return run


def _conclude(run: RunFolder, outcome: Status | Failure) -> bool:
    """Record how an attempt ended, and say whether another follows."""
    spec, state = run.spec(), run.state()
    beats = run.heartbeats(state.attempt)
    step = max((beat.step for beat in beats), default=state.resume_step)
    peak = max([state.peak_bytes or 0, *(beat.peak_bytes for beat in beats)]) or None
    status, diagnosis, fix = outcome, None, list[str]()
    if isinstance(outcome, Failure):
        decision = decide(outcome, run, spec, state)
        if decision.restart_with and not run.asked_to_stop():
            write_record(run.spec_file, spec.model_copy(update={"compute": decision.restart_with}))
            forgiven = state.restarts_forgiven + decision.forgiven
            counts = {"attempt": state.attempt + 1, "restarts": state.restarts + 1, "restarts_forgiven": forgiven}
            run.note("restart", step, decision.words, **counts, started_at=time.time(), diagnosis=None, peak_bytes=peak)
            return True
        status, diagnosis = ("stopped", outcome.cause) if decision.restart_with else ("failed", decision.words)
        fix = list(decision.fix)
    elif outcome == "queued" and not state.slurm_job:
        status, diagnosis = "interrupted", "The supervisor was told to end, as in a shutdown. Resume the run to go on."
    elif outcome == "interrupted":
        diagnosis = "The run's folder was moved while it trained. Resume it to go on from its last checkpoint."
    elif outcome == "stopped":
        diagnosis = end_reason(run, state)
    words = "Saved and queued again, since Slurm wants the nodes." if status == "queued" else f"{status}.".capitalize()
    if status == "stopped" and (saved := _resume_step(run, spec)) < step:
        words = f"Stopped without saving. A resume goes on from {f'step {saved:,}' if saved else 'the start'}."
    ended = {"ended_at": None} if status == "queued" else {"ended_at": time.time(), "home": None}
    run.note("ended", step, diagnosis or words, status=status, diagnosis=diagnosis, fix=fix, peak_bytes=peak, **ended)
    return False


def _resume_step(run: RunFolder, spec: RunSpec) -> int:
    return max((info.step for info in list_checkpoints(run, spec) if info.resumable), default=0)


def announce_end(run: RunFolder) -> None:
    address = run.spec().config.report.webhook
    if address and (info := read_run(run)).status not in ACTIVE and (fault := call_webhook(address, info)):
        with queue_lock(run.path.parent):
            if run.state().status not in ACTIVE:  # Or a new supervisor is the writer.
                run.note("alert", info.step, f"The webhook was not told of the end: {fault}. Check report.webhook.")


def due_for_reload(run: RunFolder) -> Path | None:
    """The final checkpoint of a finished run, unless `checkpoint.reload_check` is off."""
    spec = run.spec()
    is_due = run.state().status == "finished" and spec.config.checkpoint.reload_check
    return Path(final.dir) if is_due and (final := final_checkpoint(run, spec)) else None


def supervise(run: RunFolder, descriptor: int, detached: bool = False) -> None:
    run = run_to_its_end(run, descriptor, detached)
    if run.state().status == "interrupted":
        return  # The next run would only be killed too.
    dispatch(run.path.parent)
    announce_end(run)
    if final := due_for_reload(run):
        check_later(run.path.parent, final)
    open_index(run.path.parent).refresh()


def main(folder: str, descriptor: str) -> None:
    supervise(RunFolder(Path(folder)), int(descriptor), detached=True)
