"""The room that files take, and the room that deleting them gives back. Hard links make the two differ."""

import contextlib
import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from trainwright.backend.checkpoints.manifest import MODEL_FOLDER, STATE_FOLDER
from trainwright.backend.checkpoints.side_files import behaviour_file, verdict_file

_BLOCK_BYTES = 512


@dataclass
class DiskUse:
    size_bytes: int = 0
    """In whole blocks, as `du` counts."""
    freed_bytes: int = 0
    """Of that, the files that have no link elsewhere."""
    file_bytes: int = 0
    """The lengths of the files."""


class Tally:
    """Over several calls, a file's size counts with its first link, and it is freed with its last."""

    def __init__(self) -> None:
        self._links: dict[tuple[int, int], int] = {}

    def add(self, *paths: Path) -> DiskUse:
        use = DiskUse()
        for found in _entries(paths):
            met, links = 1, 1 if stat.S_ISDIR(found.st_mode) else found.st_nlink
            if links > 1:
                met = self._links[found.st_dev, found.st_ino] = self._links.get((found.st_dev, found.st_ino), 0) + 1
            if met == 1:
                use.size_bytes += found.st_blocks * _BLOCK_BYTES
                use.file_bytes += found.st_size * stat.S_ISREG(found.st_mode)
            if met == links:
                use.freed_bytes += found.st_blocks * _BLOCK_BYTES
        return use


def _entries(paths: tuple[Path, ...]) -> Iterator[os.stat_result]:
    """No symbolic link is followed. On text, since pathlib would take several times as long as the system calls."""
    waiting = [os.fspath(path) for path in paths]
    while waiting:
        with contextlib.suppress(OSError):  # It is being deleted, or is another user's.
            yield (found := os.lstat(path := waiting.pop()))
            if stat.S_ISDIR(found.st_mode):
                waiting += [f"{path}/{name}" for name in os.listdir(path)]  # noqa: PTH208


def disk_use(*paths: Path) -> DiskUse:
    return Tally().add(*paths)


def checkpoint_bytes(checkpoint: Path) -> tuple[int, int]:
    """The length of its model and resume state, and what deleting it frees. A starting point may share the model."""
    length = disk_use(checkpoint / MODEL_FOLDER, checkpoint / STATE_FOLDER).file_bytes
    return length, disk_use(checkpoint, verdict_file(checkpoint), behaviour_file(checkpoint)).freed_bytes
