"""Starting queued runs as their devices come free. There is no daemon: whoever changes anything calls `dispatch`.

Another program's leaving a GPU changes nothing of ours, so while runs wait, a small process calls it now and then.
A process from before an upgrade could misread newer runs, so it leaves the queue to a fresh watcher.
"""

import contextlib
import fcntl
import os
import time
from collections.abc import Collection
from pathlib import Path

from trainwright.backend import config, store
from trainwright.backend.checkpoints.leftovers import sweep_run
from trainwright.backend.errors import InputError
from trainwright.backend.manager.locks import is_supervised, queue_lock, take_lock
from trainwright.backend.manager.scheduling import slurm
from trainwright.backend.manager.scheduling.devices import devices_in_use
from trainwright.backend.manager.scheduling.launcher import kill_ranks
from trainwright.backend.manager.scheduling.recount import recounted
from trainwright.backend.store.claims import CPU, active_runs, gpus_running
from trainwright.backend.store.files import NewerRecordError, is_held
from trainwright.backend.store.records import ACTIVE, Compute, RunSpec, RunState
from trainwright.backend.store.run_folder import RunFolder
from trainwright.backend.workers import start, start_detached


def _record_code() -> set[int]:
    """When the modules that define config keys and stored records were installed."""
    with contextlib.suppress(FileNotFoundError):  # An upgrade is under way.
        return {file.stat().st_mtime_ns for each in (config, store) for file in Path(*each.__path__).glob("*.py")}
    return set()


_LOADED_CODE = _record_code()
_WATCH_SECONDS = 2
_HANDOVER_TRIES = 300


def _watcher_file(root: Path) -> Path:
    return root / ".watcher.lock"


def is_watched(root: Path) -> bool:
    return is_held(_watcher_file(root), fcntl.LOCK_SH)


def dispatch(root: Path) -> None:
    if os.access(root, os.W_OK):
        with queue_lock(root):
            if outdated := _record_code() != _LOADED_CODE:
                mark_the_dead(root)
            if (outdated or _start_what_fits(root)) and not is_watched(root):
                descriptor = take_lock(_watcher_file(root))
                start_detached("queue-watcher", root, descriptor, descriptor=descriptor)


def mark_the_dead(root: Path) -> list[tuple[RunFolder, RunState]]:
    """Under the queue lock. Returns the runs of this machine that are still running or queued."""
    alive = []
    for run, state in active_runs(root):
        if state.slurm_job:
            _follow_job(run, state.slurm_job)
        elif state.status == "queued" or is_supervised(run):
            alive.append((run, state))
        else:
            _mark_interrupted(run, "The run's supervisor was killed, or the machine restarted.")
    return alive


def _start_what_fits(root: Path) -> bool:
    """No run overtakes one that waits for the same devices. Returns whether any is left waiting."""
    alive, waiting = mark_the_dead(root), False
    users = devices_in_use(root) if any(state.status == "queued" for _, state in alive) else {}
    claimed = {
        each: f"run {run.id}" for run, state in alive if state.status == "running" for each in state.gpus or [CPU]
    }
    for run, state in alive:
        if state.status == "queued" and (spec := _local_spec(run, claimed)):
            users |= claimed
            candidates = spec.compute.gpus or [CPU]
            devices = sorted(candidates, key=users.__contains__)[: spec.compute.processes]
            blockers = [users[device] for device in devices if device in users]
            if blockers and not spec.config.compute.share_devices:
                waiting = True
                claimed |= dict.fromkeys(candidates, f"run {run.id}")
                if state.waiting_for != blockers[0]:
                    run.update_state(waiting_for=blockers[0])
            else:
                claimed = dict.fromkeys(devices, f"run {run.id}") | claimed
                descriptor = begin_attempt(run, devices if spec.compute.gpus else [])
                start_detached("supervisor", run.path, descriptor, descriptor=descriptor, log=run.log_file)
    return waiting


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


def _follow_job(run: RunFolder, job: str) -> None:
    job_state = slurm.job_state(job)
    if job_state is None:
        _mark_interrupted(run, f"Slurm job {job} ended before the run did; the log may say why.")
    elif job_state == "PENDING" and not is_supervised(run) and run.state().status == "running":
        run.update_state(status="queued")  # Requeued after its supervisor was killed.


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


def least_used_gpus(root: Path, compute: Compute) -> list[str]:
    """For a run that skips the queue: free ones first."""
    taken = gpus_running(root)
    return sorted(compute.gpus, key=(taken | devices_in_use(root).keys()).__contains__)[: compute.processes]


def begin_attempt(run: RunFolder, gpus: list[str]) -> int:
    """Under the queue lock. Returns the descriptor that the supervisor must keep open."""
    descriptor = take_lock(run.lock_file)
    attempt = run.state().attempt + 1
    try:
        run.update_state(
            status="running", attempt=attempt, gpus=gpus, started_at=time.time(), ended_at=None, diagnosis=None
        )
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def _mark_interrupted(run: RunFolder, cause: str) -> None:
    state = run.state()  # Read again: the supervisor may have ended the run properly a moment ago.
    if state.status in ACTIVE:
        beats = run.heartbeats(state.attempt)
        kill_ranks(beats)
        sweep_run(run, ranks_ended=True)
        run.reserve_file.unlink(missing_ok=True)
        run.note(
            "ended",
            max((beat.step for beat in beats), default=state.resume_step),
            cause,
            status="stopped" if run.stop_file.exists() or run.kill_file.exists() else "interrupted",
            ended_at=max((beat.time for beat in beats), default=time.time()),
            diagnosis=f"{cause} Resume it to go on from its last checkpoint.",
        )


def main(workspace: str, lock: str) -> None:
    root, descriptor = Path(workspace), int(lock)
    while True:
        time.sleep(_WATCH_SECONDS)
        if not _watcher_file(root).exists():  # The workspace was moved or deleted.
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
