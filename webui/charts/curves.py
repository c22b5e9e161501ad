"""Which charts a run's history gives, alone and beside others."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from starlette.datastructures import QueryParams

from trainwright.backend.config.tasks import stored_metric
from trainwright.backend.store.history import History, Numbers
from trainwright.webui.charts import points
from trainwright.webui.charts.figure import Chart, Series, chart
from trainwright.webui.charts.view import AXES, CLOCK, ChartView, converted, positions

_EXTENDED = "extended"


class Curves:
    """One run's lines, on the view's axis."""

    def __init__(self, history: History, view: ChartView, run_id: str | None = None, joins: Sequence[int] = ()) -> None:
        """`joins` are the steps after which an extension took over."""
        self._history, self._view, self._run_id = history, view, run_id
        self._x = positions(history, view.axis)
        start = float(self._at([0])[0])
        self.joins = self._at(joins)
        self.span = (start, float(self._x[-1:].max(initial=start)))

    def _at(self, steps: Sequence[float] | Numbers) -> Numbers:
        return converted(self._history, steps, "step", self._view.axis)

    @cached_property
    def _extremes_of_the_loss(self) -> points.Indices:
        part = points.within(self._x, self._view.window(self._view.axis))
        return points.extremes(self._history.column("loss"), part)

    def per_step(self, name: str, values: Numbers, noisy: bool = True) -> Series:
        steps, keep = self._history.column("step"), self._extremes_of_the_loss
        return Series(name, self._x, values, noisy=noisy, steps=steps, run_id=self._run_id, keep=keep)

    def validation(self, name: str, metric: str) -> Series:
        """A share is given as a percentage."""
        steps = [each.step for each in self._history.evaluations]
        scores = np.array([each.scores.get(metric) for each in self._history.evaluations], np.float64)
        scale = 100 if stored_metric(metric).is_share else 1
        return Series(name, self._at(steps), scale * scores, dots=True, steps=steps)

    def loss_chart(self, saved: Sequence[int]) -> Chart:
        loss = self._history.column("loss")
        series = [self.per_step("training", loss), self.validation("validation", "loss")]
        marks = {"checkpoint": self._at(saved), "not finite": self._x[np.isnan(loss)], _EXTENDED: self.joins}
        return chart("Loss", series, self._view, x_range=self.span, marks=marks, links_clock=True)

    def other_charts(self) -> list[Chart]:
        column, view = self._history.column, self._view
        scores = [
            _validation_chart(name, [self.validation(stored_metric(name).title, name)], view, self.span)
            for name in _metrics(self._history)
            if name != "loss"
        ]
        with np.errstate(all="ignore"):
            throughput = column("tokens") / column("step_seconds")
        curves = [
            (self.per_step("Learning rate", column("learning_rate"), noisy=False), ""),
            (self.per_step("Gradient norm", column("grad_norm")), ""),
            (self.per_step("Throughput", throughput), "tokens/s"),
        ]
        return scores + [
            chart(
                series.name,
                [series],
                view,
                unit=unit,
                x_range=self.span,
                y_range=(0, None),
                marks={_EXTENDED: self.joins},
            )
            for series, unit in curves
        ]


def planned_rates(history: History, step: int, added: Sequence[tuple[int, float]], query: QueryParams) -> Chart:
    """The learning rate up to `step` as it was, and after it as an extension would have it."""
    steps = history.column("step")
    before = Series("this run", steps[steps <= step], history.column("learning_rate")[steps <= step])
    after = Series("added steps", [at for at, _ in added], [rate for _, rate in added])
    view, span = ChartView.of(query), (0, added[-1][0])
    return chart("Planned learning rate", [before, after], view, axis="step", x_range=span, y_range=(0, None))


def _metrics(*histories: History) -> list[str]:
    return list(dict.fromkeys(name for history in histories for each in history.evaluations for name in each.scores))


def _validation_chart(metric: str, series: Sequence[Series], view: ChartView, span: points.Span) -> Chart:
    spec = stored_metric(metric)
    return chart(f"Validation {spec.title}", series, view, unit="%" * spec.is_share, x_range=span)


def compared(
    histories: Mapping[str, History], query: QueryParams, run_ids: Sequence[str], joins: Sequence[Sequence[int]] = ()
) -> dict[str, Any]:
    """The training loss, each validation score, the learning rate and the gradient norm, with a line for each run."""
    longest = max(histories.values(), key=lambda history: len(history.table))
    view = ChartView.of(query, longest, {axis: title for axis, title in AXES.items() if axis != CLOCK})
    each_run = zip(histories, run_ids, joins or [()] * len(run_ids), strict=True)
    runs = {label: Curves(histories[label], view, run_id, steps) for label, run_id, steps in each_run}
    shown = [each for label, each in runs.items() if label not in view.hidden] or runs.values()
    span = (0, max(each.span[1] for each in shown))

    def per_step(title: str, column: str, noisy: bool = True) -> Chart:
        series = [each.per_step(label, histories[label].column(column), noisy) for label, each in runs.items()]
        marks = {_EXTENDED: np.unique(np.concatenate([each.joins for each in shown]))}
        return chart(title, series, view, x_range=span, marks=marks)

    scores = [
        _validation_chart(metric, [each.validation(label, metric) for label, each in runs.items()], view, span)
        for metric in _metrics(*histories.values())
    ]
    others = [per_step("Learning rate", "learning_rate", noisy=False), per_step("Gradient norm", "grad_norm")]
    return {"view": view, "charts": [per_step("Training loss", "loss"), *scores], "other_charts": others}
