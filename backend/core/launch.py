"""torchrun, tied to the supervisor's life. The arguments are torchrun's own."""

import os
import signal
import sys

from trainwright.backend.core.lifetime import die_with_parent

if __name__ == "__main__":
    die_with_parent()
    if "SLURM_JOB_ID" in os.environ:
        # Slurm warns every process with SIGTERM. That leads to a save, which the ranks must live to make.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        sys.argv.insert(1, "--signals-to-handle=SIGINT")

    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.run import main

    try:
        main()
    except ChildFailedError as error:
        # The rank has already logged its own traceback; the launcher's would only bury it.
        rank, failure = error.get_first_failure()
        raise SystemExit(f"Rank {rank} ended with status {failure.exitcode}.") from None
