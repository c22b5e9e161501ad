"""torchrun, tied to the supervisor's life. The arguments are torchrun's own, and it starts in the run's folder."""

import errno
import os
import signal
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from trainwright.backend.workers import PYTHON, wait_for_run


def _fail(rank: int, status: int) -> NoReturn:
    # Only now, so that the launcher holds little memory while the ranks train.
    from trainwright.backend.store.files import write_record
    from trainwright.backend.store.run_folder import RunFolder
    from trainwright.backend.telemetry.readings import RankDeath

    if status == errno.ENOSPC:  # The rank had no room to say so, and neither has this.
        os._exit(status)
    if status < 0:
        with suppress(OSError, ValueError):  # A full disk, or a signal with no name.
            death = RankDeath(rank=rank, signal=signal.Signals(-status).name)
            write_record(RankDeath.file(RunFolder(Path.cwd())), death)
    raise SystemExit(f"Rank {rank} ended with status {status}.") from None  # Earlier releases read this line.


def _one_rank(program: tuple[str, ...]) -> None:
    """It has nobody to meet, so the seconds and the memory of a second import of torch are spared."""
    places = dict.fromkeys(("RANK", "LOCAL_RANK", "GROUP_RANK"), "0") | {"WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
    rank = subprocess.Popen([*PYTHON, *program], env=os.environ | places)
    bring_output = wait_for_run()
    status = rank.wait()
    bring_output()  # Of a rank that died while it imported.
    if status:
        _fail(0, status)


def _many_ranks(*arguments: str) -> None:
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.run import main as torchrun

    try:
        torchrun(arguments)
    except ChildFailedError as error:
        # The rank has already logged its own traceback; the launcher's would only bury it.
        rank, failure = error.get_first_failure()
        _fail(rank, failure.exitcode)


def main(*arguments: str) -> None:
    if "SLURM_JOB_ID" in os.environ:
        # Slurm warns every process with SIGTERM. That leads to a save, which the ranks must live to make.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        arguments = ("--signals-to-handle=SIGINT", *arguments)
    if "--nproc-per-node=1" in arguments and not any(argument.startswith("--nnodes") for argument in arguments):
        _one_rank(arguments[arguments.index("--module") + 1 :])
    else:
        _many_ranks(*arguments)
