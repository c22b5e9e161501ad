"""Whether two models differ on the same rows by more than chance.

The interval is that of Hartigan's subsample values: the middle 95% of the differences in random halves of the rows. For
a mean it is the paired permutation test inverted, so it holds for a dozen rows, and for a handful of changed answers
among thousands, where a bootstrap or a t-test finds gains in noise.
"""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from trainwright.backend.config.tasks import MetricSpec
from trainwright.backend.scoring.statistics import Statistic, Values
from trainwright.backend.store.evaluations import Judgement, Score
from trainwright.backend.units import finite

FEWEST_GROUPS = 6
"""With fewer, even a gain in every one could be chance."""
_TAIL = 0.025
_ALL_SUBSETS_UP_TO = 12
_DRAWS = 1 << _ALL_SUBSETS_UP_TO
_CELLS_AT_ONCE = 1 << 22
_ROUNDING = 1e-4
"""As a share of the score. The same weights, merged or exported, differ by less, but in every row alike."""


def paired_interval(model: Statistic, base: Statistic, groups: NDArray[np.int64]) -> tuple[float, float] | None:
    """Of `model` minus `base`. Rows with the same number in `groups` are not independent, and are drawn together."""
    distinct, group_of = np.unique(groups, return_inverse=True)
    members = sparse.csr_array((np.ones(len(groups)), (np.arange(len(groups)), group_of)))
    own, other = (each.parts.T @ members for each in (model, base))
    drawn = np.concatenate(
        [
            np.where(chosen.any(0), model.of(own @ chosen) - base.of(other @ chosen), np.nan)
            for chosen in _subsets(len(distinct), max(own.shape[0], other.shape[0]))
        ]
    )
    # A subset that has no score, such as the empty one, counts against both ends.
    scored = np.sort(drawn[np.isfinite(drawn)])
    if (outside := int(_TAIL * len(drawn)) - (len(drawn) - len(scored))) < 0:
        return None
    # Halves shift a score that is no mean, such as macro F1 over rare labels.
    difference = model.value - base.value
    return min(difference, float(scored[outside])), max(difference, float(scored[-1 - outside]))


def _subsets(count: int, sums: int) -> Iterator[Values]:
    """One in each column. The seed is fixed, so that the same scores give the same interval."""
    if count <= _ALL_SUBSETS_UP_TO:
        yield (np.arange(1 << count) >> np.arange(count)[:, None] & 1).astype(np.float64)
        return
    random, at_once = np.random.default_rng(0), max(1, _CELLS_AT_ONCE // max(count, sums))
    for start in range(0, _DRAWS, at_once):
        yield random.integers(2, size=(count, min(at_once, _DRAWS - start)), dtype=np.bool_).astype(np.float64)


def compare(metric: MetricSpec, model: Statistic, base: Statistic | None, groups: NDArray[np.int64]) -> Score:
    score = Score(
        title=metric.title, lower_is_better=metric.lower_is_better, is_share=metric.is_share, model=finite(model.value)
    )
    if base is None:
        return score
    score.base = finite(base.value)
    if score.model is None or score.base is None:
        # A correlation of equal values is only undefined, but a loss that is not finite comes from a broken model.
        if metric.lower_is_better and (score.model, score.base) != (None, None):
            score.verdict = "worse" if score.model is None else "better"
        return score
    score.difference, score.interval = score.model - score.base, paired_interval(model, base, groups)
    score.verdict = _verdict(metric, score.interval, rounding_of(score))
    return score


def rounding_of(score: Score) -> float:
    """A difference up to this is none."""
    return 1e-12 + (0 if score.is_share else _ROUNDING * abs(score.base or 0))


def _verdict(metric: MetricSpec, interval: tuple[float, float] | None, rounding: float) -> Judgement:
    least, most = sorted(map(metric.cost, interval or (-math.inf, math.inf)))
    return "better" if most < -rounding else "worse" if least > rounding else "unclear"
