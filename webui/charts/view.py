"""How a page's charts are shown. It is all in the address, so it outlives new data, a reload and the console."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from starlette.datastructures import QueryParams

from trainwright.backend.store.history import History, Numbers
from trainwright.webui import queries
from trainwright.webui.charts.points import Span

CLOCK = "clock"
AXES = {"step": "Step", "tokens": "Tokens", "time": "Training time", CLOCK: "Wall clock"}

_SMOOTHINGS = (0.6, 0.8, 0.9, 0.95, 0.99, 0.999)
_STEPS_FOR_EACH_AVERAGED = 30
_LARGEST = 1e15
_NARROWEST = 1e-3


def positions(history: History, axis: str) -> Numbers:
    """Where each step ends. Training time is that of the steps alone, without evaluations, saves and waits."""
    if axis == "time":
        return history.column("step_seconds").cumsum()
    if axis == CLOCK:  # A clock may be set back.
        return np.maximum.accumulate(history.column("time"))
    return np.ascontiguousarray(history.column("tokens_seen" if axis == "tokens" else "step"))


def converted(history: History, values: Sequence[float] | Numbers, source: str, target: str) -> Numbers:
    """Places on one axis as places on another. What lies outside the run goes to its start or its end."""

    def knots(axis: str) -> Numbers:
        ends = positions(history, axis)
        if axis != CLOCK:
            return np.append(0.0, ends)
        began = ends[:1] - history.column("step_seconds")[:1] if len(ends) else [e.time for e in history.evaluations]
        return np.append(began[0] if len(began) else 0.0, ends)

    return np.asarray(values, np.float64) if source == target else np.interp(values, knots(source), knots(target))


@dataclass(frozen=True)
class ChartView:
    axes: dict[str, str]
    axis: str
    zoom: tuple[str, Span] | None
    """With the axis that it was made on."""
    smoothing: float | None
    """None leaves it to the number of steps in view."""
    log: bool
    ignores_outliers: bool
    hidden: frozenset[str]
    """The names of lines."""
    history: History | None
    """By which a zoom on one axis is carried over to another."""

    @staticmethod
    def of(query: QueryParams, history: History | None = None, axes: dict[str, str] = AXES) -> "ChartView":
        axes = axes if history else {CLOCK: AXES[CLOCK]}
        smoothing = queries.amount(query, "smooth")
        return ChartView(
            axes,
            queries.choice(query, "by", axes),
            _zoom(query.get("zoom", "")),
            smoothing if smoothing is not None and (smoothing == 0 or 0.01 <= smoothing <= 0.9999) else None,
            query.get("scale") == "log",
            query.get("outliers") == "ignore",
            frozenset(query.getlist("hide")),
            history,
        )

    @property
    def smoothings(self) -> list[float]:
        """Those to choose from."""
        return sorted({0, *_SMOOTHINGS, self.smoothing or 0})

    def window(self, axis: str) -> Span | None:
        """The part of that axis that is zoomed into."""
        if self.zoom is None:
            return None
        source, span = self.zoom
        if source == axis or self.history is None:
            return span if source == axis else None
        start, end = converted(self.history, span, source, axis).tolist()
        return (start, end) if end - start >= _NARROWEST else None

    def weight(self, steps: int) -> float:
        """Of the moving average, with that many steps in view; 0 for none."""
        if self.smoothing is not None:
            return self.smoothing
        return max((each for each in _SMOOTHINGS if steps * (1 - each) >= _STEPS_FOR_EACH_AVERAGED), default=0)


def _zoom(text: str) -> tuple[str, Span] | None:
    """From text such as `step_100_250`."""
    try:
        axis, *ends = text.split("_")
        start, end = map(float, ends)
    except ValueError:
        return None
    is_sound = axis in AXES and math.isfinite(end - start) and max(-start, end) < _LARGEST
    return (axis, (start, end)) if is_sound and end - start >= _NARROWEST else None
