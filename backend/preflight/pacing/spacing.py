"""How often a run evaluates and saves. `auto` thins both until they fit the budget, and the recipe keeps the result."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from trainwright.backend.config.loading import load_config
from trainwright.backend.config.schema import RunConfig
from trainwright.backend.errors import Problem
from trainwright.backend.preflight.recipe import EVALUATIONS, asked_saves, intervals
from trainwright.backend.store.records import PAUSE_SECONDS, PAUSE_SHARE, Costs, Recipe, Spacing, pause_budget
from trainwright.backend.units import duration, listed, percent

_TRIFLING_SECONDS = 0.5
"""An evaluation or a save this short follows an interval that the user set for the other."""
_SPARE = 0.2
"""Of the budget: what `auto` may still spend once that which it cannot change has used it up."""
_FAR_OVER = 2
_COSTLY_SAMPLES = 0.5
"""As a share of what an evaluation's scores cost."""


def _multiples(interval: int, steps: int) -> Iterator[int]:
    """Round factors, up to the first that leaves only the last step."""
    for factor in (digit * 10**power for power in itertools.count() for digit in (1, 2, 3, 5)):
        yield factor
        if interval * factor >= steps:
            return


@dataclass(frozen=True)
class _Choice:
    eval_every: int
    save_every: list[int]
    samples_throughout: bool
    evaluating: float
    """In seconds over the run, as is `saving`."""
    saving: float

    @property
    def seconds(self) -> float:
        return self.evaluating + self.saving


@dataclass(frozen=True)
class Spacer:
    config: RunConfig
    recipe: Recipe
    costs: Costs
    device: str
    in_sweep: bool = False

    def spaced(self) -> tuple[Recipe, Spacing]:
        return self._recipe_with(self._choose(), usual=self._priced(*self._usual))

    def kept(self) -> tuple[Recipe, Spacing]:
        """With the intervals that it has, and what they cost."""
        own = self._priced(self.recipe.eval_every_steps, self.recipe.save_every_steps)
        return self._recipe_with(own, usual=own)

    def _recipe_with(self, chosen: _Choice, usual: _Choice) -> tuple[Recipe, Spacing]:
        spacing = Spacing(
            costs=self.costs,
            intervals=self._in_words(chosen),
            seconds=chosen.seconds,
            share=self._share(chosen),
            reason=self._reason(chosen, usual),
            samples_throughout=chosen.samples_throughout,
        )
        changes = {"eval_every_steps": chosen.eval_every, "save_every_steps": chosen.save_every}
        return self.recipe.model_copy(update=changes), spacing

    def warnings(self) -> list[Problem]:
        """If intervals that `auto` may not change cost far more than the budget: the nearest that do not."""
        chosen, steps, saving = self._choose(), self.recipe.steps, self.config.checkpoint
        allowed = self._allowed(self._priced(steps, [steps], is_timed=False))
        if chosen.seconds <= _FAR_OVER * allowed:
            return []
        is_held = self.config.eval.every_steps != "auto" or (self._why_held and not self._asked_saves)
        given = {
            "checkpoint.every_steps": saving.every_steps,
            "checkpoint.every_epochs": saving.every_epochs,
            "eval.every_steps": chosen.eval_every if is_held else None,
            "checkpoint.every_minutes": saving.every_minutes,
        }
        values = {key: value for key, value in given.items() if value}
        for keys in (keys for count in range(len(values)) for keys in itertools.combinations(values, count + 1)):
            for factor in _multiples(1, steps):
                fix = tuple(f"{key}={values[key] * factor:.12g}" for key in keys)
                after = replace(self, config=load_config(self.config.model_dump(), fix).config)._choose()
                if after.seconds <= allowed:
                    message = (
                        f"evaluations and saves would take about {duration(chosen.seconds)}, which is "
                        f"{percent(self._share(chosen))} of the run. With {listed(fix)} they take about "
                        f"{duration(after.seconds)} ({percent(self._share(after))})."
                    )
                    if self.config.eval.patience and after.eval_every != chosen.eval_every:
                        message += " eval.patience counts evaluations, so it would then wait for more steps."
                    return [Problem(keys[0], message, fix)]
        return []

    @property
    def _usual(self) -> tuple[int, list[int]]:
        return intervals(self.config, self.recipe.steps, self.recipe.steps_per_epoch)

    @property
    def _asked_saves(self) -> list[int]:
        return asked_saves(self.config, self.recipe.steps_per_epoch)

    @property
    def _training(self) -> float:
        return self.recipe.steps * self.costs.step

    @property
    def _budget(self) -> float:
        return pause_budget(self._training, PAUSE_SECONDS[self.device])

    @property
    def _why_held(self) -> str | None:
        """Where evaluations decide the outcome, the machine must not decide when they fall."""
        if self.config.eval.patience:
            return "eval.patience counts the evaluations"
        return "a sweep ranks and prunes its runs by them" if self.in_sweep else None

    def _share(self, choice: _Choice) -> float:
        return choice.seconds / (choice.seconds + self._training)

    def _allowed(self, leanest: _Choice) -> float:
        return self._budget if leanest.seconds <= self._budget else leanest.seconds + _SPARE * self._budget

    def _priced(self, eval_every: int, save_every: list[int], samples: bool = True, is_timed: bool = True) -> _Choice:
        costs, steps = self.costs, self.recipe.steps
        evaluations = 1 + math.ceil(steps / eval_every)
        evaluating = evaluations * costs.evaluation + (evaluations if samples else 1) * costs.samples
        saves = 1 + sum((steps - 1) // every for every in save_every)
        saves -= (steps - 1) // math.lcm(*save_every) if len(save_every) > 1 else 0
        if is_timed:
            timer = max(60 * self.config.checkpoint.every_minutes, costs.step)
            saves *= math.ceil(self._training / saves / timer)
        # A save waits until the one before it has been written.
        waiting = max(0.0, costs.writing - (self._training + evaluating) / saves)
        return _Choice(eval_every, save_every, samples, evaluating, saves * costs.save + (saves - 1) * waiting)

    def _choose(self) -> _Choice:
        choices = list(self._choices())
        allowed = self._allowed(min(choices, key=lambda each: each.seconds))
        return next(each for each in choices if each.seconds <= allowed)

    def _choices(self) -> Iterator[_Choice]:
        """The fullest first. Sample answers decide nothing, so where they cost much, they go before any score."""
        is_free = self.config.eval.every_steps == "auto" and not self._why_held
        if is_free and self.costs.samples > max(_COSTLY_SAMPLES * self.costs.evaluation, _TRIFLING_SECONDS):
            yield from (each for each in self._spacings(samples=True) if each.eval_every == self._usual[0])
            yield from self._spacings(samples=False)
        else:
            yield from self._spacings(samples=True)

    def _spacings(self, samples: bool) -> Iterator[_Choice]:
        """The most frequent first. Saves that are left to `auto` fall on evaluations, so that each has its scores."""
        (eval_every, save_every), steps, costs = self._usual, self.recipe.steps, self.costs
        evaluations, is_auto = [eval_every], self.config.eval.every_steps == "auto"
        if self._why_held:
            yield self._priced(eval_every, save_every)
        elif self._asked_saves:
            if is_auto and costs.evaluation + samples * costs.samples > _TRIFLING_SECONDS:
                evaluations = [eval_every * factor for factor in _multiples(eval_every, steps)]
            yield from (self._priced(every, save_every, samples) for every in evaluations)
        elif not is_auto and costs.save + costs.writing <= _TRIFLING_SECONDS:
            yield self._priced(eval_every, save_every)
        else:
            if is_auto:
                evaluations = [math.ceil(steps / count) for count in range(EVALUATIONS, 0, -1)]
            for every in evaluations:
                for factor in _multiples(every, steps):
                    yield (choice := self._priced(every, [max(every, min(every * factor, steps))], samples))
                    if choice.saving < choice.evaluating and every != evaluations[-1]:
                        break  # Fewer evaluations spare more than fewer saves would.

    def _in_words(self, chosen: _Choice) -> str:
        def when(interval: int) -> str:
            if interval >= self.recipe.steps:
                return "at the end"
            return "every step" if interval == 1 else f"every {interval:,} steps"

        saves = f"saves {listed(dict.fromkeys(map(when, chosen.save_every)))}"
        samples = "" if chosen.samples_throughout else ", writes sample answers at the end"
        return f"evaluates {when(chosen.eval_every)}, {saves}{samples}" if self.costs.evaluation else saves

    def _reason(self, chosen: _Choice, usual: _Choice) -> str:
        budget, limit = self._budget, f"{PAUSE_SHARE:.0%} of the run or {PAUSE_SECONDS[self.device]} s"
        if chosen != usual:
            reason = f"thinned from {duration(usual.seconds)} ({percent(self._share(usual))}), to stay within {limit}"
            return reason + ("; what is left cannot be thinned enough" if chosen.seconds > budget else "")
        if chosen.seconds <= budget:
            floor = PAUSE_SECONDS[self.device]
            return (
                f"under {floor} s in all"
                if self._share(chosen) > PAUSE_SHARE
                else f"within {PAUSE_SHARE:.0%} of the run"
            )
        if self._why_held:
            return f"none is left out, since {self._why_held}"
        return "as the config asks" if self._asked_saves or self.config.eval.every_steps != "auto" else "the fewest"
