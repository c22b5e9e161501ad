"""Losses through the output head, a chunk of positions at a time, so that full logits never exist."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn

from trainwright.backend.core.kernels import add_product, total_gradient
from trainwright.backend.store.records import LOGITS_AT_ONCE

Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]
"""Of the hidden states, the head's matrix and its bias."""


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its logits after the head."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        logits = logits if self.scale == 1 else logits * self.scale
        return logits if self.cap is None else torch.tanh(logits / self.cap) * self.cap


@dataclass(frozen=True)
class _Head:
    targets: Tensor
    transform: LogitTransform
    dtype: torch.dtype
    training: bool
    master: Tensor | None
    """The matrix, if its gradient is to be added to in place."""

    def _chunks(self, matrix: Tensor) -> Iterator[slice]:
        size = max(1, LOGITS_AT_ONCE[matrix.device.type] // len(matrix))
        return (slice(start, start + size) for start in range(0, len(self.targets), size))

    def losses(
        self, hidden: Tensor, matrix: Tensor, bias: Tensor | None, weights: Tensor | float, wanted: tuple[bool, ...]
    ) -> tuple[Tensor, Gradients]:
        """Each target's cross-entropy, and the `wanted` gradients of their weighted sum.

        A chunk's gradient is taken while its logits are at hand, which spares both storing and recomputing them.
        """
        grad_hidden, grad_matrix, grad_bias = (
            (total_gradient if tensor is self.master else torch.zeros_like)(tensor)
            if self.training and needed and tensor is not None
            else None
            for tensor, needed in zip(
                (hidden, matrix if self.master is None else self.master, bias), wanted, strict=False
            )
        )
        matrix, bias = matrix.to(self.dtype), None if bias is None else bias.to(self.dtype)
        losses = hidden.new_empty(len(hidden), dtype=torch.float32)

        def take(chunk: slice) -> None:
            """A function, so that one chunk's logits are gone before the next are made."""
            states, targets = hidden[chunk].to(self.dtype), self.targets[chunk, None]
            logits = self.transform(nn.functional.linear(states, matrix, bias).float())
            reusable = logits.is_cpu and self.transform.cap is None
            log_probabilities = torch.log_softmax(logits, -1, dtype=None, out=logits if reusable else None)
            losses[chunk] = -log_probabilities.gather(1, targets)[:, 0]
            if not (self.training and any(wanted)):
                return
            gradient = log_probabilities.exp_().scatter_add_(1, targets, -torch.ones_like(targets, dtype=torch.float32))
            if self.transform.cap is not None:
                gradient *= 1 - (logits / self.transform.cap) ** 2
            # The weight holds the fp16 loss scale, so it must come in before the cast.
            weight = weights[chunk, None] if isinstance(weights, Tensor) else weights
            gradient = gradient.mul_(weight * self.transform.scale).to(self.dtype)
            if grad_hidden is not None:
                grad_hidden[chunk] = gradient @ matrix
            if grad_matrix is not None:
                add_product(grad_matrix, gradient, states)
            if grad_bias is not None:
                grad_bias.add_(gradient.sum(0))

        for chunk in self._chunks(matrix):
            take(chunk)
        return losses, (grad_hidden, grad_matrix if self.master is None else None, grad_bias)


def head_cross_entropy(
    hidden: Tensor,
    head: nn.Linear,
    targets: Tensor,
    transform: LogitTransform,
    weight: float,
    dtype: torch.dtype,
    accumulate: bool,
) -> Tensor:
    """`weight` times the summed loss of `targets`, given the (positions, hidden size) states that predict them.

    With `accumulate` the matrix gets its gradient at once, so the backward pass must start from this very loss.
    """
    settings = _Head(targets, transform, dtype, torch.is_grad_enabled(), head.weight if accumulate else None)
    return cast(Tensor, _SummedLoss.apply(hidden, head.weight, head.bias, settings, weight))  # type: ignore[no-untyped-call]


def head_log_probabilities(
    hidden: Tensor, head: nn.Linear, targets: Tensor, transform: LogitTransform, dtype: torch.dtype, accumulate: bool
) -> Tensor:
    settings = _Head(targets, transform, dtype, torch.is_grad_enabled(), head.weight if accumulate else None)
    return -cast(Tensor, _EachLoss.apply(hidden, head.weight, head.bias, settings))  # type: ignore[no-untyped-call]


class _SummedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, matrix: Tensor, bias: Tensor | None, head: _Head, weight: float) -> Tensor:
        losses, ctx.gradients = head.losses(hidden, matrix, bias, weight, ctx.needs_input_grad)
        return losses.sum() * weight

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return *(None if part is None else part.mul_(incoming[0]) for part in gradients), None, None


class _EachLoss(torch.autograd.Function):
    """A state's gradient can be taken ahead and scaled later. The head's own mixes all targets, so it must wait."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, matrix: Tensor, bias: Tensor | None, head: _Head) -> Tensor:
        frozen = not any(ctx.needs_input_grad[1:])
        # The loss scale would come too late.
        ctx.lift = 2.0**10 / max(1.0, head.transform.scale) if head.dtype == torch.float16 else 1.0
        losses, (ctx.ahead, _, _) = head.losses(hidden, matrix, bias, ctx.lift, (frozen, False, False))
        ctx.head = head
        if not frozen:
            ctx.save_for_backward(hidden, matrix, bias)
        return losses

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.ahead is not None:
            return (ctx.ahead * (incoming[0][:, None] / ctx.lift)).to(ctx.ahead.dtype), None, None, None
        return *ctx.head.losses(*ctx.saved_tensors, incoming[0], ctx.needs_input_grad)[1], None
