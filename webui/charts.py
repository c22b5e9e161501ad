"""Line charts as geometry for a template to draw. Points are thinned here, so a long run costs a browser no more."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from trainwright.backend.units import number

Point = tuple[float, float]

_BUCKETS = 150
_MOST_MARKS = 60


@dataclass(frozen=True)
class Series:
    name: str
    points: Iterable[tuple[float, float | None]]
    dots: bool = False


@dataclass(frozen=True)
class Line:
    """Coordinates here and below are percentages of the plot, from its top left."""

    name: str
    points: list[Point]
    dots: bool
    readings: list[str]


@dataclass(frozen=True)
class Chart:
    title: str
    x_unit: str
    lines: list[Line]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    marks: list[float]


def thin(points: Sequence[Point]) -> list[Point]:
    """The ends, and the lowest and highest point of each bucket, so that a spike survives."""
    if len(points) <= 2 * _BUCKETS:
        return list(points)
    width = math.ceil(len(points) / _BUCKETS)
    kept = {points[0], points[-1]}
    for start in range(0, len(points), width):
        bucket = points[start : start + width]
        kept |= {min(bucket, key=lambda point: point[1]), max(bucket, key=lambda point: point[1])}
    return sorted(kept)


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
    drawn = [(each, thin([(x, y) for x, y in each.points if y is not None])) for each in series]
    everything = [point for _, points in drawn for point in points]
    if not everything:
        return Chart(title, x_unit, [], [], [], [])
    values = [y for _, y in everything]
    y_ticks = _round_ticks(0 if from_zero else min(values), max(values), 4)
    right = max(x_end, *(x for x, _ in everything)) or 1
    across, down = _scale(0, right), _scale(y_ticks[-1], y_ticks[0])
    lines = [
        Line(
            each.name,
            [(across(x), down(y)) for x, y in points],
            (each.dots and len(points) <= _MOST_MARKS) or len(points) == 1,
            [
                f"{x_unit} {x:,.0f}: {number(y)}" if x_unit == "step" else f"{x:,.1f} {x_unit}: {number(y)}"
                for x, y in points
            ],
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
        [across(mark) for mark in marks[-_MOST_MARKS:]],
    )


def _scale(start: float, end: float) -> Callable[[float], float]:
    return lambda value: round(100 * (value - start) / (end - start), 2)
