"""Where the files of work in progress go: locks, scratch folders and jobs."""

import contextlib
import hashlib
import os
import stat
import tempfile
from pathlib import Path

from trainwright.backend.errors import is_disk_full, refusal

_WORKING_BYTES, _WORKING_INODES = 1 << 20, 64
_IN_MEMORY, _USUAL = "/dev/shm", "/tmp"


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


def _is_short(folder: str | Path) -> bool:
    found = os.statvfs(folder)
    lacks_inodes = found.f_files > 0 and found.f_favail < _WORKING_INODES
    return lacks_inodes or (found.f_blocks > 0 and found.f_bavail * found.f_frsize < _WORKING_BYTES)


def temporary_dir() -> Path:
    """The system's, or memory in its place: with one disk, it fills with the workspace, and libraries need one."""
    with contextlib.suppress(FileNotFoundError):  # None takes even a byte.
        if not _is_short(tempfile.gettempdir()):
            return Path(tempfile.gettempdir())
    if os.access(_IN_MEMORY, os.W_OK):
        os.environ["TMPDIR"] = tempfile.tempdir = _IN_MEMORY
    tempfile.tempdir = tempfile.tempdir or _USUAL
    return Path(tempfile.gettempdir())


def _spare_path(root: Path, temporary: str | Path) -> Path:
    return Path(temporary, f"trainwright-{os.getuid()}", hashlib.sha256(os.fsencode(root)).hexdigest()[:16])


def _is_own(folder: Path) -> bool:
    return stat.S_ISDIR((found := folder.lstat()).st_mode) and found.st_uid == os.getuid()


def spare_dir(root: Path) -> Path:
    """This user's own folder for the workspace, on the system's temporary disk."""
    folder = _spare_path(root, temporary_dir())
    folder.parent.mkdir(mode=0o700, exist_ok=True)
    if not _is_own(folder.parent):
        raise refusal(str(folder.parent), "belongs to another user. Set TMPDIR to a folder of your own.")
    folder.mkdir(exist_ok=True)
    return folder


def work_dir(root: Path) -> Path:
    """For new work: the workspace itself, unless it is read-only or full. So the answer can change at any time."""
    is_short = os.path.isdir(root) and (_is_short(root) or is_full(root))
    return spare_dir(root) if is_read_only(root) or is_short else root


def work_dirs(root: Path) -> list[Path]:
    """Each that work may have gone to. It makes no folder."""
    found = [root]
    for temporary in dict.fromkeys((str(temporary_dir()), _USUAL, _IN_MEMORY)):
        with contextlib.suppress(OSError):
            if (spare := _spare_path(root, temporary)).is_dir() and _is_own(spare.parent):
                found.append(spare)
    return found
