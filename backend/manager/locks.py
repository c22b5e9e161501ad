"""Who is in charge of a run. The kernel drops a lock when its holder dies, so no pid has to be trusted."""

import errno
import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from trainwright.backend.errors import is_disk_full
from trainwright.backend.store.files import is_held_here
from trainwright.backend.store.run_folder import RunFolder
from trainwright.backend.store.work_dir import is_read_only, spare_dir

_NOT_OUR_FILE = (errno.EACCES, errno.EPERM, errno.EISDIR, errno.ELOOP)


@contextmanager
def queue_lock(root: Path) -> Iterator[None]:
    """Held while starting a supervisor, and while changing the state of a run that has none.

    The folder itself is locked, which needs no room on its disk. Other hosts and earlier releases see only the file's
    lock, so that is taken too wherever the file can be had. Whoever may only read holds up no one who writes.
    """
    folder = spare_dir(root) if is_read_only(root) else root
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as held:
        descriptor = os.open(folder, os.O_RDONLY)
        held.callback(os.close, descriptor)
        with suppress(OSError):  # Some network disks lock no folders.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            held.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # A fork may have the descriptor too.
        try:
            held.enter_context(FileLock(folder / ".queue.lock"))
        except OSError as error:
            if not (is_disk_full(error) or error.errno in _NOT_OUR_FILE):
                raise
        yield


def take_lock(path: Path) -> int:
    """A descriptor that holds the lock for as long as any process keeps it open."""
    if path.exists() and path.stat().st_nlink > 1 and not is_held_here(path):
        path.unlink()  # Or this folder and its hard-linked copy would wait for each other.
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o644)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    with suppress(OSError):  # The lock itself needs no room.
        os.ftruncate(descriptor, 0)
        os.write(descriptor, b"%d" % path.parent.stat().st_ino)
    return descriptor


def is_supervised(run: RunFolder) -> bool:
    return run.is_supervised()
