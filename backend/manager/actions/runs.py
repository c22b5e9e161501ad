"""Listing runs, and reading what they have recorded."""

import builtins
import io
import math
import time
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from trainwright.backend.checkpoints.disk_use import checkpoint_bytes
from trainwright.backend.checkpoints.salvage import spec_or_stand_in
from trainwright.backend.errors import refusal
from trainwright.backend.manager.actions.lookup import RunLookup
from trainwright.backend.manager.run_info import (
    STRANDED,
    RunDetails,
    open_index,
    read_details,
    read_history,
    read_timeline,
)
from trainwright.backend.manager.scheduling.queue import (
    state_now,
)
from trainwright.backend.store.events import StepMetrics
from trainwright.backend.store.history import History
from trainwright.backend.store.records import ACTIVE, Notice, RunSpec
from trainwright.backend.store.summaries import RunInfo

if TYPE_CHECKING:
    from trainwright.backend.store.index import CheckpointPage, RunPage
    from trainwright.backend.store.queries import CheckpointQuery

_STRANDED_SECONDS = 1


class RunActions(RunLookup):
    def list(self) -> builtins.list[RunInfo]:
        """All runs, newest first."""
        runs = open_index(self.runs_dir).runs()
        return [self.show(info.id) if info.status in ACTIVE else info for info in runs]

    def find_runs(self, words: str, start: int, most: int, seconds: float = math.inf) -> "RunPage":
        """One page of a search, newest first. It spends at most `seconds` on runs that are new to the index."""
        return open_index(self.runs_dir).find_runs(words, start, most, seconds)

    def find_checkpoints(self, query: "CheckpointQuery", start: int, most: int, seconds: float) -> "CheckpointPage":
        page = open_index(self.runs_dir).find_checkpoints(query, start, most, seconds)
        for info in page.items:  # A link to its files comes and goes with no sign in the run's folder.
            info.disk_bytes, info.freed_bytes = checkpoint_bytes(Path(info.dir))
        return page

    def show(self, run: str) -> RunInfo:
        """`run` is an id, a unique start or end of one, or a name."""
        return self.details(run).info

    def details(self, run: str) -> RunDetails:
        folder = self._folder(run)
        return read_details(folder, state_now(folder))

    def progress(self, run: str) -> RunInfo:
        """As `show`, for whoever waits for the run to end: one that can never start is refused."""
        if (details := self.details(run)).stranded:
            time.sleep(_STRANDED_SECONDS)  # Somebody who may write there could be about to start it.
            if (details := self.details(run)).stranded:
                raise refusal(details.info.id, f"is queued. {STRANDED}")
        return details.info

    def spec(self, run: str) -> RunSpec:
        """The config, and all that was resolved from it when the run was created. A stand-in if that is lost."""
        return spec_or_stand_in(self._folder(run))

    def history(self, run: str) -> History:
        """The steps as a table, which is far smaller than `metrics` for a long run, and the evaluations."""
        return read_history(self._folder(run))

    def metrics(self, run: str) -> builtins.list[StepMetrics]:
        """One entry a step. A step that was trained again after a resume appears once."""
        return self.history(run).steps

    def timeline(self, run: str) -> builtins.list[Notice]:
        """Each start, save, alert, stall, restart and end, oldest first."""
        return read_timeline(self._folder(run))

    def logs(self, run: str) -> str:
        with self.open_log(run) as log:
            return log.read().decode(errors="replace")

    def open_log(self, run: str) -> BinaryIO:
        """For reading part of a large log. It is empty until the run has started."""
        path = self._folder(run).log_file
        return path.open("rb") if path.exists() else io.BytesIO()
