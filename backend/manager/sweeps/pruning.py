"""Ending a sweep's poor runs early, by the median rule. Each run's own supervisor applies it."""

import math
from collections.abc import Sequence
from statistics import median

from trainwright.backend.config.tasks import MetricSpec, stored_metric
from trainwright.backend.errors import InputError
from trainwright.backend.manager.run_info import read_history
from trainwright.backend.store.files import write_record
from trainwright.backend.store.history import HistoryReader
from trainwright.backend.store.records import RunSpec, RunState
from trainwright.backend.store.run_folder import RunFolder
from trainwright.backend.store.run_folder.membership import EarlyEnd, early_end_of, members_by_sweep, membership_of
from trainwright.backend.units import counted

BY_HAND = "Ended early by hand. Resume it to train it to its end."

_GRACE_SHARE, _GRACE_EVALUATIONS = 0.25, 2
_LEAST_OTHERS = 2

Curve = list[tuple[float, float]]
"""For each evaluation after the start, the share of the run that was done, and the score's cost."""


def end_reason(run: RunFolder, state: RunState) -> str | None:
    """Why it was ended early, unless it has been resumed since."""
    record = early_end_of(run)
    return record.reason if record and record.queued_at == state.queued_at else None


def mark_early_end(run: RunFolder, state: RunState, reason: str) -> None:
    write_record(run.early_end_file, EarlyEnd(queued_at=state.queued_at, reason=reason))


def median_to_beat(own: Curve, others: Sequence[Curve]) -> tuple[float, int] | None:
    """If the run's best so far is worse than the median of the others' at that point: that, and how many they are."""
    if len(own) < _GRACE_EVALUATIONS or not _GRACE_SHARE <= (share := own[-1][0]) < 1:
        return None
    so_far = [[cost for at, cost in curve if at <= share] for curve in others if curve and curve[-1][0] >= share]
    bests = [best for costs in so_far if (best := min(costs, default=math.inf)) < math.inf]
    if len(bests) < _LEAST_OTHERS or min(cost for _, cost in own) <= median(bests):
        return None
    return median(bests), len(bests)


def _curve(scores: Sequence[tuple[int, float | None]], steps: int, metric: MetricSpec) -> Curve:
    return [
        (step / steps, metric.cost(score) if score is not None and math.isfinite(score) else math.inf)
        for step, score in scores
        if step
    ]


class Pruner:
    """For one attempt at a run. One that was ended early before has been resumed on purpose, and is left alone."""

    def __init__(self, run: RunFolder, spec: RunSpec, state: RunState) -> None:
        self._run, self._spec, self._state = run, spec, state
        own = membership_of(run)
        self._sweep = own.sweep.id if own and own.sweep.prune and not early_end_of(run) else None
        self._metric = stored_metric(spec.recipe.metric)
        self._judged = state.resume_step

    def look(self) -> None:
        """After a new evaluation, ask the run to save and stop if it is poor."""
        if not self._sweep or self._run.asked_to_stop():
            return
        metric, steps = self._metric, self._spec.recipe.steps
        scores = [(each.step, each.scores.get(metric.name)) for each in read_history(self._run).evaluations]
        if not scores or scores[-1][0] == self._judged:
            return
        self._judged, own = scores[-1][0], _curve(scores, steps, metric)
        members = members_by_sweep(self._run.path.parent).get(self._sweep, [])
        if found := median_to_beat(own, [self._curve_of(run) for run, _ in members if run.id != self._run.id]):
            ours, theirs = (metric.format(metric.cost(cost)) for cost in (min(cost for _, cost in own), found[0]))
            reason = (
                f"Ended early by its sweep: by step {self._judged:,} of {steps:,} its best validation {metric.title} "
                f"was {ours}, and the median of {counted(found[1], 'other run')} at that point was {theirs}. Resume it "
                "to train it to its end."
            )
            mark_early_end(self._run, self._state, reason)
            self._run.ask_to_stop()

    def _curve_of(self, run: RunFolder) -> Curve:
        try:
            if run.state().status == "failed":  # It is not ranked, so it sets no standard.
                return []
            steps, evaluations = run.spec().recipe.steps, HistoryReader(run.events_file).read().evaluations
        except InputError:  # It is damaged, or has just been removed.
            return []
        return _curve([(each.step, each.scores.get(self._metric.name)) for each in evaluations], steps, self._metric)
