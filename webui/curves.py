"""Which charts a run's history and telemetry give."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from starlette.datastructures import QueryParams

from trainwright.backend.config.tasks import stored_metric
from trainwright.backend.store.history import History, Numbers
from trainwright.webui import queries
from trainwright.webui.charts import Chart, Series, chart

AXES = {"step": "Step", "tokens": "Tokens", "time": "Training time"}

_UNITS: dict[str, dict[str, float]] = {
    "step": {"step": 1},
    "tokens": {"tokens": 1, "k tokens": 1e3, "M tokens": 1e6, "G tokens": 1e9},
    "time": {"s": 1, "min": 60, "h": 3600},
}


def _validation(history: History, metric: str) -> tuple[Numbers, Numbers]:
    """Steps and scores, with a share as a percentage."""
    steps = np.array([each.step for each in history.evaluations], np.float64)
    scores = np.array([each.scores.get(metric) for each in history.evaluations], np.float64)
    return steps, scores * (100 if stored_metric(metric).is_share else 1)


def _validation_title(metric: str) -> str:
    return f"Validation {stored_metric(metric).title}" + " (%)" * stored_metric(metric).is_share


def _metrics(*histories: History) -> list[str]:
    return list(dict.fromkeys(name for history in histories for each in history.evaluations for name in each.scores))


def loss_chart(history: History, total_steps: int, saved: Sequence[int]) -> Chart:
    series = [
        Series("training", history.column("step"), history.column("loss")),
        Series("validation", *_validation(history, "loss"), dots=True),
    ]
    return chart("Loss", series, x_end=total_steps, marks=saved)


def run_charts(history: History, total_steps: int) -> list[Chart]:
    """All but the loss and the memory."""
    scores = [
        chart(
            _validation_title(name),
            [Series(stored_metric(name).title, *_validation(history, name), True)],
            x_end=total_steps,
        )
        for name in _metrics(history)
        if name != "loss"
    ]
    curves = {
        "Learning rate": history.column("learning_rate"),
        "Gradient norm": history.column("grad_norm"),
        "Tokens per second": history.column("tokens") / history.column("step_seconds"),
    }
    return scores + [
        chart(title, [Series(title, history.column("step"), values)], x_end=total_steps, from_zero=True)
        for title, values in curves.items()
    ]


def compared(histories: Mapping[str, History], query: QueryParams) -> dict[str, Any]:
    axis = queries.choice(query, "by", AXES)
    return {"axes": AXES, "axis": axis, "charts": overlaid(histories, axis)}


def overlaid(histories: Mapping[str, History], axis: str) -> list[Chart]:
    """The training loss and each validation score, with a line for each run."""
    positions = {label: _positions(history, axis) for label, history in histories.items()}
    unit, size = _unit(axis, max(each.max(initial=0) for each in positions.values()))

    def validation(label: str, metric: str) -> Series:
        steps, scores = _validation(histories[label], metric)
        known = np.append(0, histories[label].column("step")), np.append(0, positions[label])
        return Series(label, np.interp(steps, *known) / size, scores, dots=True)

    training = [Series(label, positions[label] / size, history.column("loss")) for label, history in histories.items()]
    return [
        chart("Training loss", training, unit),
        *(
            chart(_validation_title(metric), [validation(label, metric) for label in histories], unit)
            for metric in _metrics(*histories.values())
        ),
    ]


def _positions(history: History, axis: str) -> Numbers:
    """Time is that of the steps alone, so that a wait between a stop and a resume does not count."""
    if axis == "time":
        return history.column("step_seconds").cumsum()
    return history.column("tokens_seen" if axis == "tokens" else "step")


def _unit(axis: str, end: float) -> tuple[str, float]:
    """The largest of which the axis holds at least three."""
    units = list(_UNITS[axis].items())
    return next((unit for unit in reversed(units) if end >= 3 * unit[1]), units[0])
