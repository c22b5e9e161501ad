"""Which charts a run's history and telemetry give."""

from collections.abc import Mapping, Sequence

import numpy as np

from trainwright.backend.config.tasks import stored_metric
from trainwright.backend.manager.results import TelemetrySample
from trainwright.backend.store.history import History, Numbers
from trainwright.webui.charts import Chart, Series, chart

AXES = {"step": "Step", "tokens": "Tokens", "time": "Training time"}

_UNITS: dict[str, dict[str, float]] = {
    "step": {"step": 1},
    "tokens": {"tokens": 1, "k tokens": 1e3, "M tokens": 1e6, "G tokens": 1e9},
    "time": {"s": 1, "min": 60, "h": 3600},
}
_GIB = 1 << 30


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


def memory_chart(nodes: Sequence[Sequence[TelemetrySample]]) -> Chart:
    """Of the run's GPUs if it has any, or else of its ranks."""
    samples = [
        (f"node {node} " if len(nodes) > 1 else "", sample) for node, each in enumerate(nodes) for sample in each
    ]
    on_gpu = any(gpu.run_id for _, sample in samples for gpu in sample.gpus)
    times = [sample.time for _, sample in samples] or [0]
    began, (unit, seconds) = min(times), _unit("time", max(times) - min(times))
    curves: dict[str, list[tuple[float, int]]] = {}
    for node, sample in samples:
        gpus = {f"{node}{gpu.label}": gpu.memory_used_bytes for gpu in sample.gpus if gpu.run_id}
        ranks = {f"rank {rank.rank}": rank.memory_bytes for rank in sample.ranks}
        for name, amount in (gpus if on_gpu else ranks).items():
            if amount is not None:
                curves.setdefault(name, []).append((sample.time - began, amount))
    series = [Series(name, *(np.array(points) / (seconds, _GIB)).T) for name, points in curves.items()]
    return chart("Memory (GiB)", series, x_unit=unit, from_zero=True)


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
