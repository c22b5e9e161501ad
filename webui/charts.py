"""Line charts as geometry for a template to draw. Points are thinned here, so a long run costs a browser no more."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from trainwright.backend.units import number

Point = tuple[float, float]

_BUCKETS = 150
_MOST_MARKS = 60


@dataclass(frozen=True)
class Series:
    name: str
    x: ArrayLike
    y: ArrayLike
    """None and NaN are left out."""
    dots: bool = False


@dataclass(frozen=True)
class Line:
    """Coordinates here and below are percentages of the plot, from its top left."""

    name: str
    points: list[Point]
    dots: bool
    readings: list[str]

    @property
    def path(self) -> str:
        return " ".join([f"{x},{y}" for x, y in self.points])


@dataclass(frozen=True)
class Chart:
    title: str
    x_unit: str
    lines: list[Line]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    marks: list[float]


def thin(series: Series) -> list[Point]:
    """The ends, and the lowest and highest point of each bucket, so that a spike survives."""
    x, y = np.asarray(series.x, np.float64), np.ascontiguousarray(series.y, np.float64)
    if not (finite := np.isfinite(y)).all():
        x, y = x[finite], y[finite]
    if len(y) > 2 * _BUCKETS:
        width = math.ceil(len(y) / _BUCKETS)
        buckets = np.pad(y, (0, -len(y) % width), "edge").reshape(-1, width)
        starts = width * np.arange(len(buckets))
        kept = np.unique([0, *(starts + buckets.argmin(1)), *(starts + buckets.argmax(1)), len(y) - 1])
        x, y = x[kept], y[kept]
    return list(zip(x.tolist(), y.tolist(), strict=True))


def _round_ticks(low: float, high: float, most: int, least_gap: float = 0) -> list[float]:
    """Round values that cover the range."""
    if high - low <= 1e-6 * abs(high):
        low, high = (low - abs(low) / 10, high + abs(high) / 10) if high else (0, 1)
    rough = max((high - low) / most, least_gap)
    power = 10.0 ** math.floor(math.log10(rough))
    gap = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough)
    return [index * gap for index in range(math.floor(low / gap), math.ceil(high / gap - 1e-9) + 1)]


def chart(
    title: str,
    series: Sequence[Series],
    x_unit: str = "step",
    x_end: float = 0,
    marks: Sequence[float] = (),
    from_zero: bool = False,
) -> Chart:
    drawn = [(each, thin(each)) for each in series]
    everything = [point for _, points in drawn for point in points]
    if not everything:
        return Chart(title, x_unit, [], [], [], [])
    values = [y for _, y in everything]
    y_ticks = _round_ticks(0 if from_zero else min(values), max(values), 4 if from_zero else 5)
    right = max(x_end, *(x for x, _ in everything)) or 1
    across, down = _scale(0, right), _scale(y_ticks[-1], y_ticks[0])
    lines = [
        Line(
            each.name,
            [(across(x), down(y)) for x, y in points],
            (each.dots and len(points) <= _MOST_MARKS) or len(points) == 1,
            [_reading(x, y, x_unit) for x, y in points],
        )
        for each, points in drawn
    ]
    x_ticks = [tick for tick in _round_ticks(0, right, 6, least_gap=x_unit == "step") if tick <= right]
    return Chart(
        title,
        x_unit,
        lines,
        [(across(tick), number(tick)) for tick in x_ticks],
        [(down(tick), number(tick)) for tick in y_ticks],
        [across(mark) for mark in marks[-_MOST_MARKS:] if mark <= right],
    )


@functools.lru_cache(maxsize=4096)  # From one poll to the next, nearly all of a chart's points are the same.
def _reading(x: float, y: float, x_unit: str) -> str:
    return f"step {x:,.0f}: {number(y)}" if x_unit == "step" else f"{number(x)} {x_unit}: {number(y)}"


def _scale(start: float, end: float) -> Callable[[float], float]:
    return lambda value: round(10_000 * (value - start) / (end - start)) / 100
