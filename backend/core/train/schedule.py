"""Gradient clipping, the fp16 loss scale, and early stopping."""

from trainwright.backend.checkpoints.manifest import TrainerState
from trainwright.backend.config.tasks import stored_metric
from trainwright.backend.store.records import RunSpec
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
