"""A core process that is no run: it works during a turn on a device, and dies with the thread that started it."""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from trainwright.backend.checkpoints.outputs import Finding, Job
from trainwright.backend.manager.scheduling.leases import Lease, Need, Say, lease_device

POLL_SECONDS = 0.5


@dataclass(frozen=True)
class SideProcess:
    process: subprocess.Popen[bytes]
    log: IO[bytes]

    def cause_of_death(self) -> str:
        """As the end of a sentence."""
        if (status := self.process.wait()) == -signal.SIGKILL:
            return "its process was killed, most often for lack of memory"
        self.log.seek(0)
        lines = self.log.read().decode(errors="replace").strip().splitlines()
        return f"its process failed ({(lines or [f'status {status}'])[-1]:.300})"


@contextmanager
def side_process(module: str, lease: Lease) -> Iterator[SideProcess]:
    """Requests go to its standard input and answers come from its standard output, each as a line of JSON."""
    fixed = {
        "TRAINWRIGHT_PARENT_PID": str(os.getpid()),
        "HF_HUB_OFFLINE": "1",  # A config can name a backbone or a kernel to download.
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "TOKENIZERS_PARALLELISM": "false",
    }
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(
            [sys.executable, "-P", "-m", f"trainwright.backend.core.workers.{module}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            bufsize=0,
            env=os.environ | fixed | lease.environment,
        ) as process,
    ):
        try:
            yield SideProcess(process, log)
        finally:
            process.kill()


def do_when_free(root: Path, job: Job, need: Need, say: Say, give_up: Callable[[], bool]) -> Finding | None:
    """Makes way for any run, and begins again after it. None if `give_up` came true first."""
    while True:
        with lease_device(root, need, give_up, say) as lease:
            if lease is None:
                return None
            doing = "Writing the weights" if job.conversion else "Loading the model in a fresh process"
            say(f"{doing}, on {lease.label}.")
            with side_process("reload", lease) as side:
                request: bytes | None = job.model_dump_json().encode() + b"\n"
                while not lease.is_wanted() and not give_up():
                    with suppress(subprocess.TimeoutExpired):
                        answer = side.process.communicate(request, POLL_SECONDS)[0]
                        return (
                            Finding.model_validate_json(answer) if answer else Finding(obstacle=side.cause_of_death())
                        )
                    request = None
