"""Finishing a checkpoint while training goes on: syncing and hashing its files, and then giving it its name.

The ranks share the work through files, so that a checkpoint on its way needs nothing more of the loop.
"""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from trainwright.backend.checkpoints.catalogue import publish
from trainwright.backend.checkpoints.manifest import MANIFEST_FILE, FileEntry, Manifest, file_entry
from trainwright.backend.store.events import Alert, Event, Saved
from trainwright.backend.store.files import Versioned, read_record, sync, write_record
from trainwright.backend.store.run_folder import RunFolder

_POLL_SECONDS = 0.01


class _Hashed(Versioned):
    files: dict[str, FileEntry]


@dataclass(frozen=True)
class PendingCheckpoint:
    """Its files are written, though most likely only as far as the kernel's cache."""

    folder: Path
    run: RunFolder
    rank: int
    ranks: int
    my_files: list[Path]
    manifest: Manifest | None
    """On rank 0, still without its files."""

    def report_of(self, rank: int) -> Path:
        return self.folder.with_name(f"{self.folder.name}-hashed-{rank}.json")


class Finalizer:
    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._error: Exception | None = None

    def start(self, draft: PendingCheckpoint, saved: Saved, record: Callable[[Event], None]) -> None:
        def work() -> None:
            try:
                if _complete(draft):
                    published = publish(draft.run, draft.folder, saved.step)
                    if published.saved:
                        record(saved)
                    if published.alert:
                        record(Alert(step=saved.step, message=published.alert))
            except Exception as error:
                self._error = error

        self._thread = threading.Thread(target=work, daemon=True)
        self._thread.start()

    def wait(self, seconds: float | None = None) -> None:
        """Raises what went wrong in the background."""
        if self._thread:
            self._thread.join(seconds)
        if self._error:
            raise self._error


def _complete(draft: PendingCheckpoint) -> bool:
    """True on rank 0, once all the ranks have done their share."""
    mine = {}
    for path in draft.my_files:
        sync(path)
        mine[path.relative_to(draft.folder).as_posix()] = file_entry(path)
    if draft.manifest is None:
        write_record(draft.report_of(draft.rank), _Hashed(files=mine))
        return False
    for report in map(draft.report_of, range(1, draft.ranks)):
        while not report.exists():
            time.sleep(_POLL_SECONDS)
        mine |= read_record(report, _Hashed).files
        report.unlink()
    write_record(draft.folder / MANIFEST_FILE, draft.manifest.model_copy(update={"files": mine}))
    for folder in (*filter(Path.is_dir, draft.folder.rglob("*")), draft.folder):
        sync(folder)
    return True
