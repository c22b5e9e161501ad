"""Listing runs, and reading what they have recorded."""

import builtins
import io
import math
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, get_args

from trainwright.backend.checkpoints.disk_use import checkpoint_bytes
from trainwright.backend.checkpoints.salvage import spec_or_stand_in
from trainwright.backend.config.tasks import CUSTOM_METRIC, METRICS, MetricSpec, metric_spec
from trainwright.backend.errors import refusal
from trainwright.backend.manager.actions.lookup import RunLookup
from trainwright.backend.manager.comparison import Comparison, compare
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
from trainwright.backend.store.queries import RunSort, largest_first
from trainwright.backend.store.records import ACTIVE, Notice, RunSpec
from trainwright.backend.store.run_folder.log import LogSearch, LogWindow, read_window, search
from trainwright.backend.store.summaries import RunInfo
from trainwright.backend.units import listed

if TYPE_CHECKING:
    from trainwright.backend.store.index import CheckpointPage, RunPage
    from trainwright.backend.store.queries import CheckpointQuery

_STRANDED_SECONDS = 1


def _metric(name: str) -> MetricSpec:
    if (metric := metric_spec(name)) is None:
        raise refusal("metric", f"{name} is no validation score. Use {listed([*METRICS, CUSTOM_METRIC], 'or')}.")
    return metric


class RunActions(RunLookup):
    def list(self, sort: RunSort = "created", metric: str = "loss") -> builtins.list[RunInfo]:
        """All runs: newest first, or by `name`, `status`, `progress`, training `loss` or `reward`, or `score`.

        That is each run's best validation `metric`, best first. Runs without it come last.
        """
        runs = self.find_runs("", 0, sys.maxsize, sort=sort, metric=metric).items
        return [self.show(info.id) if info.status in ACTIVE else info for info in runs]

    def find_runs(
        self,
        words: str,
        start: int,
        most: int,
        seconds: float = math.inf,
        *,
        sort: RunSort = "created",
        reverse: bool = False,
        metric: str = "loss",
        task: str | None = None,
        sweep: str | None = None,
        selected: Sequence[str] = (),
    ) -> "RunPage":
        """One page of a search, ordered as by `list`. It spends at most `seconds` on runs that are new to the index."""
        if sort not in get_args(RunSort):
            raise refusal("sort", f"{sort} is no order. Use {listed(get_args(RunSort), 'or')}.")
        metric, descending = _metric(metric).name, largest_first(sort, _metric(metric)) != reverse
        return open_index(self.runs_dir).find_runs(
            words,
            start,
            most,
            seconds,
            sort=sort,
            descending=descending,
            metric=metric,
            task=task,
            sweep=sweep,
            selected=selected,
        )

    def compare(self, runs: Sequence[str], metric: str | None = None) -> Comparison:
        """What differs between the runs, and which has the best validation `metric`, if that can be said fairly.

        By default it is the score by which they all pick their best checkpoints.
        """
        if not (folders := self._folders(runs)):
            raise refusal("runs", "none was given. Name the runs to compare.")
        return compare([self.details(folder.id) for folder in folders], metric and _metric(metric).name)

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

    def search_log(self, run: str, text: str, offset: int = 0, most: int = 200) -> LogSearch:
        """The first lines from byte `offset` that hold the text, whatever its case and colours."""
        if not text.strip():
            raise refusal("text", "is empty. Give the text to search for.")
        if most < 1:
            raise refusal("most", f"{most} is not a number of matches. Use 1 or more.")
        with self.open_log(run) as log:
            return search(log, text, offset, most)

    def log_window(self, run: str, start: int | None, length: int) -> LogWindow:
        """The lines that begin in `length` bytes from `start`, or else in the last so many."""
        with self.open_log(run) as log:
            return read_window(log, start, length)

    def open_log(self, run: str) -> BinaryIO:
        """For reading part of a large log. It is empty until the run has started."""
        path = self._folder(run).log_file
        return path.open("rb") if path.exists() else io.BytesIO()
