"""The verdict never calls noise a gain, and its interval is the one that the textbooks give."""

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import f1_score

from trainwright.backend.config.tasks import LOSS, METRICS
from trainwright.backend.scoring.intervals import compare
from trainwright.backend.scoring.messages import RowResult
from trainwright.backend.scoring.statistics import mean_statistic, statistic

TRIALS, MOST_VERDICTS = 200, 16
SHARE = METRICS["exact_match"]


def of_means(metric, model, base, counts=None, groups=None):
    counts = np.ones(len(model)) if counts is None else counts
    sides = (mean_statistic(np.stack([np.asarray(each) * counts, counts], 1)) for each in (model, base))
    return compare(metric, *sides, np.arange(len(model)) if groups is None else groups)


def labelled(true, predicted):
    return [
        RowResult(tallies={str(label): (found == label, wanted == label, found == wanted) for label in (wanted, found)})
        for wanted, found in zip(true.tolist(), predicted.tolist(), strict=True)
    ]


def losses(rng, rows):
    """Hard rows are hard for both, a few rows are very long, and the noise has heavy tails."""
    shared, tokens = rng.gamma(2, 1, rows), rng.lognormal(3, 1, rows).round() + 1
    return of_means(LOSS, *(shared + 0.2 * rng.standard_t(3, rows) for _ in range(2)), tokens)


def matches(rng, rows, chance=0.5):
    return of_means(SHARE, *(rng.random((2, rows)) < chance))


def rare_matches(rng, rows):
    return matches(rng, rows, 2 / rows)


def repeated_prompts(rng, rows):
    """Each prompt has several rows, on which a model is right or wrong alike."""
    groups = rng.integers(rows // 6, size=rows)
    return of_means(SHARE, *rng.random((2, rows))[:, groups], groups=groups)


def macro_f1(rng, rows):
    true = np.minimum(rng.geometric(0.2, rows), 20)
    guesses = (np.where(rng.random(rows) < 0.7, true, rng.integers(1, 21, rows)) for _ in range(2))
    return compare(
        METRICS["macro_f1"], *(statistic("macro_f1", labelled(true, each)) for each in guesses), np.arange(rows)
    )


def correlation(rng, rows):
    true = rng.normal(size=rows)
    sides = (
        [RowResult(values=pair) for pair in zip(true + rng.normal(size=rows), true, strict=True)] for _ in range(2)
    )
    return compare(METRICS["spearman"], *(statistic("spearman", each) for each in sides), np.arange(rows))


NULL_CASES = [
    (losses, 8),
    (losses, 144),
    (matches, 20),
    (matches, 144),
    (rare_matches, 200),
    (repeated_prompts, 144),
    (macro_f1, 100),
    (correlation, 40),
]


@pytest.mark.parametrize(("trial", "rows"), NULL_CASES)
def test_with_no_true_difference_at_most_eight_in_a_hundred_get_a_verdict(trial, rows):
    verdicts = [trial(np.random.default_rng(seed), rows).verdict for seed in range(TRIALS)]
    assert TRIALS - verdicts.count("unclear") <= MOST_VERDICTS


def test_a_true_gain_is_found_in_either_direction():
    for seed in range(20):
        rng = np.random.default_rng(seed)
        base = rng.gamma(2, 1, 100)
        higher = base + 0.1 + rng.normal(0, 0.15, 100)
        assert (of_means(LOSS, higher, base).verdict, of_means(LOSS, base, higher).verdict) == ("worse", "better")
        assert (of_means(SHARE, higher, base).verdict, of_means(SHARE, base, higher).verdict) == ("better", "worse")


def test_on_many_rows_the_interval_is_the_paired_t_tests():
    rng = np.random.default_rng(0)
    base = rng.normal(5, 2, 300)
    model = base + rng.normal(0.05, 0.5, 300)
    wanted = stats.ttest_rel(model, base).confidence_interval()
    assert of_means(LOSS, model, base).interval == pytest.approx(wanted, abs=0.04 * (wanted.high - wanted.low))


def test_on_few_rows_the_verdict_is_the_exact_permutation_tests():
    verdicts = set()
    for seed in range(40):
        rng = np.random.default_rng(seed)
        gains = rng.normal(0.7, 1, rng.integers(4, 11))
        exact = stats.permutation_test([gains], np.mean, permutation_type="samples", n_resamples=np.inf)
        verdicts.add(verdict := of_means(SHARE, gains, 0 * gains).verdict)
        assert (verdict != "unclear") == (exact.pvalue <= 0.05)
    assert verdicts == {"better", "unclear"}


@pytest.mark.parametrize(("gained", "verdict"), [(0, "unclear"), (4, "unclear"), (7, "better")])
def test_a_handful_of_changed_answers_among_many_is_judged_as_by_the_sign_test(gained, verdict):
    assert of_means(SHARE, np.arange(1000) < gained, np.zeros(1000)).verdict == verdict


def test_copies_of_a_few_rows_prove_no_more_than_those_rows():
    score = of_means(SHARE, np.ones(500), np.zeros(500), groups=np.arange(500) % 5)
    assert (score.difference, score.interval, score.verdict) == (1, None, "unclear")


def test_rounding_is_no_gain_and_a_loss_that_is_not_finite_is_worse():
    base = np.linspace(1, 2, 50)
    assert of_means(LOSS, base - 1e-6, base).verdict == "unclear"
    broken = of_means(LOSS, np.append(base[1:], np.nan), base)
    assert (broken.model, broken.verdict) == (None, "worse")


def test_macro_f1_is_scikit_learns():
    true, predicted = np.random.default_rng(0).integers(9, size=(2, 30))
    assert statistic("macro_f1", labelled(true, predicted)).value == pytest.approx(
        f1_score(true, predicted, average="macro")
    )
