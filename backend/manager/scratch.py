"""Folders for work in progress. What a killed process leaves is removed when the next such work begins."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trainwright.backend.manager.locks import queue_lock, take_lock
from trainwright.backend.store.drafts import is_draft
from trainwright.backend.store.files import is_held

_PREFIX, _LOCK, _DRAFT = ".scratch-", ".lock", ".draft"


@contextmanager
def scratch_folder(root: Path) -> Iterator[Path]:
    """On the workspace's own disk."""
    with queue_lock(root):
        abandoned = [each for each in root.glob(f"{_PREFIX}*") if not is_held(each / _LOCK, fcntl.LOCK_SH)]
        folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=root))
        descriptor = take_lock(folder / _LOCK)
    try:
        for each in abandoned:
            if (each / _DRAFT).is_symlink() and is_draft(draft := (each / _DRAFT).readlink()):
                shutil.rmtree(draft, ignore_errors=True)
            shutil.rmtree(each, ignore_errors=True)
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        os.close(descriptor)


def tie_to(scratch: Path, draft: Path) -> None:
    """A hidden draft that lies elsewhere goes with the scratch folder, if that is abandoned."""
    (scratch / _DRAFT).symlink_to(draft)
