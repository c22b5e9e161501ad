"""Finding what a foreign config points to."""

import glob
import os
from pathlib import Path

from trainwright.backend.importers.entries import Entry


def locate(entry: Entry, written: str) -> Path | None:
    """These tools read paths from the folder they were started in: this one, or else the config's or one above it."""
    expanded = os.path.expanduser(written)  # noqa: PTH111
    for folder in (Path.cwd(), *entry.file.parents):
        path = os.path.normpath(folder / expanded)
        # Unlike Path's, these answer no for a name that is too long or a folder that may not be read.
        if os.path.exists(path) or ("*" in written and next(glob.iglob(path), None)):  # noqa: PTH110, PTH207
            return Path(path)
    return None


def locate_file(entry: Entry, written: str) -> Path | None:
    path = locate(entry, written)
    return path if path and path.is_file() else None
