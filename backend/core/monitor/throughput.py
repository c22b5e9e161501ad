"""Where the time of a step goes, and the model's FLOPs utilisation (MFU). It adds no wait to a step."""

import time
from collections import Counter, deque
from functools import partial
from typing import Any

import torch

from trainwright.backend.core.device import DTYPES, Group, moment, seconds_between, seconds_taken
from trainwright.backend.store.events import Pace
from trainwright.backend.store.model_description import ModelDescription, lies_in
from trainwright.backend.store.records import RunSpec

_PARTS = ("batching", "forward", "backward", "waiting", "update")
_REPORT_SECONDS = 5


def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """The best rate of square matmuls, grown until one takes long enough to time and a larger one is no faster.

    On a busy machine even a tiny matmul takes milliseconds, while its threads wait for a core.
    """
    best, random = 0.0, torch.Generator(device).manual_seed(0)
    for side in (128, 256, 512, 1024, 2048, 4096):
        matrix = torch.randn(side, side, generator=random, device=device, dtype=dtype)
        seconds = min(seconds_taken(device, partial(torch.mm, matrix, matrix.T)) for _ in range(5))
        before, best = best, max(best, 2 * side**3 / seconds)
        if seconds > 0.003 and best < 1.5 * before:
            break
    return best


class Stopwatch:
    def __init__(self, spec: RunSpec, model: ModelDescription, group: Group) -> None:
        self._group, self._dtype, self._per_image_token = group, DTYPES[spec.compute.precision], 0.0
        body, head = (
            sum(
                each.inputs * each.outputs for each in model.linears if each.is_head == is_head and each.part != "tower"
            )
            for is_head in (False, True)
        )
        # A frozen weight takes part in two matmuls, a trained one in three. Attention and recomputation do not count.
        each, added = (4, 6 * spec.recipe.trainable_parameters) if spec.recipe.adapter else (6, 0)
        added -= 6 * model.embedding_parameters if spec.recipe.adapter and spec.recipe.adapter.embeddings else 0
        # A token of seq2seq passes through the encoder or the decoder, not both.
        self._per_token = (each * body + added) / (2 if spec.config.task_spec.head == "seq2seq_lm" else 1)
        self._per_target, self._per_weight = each * head, each
        if spec.data.most_images and model.images:
            tower = sum(one.inputs * one.outputs for one in model.linears if lies_in(one.name, model.vision_towers))
            per_patch = tower * (each if spec.config.model.train_vision else 2)
            self._per_image_token = per_patch * model.images.tower.patches_per_token
        self._parts = ("sampling",) * spec.config.task_spec.samples + _PARTS
        self._laps: deque[tuple[str | None, Any]] = deque()
        self._peak = 0.0
        self._reset()
        self._due_at = 0.0

    def _reset(self) -> None:
        self._seconds: Counter[str] = Counter()
        self._steps, self._tokens, self._flops, self._step_seconds = 0, 0, 0.0, 0.0
        self._due_at = time.monotonic() + _REPORT_SECONDS

    def lap(self, part: str | None) -> None:
        """The time since the last lap went to `part`; None is time outside a step."""
        self._laps.append((part, moment(self._group.device)))

    def count(self, tokens: int, targets: int, image_tokens: int) -> None:
        self._tokens += tokens
        self._flops += tokens * self._per_token + targets * self._per_target + image_tokens * self._per_image_token

    def discount(self, weights: int) -> None:
        """Matmuls that were skipped do not count."""
        self._flops -= weights * self._per_weight

    def _read(self) -> None:
        while len(self._laps) > 1 and (seconds := seconds_between(self._laps[0][1], self._laps[1][1])) is not None:
            self._laps.popleft()
            if part := self._laps[0][0]:
                self._seconds[part] += seconds  # type: ignore[assignment]

    def own_timings(self) -> list[float]:
        """To be summed over ranks: whether a report is due, then each one's seconds a token.

        Those leave out the backward pass, in which all ranks wait for each other.
        """
        self._read()
        own = (self._seconds["batching"] + self._seconds["forward"]) / max(1, self._tokens)
        is_due = time.monotonic() >= self._due_at
        return [is_due, *(own * (rank == self._group.rank) for rank in range(self._group.size))]

    def take_summed(self, timings: list[float]) -> None:
        self._is_due, *self._rank_seconds = timings
        self.lap("waiting")

    def end_step(self, step: int, seconds: float) -> Pace | None:
        self._steps, self._step_seconds = self._steps + 1, self._step_seconds + seconds
        if not self._is_due:
            return None
        self._read()
        flops = self._flops / self._step_seconds
        if self._peak <= flops:  # Not yet measured, or measured in a busy spell.
            self._peak = max(self._peak, peak_flops(self._group.device, self._dtype))
        pace = Pace(
            step=step,
            parts={part: self._seconds[part] / self._steps for part in self._parts},
            rank_seconds=self._rank_seconds,
            flops_per_second=flops,
            peak_flops_per_second=self._peak,
        )
        self._reset()
        return pace
