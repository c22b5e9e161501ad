"""Starting queued runs as their devices come free. There is no daemon: whoever changes anything calls `dispatch`."""

import os
import subprocess
import sys
import time
from pathlib import Path

from trainwright.backend.errors import InputError
from trainwright.backend.manager import slurm
from trainwright.backend.manager.devices import CPU, active_runs
from trainwright.backend.manager.launcher import kill_ranks
from trainwright.backend.manager.locks import is_supervised, queue_lock, take_supervision
from trainwright.backend.store.records import ACTIVE, Compute
from trainwright.backend.store.run_folder import RunFolder


def dispatch(root: Path) -> None:
    """Mark runs whose supervisor has died, then start what fits. No run overtakes one that waits for its devices."""
    if not os.access(root, os.W_OK):
        return
    with queue_lock(root):
        taken: set[str] = set()
        waiting = []
        for run, state in active_runs(root):
            if state.slurm_job:
                _follow_job(run, state.slurm_job)
            elif state.status == "queued":
                waiting.append(run)
            elif is_supervised(run):
                taken.update(state.gpus or [CPU])
            else:
                _mark_interrupted(run, "The run's supervisor was killed, or the machine restarted.")
        for run in waiting:
            try:
                spec = run.spec()
                if spec.config.compute.launcher == "slurm":
                    run.update_state(slurm_job=slurm.submit(run, spec))
                    continue
            except InputError as error:
                run.update_state(status="failed", ended_at=time.time(), diagnosis=str(error))
                continue
            compute = spec.compute
            devices = _free_devices(compute, taken)
            taken.update(devices or compute.gpus or [CPU])
            if devices:
                _start_supervisor(run, begin_attempt(run, devices if compute.gpus else []))


def _follow_job(run: RunFolder, job: str) -> None:
    job_state = slurm.job_state(job)
    if job_state is None:
        _mark_interrupted(run, f"Slurm job {job} ended before the run did; the log may say why.")
    elif job_state == "PENDING" and not is_supervised(run) and run.state().status == "running":
        run.update_state(status="queued")  # Requeued after its supervisor was killed.


def _free_devices(compute: Compute, taken: set[str]) -> list[str] | None:
    """A run on the CPU uses all of its cores."""
    free = [device for device in compute.gpus or [CPU] if device not in taken]
    needed = compute.processes if compute.gpus else 1
    return free[:needed] if len(free) >= needed else None


def least_used_gpus(root: Path, compute: Compute) -> list[str]:
    """For a run that skips the queue: free ones first."""
    taken = {gpu for _, state in active_runs(root) if state.status == "running" for gpu in state.gpus}
    return sorted(compute.gpus, key=lambda gpu: gpu in taken)[: compute.processes]


def begin_attempt(run: RunFolder, gpus: list[str]) -> int:
    """Under the queue lock. Returns the descriptor that the supervisor must keep open."""
    descriptor = take_supervision(run)
    attempt = run.state().attempt + 1
    run.update_state(
        status="running", attempt=attempt, gpus=gpus, started_at=time.time(), ended_at=None, diagnosis=None
    )
    return descriptor


def _start_supervisor(run: RunFolder, descriptor: int) -> None:
    command = [sys.executable, "-P", "-m", "trainwright.backend.manager.supervisor", str(run.path), str(descriptor)]
    try:
        with run.log_file.open("ab") as log:
            # Through a shell that leaves at once, so that the supervisor is nobody's child.
            subprocess.run(
                ["/bin/sh", "-c", '"$@" &', "sh", *command],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=run.path,
                pass_fds=[descriptor],
                start_new_session=True,
                check=True,
            )
    finally:
        os.close(descriptor)


def _mark_interrupted(run: RunFolder, cause: str) -> None:
    state = run.state()  # Read again: the supervisor may have ended the run properly a moment ago.
    if state.status in ACTIVE:
        beats = run.heartbeats(state.attempt)
        kill_ranks(beats)
        run.update_state(
            status="interrupted",
            ended_at=max((beat.time for beat in beats), default=time.time()),
            diagnosis=f"{cause} Resume it to go on from its last checkpoint.",
        )
