"""The history that a run's events add up to."""

import contextlib
import math
import os
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from operator import itemgetter
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, TypeAdapter
from pydantic_core import from_json

from trainwright.backend.store.events import (
    Alert,
    Began,
    Evaluation,
    Event,
    LibraryWarning,
    LoadingPeak,
    Observation,
    Observed,
    Pace,
    Sampling,
    Saved,
    StepMetrics,
)

Numbers = NDArray[np.float64]

COLUMNS = tuple(name for name in StepMetrics.model_fields if name not in ("kind", "reward", "sampling"))
_ROW = itemgetter(*COLUMNS)
_EVENT: TypeAdapter[Event] = TypeAdapter(Annotated[Event, Field(discriminator="kind")])
_CHUNK_BYTES = 1 << 17
_KNOWN_BYTES = 256
_NEVER_NULL = [COLUMNS.index(name) for name in COLUMNS if name not in ("loss", "grad_norm", "loss_scale")]


def as_steps(table: Numbers, sampled: Mapping[int, Sampling] | None = None) -> list[StepMetrics]:
    steps = [
        StepMetrics.model_validate(
            {name: None if math.isnan(value) else value for name, value in zip(COLUMNS, row, strict=True)}
        )
        for row in table.tolist()
    ]
    for each in steps:
        if sampled and (found := sampled.get(each.step)):
            each.sampling, each.reward = found, found.reward
    return steps


@dataclass
class History:
    table: Numbers = field(default_factory=lambda: np.empty((0, len(COLUMNS))))
    """A row of `COLUMNS` for each step, with NaN for null. As objects, steps take over ten times the memory."""
    evaluations: list[Evaluation] = field(default_factory=list)
    timeline: list[Began | Saved | Alert] = field(default_factory=list)
    observed: dict[str, Observation] = field(default_factory=dict)
    warnings: dict[str, str | None] = field(default_factory=dict)
    pace: Pace | None = None
    loading: list[LoadingPeak] = field(default_factory=list)
    sampled: dict[int, Sampling] = field(default_factory=dict)
    """By step, for a task that samples."""
    furthest: int = 0
    """The highest step that any attempt recorded, superseded or not."""
    _objects: list[StepMetrics] = field(default_factory=list, repr=False)
    """The first rows of the table, as far as anyone has asked for them. Successive readings share this list."""

    @property
    def steps(self) -> list[StepMetrics]:
        made, wanted = len(self._objects), len(self.table)
        self._objects[made:wanted] = as_steps(self.table[made:], self.sampled)
        return self._objects[:wanted]

    def column(self, name: str) -> Numbers:
        return self.table[:, COLUMNS.index(name)]

    def add(self, event: Event) -> None:
        match event:
            case StepMetrics():
                self.table = np.concatenate([self.table, _as_table([_ROW(vars(event))])])
                if event.sampling:
                    self.sampled = self.sampled | {event.step: event.sampling}
            case Evaluation():
                self._drop_evaluations_after(event.step - 1)
                self.evaluations.append(event)
            case Pace():
                self.pace = event
            case Observed():
                self.observed = self.observed | event.entries
                self.loading = event.loading or self.loading
            case LibraryWarning():
                self.warnings = self.warnings | {event.message: event.explanation}
            case Began():
                # The next attempt may not shard.
                self.observed, self.loading = {k: v for k, v in self.observed.items() if k != "loading_memory"}, []
                self.table, self._objects = self.table[self.column("step") <= event.step], []
                self.sampled = {step: each for step, each in self.sampled.items() if step <= event.step}
                self._drop_evaluations_after(event.step)
                self.timeline.append(event)
            case _:
                self.timeline.append(event)

    def _drop_evaluations_after(self, step: int) -> None:
        while self.evaluations and self.evaluations[-1].step > step:
            self.evaluations.pop()


def _as_table(rows: list[tuple[Any, ...]]) -> Numbers:
    return np.array(rows, np.float64).reshape(-1, len(COLUMNS))


def _parsed(lines: bytes) -> list[Any]:
    try:
        return list(from_json(b"[%b]" % lines.replace(b"\n", b",")))
    except ValueError:  # Half a line from a killed writer is among them.
        whole = []
        for line in lines.split(b"\n"):
            with contextlib.suppress(ValueError):
                whole.append(from_json(line))
        return whole


class HistoryReader:
    """Follows an events file, parsing each line only once."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()
        self._begin()

    def _begin(self) -> None:
        self._offset, self._last_read = 0, b""
        self._history = History()
        self._room = self._history.table
        """The table is the start of this, so that a new step does not copy all those before it."""

    def read(self) -> History:
        with self._lock:
            for lines in self._new_lines():
                self._take(_parsed(lines))
            known = self._history
            return replace(
                known, evaluations=known.evaluations[:], timeline=known.timeline[:], sampled=dict(known.sampled)
            )

    def _new_lines(self) -> Iterator[bytes]:
        if not os.path.isfile(self._path) or not os.access(self._path, os.R_OK):
            self._begin()
            return
        with contextlib.suppress(FileNotFoundError), self._path.open("rb") as file:
            file.seek(self._offset - len(self._last_read))
            if file.read(len(self._last_read)) != self._last_read:  # It was cut or replaced.
                self._begin()
            file.seek(self._offset)
            while (end := (chunk := file.read(_CHUNK_BYTES) + file.readline()).rfind(b"\n")) >= 0:
                self._offset, self._last_read = self._offset + end + 1, chunk[max(0, end - _KNOWN_BYTES) : end + 1]
                yield chunk[:end]
                file.seek(self._offset)

    def _take(self, records: list[Any]) -> None:
        steps = []
        for record in records:
            kind = record.get("kind") if isinstance(record, dict) else None
            if kind == "step":
                steps.append(record)
                if record.get("sampling") and isinstance(step := _validated(record), StepMetrics) and step.sampling:
                    self._history.sampled[step.step] = step.sampling
                continue
            if kind == "began":
                self._append(_steps_table(steps))
                steps = []
            if event := _validated(record):
                self._history.add(event)
        self._append(_steps_table(steps))

    def _append(self, rows: Numbers) -> None:
        """Rows that an earlier reading holds are never written over: a `Began` gives the table new memory."""
        table, rows = self._history.table, rows[np.isfinite(rows[:, _NEVER_NULL]).all(axis=1)]
        self._history.furthest = int(rows[:, COLUMNS.index("step")].max(initial=self._history.furthest))
        end = len(table) + len(rows)
        if table.base is not self._room or end > len(self._room):
            self._room = np.empty((2 * end, len(COLUMNS)))
            self._room[: len(table)] = table
        self._room[len(table) : end] = rows
        self._history.table = self._room[:end]


def _validated(record: Any) -> Event | None:
    try:
        return _EVENT.validate_python(record)
    except ValueError:
        return None


def _steps_table(records: list[Any]) -> Numbers:
    try:
        return _as_table(list(map(_ROW, records)))
    except (KeyError, TypeError, ValueError):  # A line leaves a field to its default, or is damaged.
        return _as_table([_ROW(vars(event)) for record in records if (event := _validated(record))])
