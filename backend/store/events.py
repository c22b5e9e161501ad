"""The lines of `events.jsonl`, and the history that they add up to."""

import threading
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from trainwright.backend.store.files import read_from

Value = str | bool | int | float | None


class Observation(BaseModel):
    asked: Value
    ran: Value
    note: str = ""


class BaseEvent(BaseModel):
    attempt: int = 0
    time: float = 0
    step: int


class Began(BaseEvent):
    """An attempt starts after `step`, and so supersedes all that earlier attempts recorded past it."""

    kind: Literal["began"] = "began"


class StepMetrics(BaseEvent):
    kind: Literal["step"] = "step"
    loss: float | None
    """None where it was not finite; so too the gradient norm."""
    learning_rate: float
    grad_norm: float | None
    tokens: int
    tokens_seen: int
    step_seconds: float
    updated: bool = True
    loss_scale: float | None = None


class Evaluation(BaseEvent):
    kind: Literal["evaluation"] = "evaluation"
    scores: dict[str, float | None]
    rows: int
    confusion: list[tuple[int, int, int]] = []
    """For `classify`: the true label, the predicted one and the count, wherever that is not 0."""


class Observed(BaseEvent):
    kind: Literal["observed"] = "observed"
    entries: dict[str, Observation]


class Saved(BaseEvent):
    kind: Literal["saved"] = "saved"
    seconds: float


class Alert(BaseEvent):
    kind: Literal["alert"] = "alert"
    message: str


class LibraryWarning(BaseEvent):
    kind: Literal["warning"] = "warning"
    message: str
    explanation: str | None


Event = Began | StepMetrics | Evaluation | Observed | Saved | Alert | LibraryWarning

_EVENT: TypeAdapter[Event] = TypeAdapter(Annotated[Event, Field(discriminator="kind")])


@dataclass
class History:
    steps: list[StepMetrics] = field(default_factory=list)
    evaluations: list[Evaluation] = field(default_factory=list)
    timeline: list[Began | Saved | Alert] = field(default_factory=list)
    observed: dict[str, Observation] = field(default_factory=dict)
    warnings: dict[str, str | None] = field(default_factory=dict)

    def add(self, event: Event) -> None:
        match event:
            case StepMetrics():
                self.steps.append(event)
            case Evaluation():
                self.evaluations = [*(kept for kept in self.evaluations if kept.step < event.step), event]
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
