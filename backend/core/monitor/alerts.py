"""Warnings of a run that still goes on but is going wrong. Each is given once, until the trend has passed."""

import math
from collections import deque
from collections.abc import Iterator
from statistics import fmean, median

from trainwright.backend.config.tasks import MetricSpec, is_text_score
from trainwright.backend.store.events import Evaluation, Event, Sampling, StepMetrics
from trainwright.backend.store.records import RunSpec
from trainwright.backend.units import counted, number, percent

_WINDOW = 20
_RISES = 2
_MANY_CUT_OFF = 0.25
_SAMPLED_STEPS = 5
_SHARES = {"flat_share": (0.9, 0.5), "cut_off_share": (0.5, 0.25)}
"""Where an alert is given, and to where the share must fall before it is given again."""


class Trends:
    def __init__(self) -> None:
        self._losses: deque[float] = deque(maxlen=_WINDOW)
        self._lowest = self._first = math.inf
        self._held_out: list[tuple[float, int]] = []
        self._warned: set[str] = set()
        self._are_cut_off = False

    def warning(self, event: Event) -> str | None:
        match event:
            case StepMetrics(loss=float() as loss, reward=None):  # With rewards, the loss says nothing.
                words = self._diverging(loss)
            case Evaluation(scores={"loss": float() as loss}):
                words = self._overfitting(loss, event.step)
            case _:
                return None
        is_new = event.kind not in self._warned
        (self._warned.add if words else self._warned.discard)(event.kind)
        return words if is_new else None

    def _diverging(self, loss: float) -> str | None:
        """By medians, which one hard batch does not move. A loss near zero may double and mean nothing."""
        self._losses.append(loss)
        if len(self._losses) < 5:
            return None
        recent = median(self._losses)
        self._lowest = min(self._lowest, recent)
        self._first = recent if self._first == math.inf else self._first
        if len(self._losses) < _WINDOW or recent < max(1.5 * self._lowest, self._lowest + 0.25 * self._first):
            return None
        return (
            f"The loss is diverging: it is about {number(recent)}, and was {number(self._lowest)}. "
            "A run with a lower train.learning_rate will most likely do better."
        )

    def _overfitting(self, loss: float, step: int) -> str | None:
        self._held_out.append((loss, step))
        best, best_step = min(self._held_out)
        since = [each for each, at in self._held_out if at > best_step]
        if len(since) < _RISES or min(since[-_RISES:]) < 1.01 * best:
            return None
        return (
            f"The validation loss has risen from {number(best)} at step {best_step:,} to {number(loss)}. "
            "More steps may do harm; eval.patience stops such a run by itself."
        )

    def answer_warning(self, event: Event, metric: MetricSpec) -> str | None:
        """Of the answers behind a text metric that picks the best checkpoint. An untrained model may well ramble."""
        if not (isinstance(event, Evaluation) and event.step and is_text_score(metric.name) and event.generated):
            return None
        found, were_cut_off = event.generated, self._are_cut_off
        if found.failure:
            return f"This evaluation has no {metric.title}, and training goes on. {found.failure}"
        self._are_cut_off = found.cut_off >= _MANY_CUT_OFF * found.rows
        if were_cut_off or not self._are_cut_off:
            return None
        return (
            f"{found.cut_off:,} of {counted(found.rows, 'validation answer')} had not ended after "
            f"{counted(found.max_new_tokens, 'token')}, and cut-off answers score badly. The model has yet to learn "
            "to stop, or needs a higher eval.max_new_tokens."
        )


class SampleTrends:
    def __init__(self, spec: RunSpec) -> None:
        self._config = spec.config
        self._recent: deque[Sampling] = deque(maxlen=min(_SAMPLED_STEPS, spec.recipe.steps))
        self._warned: set[str] = set()

    def warnings(self, event: Event) -> Iterator[str]:
        if not (isinstance(event, StepMetrics) and event.sampling):
            return
        self._recent.append(event.sampling)
        for name, (high, low) in _SHARES.items() if len(self._recent) == self._recent.maxlen else ():
            share = fmean(getattr(each, name) or 0 for each in self._recent)
            if share >= high and name not in self._warned:
                self._warned.add(name)
                yield self._words(name, f"In the last {counted(len(self._recent), 'step')}, {percent(share)} of the")
            elif share <= low:
                self._warned.discard(name)

    def _words(self, name: str, share: str) -> str:
        if name == "flat_share":
            reward = number(fmean(each.reward or 0 for each in self._recent))
            return (
                f"{share} groups were flat: all of a prompt's samples got the same reward, so it taught nothing. The "
                f"mean reward is {reward}. If that is the most there is, these prompts are learned. If not, give "
                "partial credit, use easier prompts, or raise grpo.temperature or grpo.generations."
            )
        key = f"{self._config.task_spec.section}.max_new_tokens"
        effect = "are left out of the loss" if self._config.grpo.mask_truncated else "never teach the model to stop"
        return f"{share} samples were cut off at {key}, and those {effect}. Raise it, or ask for shorter answers."
