"""Score against each key of a sweep, and whether the winner lies at the grid's edge."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from statistics import fmean
from typing import Literal

from trainwright.backend.config.keys import KEYS
from trainwright.backend.config.loading import load_config
from trainwright.backend.config.tasks import MetricSpec
from trainwright.backend.manager.comparison import settings_in_effect, shown_setting
from trainwright.backend.manager.run_info import RunDetails
from trainwright.backend.manager.sweeps.summaries import SweepAxis, SweepEdge, SweepPoint, SweepRun
from trainwright.backend.store.records import RunSpec
from trainwright.backend.units import listed

_SEEDS = ("seed", "data.split_seed")
_NOT_LEARNED = ("compute.", "checkpoint.", "eval.", "recovery.")
_ADDED = 2
_LEAST_FACTOR, _MOST_FACTOR = 2, 3


def axes_of(entries: Sequence[SweepRun], runs: Mapping[str, RunDetails], metric: MetricSpec) -> list[SweepAxis]:
    settings = {run_id: settings_in_effect(run.spec) for run_id, run in runs.items() if not run.spec_is_lost}
    axes = []
    for key in entries[0].values if entries else ():
        having: dict[str, list[SweepRun]] = {}
        for entry in entries:
            having.setdefault(entry.values[key], []).append(entry)
        points = []
        for value, some in having.items():
            scores = [entry.score for entry in some if entry.rank and entry.score is not None]
            meant = [settings[entry.run.id].get(key) for entry in some if entry.run.id in settings]
            is_number = bool(meant) and all(type(each) in (int, float) and each == meant[0] for each in meant)
            points.append(
                SweepPoint(
                    value=value,
                    number=meant[0] if is_number else None,
                    runs=[entry.run.id for entry in some],
                    scores=scores,
                    best=min(scores, key=metric.cost, default=None),
                    mean=fmean(scores) if scores else None,
                )
            )
        numbers = sorted(point.number for point in points if point.number is not None)
        if key in _SEEDS or len(numbers) < len(points):
            axes.append(SweepAxis(key=key, scale="category", points=points))
        else:
            rising = sorted(points, key=lambda point: point.number or 0)
            axes.append(SweepAxis(key=key, scale="log" if _is_geometric(numbers) else "linear", points=rising))
    return axes


def _is_geometric(numbers: Sequence[float]) -> bool:
    """Whether they were chosen by factors rather than by steps."""
    steps = [round(high - low, 12) for low, high in pairwise(numbers)]
    return numbers[0] > 0 and numbers[-1] >= 2 * numbers[0] and (len(steps) == 1 or len(set(steps)) > 1)


def edges_of(axes: Sequence[SweepAxis], best: SweepRun, spec: RunSpec) -> list[SweepEdge]:
    """A value that failed or diverged still bounds the grid. There is no edge where the key's own range ends."""
    edges = []
    for axis in axes:
        numbers = sorted({point.number for point in axis.points if point.number is not None})
        own = next(point for point in axis.points if best.run.id in point.runs)
        if axis.key in _SEEDS or axis.key.startswith(_NOT_LEARNED) or len(numbers) < 2:
            continue
        if own.number not in (numbers[0], numbers[-1]):
            continue
        side: Literal["lowest", "highest"] = "lowest" if own.number == numbers[0] else "highest"
        if values := list(_beyond(axis.key, numbers, side == "highest", spec)):
            message = (
                f"the best value, {own.value}, is the {side} that was tried, so it lies at the grid's edge and a "
                f"better one may lie beyond. Try {listed(values)}."
            )
            edges.append(SweepEdge(key=axis.key, side=side, value=own.value, values=values, message=message))
    return edges


def _beyond(key: str, numbers: Sequence[float], upward: bool, spec: RunSpec) -> Iterator[str]:
    """The grid's next values, at its own spacing, as far as the key allows them."""
    inner, edge = numbers[-2:] if upward else numbers[1::-1]
    types, value = KEYS[key].types, edge
    is_whole = "number" not in types or ("integer" in types and numbers[-1] > 1)
    for _ in range(_ADDED):
        if _is_geometric(numbers) or (not upward and value > 0 >= value + edge - inner):
            factor = min(max(max(edge, inner) / min(edge, inner), _LEAST_FACTOR), _MOST_FACTOR)
            following = value * factor if upward else value / factor
        else:
            following = value + edge - inner
        rounded = float(f"{following:.2g}")
        is_near = abs(rounded - following) < abs(following - value) / 2  # Or it could fall back inside the grid.
        following = round(following) if is_whole else rounded if is_near else float(f"{following:.12g}")
        text = shown_setting(following)
        if following == value or load_config(spec.config.model_dump(), [f"{key}={text}"]).problems:
            return
        value = following
        yield text
