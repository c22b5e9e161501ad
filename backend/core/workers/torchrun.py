"""torchrun, tied to the supervisor's life. The arguments are torchrun's own."""

import os
import signal
import subprocess

from trainwright.backend.workers import PYTHON


def _one_rank(program: tuple[str, ...]) -> None:
    """It has nobody to meet, so the seconds and the memory of a second import of torch are spared."""
    places = dict.fromkeys(("RANK", "LOCAL_RANK", "GROUP_RANK"), "0") | {"WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
    if status := subprocess.call([*PYTHON, *program], env=os.environ | places):
        raise SystemExit(f"Rank 0 ended with status {status}.")


def _many_ranks(*arguments: str) -> None:
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.run import main as torchrun

    try:
        torchrun(arguments)
    except ChildFailedError as error:
        # The rank has already logged its own traceback; the launcher's would only bury it.
        rank, failure = error.get_first_failure()
        raise SystemExit(f"Rank {rank} ended with status {failure.exitcode}.") from None


def main(*arguments: str) -> None:
    if "SLURM_JOB_ID" in os.environ:
        # Slurm warns every process with SIGTERM. That leads to a save, which the ranks must live to make.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        arguments = ("--signals-to-handle=SIGINT", *arguments)
    if "--nproc-per-node=1" in arguments and not any(argument.startswith("--nnodes") for argument in arguments):
        _one_rank(arguments[arguments.index("--module") + 1 :])
    else:
        _many_ranks(*arguments)
