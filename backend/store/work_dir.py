"""Where the files of work in progress go: locks, scratch folders and jobs."""

import hashlib
import os
import stat
import tempfile
from pathlib import Path

from trainwright.backend.errors import refusal


def spare_dir(root: Path) -> Path:
    """This user's own folder for the workspace, on the system's temporary disk."""
    own = Path(tempfile.gettempdir(), f"trainwright-{os.getuid()}")
    own.mkdir(mode=0o700, exist_ok=True)
    if not stat.S_ISDIR((found := own.lstat()).st_mode) or found.st_uid != os.getuid():
        raise refusal(str(own), "belongs to another user. Set TMPDIR to a folder of your own.")
    (folder := own / hashlib.sha256(os.fsencode(root)).hexdigest()[:16]).mkdir(exist_ok=True)
    return folder


def work_dir(root: Path) -> Path:
    """The workspace itself, unless it is read-only."""
    return spare_dir(root) if root.exists() and not os.access(root, os.W_OK) else root
