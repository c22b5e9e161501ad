"""A core process that is no run: it works during a turn on a device, and dies with the thread that started it."""

import os
import subprocess
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

from trainwright.backend.checkpoints.outputs import Finding, Job
from trainwright.backend.manager.scheduling.leases import Lease, Need, Say, lease_device
from trainwright.backend.workers import Worker, WorkerError, worker

POLL_SECONDS = 0.5


def side_process(name: str, lease: Lease) -> AbstractContextManager[Worker]:
    return worker(name, env=os.environ | lease.environment)


def do_when_free(root: Path, job: Job, need: Need, say: Say, give_up: Callable[[], bool]) -> Finding | None:
    """Makes way for any run, and begins again after it. None if `give_up` came true first."""
    while True:
        with lease_device(root, need, give_up, say) as lease:
            if lease is None:
                return None
            doing = "Writing the weights" if job.conversion else "Loading the model in a fresh process"
            say(f"{doing}, on {lease.label}.")
            with side_process("reload", lease) as side:
                request: Job | None = job
                while not lease.is_wanted() and not give_up():
                    try:
                        return side.answer(Finding, request, POLL_SECONDS)
                    except subprocess.TimeoutExpired:
                        request = None
                    except WorkerError as error:
                        return Finding(obstacle=str(error))
