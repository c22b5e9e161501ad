"""Telling `clean` what is in use, though no run names it yet.

A check holds a shared lock on the cache, the uploads and the starting points, and `clean` takes nothing from a folder
without an exclusive one. The locks are on the folders themselves, so they work on a full or read-only disk, reach
every workspace that shares a cache, and end with their process.
"""

import contextlib
import fcntl
import os
import re
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from trainwright.backend.data.sources import UPLOADS

STARTING_POINTS = ".starting-points"
"""The workspace's folder of the models that new runs go on from."""
FORM_MARK = ".in-form"
"""In an upload's or a starting point's own folder. Its time is when a New run form last named that."""

_POLL_SECONDS = 0.05


class Hold:
    """It lasts until it is released, or nothing refers to it any more."""

    def __init__(self, *folders: Path) -> None:
        self._exits = contextlib.ExitStack()
        self.release = weakref.finalize(self, self._exits.close)
        for folder in folders:
            with contextlib.suppress(OSError):  # There is nothing in it to keep, or its disk has no locks.
                self._lock(folder)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def _lock(self, folder: Path) -> int:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        self._exits.callback(os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        return descriptor

    @classmethod
    def on_inputs(cls, runs_dir: Path, cache: Path) -> Self:
        """On all that a check may read or write. A cache that is made to be locked goes again if it stays empty."""
        hold = cls(runs_dir / UPLOADS, runs_dir / STARTING_POINTS)
        with contextlib.suppress(OSError):  # The check reports a cache that cannot be made.
            while True:
                made = [folder for folder in (cache, *cache.parents) if not folder.exists()]
                cache.mkdir(parents=True, exist_ok=True)
                with contextlib.suppress(FileNotFoundError):  # Another check has just left it empty.
                    if os.path.samestat(os.fstat(descriptor := hold._lock(cache)), cache.stat()):
                        break
            if made:
                hold._exits.callback(_unmake, descriptor, made)
        return hold


def _unmake(descriptor: int, folders: list[Path]) -> None:
    with contextlib.suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        for folder in folders:
            folder.rmdir()


@contextmanager
def unless_held(path: Path, patience: float = 0) -> Iterator[bool]:
    """Whether nothing holds the folder or file, within `patience` seconds. If so, nothing can until the end."""
    deadline = time.monotonic() + patience
    with contextlib.ExitStack() as stack:
        try:
            # NFS locks a file only if it is open for writing, which a folder cannot be.
            descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
            stack.callback(os.close, descriptor)
            while not (is_free := _try_lock(descriptor)) and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
        except OSError as error:  # On a disk without locks, work in progress cannot be told from what was left.
            is_free = isinstance(error, FileNotFoundError)
        yield is_free


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def inputs_named(text: str) -> set[str]:
    """The uploads and starting points that paths in `text` lead into, each as its folder inside a workspace.

    Those folders are named for their content, so the answer holds wherever the workspace was when a path was written.
    """
    return set(re.findall(rf"(?:{UPLOADS}|{re.escape(STARTING_POINTS)})/[0-9a-f]{{12}}", text))


def mark_for_form(runs_dir: Path, named: object) -> None:
    """A form lives in a browser, and can hold no lock. `named` is a path, or a whole config."""
    for folder in inputs_named(str(named)):
        with contextlib.suppress(OSError):
            (runs_dir / folder / FORM_MARK).touch()
