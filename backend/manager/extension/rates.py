"""The learning rate of the steps that an extension adds."""

import math
from collections.abc import Collection

from trainwright.backend.config.schema import RunConfig, Schedule
from trainwright.backend.errors import refusal
from trainwright.backend.preflight.recipe import peak_rate, warmup_steps
from trainwright.backend.store.records import Ramp, Recipe, RunSpec
from trainwright.backend.units import counted, number

_WARMUP_SHARE = 0.03
_STEPS_DRAWN = 100


def with_rates(parent: RunSpec, step: int, config: RunConfig, recipe: Recipe, given: Collection[str]) -> Recipe:
    """`recipe` is the parent's with the new total, and `given` are the keys that were overridden."""
    old, new = parent.config.train.schedule, config.train.schedule
    has_rate = "train.learning_rate" in given
    has_warmup = "train.warmup_steps" in given and config.train.warmup_steps != "auto"
    if has_rate:
        recipe = recipe.model_copy(update={"learning_rate": peak_rate(config)})
    is_same_rate = recipe.learning_rate == parent.recipe.learning_rate and (new == "constant" or not has_rate)
    is_warming = step <= recipe.warmup_steps < recipe.steps and not recipe.ramp
    total_is_idle = new == "constant" or recipe.steps == parent.recipe.steps or is_warming
    now, added, peak = parent.recipe.rate(step + 1, old), recipe.steps - step, recipe.learning_rate
    warmup_is_idle = not has_warmup or (new == "constant" and now == peak)
    if new == old and is_same_rate and total_is_idle and warmup_is_idle:
        return recipe

    if not (has_rate or is_warming or "constant" in (old, new)):
        # Back at the first peak, a few added steps could not make up for what the climb undoes.
        peak = max(now, recipe.model_copy(update={"ramp": None}).rate(step + 1, new))
    if has_warmup:
        if (warmup := warmup_steps(config.train.warmup_steps, added)) >= added:
            message = f"counts among the {counted(added, 'added step')}, so the rate would never peak. Shorten it."
            raise refusal("train.warmup_steps", message, "train.warmup_steps=auto")
    else:
        warmup = min(added - 1, math.ceil(_WARMUP_SHARE * added)) if now < peak else 0
    return recipe.model_copy(update={"ramp": Ramp(after=step, first=now, peak=peak, warmup_steps=warmup)})


def some_steps(recipe: Recipe, step: int) -> list[int]:
    """Of those after `step`: evenly spread, with the last and the peak."""
    spread = range(step + 1, recipe.steps, max(1, (recipe.steps - step) // _STEPS_DRAWN))
    peak = 1 + (recipe.ramp.after + recipe.ramp.warmup_steps if recipe.ramp else recipe.warmup_steps)
    return sorted({*spread, recipe.steps, min(max(peak, step + 1), recipe.steps)})


def rates_in_words(recipe: Recipe, schedule: Schedule, step: int) -> str:
    """Of the steps after `step`."""
    ramp = recipe.ramp
    peak, peaks_at = (
        (ramp.peak, ramp.after + ramp.warmup_steps) if ramp else (recipe.learning_rate, recipe.warmup_steps)
    )
    shape = {"cosine": "along a cosine", "linear": "linearly"}.get(schedule)
    decay = f"{shape} to 0 at the end of step {recipe.steps:,}"
    if peaks_at > step:
        first = ramp.first if ramp and ramp.after == step else recipe.rate(step + 1, schedule)
        move = f"{'warms up' if first <= peak else 'falls'} from {number(first)} to {number(peak)}"
        rest = f"then decays {decay}" if shape else "then stays there"
        words = f"The learning rate {move} over {counted(peaks_at - step, 'step')}, {rest}."
    elif shape:
        words = f"The learning rate decays from {number(recipe.rate(step + 1, schedule))} {decay}."
    else:
        words = f"The learning rate stays at {number(peak)}."
    longer = f"one run of {counted(recipe.steps, 'step')}"
    if ramp:
        return f"{words} The earlier steps had their own schedule, so this differs from {longer}."
    return f"{words} This equals {longer} with {counted(recipe.warmup_steps, 'warm-up step')}."
