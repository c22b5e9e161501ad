"""Which of a workspace's entries are runs, and whether they have changed.

Paths are text here, since pathlib would take several times as long as the system calls.
"""

import os
import stat
from pathlib import Path

from trainwright.backend.errors import spelt_out
from trainwright.backend.store.model_description import DESCRIPTION_FILE
from trainwright.backend.store.run_folder.folder import RunFolder

_LAYOUT = RunFolder(Path())
_RECORDS = [str(file) for file in (_LAYOUT.spec_file, _LAYOUT.state_file, _LAYOUT.events_file)]
_SIGNS = [*_RECORDS, str(_LAYOUT.base_model / DESCRIPTION_FILE), str(_LAYOUT.lock_file)]
_STAMPED = [*_RECORDS, str(_LAYOUT.checkpoints), ""]
_RESERVE = str(_LAYOUT.reserve_file)


def is_run(folder: str | os.PathLike[str]) -> bool:
    """By any two of a run's files: one may be lost, and another tool's folder may have one of the same name."""
    place, found = os.fspath(folder), 0
    return any((found := found + os.path.isfile(f"{place}/{sign}")) == 2 for sign in _SIGNS)


def run_folders(root: Path) -> list[RunFolder]:
    """Whatever else lies in the workspace is passed over, such as a volume's `lost+found`."""
    return [RunFolder(root / entry.name) for entry in _entries(root) if is_run(entry.path)]


def run_stamps(root: Path) -> dict[str, int]:
    """By id, a number that changes when the run does, and is the same in every process.

    A folder's time shows each file that is added, replaced or deleted. The records' own show damage done in place.
    """
    stamps = {}
    for entry in _entries(root):
        spec, state, events, *folders = (_stat(f"{entry.path}/{name}") for name in _STAMPED)
        if not (_is_file(spec) and _is_file(state)) and not is_run(entry.path):
            continue
        # While it trains, each step would be a change. The state of a run that has ended was written last.
        is_ahead = events and state and events.st_mtime_ns >= state.st_mtime_ns
        if is_ahead and os.access(f"{entry.path}/{_RESERVE}", os.F_OK):
            events = None
        stamps[entry.name] = hash(tuple(map(_stamp, (spec, state, events, *folders))))
    return stamps


def _entries(root: Path) -> list[os.DirEntry[str]]:
    """Those whose name can be an id. A folder that a link gives a second name counts once, under its own."""
    if not root.is_dir():
        return []
    with os.scandir(root) as entries:
        named = [entry for entry in entries if entry.name[0] != "." and _is_text(entry.name)]
    named.sort(key=lambda entry: (entry.is_symlink(), entry.name), reverse=True)
    home = os.path.realpath(root)
    places = {os.path.realpath(entry) if entry.is_symlink() else f"{home}/{entry.name}": entry for entry in named}
    return list(places.values())


def _is_text(name: str) -> bool:
    return name.isascii() or spelt_out(name) == name


def _stat(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)  # noqa: PTH116
    except OSError:
        return None


def _is_file(found: os.stat_result | None) -> bool:
    return found is not None and stat.S_ISREG(found.st_mode)


def _stamp(found: os.stat_result | None) -> tuple[int, ...]:
    return (found.st_ino, found.st_size, found.st_mtime_ns, found.st_mode) if found else ()
