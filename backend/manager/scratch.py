"""Folders for work in progress. What a killed process leaves is removed when the next such work begins."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from trainwright.backend.manager.locks import queue_lock, take_lock
from trainwright.backend.store.drafts import is_draft
from trainwright.backend.store.files import is_held
from trainwright.backend.store.work_dir import is_read_only, work_dir, work_dirs

_PREFIX, _LOCK, _DRAFT = ".scratch-", ".lock", ".draft"


def abandoned_scratch(root: Path) -> list[tuple[Path, Path | None]]:
    """Under the queue lock. Each with the draft that is tied to it."""
    found = [each for place in work_dirs(root) if not is_read_only(place) for each in place.glob(f"{_PREFIX}*")]
    return [(each, _tied(each)) for each in found if not is_held(each / _LOCK, fcntl.LOCK_SH)]


def _tied(scratch: Path) -> Path | None:
    with suppress(OSError):
        return draft if is_draft(draft := (scratch / _DRAFT).readlink()) else None
    return None


@contextmanager
def scratch_folder(root: Path) -> Iterator[Path]:
    """On the workspace's own disk, unless that is read-only or full."""
    with queue_lock(root):
        abandoned = abandoned_scratch(root)
        folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=work_dir(root)))
        descriptor = take_lock(folder / _LOCK)
    try:
        for each in filter(None, (path for pair in abandoned for path in reversed(pair))):
            shutil.rmtree(each, ignore_errors=True)
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        os.close(descriptor)


def tie_to(scratch: Path, draft: Path) -> None:
    """A hidden draft that lies elsewhere goes with the scratch folder, if that is abandoned."""
    (scratch / _DRAFT).symlink_to(draft)
