"""Gradient clipping, the fp16 loss scale, early stopping, and which saves a slow disk may do without."""

import math

from trainwright.backend.checkpoints.manifest import TrainerState
from trainwright.backend.config.tasks import stored_metric
from trainwright.backend.store.records import RunSpec, pause_budget
from trainwright.backend.units import counted

FIRST_LOSS_SCALE = 2.0**14
_STEPS_BEFORE_GROWTH = 2000


def clip_factor(grad_norm: float, limit: float) -> float:
    """As `clip_grad_norm_` computes it. A limit of 0 turns clipping off."""
    return min(1.0, limit / (grad_norm + 1e-6)) if limit else 1.0


def adjust_loss_scale(progress: TrainerState, overflowed: bool) -> None:
    """GradScaler's rule. Its class would add a wait for the device to each step, and knows nothing of shards."""
    progress.steps_at_scale += 1
    if overflowed or progress.steps_at_scale == _STEPS_BEFORE_GROWTH:
        progress.loss_scale = max(1.0, progress.loss_scale * (0.5 if overflowed else 2))
        progress.steps_at_scale = 0


def judge_patience(progress: TrainerState, scores: dict[str, float | None], spec: RunSpec) -> str | None:
    """Count an evaluation. If it ends the run, say why."""
    metric, patience = stored_metric(spec.recipe.metric), spec.config.eval.patience
    progress.count(scores.get(metric.name), metric)
    if not patience or progress.evaluations_since_best < patience:
        return None
    progress.ended_early = True
    return f"Ended early: the validation {metric.title} did not improve in {counted(patience, 'evaluation')}."


class SaveBudget:
    """What this attempt's saves really cost. It spares only those that `auto` planned and that are not the best."""

    def __init__(self, spec: RunSpec) -> None:
        asked = spec.config.checkpoint
        self._is_auto = bool(spec.spacing) and not (asked.every_steps or asked.every_epochs)
        self._metric = stored_metric(spec.recipe.metric)
        self._training = self._saving = self._last = 0.0
        self._best = math.inf

    def count_step(self, seconds: float) -> None:
        self._training += seconds

    def count_save(self, seconds: float, scores: dict[str, float | None]) -> None:
        self._saving, self._last = self._saving + seconds, seconds
        self._best = min(self._best, self._cost(scores))

    @property
    def is_spent(self) -> bool:
        """By this rank's clock: whether one more save like the last would pass the budget."""
        return self._is_auto and self._saving + self._last > pause_budget(self._training)

    def may_be_best(self, scores: dict[str, float | None]) -> bool:
        return bool(scores) and self._cost(scores) <= self._best

    def _cost(self, scores: dict[str, float | None]) -> float:
        score = scores.get(self._metric.name)
        return math.inf if score is None else self._metric.cost(score)
