"""The history that a run's events add up to."""

import threading
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated

from pydantic import Field, TypeAdapter, ValidationError

from trainwright.backend.store.events import (
    Alert,
    Began,
    Evaluation,
    Event,
    LibraryWarning,
    Observation,
    Observed,
    Pace,
    Saved,
    StepMetrics,
)
from trainwright.backend.store.files import read_from

_EVENT: TypeAdapter[Event] = TypeAdapter(Annotated[Event, Field(discriminator="kind")])


@dataclass
class History:
    steps: list[StepMetrics] = field(default_factory=list)
    evaluations: list[Evaluation] = field(default_factory=list)
    timeline: list[Began | Saved | Alert] = field(default_factory=list)
    observed: dict[str, Observation] = field(default_factory=dict)
    warnings: dict[str, str | None] = field(default_factory=dict)
    pace: Pace | None = None

    def add(self, event: Event) -> None:
        match event:
            case StepMetrics():
                self.steps.append(event)
            case Evaluation():
                self.evaluations = [*(kept for kept in self.evaluations if kept.step < event.step), event]
            case Pace():
                self.pace = event
            case Observed():
                self.observed = self.observed | event.entries
            case LibraryWarning():
                self.warnings = self.warnings | {event.message: event.explanation}
            case Began():
                self.steps = [kept for kept in self.steps if kept.step <= event.step]
                self.evaluations = [kept for kept in self.evaluations if kept.step <= event.step]
                self.timeline.append(event)
            case _:
                self.timeline.append(event)


class HistoryReader:
    """Follows an events file, parsing each line only once."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0
        self._history = History()
        self._lock = threading.Lock()

    def read(self) -> History:
        with self._lock:
            *lines, _unfinished = read_from(self._path, self._offset).split(b"\n")
            for line in lines:
                self._offset += len(line) + 1
                try:
                    self._history.add(_EVENT.validate_json(line))
                except ValidationError:
                    continue  # Half a line from a killed writer.
            return replace(self._history, steps=self._history.steps[:], timeline=self._history.timeline[:])
