"""torchrun, tied to the supervisor's life. The arguments are torchrun's own."""

from trainwright.backend.core.lifetime import die_with_parent

if __name__ == "__main__":
    die_with_parent()

    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.run import main

    try:
        main()
    except ChildFailedError as error:
        # The rank has already logged its own traceback; the launcher's would only bury it.
        rank, failure = error.get_first_failure()
        raise SystemExit(f"Rank {rank} ended with status {failure.exitcode}.") from None
