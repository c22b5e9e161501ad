"""Which charts a run's history gives, alone and beside others."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from operator import attrgetter
from typing import Any

import numpy as np
from starlette.datastructures import QueryParams

from trainwright.backend.config.tasks import LOSS, REWARD, MetricSpec, is_reward_score, reward_metric, stored_metric
from trainwright.backend.manager.results import RunInfo, Sampling
from trainwright.backend.store.history import History, Numbers
from trainwright.webui.charts import points
from trainwright.webui.charts.figure import Chart, Series, chart
from trainwright.webui.charts.view import AXES, CLOCK, ChartView, converted, positions

_EXTENDED = "extended"
_OF_THE_SAMPLES = (
    ("answer_tokens", "Answer length", "tokens", ""),
    ("cut_off_share", "Cut-off answers", "%", ""),
    ("flat_share", "Flat groups", "%", "whose samples tie"),
    ("kl", "KL from the reference", "nats/token", ""),
    ("logprob_gap", "Log-probability gap", "nats/token", "sampler to trainer"),
)
"""Fields of `Sampling`, each with its chart's title, unit and note."""


def _sampled(history: History, value_of: Callable[[Sampling], float | None]) -> Numbers:
    """One for each step, with NaN for none."""
    steps = map(history.sampled.get, history.column("step").astype(np.int64).tolist())
    return np.array([None if each is None else value_of(each) for each in steps], np.float64)


def leading_values(history: History, rewarded: bool) -> Numbers:
    """Each step's mean reward, or else its loss."""
    return _sampled(history, attrgetter("reward")) if rewarded else history.column("loss")


class Curves:
    """One run's lines, on the view's axis."""

    def __init__(
        self,
        history: History,
        view: ChartView,
        run_id: str | None = None,
        joins: Sequence[int] = (),
        rewarded: bool = False,
    ) -> None:
        """`joins` are the steps after which an extension took over. A run that is `rewarded` leads with its reward."""
        self.metric, self.lead = REWARD if rewarded else LOSS, leading_values(history, rewarded)
        self._history, self._view, self._run_id = history, view, run_id
        self._x = positions(history, view.axis)
        start = float(self._at([0])[0])
        self.joins = self._at(joins)
        self.span = (start, float(self._x[-1:].max(initial=start)))

    def _at(self, steps: Sequence[float] | Numbers) -> Numbers:
        return converted(self._history, steps, "step", self._view.axis)

    @cached_property
    def _extremes_of_the_lead(self) -> points.Indices:
        part = points.within(self._x, self._view.window(self._view.axis))
        return points.extremes(self.lead, part)

    def per_step(self, name: str, values: Numbers, noisy: bool = True) -> Series:
        steps, keep = self._history.column("step"), self._extremes_of_the_lead
        return Series(name, self._x, values, noisy=noisy, steps=steps, run_id=self._run_id, keep=keep)

    def validation(self, name: str, metric: str) -> Series:
        """A share is given as a percentage."""
        steps = [each.step for each in self._history.evaluations]
        scores = np.array([each.scores.get(metric) for each in self._history.evaluations], np.float64)
        scale = 100 if stored_metric(metric).is_share else 1
        return Series(name, self._at(steps), scale * scores, dots=True, steps=steps)

    def lead_chart(self, saved: Sequence[int]) -> Chart:
        loss = self._history.column("loss")
        series = [self.per_step("training", self.lead), self.validation("validation", self.metric.name)]
        marks = {"checkpoint": self._at(saved), "not finite": self._x[np.isnan(loss)], _EXTENDED: self.joins}
        title = self.metric.title.capitalize()
        return chart(title, series, self._view, x_range=self.span, marks=marks, links_clock=True)

    def _sampling_charts(self) -> list[Chart]:
        """Each reward, then what the samples were like, then what the user's functions logged."""
        history, charts = self._history, []

        def add(title: str, series: list[Series], slug: str = "", unit: str = "", note: str = "") -> None:
            least, marks = (0, 100 if unit == "%" else None) if unit else None, {_EXTENDED: self.joins}
            found = chart(title, series, self._view, unit=unit, x_range=self.span, y_range=least, marks=marks)
            charts.append(replace(found, slug=slug, note=note))

        def by_name(field: str) -> dict[str, Numbers]:
            names = dict.fromkeys(name for each in history.sampled.values() for name in getattr(each, field))
            return {name: _sampled(history, lambda each: getattr(each, field).get(name)) for name in names}  # noqa: B023

        for at, (name, values) in enumerate(by_name("rewards").items()):
            metric = reward_metric(name)
            series = [self.per_step("training", values), self.validation("validation", metric.name)]
            add(f"Reward: {name}", series, f"reward {at}")
        for field, title, unit, note in _OF_THE_SAMPLES:
            if np.isfinite(values := _sampled(history, attrgetter(field))).any():
                add(title, [self.per_step(title, values * (100 if unit == "%" else 1))], unit=unit, note=note)
        for at, (name, values) in enumerate(by_name("logged").items()):
            add(name, [self.per_step(name, values)], f"logged {at}", note="logged by a reward")
        return charts

    def other_charts(self) -> list[Chart]:
        column, view = self._history.column, self._view
        scores = [
            _validation_chart(name, [self.validation(stored_metric(name).title, name)], view, self.span)
            for name in _metrics(self._history)
            if name != self.metric.name and not is_reward_score(name)
        ]
        scores += self._sampling_charts() if self._history.sampled else []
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


def compared(histories: Mapping[str, History], query: QueryParams, infos: Sequence[RunInfo]) -> dict[str, Any]:
    """The training loss or reward, each validation score, the learning rate and the gradient norm, a line a run."""
    longest = max(histories.values(), key=lambda history: len(history.table))
    view = ChartView.of(query, longest, {axis: title for axis, title in AXES.items() if axis != CLOCK})
    each_run = zip(histories, infos, strict=True)
    runs = {label: Curves(histories[label], view, run.id, run.joins, run.has_rewards) for label, run in each_run}
    shown = [each for label, each in runs.items() if label not in view.hidden] or runs.values()
    span = (0, max(each.span[1] for each in shown))

    marks = {_EXTENDED: np.unique(np.concatenate([each.joins for each in shown]))}

    def per_step(title: str, column: str, noisy: bool = True) -> Chart:
        series = [each.per_step(label, histories[label].column(column), noisy) for label, each in runs.items()]
        return chart(title, series, view, x_range=span, marks=marks)

    def training(metric: MetricSpec) -> Chart:
        series = [
            replace(each.per_step(label, each.lead), colour=at)
            for at, (label, each) in enumerate(runs.items())
            if each.metric == metric
        ]
        return chart(f"Training {metric.title}", series, view, x_range=span, marks=marks)

    scores = [
        _validation_chart(metric, [each.validation(label, metric) for label, each in runs.items()], view, span)
        for metric in _metrics(*histories.values())
    ]
    others = [per_step("Learning rate", "learning_rate", noisy=False), per_step("Gradient norm", "grad_norm")]
    leads = map(training, dict.fromkeys(each.metric for each in runs.values()))
    return {"view": view, "charts": [*leads, *scores], "other_charts": others}
