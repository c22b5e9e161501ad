"""Folders for work in progress. What a killed process leaves is removed when the next such work begins."""

import fcntl
import glob
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from trainwright.backend.manager.locks import queue_lock, take_lock
from trainwright.backend.store.drafts import is_draft, sweep_drafts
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


def sweep_scratch(root: Path) -> None:
    with queue_lock(root):
        abandoned = abandoned_scratch(root)
    for scratch, draft in abandoned:
        if draft:  # Only if its process is gone too: in a copy of the workspace, the link leads to the original's.
            sweep_drafts(draft.parent, glob.escape(draft.stem[1:]))
        shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def scratch_folder(root: Path) -> Iterator[Path]:
    """On the workspace's own disk, unless that is read-only or full."""
    sweep_scratch(root)
    with queue_lock(root):
        folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=work_dir(root)))
        descriptor = take_lock(folder / _LOCK)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        os.close(descriptor)


def tie_to(scratch: Path, draft: Path) -> None:
    """A hidden draft that lies elsewhere goes with the scratch folder, if that is abandoned."""
    (scratch / _DRAFT).symlink_to(draft)
