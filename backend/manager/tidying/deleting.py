"""Deleting in two steps: a rename, which is quick and can be done under a lock, and then the files."""

import contextlib
import secrets
import shutil
import stat
from pathlib import Path

from trainwright.backend.checkpoints.leftovers import REMOVED
from trainwright.backend.errors import is_disk_full


def hide(path: Path) -> Path:
    """No reader meets half of it from now on, and a kill leaves a draft. Returns what is left to `delete`."""
    try:
        return path.rename(path.with_name(f".{REMOVED}.{secrets.token_hex(4)}"))
    except OSError as error:
        # On a full disk even a new name may find no room, and deleting is how room is made.
        if not is_disk_full(error):
            raise
    delete(path)
    return path


def delete(path: Path) -> None:
    """No link is followed. What cannot be deleted is reported only after all else is gone."""
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
        return
    shutil.rmtree(path, ignore_errors=True)
    if path.exists():
        _allow_deleting(path)
        shutil.rmtree(path, ignore_errors=True)
    with contextlib.suppress(FileNotFoundError):  # It is gone, or a sweep is at it too.
        shutil.rmtree(path)


def _allow_deleting(folder: Path) -> None:
    """As in a copy that came from a read-only place, and kept its modes."""
    with contextlib.suppress(OSError):
        folder.chmod(stat.S_IRWXU)
        for inner in folder.iterdir():
            if not inner.is_symlink() and inner.is_dir():
                _allow_deleting(inner)
