"""Starting queued runs as their devices come free. There is no daemon: whoever changes anything calls `dispatch`.

Another program's leaving a GPU changes nothing of ours, so while runs wait, a small process calls it now and then.
A process from before an upgrade could misread newer runs, so it leaves the queue to a fresh watcher.
"""

import contextlib
import errno
import fcntl
import os
import time
from collections.abc import Collection, Iterator
from pathlib import Path

from trainwright.backend import config, store
from trainwright.backend.checkpoints.leftovers import sweep_run
from trainwright.backend.errors import InputError, is_disk_full
from trainwright.backend.manager.locks import is_supervised, queue_lock, take_lock
from trainwright.backend.manager.scheduling import slurm
from trainwright.backend.manager.scheduling.arrivals import admit
from trainwright.backend.manager.scheduling.copies import as_a_copy, home_of, mark_as_copy, original_of, unshare
from trainwright.backend.manager.scheduling.devices import devices_in_use
from trainwright.backend.manager.scheduling.launcher import kill_ranks
from trainwright.backend.manager.scheduling.recount import recounted
from trainwright.backend.store.claims import CPU, active_runs, gpus_running, is_watched, watcher_file
from trainwright.backend.store.files import DamagedRecordError, NewerRecordError
from trainwright.backend.store.records import ACTIVE, Notice, RunSpec, RunState
from trainwright.backend.store.run_folder import RunFolder
from trainwright.backend.store.work_dir import is_full, is_read_only
from trainwright.backend.workers import start, start_detached


def _record_code() -> set[int]:
    """When the modules that define config keys and stored records were installed."""
    with contextlib.suppress(FileNotFoundError):  # An upgrade is under way.
        return {file.stat().st_mtime_ns for each in (config, store) for file in Path(*each.__path__).glob("*.py")}
    return set()


_LOADED_CODE = _record_code()
_WATCH_SECONDS = 2
_HANDOVER_TRIES = 300
_KILLED = "The run's supervisor was killed, or the machine restarted."
_LEFT_STOPPED = "Stopped after it was interrupted, so it will not be queued again by itself."
_ROOM = "room on the workspace's disk, which is full"


def dispatch(root: Path) -> None:
    if os.access(root, os.W_OK):
        with queue_lock(root):
            if outdated := _record_code() != _LOADED_CODE:
                mark_the_dead(root)
            if (outdated or _start_what_fits(root)) and not is_watched(root):
                with _where_writable():  # Without a watcher, the next look at a queued run tries again.
                    descriptor = take_lock(watcher_file(root))
                    start_detached("queue-watcher", root, descriptor, descriptor=descriptor)


@contextlib.contextmanager
def _where_writable() -> Iterator[None]:
    """A run whose folder is full, read-only, damaged or gone must not fail a command that is about another."""
    try:
        yield
    except (DamagedRecordError, FileNotFoundError, PermissionError):
        pass
    except OSError as error:
        if not (is_disk_full(error) or error.errno == errno.EROFS):
            raise


def state_now(run: RunFolder) -> RunState:
    """After the queue has had its look at the run. Where that could record nothing, with what it found."""
    root, state = run.path.parent, run.state_or_guess()
    if state.status not in ACTIVE or (is_watched(root) if state.status == "queued" else is_supervised(run)):
        return state
    dispatch(root)
    state = run.state_or_guess()
    if state.status not in ACTIVE or not (is_read_only(root) or is_read_only(run.path) or is_full(run.path)):
        return state
    if original := _original(run, state):
        return state.model_copy(update=as_a_copy(run, state, original))
    if state.status == "queued" and not state.slurm_job:
        return state.model_copy(update={"waiting_for": _ROOM}) if is_full(run.path) else state
    has_ended = slurm.job_state(state.slurm_job) is None if state.slurm_job else not is_supervised(run)
    if has_ended and run.state_or_guess() == state:  # Or it ended properly a moment ago.
        cause = _job_ended(state.slurm_job) if state.slurm_job else _KILLED
        return state.model_copy(update=_interruption(run, state, cause))
    return run.state_or_guess()


def _original(run: RunFolder, state: RunState) -> Path | None:
    """Of an active run that is only a copy."""
    if is_supervised(run):
        return None
    return original_of(run, state) or (slurm.other_folder(state.slurm_job, run) if state.slurm_job else None)


def mark_the_dead(root: Path) -> list[tuple[RunFolder, RunState]]:
    """Under the queue lock. Returns the runs of this machine that are still running or queued."""
    alive = []
    with _where_writable():
        admit(root)
    for run, state in active_runs(root):
        with _where_writable():
            if original := _original(run, state):
                mark_as_copy(run, state, original)
            elif state.slurm_job:
                _follow_job(run, state.slurm_job)
            elif state.status == "queued" or is_supervised(run):
                alive.append((run, state))
                if state.status == "queued" and state.home != home_of(run):  # Moved, or queued by an earlier release.
                    run.update_state(home=home_of(run))
            else:
                _mark_interrupted(run, _KILLED)
    return alive


def _start_what_fits(root: Path) -> bool:
    """No run overtakes one that waits for the same devices. Returns whether any is left waiting."""
    alive, waiting = mark_the_dead(root), False
    users = devices_in_use(root) if any(state.status == "queued" for _, state in alive) else {}
    claimed = {
        each: f"run {run.id}" for run, state in alive if state.status == "running" for each in state.gpus or [CPU]
    }
    for run, state in alive:
        if state.status != "queued" or is_read_only(run.path):
            continue
        with _where_writable():
            if is_full(run.path):  # It would only fail, and then each run behind it.
                waiting = True
                _wait_for(run, state, _ROOM)
            elif spec := _local_spec(run, claimed):
                users |= claimed
                candidates = spec.compute.gpus or [CPU]
                devices = sorted(candidates, key=users.__contains__)[: spec.compute.processes]
                blockers = [users[device] for device in devices if device in users]
                if blockers and not spec.config.compute.share_devices:
                    waiting = True
                    claimed |= dict.fromkeys(candidates, f"run {run.id}")
                    _wait_for(run, state, blockers[0])
                else:
                    run.log_file.touch()  # If there is no room for it, the run stays queued.
                    descriptor = begin_attempt(run, devices if spec.compute.gpus else [])
                    claimed = dict.fromkeys(devices, f"run {run.id}") | claimed
                    start_detached("supervisor", run.path, descriptor, descriptor=descriptor, log=run.log_file)
    return waiting


def _wait_for(run: RunFolder, state: RunState, what: str) -> None:
    if state.waiting_for != what:
        run.update_state(waiting_for=what)


def _local_spec(run: RunFolder, claimed: Collection[str]) -> RunSpec | None:
    """A run for Slurm is handed over, and one that cannot be started is failed, unless newer code could start it."""
    try:
        if (spec := run.spec()).config.compute.launcher == "local":
            return recounted(run.path.parent, run, spec, claimed)
        run.update_state(slurm_job=slurm.submit(run, spec), waiting_for="Slurm")
    except InputError as error:
        if not isinstance(error, NewerRecordError):
            run.update_state(status="failed", ended_at=time.time(), diagnosis=str(error))
    return None


def _job_ended(job: str) -> str:
    return f"Slurm job {job} ended before the run did; the log may say why."


def _follow_job(run: RunFolder, job: str) -> None:
    job_state = slurm.job_state(job)
    if job_state is None:
        _mark_interrupted(run, _job_ended(job))
    elif job_state == "PENDING" and not is_supervised(run) and run.state().status == "running":
        run.update_state(status="queued")  # Requeued after its supervisor was killed.


def halt(run: RunFolder, force: bool) -> None:
    """Under the queue lock. A queued or interrupted run will not start, and a running one is asked to stop."""
    state = run.state_or_guess()
    if state.status == "interrupted":
        with contextlib.suppress(DamagedRecordError):  # Then nothing resumes it by itself.
            run.note("ended", max(run.checkpoint_steps(), default=0), _LEFT_STOPPED, status="stopped", diagnosis=None)
    elif state.status == "queued":
        run.update_state(status="stopped" if state.attempt else "cancelled", ended_at=time.time())
        if state.slurm_job:
            slurm.cancel(state.slurm_job, run)
    elif state.status == "running":
        run.ask_to_stop(force)


def move_in_queue(root: Path, run: RunFolder, position: int) -> bool:
    """The runs trade their times of queueing, so the order lives in their folders. False if it is not queued here."""
    with queue_lock(root):
        queued = [
            (each, state) for each, state in active_runs(root) if state.status == "queued" and not state.slurm_job
        ]
        order = [each for each, _ in queued if each != run]
        if len(order) == len(queued):
            return False
        order.insert(position - 1, run)
        for each, (_, place) in zip(order, queued, strict=True):
            each.update_state(queued_at=place.queued_at)
    dispatch(root)
    return True


def least_used_gpus(root: Path, gpus: list[str], count: int) -> list[str]:
    """For a run that skips the queue: free ones first."""
    taken = gpus_running(root)
    return sorted(gpus, key=(taken | devices_in_use(root).keys()).__contains__)[:count]


def begin_attempt(run: RunFolder, gpus: list[str]) -> int:
    """Under the queue lock. Returns the descriptor that the supervisor must keep open."""
    descriptor = take_lock(run.lock_file)
    attempt = run.state().attempt + 1
    try:
        unshare(run)
        anew = {"started_at": time.time(), "ended_at": None, "diagnosis": None, "home": home_of(run)}
        run.update_state(status="running", attempt=attempt, gpus=gpus, **anew)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def _mark_interrupted(run: RunFolder, cause: str) -> None:
    state = run.state()  # Read again: the supervisor may have ended the run properly a moment ago.
    if state.status in ACTIVE:
        kill_ranks(run.heartbeats(state.attempt), run)
        sweep_run(run, ranks_ended=True)
        run.reserve_file.unlink(missing_ok=True)
        run.update_state(**_interruption(run, state, cause))


def _interruption(run: RunFolder, state: RunState, cause: str) -> dict[str, object]:
    """The changes to the state of a run that has died."""
    beats = run.heartbeats(state.attempt)
    step = max((beat.step for beat in beats), default=state.resume_step)
    return {
        "notices": [*state.notices, Notice(time=time.time(), step=step, kind="ended", message=cause)],
        "status": "stopped" if run.stop_file.exists() or run.kill_file.exists() else "interrupted",
        "ended_at": max((beat.time for beat in beats), default=time.time()),
        "home": None,
        "diagnosis": f"{cause} Resume it to go on from its last checkpoint.",
    }


def main(workspace: str, lock: str) -> None:
    root, descriptor = Path(workspace), int(lock)
    while True:
        time.sleep(_WATCH_SECONDS)
        if not watcher_file(root).exists():  # The workspace was moved or deleted.
            return
        with queue_lock(root):
            if _record_code() != _LOADED_CODE:
                break
            if not _start_what_fits(root):
                # Under the queue lock, and for an outdated parent too, so that the next run to wait gets a new watcher.
                fcntl.flock(descriptor, fcntl.LOCK_UN)
                return
    for _ in range(_HANDOVER_TRIES):  # The new code cannot start while it is half installed.
        if start("queue-watcher", root, descriptor, pass_fds=[descriptor]).wait() == 0:
            return
        time.sleep(_WATCH_SECONDS)
