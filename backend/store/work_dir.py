"""Where the files of work in progress go: locks, scratch folders and jobs."""

import contextlib
import hashlib
import os
import shutil
import stat
import tempfile
from pathlib import Path

from trainwright.backend.errors import is_disk_full, refusal

_WORKING_BYTES = 1 << 20
_IN_MEMORY = "/dev/shm"


def is_read_only(folder: Path) -> bool:
    return os.path.isdir(folder) and not os.access(folder, os.W_OK)


def is_full(folder: Path) -> bool:
    """Whether not even a small file can be written. Only trying tells: a quota shows in no figure of the disk's."""
    try:
        with tempfile.TemporaryFile(prefix=".", dir=folder) as file:
            file.write(b"?")
    except OSError as error:
        return is_disk_full(error)
    return False


def temporary_dir() -> Path:
    """The system's. On a machine with one disk it fills with the workspace, and libraries then fail on import."""
    try:
        return Path(tempfile.gettempdir())
    except FileNotFoundError:
        os.environ["TMPDIR"] = tempfile.tempdir = _IN_MEMORY if os.access(_IN_MEMORY, os.W_OK) else "/tmp"
        return Path(tempfile.gettempdir())


def _spare_path(root: Path) -> Path:
    return temporary_dir() / f"trainwright-{os.getuid()}" / hashlib.sha256(os.fsencode(root)).hexdigest()[:16]


def _is_own(folder: Path) -> bool:
    return stat.S_ISDIR((found := folder.lstat()).st_mode) and found.st_uid == os.getuid()


def spare_dir(root: Path) -> Path:
    """This user's own folder for the workspace, on the system's temporary disk."""
    folder = _spare_path(root)
    folder.parent.mkdir(mode=0o700, exist_ok=True)
    if not _is_own(folder.parent):
        raise refusal(str(folder.parent), "belongs to another user. Set TMPDIR to a folder of your own.")
    folder.mkdir(exist_ok=True)
    return folder


def work_dir(root: Path) -> Path:
    """For new work: the workspace itself, unless it is read-only or full. So the answer can change at any time."""
    is_short = os.path.isdir(root) and (shutil.disk_usage(root).free < _WORKING_BYTES or is_full(root))
    return spare_dir(root) if is_read_only(root) or is_short else root


def work_dirs(root: Path) -> list[Path]:
    """Each that work may have gone to. It makes no folder."""
    with contextlib.suppress(OSError):
        if (spare := _spare_path(root)).is_dir() and _is_own(spare.parent):
            return [root, spare]
    return [root]
