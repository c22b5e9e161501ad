"""The KL divergence through two output heads, a chunk of positions at a time, so that neither's full logits exist."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from trainwright.backend.core.kernels.ops.cross_entropy import LogitTransform, drawn_head, head_shape, in_chunks
from trainwright.backend.core.kernels.ops.matching import WIDTH
from trainwright.backend.core.kernels.site import Arguments, Draw, Kernel, Site
from trainwright.backend.store.records import WIDE_LOGITS_AT_ONCE

_TRIAL_WEIGHT, _TRIAL_SCALE = 8.0, 0.2


@dataclass(frozen=True)
class Divergence:
    student: LogitTransform
    teacher: LogitTransform
    is_reverse: bool


@dataclass(frozen=True)
class Teaching:
    states: Tensor
    """The teacher's, at the positions that predict the targets."""
    head: Any
    targets: Tensor
    own: Tensor | None
    """If given, it is filled with the student's log-probability of each target."""


def _both_logs(student: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor]:
    """One vocabulary may be padded to two sizes. The rows that only one model has belong to no token."""
    width = min(student.shape[-1], teacher.shape[-1])
    return student[:, :width].log_softmax(-1), teacher[:, :width].log_softmax(-1)


def between(student: Tensor, teacher: Tensor, is_reverse: bool) -> Tensor:
    """Of each position, from logits in fp32. A model may rule a token out with an infinite one."""
    lowest = torch.finfo(student.dtype).min / 4
    first, second = _both_logs(student.clamp(min=lowest), teacher.clamp(min=lowest))[:: 1 if is_reverse else -1]
    return (first.exp() * (first - second)).sum(-1)


def log_probabilities_of(logits: Tensor, targets: Tensor) -> Tensor:
    return logits.gather(1, targets[:, None])[:, 0] - logits.logsumexp(-1)


def head_divergence(hidden: Tensor, head: Any, teaching: Teaching, kind: Divergence, weight: float | None) -> Tensor:
    """As `head_loss`. A kernel may stand in for this function."""
    logits = kind.student(nn.functional.linear(hidden, head.weight, head.bias).float())
    wanted = kind.teacher(nn.functional.linear(teaching.states, teaching.head.weight, teaching.head.bias).float())
    if teaching.own is not None:
        teaching.own.copy_(log_probabilities_of(logits.detach(), teaching.targets))
    each = between(logits, wanted, kind.is_reverse)
    return each if weight is None else weight * each.sum()


class DivergenceSite(Site):
    title = "KL divergence"
    in_blocks = False

    def __init__(self, accumulate: bool) -> None:
        super().__init__(globals(), "head_divergence", head_divergence)
        self._accumulate = accumulate

    @classmethod
    def find(cls, network: Any, accumulate: bool) -> Iterator[Self]:
        yield cls(accumulate)

    def kernels(self) -> list[Kernel]:
        return [Kernel("native", partial(chunked_divergence, accumulate=self._accumulate))]

    def signature(self, *arguments: Any, **keywords: Any) -> Hashable | None:
        hidden, _, teaching, kind, _ = arguments
        return hidden.dtype, teaching.states.dtype, kind

    def describe(self, example: Arguments) -> Hashable:
        self._heads = head_shape(example[1]), head_shape(example[2].head)
        return self._heads

    def trial(self, example: Arguments, draw: Draw) -> tuple[Self, Arguments]:
        hidden, _, teaching, kind, _ = example
        own, teachers = (drawn_head(shape, draw, _TRIAL_SCALE) for shape in self._heads)
        tokens = draw.tokens(len(own.weight))
        states = draw((tokens, WIDTH), teaching.states.dtype, trained=False)
        drawn = Teaching(states, teachers, draw.indices(len(own.weight), tokens), None)
        return self, (draw((tokens, WIDTH), hidden.dtype), own, drawn, kind, _TRIAL_WEIGHT)


def chunked_divergence(
    hidden: Tensor, head: Any, teaching: Teaching, kind: Divergence, weight: float | None, accumulate: bool = False
) -> Tensor:
    # The positions' numbers take the place of targets, and tell each chunk which of the teacher's states are its own.
    numbers = torch.arange(len(hidden), device=hidden.device)
    return in_chunks(partial(_of_chunk, teaching, kind), accumulate, hidden, head, numbers, kind.student, weight)


def _of_chunk(
    teaching: Teaching,
    kind: Divergence,
    logits: Tensor,
    numbers: Tensor,
    transform: LogitTransform,
    weights: Tensor | float | None,
) -> tuple[Tensor, Tensor | None]:
    """A few positions at a time are widened to fp32. Their gradient takes the place of the student's logits."""
    head, states = teaching.head, teaching.states.index_select(0, numbers)
    wanted = nn.functional.linear(states.to(head.weight.dtype), head.weight, head.bias)
    losses, own = logits.new_empty((2, len(logits)), dtype=torch.float32)
    targets = teaching.targets.index_select(0, numbers)
    size = max(1, WIDE_LOGITS_AT_ONCE[logits.device.type] // logits.shape[1])
    for part in (slice(start, start + size) for start in range(0, len(logits), size)):
        wide = transform(logits[part].float())
        if teaching.own is not None:
            own[part] = log_probabilities_of(wide, targets[part])
        student, teacher = _both_logs(wide, kind.teacher(wanted[part].float()))
        ratios = student - teacher
        if kind.is_reverse:
            losses[part] = (gradient := student.exp_() * ratios).sum(-1)
            gradient.addcmul_(student, losses[part, None], value=-1)
        else:
            losses[part] = -ratios.mul_(teacher.exp_()).sum(-1)
            gradient = student.exp_().sub_(teacher)
        if weights is not None:
            width = gradient.shape[1]
            if transform.cap is not None:
                gradient *= 1 - (wide[:, :width] / transform.cap) ** 2
            gradient *= (weights[part] if isinstance(weights, Tensor) else weights) * transform.scale
            logits[part, :width], logits[part, width:] = gradient, 0
    if teaching.own is not None:
        teaching.own.index_copy_(0, numbers, own)
    return losses, None if weights is None else logits
