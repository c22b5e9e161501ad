"""Cross-entropy through the output head, a chunk of positions at a time, so that full logits never exist."""

from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn

from trainwright.backend.store.records import LOGITS_AT_ONCE


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its logits after the head."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        logits = logits if self.scale == 1 else logits * self.scale
        return logits if self.cap is None else torch.tanh(logits / self.cap) * self.cap


def head_cross_entropy(
    hidden: Tensor, head: nn.Linear, targets: Tensor, transform: LogitTransform, weight: float, dtype: torch.dtype
) -> Tensor:
    """`weight` times the summed loss of `targets`, given the (positions, hidden size) states that predict them."""
    inputs = (hidden, head.weight, head.bias, targets, transform, weight, dtype, torch.is_grad_enabled())
    return cast(Tensor, _HeadCrossEntropy.apply(*inputs))  # type: ignore[no-untyped-call]


class _HeadCrossEntropy(torch.autograd.Function):
    """Takes each chunk's gradient while its logits are at hand, which spares both storing and recomputing them."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        matrix: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        transform: LogitTransform,
        weight: float,
        dtype: torch.dtype,
        training: bool,
    ) -> Tensor:
        grad_hidden, grad_matrix, grad_bias = (
            torch.zeros_like(tensor) if training and tensor is not None and tensor.requires_grad else None
            for tensor in (hidden, matrix, bias)
        )
        matrix, bias = matrix.to(dtype), None if bias is None else bias.to(dtype)
        total = torch.zeros((), dtype=torch.float32, device=hidden.device)
        size = max(1, LOGITS_AT_ONCE[hidden.device.type] // len(matrix))
        for start in range(0, len(hidden), size):
            states, wanted = hidden[start : start + size].to(dtype), targets[start : start + size, None]
            logits = transform(nn.functional.linear(states, matrix, bias).float())
            log_probabilities = logits.log_softmax(-1)
            total -= log_probabilities.gather(1, wanted).sum()
            if not training:
                continue
            gradient = log_probabilities.exp_().scatter_add_(1, wanted, -torch.ones_like(wanted, dtype=torch.float32))
            if transform.cap is not None:
                gradient *= 1 - (logits / transform.cap) ** 2
            # The weight holds the fp16 loss scale, so it must come in before the cast.
            gradient = gradient.mul_(weight * transform.scale).to(dtype)
            if grad_hidden is not None:
                grad_hidden[start : start + size] = gradient @ matrix
            if grad_matrix is not None:
                grad_matrix += gradient.T @ states
            if grad_bias is not None:
                grad_bias += gradient.sum(0)
        ctx.gradients = (grad_hidden, grad_matrix, grad_bias)
        return total * weight

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return *(None if part is None else part.mul_(incoming[0]) for part in gradients), None, None, None, None, None
