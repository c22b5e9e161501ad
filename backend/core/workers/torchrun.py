"""torchrun, tied to the supervisor's life. The arguments are torchrun's own."""

import os
import signal
import subprocess
import sys

from trainwright.backend.core.lifetime import die_with_parent


def _one_rank(program: list[str]) -> None:
    """It has nobody to meet, so the seconds and the memory of a second import of torch are spared."""
    places = dict.fromkeys(("RANK", "LOCAL_RANK", "GROUP_RANK"), "0") | {"WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
    if status := subprocess.call([sys.executable, "-m", *program], env=os.environ | places):
        raise SystemExit(f"Rank 0 ended with status {status}.")


def _many_ranks() -> None:
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.run import main

    try:
        main()
    except ChildFailedError as error:
        # The rank has already logged its own traceback; the launcher's would only bury it.
        rank, failure = error.get_first_failure()
        raise SystemExit(f"Rank {rank} ended with status {failure.exitcode}.") from None


if __name__ == "__main__":
    die_with_parent()
    if "SLURM_JOB_ID" in os.environ:
        # Slurm warns every process with SIGTERM. That leads to a save, which the ranks must live to make.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        sys.argv.insert(1, "--signals-to-handle=SIGINT")
    if "--nproc-per-node=1" in sys.argv and not any(argument.startswith("--nnodes") for argument in sys.argv):
        _one_rank(sys.argv[sys.argv.index("--module") + 1 :])
    else:
        _many_ranks()
