"""Finding checkpoints for pages that ask twice a second, at a cost that does not grow with the workspace."""

import os
import threading
from collections.abc import Iterable
from pathlib import Path

from trainwright.backend.checkpoints.side_files import verify_and_record, was_touched
from trainwright.backend.errors import Problem, RunNotFoundError
from trainwright.backend.store.summaries import CheckpointInfo

_rechecking = threading.Lock()


def of_step(checkpoints: Iterable[CheckpointInfo], run: str, step: int) -> CheckpointInfo:
    found = next((info for info in checkpoints if info.step == step), None)
    if found is None:
        raise RunNotFoundError(Problem(run, f"has no checkpoint of step {step}. It may have made way for a newer one."))
    return found


def recheck_touched(checkpoints: Iterable[CheckpointInfo]) -> set[str]:
    """The folders of those whose files changed after their verdict, which no longer holds.

    They are verified again in the background: hashing takes minutes for a large model, and a page cannot wait.
    """
    touched = [info.dir for info in checkpoints if was_touched(Path(info.dir))]

    # Where the verdict cannot be kept, each poll would only hash them once more.
    writable = [Path(each) for each in touched if os.access(Path(each).parent, os.W_OK)]

    def recheck() -> None:
        try:
            for checkpoint in filter(was_touched, writable):
                verify_and_record(checkpoint)
        finally:
            _rechecking.release()

    if writable and _rechecking.acquire(blocking=False):
        threading.Thread(target=recheck, daemon=True).start()
    return set(touched)
