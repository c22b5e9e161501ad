"""What a job's work is given: a way to say how far it is, and to be cancelled."""

import contextlib
import time
from pathlib import Path

from pydantic import BaseModel

from trainwright.backend.errors import spelt_out
from trainwright.backend.manager.jobs.folder import JobFolder
from trainwright.backend.store.files import write_record

_PROGRESS_SECONDS = 0.5


class Interrupted(BaseException):
    """Raised wherever the work is, as Ctrl-C would be, so that its drafts and processes go with it."""


class JobContext:
    def __init__(self, root: Path, folder: JobFolder) -> None:
        self.root, self.folder, self.spec, self.state = root, folder, folder.spec(), folder.state()
        self.can_stop = True
        """Cleared for a last step, after which a job that was called cancelled would have had its effect."""
        self._shown_at = 0.0

    def say(self, status: str) -> None:
        self.state.said.append(spelt_out(status))
        self.state.progress = None
        self._save()

    def show_progress(self, share: float) -> None:
        if time.monotonic() - self._shown_at > _PROGRESS_SECONDS:
            self.state.progress, self._shown_at = share, time.monotonic()
            self._save()

    def keep(self, result: BaseModel) -> None:
        """It stays through a later failure and a retry, which need not make it again."""
        self.state.result = result.model_dump(mode="json")
        self._save()

    def _save(self) -> None:
        with contextlib.suppress(OSError):  # The work may still succeed, on another disk.
            write_record(self.folder.state_file, self.state, durable=False)
