"""Warnings of a run that still goes on but is going wrong. Each is given once, until the trend has passed."""

import math
from collections import deque
from statistics import median

from trainwright.backend.store.events import Evaluation, Event, StepMetrics
from trainwright.backend.units import number

_WINDOW = 20
_RISES = 2


class Trends:
    def __init__(self) -> None:
        self._losses: deque[float] = deque(maxlen=_WINDOW)
        self._lowest = self._first = math.inf
        self._held_out: list[tuple[float, int]] = []
        self._warned: set[str] = set()

    def warning(self, event: Event) -> str | None:
        match event:
            case StepMetrics(loss=float() as loss):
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
