"""Finishing a checkpoint while training goes on: writing, syncing and hashing its files, and then giving it its name.

The ranks report to rank 0 through files. A collective from this thread would be mixed up with those of the loop.
"""

import contextlib
import os
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path

from trainwright.backend.checkpoints.catalogue import publish
from trainwright.backend.core.save.checkpoint import PendingCheckpoint, Share
from trainwright.backend.errors import TrainwrightError
from trainwright.backend.store.events import Alert, Event, Saved
from trainwright.backend.store.files import read_record, write_record

_POLL_SECONDS = 0.02
_LAG_SECONDS = 300
"""How long another node's file may take to show. NFS keeps what it knows of a folder for up to a minute."""


class Finalizer:
    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._error: Exception | None = None
        self._folder: Path | None = None

    def start(self, draft: PendingCheckpoint, saved: Saved, record: Callable[[Event], None]) -> None:
        def work() -> None:
            try:
                if draft.rank == 0:
                    _publish(draft, saved, record)
                else:
                    _report(draft)
            except Exception as error:
                self._error = error

        self._thread, self._folder = threading.Thread(target=work, daemon=True), draft.folder
        self._thread.start()

    def wait(self, seconds: float | None = None) -> None:
        """Raises what went wrong in the background."""
        if self._thread:
            self._thread.join(seconds)
        if self._error:
            raise self._error

    def wait_until_published(self, seconds: float) -> None:
        """For a rank that is failing. Its exit ends the other ranks, which may still be writing their shares."""
        deadline = time.monotonic() + seconds
        self.wait(seconds)
        while self._folder and self._folder.exists() and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)


def _report_file(draft: PendingCheckpoint, rank: int) -> Path:
    return draft.folder.with_name(f"{draft.folder.name}-share-{rank}.json")


def _report(draft: PendingCheckpoint) -> None:
    try:
        write_record(_report_file(draft, draft.rank), draft.write_share())
    except Exception as error:
        traceback.print_exc()  # Rank 0 may end the run before this rank's loop has noticed.
        # Its name says it all, since a full disk may still take an empty file.
        code = (isinstance(error, OSError) and error.errno) or 0
        with contextlib.suppress(OSError):
            draft.folder.with_name(f"{draft.folder.name}-failed-{draft.rank}-{code}").touch()
        raise


def _publish(draft: PendingCheckpoint, saved: Saved, record: Callable[[Event], None]) -> None:
    began = time.monotonic()
    shares = [draft.write_share(), *(_await_share(draft, rank) for rank in range(1, draft.ranks))]
    draft.assemble(shares)
    published = publish(draft.run, draft.folder, saved.step)
    if published.saved:
        saved.staged, saved.obstacle = draft.is_staged, draft.obstacle
        saved.background_seconds = time.monotonic() - began
        saved.rank_bytes = [sum(entry.size for entry in share.files.values()) for share in shares]
        record(saved)
    if published.alert:
        record(Alert(step=saved.step, message=published.alert))


def _await_share(draft: PendingCheckpoint, rank: int) -> Share:
    report = _report_file(draft, rank)
    while not report.exists():
        for marker in draft.folder.parent.glob(f"{draft.folder.name}-failed-*"):
            raise _failure(*map(int, marker.name.split("-")[-2:]))
        time.sleep(_POLL_SECONDS)
    share = read_record(report, Share)
    report.unlink()
    deadline = time.monotonic() + _LAG_SECONDS
    for name in share.files:
        while not (draft.folder / name).exists():
            if time.monotonic() > deadline:
                raise TrainwrightError(
                    f"Rank {rank} wrote {name}, but rank 0 cannot see it, so the checkpoint was not published. See "
                    "that every node has the same workspace folder, and then resume."
                )
            time.sleep(_POLL_SECONDS)
    return share


def _failure(rank: int, code: int) -> Exception:
    """Either rank may be the first to tell of it, so both have to give the same cause."""
    if code:
        return OSError(code, os.strerror(code), f"rank {rank}'s share of the checkpoint")
    return TrainwrightError(
        f"Rank {rank} could not write its share of the checkpoint, and the log says why. Earlier checkpoints are whole."
    )
