"""One chart, as `charts.js` takes it."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from pydantic_core import to_json

from trainwright.backend.store.history import History, Numbers
from trainwright.webui.charts import points
from trainwright.webui.charts.points import Indices, Span
from trainwright.webui.charts.view import CLOCK, ChartView, converted, positions

COLOURS = 8
GREY = -1
"""The colour of a line that stays in the background."""
_CROWDED_POINTS = 150
_MOST_DOTS = 60
_MOST_MARKS = 200
_KNOTS = 200


@dataclass(frozen=True)
class Series:
    name: str
    x: ArrayLike
    """In ascending order."""
    y: ArrayLike
    """None or NaN leaves a gap."""
    colour: int | None = None
    """By default, its place among the chart's."""
    dots: bool = False
    noisy: bool = False
    """It is drawn faint, under a smoothed line."""
    steps: ArrayLike | None = None
    run_id: str | None = None
    """Of the run whose rows a point of it shows."""
    keep: Indices | None = None
    """Points that are never thinned out, so that one cursor finds the same step in each chart."""
    is_stray: bool = False
    """It may leave the chart, rather than flatten the other lines."""


@dataclass(frozen=True)
class Key:
    name: str
    colour: int
    is_hidden: bool


@dataclass(frozen=True)
class Chart:
    title: str
    unit: str
    keys: list[Key]
    marks: list[str] = field(default_factory=list)
    figure: dict[str, Any] | None = None
    """None until something is recorded."""
    note: str = ""
    slug: str = ""
    """For its id, where two may have one title."""

    @property
    def id(self) -> str:
        return "chart-" + re.sub(r"\W+", "-", (self.slug or self.title).lower()).strip("-")

    @property
    def json(self) -> str:
        return to_json(self.figure, inf_nan_mode="null").decode()


def chart(
    title: str,
    series: Sequence[Series],
    view: ChartView,
    *,
    axis: str | None = None,
    unit: str = "",
    x_range: Span | None = None,
    y_range: tuple[float, float | None] | None = None,
    marks: Mapping[str, Numbers] | None = None,
    links_clock: bool = False,
) -> Chart:
    """Without `axis`, it takes the view's, with its log scale and its treatment of outliers.

    `x_range` is what is shown before any zoom, and `y_range` the least that a linear scale shows. `marks` are named
    places on the x-axis. With `links_clock`, the cursor can cross from this chart's axis to the wall clock.
    """
    is_metric, axis = axis is None, axis or view.axis
    arrays = [(np.asarray(each.x, np.float64), np.ascontiguousarray(each.y, np.float64)) for each in series]
    is_marked = any(map(len, (marks or {}).values()))  # A line that is all gaps is then worth a chart.
    present = [
        (at, each, x, y)
        for at, (each, (x, y)) in enumerate(zip(series, arrays, strict=True))
        if np.isfinite(y).any() or (is_marked and len(y))
    ]
    keys = [
        Key(each.name, at % COLOURS if each.colour is None else each.colour, each.name in view.hidden)
        for at, each, _, _ in present
    ]
    if not present:
        return Chart(title, unit, [])
    if len(keys) == 1:  # It has no legend by which to bring it back.
        keys = [Key(keys[0].name, keys[0].colour, False)]
    whole = x_range or (min(x[0] for _, _, x, _ in present), max(x[-1] for _, _, x, _ in present))
    whole = (whole[0], whole[1] if whole[1] > whole[0] else whole[0] + 1)
    zoom = view.window(axis)
    start, end = zoom or whole
    drawn = [
        (key, each, x, y, points.within(x, zoom))
        for key, (_, each, x, y) in zip(keys, present, strict=True)
        if not key.is_hidden
    ]
    # One weight for all, or a shorter run would look noisier.
    weight = view.weight(max((part.stop - part.start for _, each, _, _, part in drawn if each.noisy), default=0))
    is_crowded = is_metric and len(drawn) > COLOURS
    if is_crowded and weight:  # So many raw lines would be one smear, so each is drawn only smoothed.
        drawn = [(key, each, x, _smoothed(each, y, weight), part) for key, each, x, y, part in drawn]
    lines = [
        {"name": key.name, "colour": key.colour} | _line(each, x, y, part, weight, axis, is_crowded)
        for key, each, x, y, part in drawn
    ]
    framed = [line for line in drawn if not line[1].is_stray] or drawn
    in_view = [_values_in_view(x[part], y[part], (start, end)) for _, _, x, y, part in framed]
    is_log = is_metric and view.log and all((each >= 0).all() for each in in_view) and any(map(np.any, in_view))
    in_view = [np.log10(each[each > 0]) for each in in_view] if is_log else in_view
    in_view = [points.without_outliers(each) for each in in_view] if is_metric and view.ignores_outliers else in_view
    shown = {name: at[(at >= start) & (at <= end)] for name, at in (marks or {}).items() if len(at)}
    figure: dict[str, Any] = {
        "title": f"{title} ({unit})" if unit else title,
        "unit": unit,
        "axis": axis,
        "whole": whole,
        "x": (start, end),
        "y": _y_range(in_view, None if is_log or (is_metric and zoom) else y_range),
        "log": is_log,
        "lines": lines,
        "marks": {name: at[:: math.ceil(len(at) / _MOST_MARKS) or 1].tolist() for name, at in shown.items()},
    }
    if links_clock and view.history and axis != CLOCK:
        figure["clock"] = _link_to_clock(view.history, axis, (start, end))
    return Chart(title, unit, keys, list(shown), figure)


def scatter(
    title: str, name: str, dots: Sequence[Series], ticks: Mapping[float, str], unit: str, trend: Series | None
) -> Chart:
    """Points over an x-axis of its own, called `name`, which has just these `ticks` and no zoom."""
    series = [*dots, *filter(None, [trend])]
    lines = [
        {
            "name": each.name,
            "colour": each.colour,
            "x": np.asarray(each.x).tolist(),
            "y": points.rounded(np.asarray(each.y, np.float64)),
            "dots": each.dots,
        }
        for each in series
        if len(np.asarray(each.x))
    ]
    if not lines:
        return Chart(title, unit, [])
    margin = (max(ticks) - min(ticks)) / max(1, 2 * len(ticks) - 2) or 1
    span = (min(ticks) - margin, max(ticks) + margin)
    figure = {
        "title": f"{title} ({unit})" if unit else title,
        "unit": unit,
        "axis": name,
        "ticks": sorted(ticks.items()),
        "whole": span,
        "x": span,
        "y": _y_range([np.asarray(each.y, np.float64) for each in series], None),
        "log": False,
        "lines": lines,
        "marks": {},
    }
    return Chart(title, unit, [], figure=figure)


def _link_to_clock(history: History, axis: str, span: Span) -> list[list[float]]:
    """Places on the axis, and their times. Both ends of the longest pauses are among them, such as before a resume."""
    x = positions(history, axis)
    part = points.within(x, span)
    pauses = part.start + np.argsort(-np.diff(positions(history, CLOCK)[part]))[: _KNOTS // 2]
    knots = np.unique(np.concatenate([np.linspace(*span, _KNOTS), x[pauses], x[pauses + 1]]).round(3))
    return [knots.tolist(), converted(history, knots, axis, CLOCK).round(2).tolist()]


def _smoothed(series: Series, y: Numbers, weight: float) -> Numbers:
    return np.where(np.isfinite(y), points.smoothed(y, weight), np.nan) if series.noisy else y


def _line(
    series: Series, x: Numbers, y: Numbers, part: slice, weight: float, axis: str, is_crowded: bool
) -> dict[str, Any]:
    kept = points.extremes(y, part, _CROWDED_POINTS if is_crowded else points.MOST_WHOLE)
    if series.keep is not None and not is_crowded:
        kept = np.union1d(kept, series.keep)
    line: dict[str, Any] = {
        "x": (x[kept].astype(np.int64) if axis in ("step", "tokens") else x[kept].round(3)).tolist(),
        "y": points.rounded(y[kept]),
        "dots": len(kept) <= _MOST_DOTS
        and (series.dots or (series.noisy and not (weight or is_crowded)) or len(kept) == 1),
        "run": series.run_id,
    }
    if series.steps is not None and axis != "step":
        line["steps"] = np.asarray(series.steps)[kept].astype(np.int64).tolist()
    if series.noisy and weight and not is_crowded:
        line["smoothed"] = points.rounded(points.smoothed(y[: part.stop], weight)[kept])
    return line


def _values_in_view(x: Numbers, y: Numbers, span: Span) -> Numbers:
    """With no point inside the span, those of the stretch of line that crosses it."""
    inside = (x >= span[0]) & (x <= span[1])
    values = y[inside] if inside.any() else np.interp(span, x, y) if len(x) > 1 else y[:0]
    return values[np.isfinite(values)]


def _y_range(values: list[Numbers], least: tuple[float, float | None] | None) -> Span:
    ends = [float(end) for each in values if len(each) for end in (each.min(), each.max())]
    ends += [end for end in least or () if end is not None]
    low, high = min(ends, default=0), max(ends, default=0)
    margin = 0.05 * (high - low if high - low > 1e-6 * abs(high) else 2 * abs(high) or 1)
    return low - margin, high + margin
