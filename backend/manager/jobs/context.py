"""What a job's work is given: a way to say how far it is, and to be cancelled."""

import contextlib
import time
from pathlib import Path

from pydantic import BaseModel

from trainwright.backend.errors import spelt_out
from trainwright.backend.manager.jobs.folder import JobFolder
from trainwright.backend.manager.jobs.line import is_unwanted
from trainwright.backend.store.files import write_record

_PROGRESS_SECONDS = 0.5


class Interrupted(BaseException):
    """Raised wherever the work is, as Ctrl-C would be, so that its drafts and processes go with it."""


class JobContext:
    def __init__(self, root: Path, folder: JobFolder) -> None:
        self.root, self.folder, self.spec, self.state = root, folder, folder.spec(), folder.state()
        self.can_stop = True
        self._shown_at = 0.0

    def begin_part(self, can_stop: bool) -> None:
        """A part that gives the job its effect cannot stop. A cancel that came during one takes hold at the next."""
        self.can_stop = can_stop
        if is_unwanted(self.folder.path):
            self.can_stop = False
            raise Interrupted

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
