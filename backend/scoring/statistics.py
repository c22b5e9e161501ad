"""Each metric as a function of sums over rows, so that thousands of subsets of a file can be scored at once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import sparse, stats

from trainwright.backend.config.tasks import PERPLEXITY
from trainwright.backend.scoring.messages import RowResult

Values = NDArray[np.float64]

WANTED_REWARD, UNWANTED_REWARD = "wanted_reward", "unwanted_reward"


@dataclass(frozen=True)
class Statistic:
    parts: Any
    """A sparse matrix with a line for each row."""
    formula: Callable[[Values], Values]
    """From sums of those lines, one in each column, to their scores."""

    def of(self, sums: Values) -> Values:
        with np.errstate(all="ignore"):
            return self.formula(sums)

    @property
    def value(self) -> float:
        return float(self.of(self.parts.sum(0)[:, None])[0])


def mean_statistic(sums_and_counts: ArrayLike) -> Statistic:
    return _dense(sums_and_counts, lambda sums: sums[0] / sums[1])


def statistic(metric: str, rows: Sequence[RowResult]) -> Statistic | None:
    """None if the rows do not give this metric."""
    first = rows[0]
    if metric == "reward_margin" and WANTED_REWARD in first.means:
        parts = [(*row.means[WANTED_REWARD], *row.means[UNWANTED_REWARD]) for row in rows]
        return _dense(parts, lambda sums: sums[0] / np.maximum(1, sums[1]) - sums[2] / np.maximum(1, sums[3]))
    if metric in first.means:
        mean = mean_statistic([row.means[metric] for row in rows])
        return Statistic(mean.parts, lambda sums: np.exp(mean.formula(sums))) if metric == PERPLEXITY.name else mean
    if metric in _OF_TALLIES:
        return Statistic(_tallied(rows), partial(_by_label, _OF_TALLIES[metric]))
    if metric in ("pearson", "spearman") and first.values:
        values = np.array([row.values for row in rows])
        # A subset keeps the ranks that its rows have in the whole file.
        x, y = ((ranked := stats.rankdata(values, axis=0) if metric == "spearman" else values) - ranked.mean(0)).T
        return _dense(np.stack([np.ones_like(x), x, y, x * x, y * y, x * y], 1), _correlation)
    return None


def row_scores(row: RowResult, metrics: Sequence[str]) -> dict[str, float]:
    """Those that mean something for a single row."""
    with np.errstate(all="ignore"):
        means = {name: np.divide(*row.means[name]) for name in metrics if name in row.means}
        scores = {name: float(np.exp(mean) if name == PERPLEXITY.name else mean) for name, mean in means.items()}
    predicted, true, right = np.sum([(0, 0, 0), *row.tallies.values()], 0).tolist()
    f1 = 2 * right / (predicted + true) if predicted + true else 1.0
    return scores | {name: f1 for name in ("micro_f1", "entity_f1") if name in metrics}


def _dense(parts: ArrayLike, formula: Callable[[Values], Values]) -> Statistic:
    return Statistic(sparse.csr_array(np.asarray(parts, dtype=np.float64)), formula)


def _correlation(sums: Values) -> Values:
    count, x, y, xx, yy, xy = sums
    spread = (xx - x * x / count) * (yy - y * y / count)
    return np.where(spread > 1e-12 * xx * yy, (xy - x * y / count) / np.sqrt(spread), np.nan)


def _tallied(rows: Sequence[RowResult]) -> Any:
    columns = {label: at for at, label in enumerate(sorted({label for row in rows for label in row.tallies}))}
    cells = [
        (number, 3 * columns[label] + part, count)
        for number, row in enumerate(rows)
        for label, counts in row.tallies.items()
        for part, count in enumerate(counts)
    ]
    lines, places, counts = np.array(cells, dtype=np.int64).reshape(-1, 3).T
    return sparse.csr_array((counts.astype(np.float64), (lines, places)), shape=(len(rows), 3 * max(1, len(columns))))


def _by_label(formula: Callable[[Values, Values, Values], Values], sums: Values) -> Values:
    return formula(sums[0::3], sums[1::3], sums[2::3])


def _share(part: Values, whole: Values) -> Values:
    return part / np.maximum(1, whole)


def _micro_f1(predicted: Values, true: Values, right: Values) -> Values:
    return _share(2 * right.sum(0), (predicted + true).sum(0))


def _macro_f1(predicted: Values, true: Values, right: Values) -> Values:
    """Over the labels that are true or predicted at least once."""
    return _share(_share(2 * right, predicted + true).sum(0), (predicted + true > 0).sum(0))


_OF_TALLIES: dict[str, Callable[[Values, Values, Values], Values]] = {
    "micro_f1": _micro_f1,
    "macro_f1": _macro_f1,
    "entity_f1": _micro_f1,
    "entity_precision": lambda predicted, _, right: _share(right.sum(0), predicted.sum(0)),
    "entity_recall": lambda _, true, right: _share(right.sum(0), true.sum(0)),
}
