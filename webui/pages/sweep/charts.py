"""A sweep's curves on the same axes, and its scores against each key."""

import contextlib
import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from starlette.datastructures import QueryParams

from trainwright.backend.config.tasks import LOSS, REWARD, MetricSpec, stored_metric
from trainwright.backend.errors import RunNotFoundError
from trainwright.backend.manager.results import SweepAxis, SweepReport, in_words
from trainwright.backend.manager.workspace import Workspace
from trainwright.backend.store.history import History
from trainwright.webui import queries
from trainwright.webui.charts import CLOCK, Chart, ChartView, Series, chart
from trainwright.webui.charts.curves import Curves
from trainwright.webui.charts.figure import COLOURS, GREY, scatter
from trainwright.webui.charts.view import AXES
from trainwright.webui.pages.new_run import wording

_LEADERS = 5


def of(workspace: Workspace, report: SweepReport, query: QueryParams) -> dict[str, Any]:
    groupings = {axis.key: axis for axis in report.axes if len(report.axes) > 1 and len(axis.points) <= COLOURS}
    grouping = groupings.get(queries.choice(query, "colour", ["", *groupings]))
    colours = _by_value(grouping) if grouping else _by_run(report)
    labels = {entry.run.id: in_words(entry.values) for entry in report.ranking}
    histories = {}
    for entry in report.ranking:
        with contextlib.suppress(RunNotFoundError):  # It has just been removed.
            if entry.run.step:
                histories[entry.run.id] = workspace.history(entry.run.id)
    metric = stored_metric(report.metric) if report.metric else None
    diverged = {entry.run.id for entry in report.ranking if entry.diverged}
    rewarded = all(entry.run.has_rewards for entry in report.ranking)
    return {
        "colours": colours,
        "labels": labels,
        "groupings": list(groupings),
        "grouping": grouping,
        "by_key": [_against(axis, report, metric, labels, colours) for axis in report.axes if metric],
        **_curves(histories, query, metric, labels, colours, diverged, rewarded),
    }


def _by_value(axis: SweepAxis) -> dict[str, int]:
    return {run: at for at, point in enumerate(axis.points) for run in point.runs}


def _by_run(report: SweepReport) -> dict[str, int]:
    """Each keeps its colour while there are enough. Otherwise the best and the running have one, and the rest none."""
    if len(report.runs) <= COLOURS:
        return {run: at for at, run in enumerate(report.runs)}
    best = [entry.run.id for entry in report.ranking if entry.rank][:_LEADERS]
    running = [entry.run.id for entry in report.ranking if entry.run.status == "running"]
    chosen = [*dict.fromkeys([*filter(None, [report.best]), *best, *running])][:COLOURS]
    return dict.fromkeys(report.runs, GREY) | {run: at for at, run in enumerate(chosen)}


def _curves(
    histories: Mapping[str, History],
    query: QueryParams,
    metric: MetricSpec | None,
    labels: Mapping[str, str],
    colours: Mapping[str, int],
    diverged: Collection[str],
    rewarded: bool,
) -> dict[str, Any]:
    if not histories:
        return {"curves": []}
    longest = max(histories.values(), key=lambda history: len(history.table))
    view = ChartView.of(query, longest, {axis: title for axis, title in AXES.items() if axis != CLOCK})
    runs = {run: Curves(history, view, run, rewarded=rewarded) for run, history in histories.items()}
    span = (0, max(each.span[1] for each in runs.values()))
    metric = metric or (REWARD if rewarded else LOSS)

    def styled(run: str, series: Series) -> Series:
        return replace(series, colour=colours[run], is_stray=run in diverged)

    scores = [styled(run, each.validation(labels[run], metric.name)) for run, each in runs.items()]
    training = [styled(run, each.per_step(labels[run], each.lead)) for run, each in runs.items()]
    return {
        "view": view,
        "curves": [
            chart(f"Validation {metric.title}", scores, view, unit="%" * metric.is_share, x_range=span),
            chart(f"Training {(REWARD if rewarded else LOSS).title}", training, view, x_range=span),
        ],
    }


def _against(
    axis: SweepAxis, report: SweepReport, metric: MetricSpec, labels: Mapping[str, str], colours: Mapping[str, int]
) -> Chart:
    """A point for each ranked run, and a line through each value's best, or its mean where only seeds share it."""
    scale = 100 if metric.is_share else 1
    places = [
        at if axis.scale == "category" or point.number is None
        else math.log10(point.number) if axis.scale == "log"
        else point.number
        for at, point in enumerate(axis.points)
    ]  # fmt: skip
    place_of = {run: x for x, point in zip(places, axis.points, strict=True) for run in point.runs}
    dots = [
        Series(labels[entry.run.id], [place_of[entry.run.id]], [scale * entry.score], colours[entry.run.id], dots=True)
        for entry in report.ranking
        if entry.rank and entry.score is not None
    ]
    is_mean = {*report.varied} <= {axis.key, "seed"} and len(report.varied) > 1
    levels = {
        x: scale * level
        for x, point in zip(places, axis.points, strict=True)
        if (level := point.mean if is_mean else point.best) is not None
    }
    trend = Series("mean" if is_mean else "best", list(levels), list(levels.values()), GREY)
    ticks = {x: point.value for x, point in zip(places, axis.points, strict=True)}
    name, has_trend = wording.title(axis.key), axis.scale != "category" and len(levels) > 1
    title = f"Best {metric.title} by {name.lower() if name[1:].islower() else name}"
    found = scatter(title, name, dots, ticks, "%" * metric.is_share, trend if has_trend else None)
    return replace(found, note="log axis" if axis.scale == "log" else "", slug=f"by {axis.key}")
