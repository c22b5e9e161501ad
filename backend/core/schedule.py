"""The learning rate and the fp16 loss scale."""

import math

from trainwright.backend.checkpoints.manifest import Progress
from trainwright.backend.config.schema import Schedule
from trainwright.backend.store.records import Recipe

FIRST_LOSS_SCALE = 2.0**14
_STEPS_BEFORE_GROWTH = 2000


def learning_rate(step: int, schedule: Schedule, recipe: Recipe) -> float:
    """The same curves as transformers' schedulers, but a function of the step alone: nothing to advance or restore."""
    done = step - 1
    if done < recipe.warmup_steps:
        return recipe.learning_rate * done / recipe.warmup_steps
    share = (done - recipe.warmup_steps) / max(1, recipe.steps - recipe.warmup_steps)
    factors = {"constant": 1.0, "linear": 1 - share, "cosine": (1 + math.cos(math.pi * share)) / 2}
    return recipe.learning_rate * factors[schedule]


def adjust_loss_scale(progress: Progress, overflowed: bool) -> None:
    """GradScaler's rule. Its class would add a wait for the device to each step, and knows nothing of shards."""
    progress.steps_at_scale += 1
    if overflowed or progress.steps_at_scale == _STEPS_BEFORE_GROWTH:
        progress.loss_scale = max(1.0, progress.loss_scale * (0.5 if overflowed else 2))
        progress.steps_at_scale = 0
