"""The program of a Slurm job: the run's supervisor, on the job's first node."""

import os
import signal
import time
from pathlib import Path

from trainwright.backend.errors import InputError
from trainwright.backend.manager.jobs.reload_check import check_when_free
from trainwright.backend.manager.locks import queue_lock
from trainwright.backend.manager.scheduling import slurm
from trainwright.backend.manager.scheduling.queue import begin_attempt
from trainwright.backend.manager.scheduling.submission import respecified
from trainwright.backend.manager.supervision.supervisor import announce_end, due_for_reload, run_to_its_end
from trainwright.backend.store.files import write_record
from trainwright.backend.store.records import ACTIVE
from trainwright.backend.store.run_folder import RunFolder


def main(folder: str) -> None:
    run, job, out_of_time = RunFolder(Path(folder)), os.environ["SLURM_JOB_ID"], False

    def save_before_the_limit(_number: int, _frame: object) -> None:
        nonlocal out_of_time
        out_of_time = True
        run.pause_file.touch()

    run.pause_file.unlink(missing_ok=True)
    signal.signal(signal.SIGUSR1, save_before_the_limit)
    with queue_lock(run.path.parent):
        state = run.state()
        if state.status not in ACTIVE or state.slurm_job != job:
            return  # Stopped while it waited.
        try:
            spec = respecified(run, (), in_job=True)
        except InputError as error:
            run.update_state(status="failed", ended_at=time.time(), diagnosis=str(error))
            return
        write_record(run.spec_file, spec)
        descriptor = begin_attempt(run, spec.compute.gpus[: spec.compute.processes])
    run = run_to_its_end(run, descriptor)
    announce_end(run)
    if final := due_for_reload(run):
        # Here, since the job's end would kill a detached check; and on the job's devices, which no queue governs.
        check_when_free(run.ranks, final, in_job=True)
    # Slurm itself requeues a job that it pre-empts. One that was cancelled gets the same signal, and must stay ended.
    if out_of_time and run.state().status == "queued":
        slurm.requeue(job)
