"""Who is in charge of a run. The kernel drops a lock when its holder dies, so no pid has to be trusted."""

import fcntl
import os
from pathlib import Path

from filelock import FileLock

from trainwright.backend.store.files import is_held
from trainwright.backend.store.run_folder import RunFolder


def queue_lock(root: Path) -> FileLock:
    """Held while starting a supervisor, and while changing the state of a run that has none."""
    return FileLock(root / ".queue.lock")


def take_lock(path: Path) -> int:
    """A descriptor that holds the lock for as long as any process keeps it open."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o644)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    return descriptor


def is_supervised(run: RunFolder) -> bool:
    return is_held(run.lock_file, fcntl.LOCK_SH)
