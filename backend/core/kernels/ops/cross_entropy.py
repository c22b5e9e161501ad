"""Losses through the output head, a chunk of positions at a time, so that full logits never exist."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from trainwright.backend.core.kernels.ops.gradients import add_product, total_gradient
from trainwright.backend.core.kernels.ops.matching import WIDTH
from trainwright.backend.core.kernels.site import Arguments, Draw, Gradients, Kernel, Site, matmul_dtype
from trainwright.backend.store.records import logits_at_once

_TRIAL_WEIGHT = 8.0
_CACHED_LOGITS = 1 << 20


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its logits after the head."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        logits = logits if self.scale == 1 else logits * self.scale
        return logits if self.cap is None else torch.tanh(logits / self.cap) * self.cap

    def at_temperature(self, temperature: float) -> "LogitTransform":
        return LogitTransform(self.scale / temperature, self.cap and self.cap / temperature)


def head_loss(hidden: Tensor, head: Any, targets: Tensor, transform: LogitTransform, weight: float | None) -> Tensor:
    """`weight` times the summed cross-entropy or, with none, each target's. A kernel may stand in for this function.

    `hidden` has the states that predict the targets. The backward pass must start from a summed loss itself, since a
    kernel may add the head's gradient at once.
    """
    logits = transform(nn.functional.linear(hidden, head.weight, head.bias).float())
    losses = nn.functional.cross_entropy(logits, targets, reduction="none")
    return losses if weight is None else weight * losses.sum()


Softmax = Callable[[Tensor, Tensor, LogitTransform, Tensor | float | None], tuple[Tensor, Tensor | None]]
"""From a chunk's logits, which it may overwrite: each loss and, given weights, the gradient of their weighted sum.

A weight holds the fp16 loss scale, so it must come in before the gradient is rounded.
"""


class CrossEntropySite(Site):
    title = "cross-entropy"
    in_blocks = False
    liger_modules = ("cross_entropy",)

    def __init__(self, accumulate: bool) -> None:
        super().__init__(globals(), "head_loss", head_loss)
        self._accumulate = accumulate

    @classmethod
    def find(cls, network: Any, accumulate: bool) -> Iterator[Self]:
        yield cls(accumulate)

    def kernels(self) -> list[Kernel]:
        return [
            Kernel("liger", partial(in_chunks, _liger, self._accumulate)),
            Kernel("native", partial(in_chunks, _native, self._accumulate)),
        ]

    def signature(self, *arguments: Any, **keywords: Any) -> Hashable | None:
        hidden, _, _, transform, weight = arguments
        return hidden.dtype, transform, weight is None

    def describe(self, example: Arguments) -> Hashable:
        self._head = head_shape(example[1])
        return self._head

    def trial(self, example: Arguments, draw: Draw) -> tuple[Self, Arguments]:
        hidden, _, _, transform, weight = example
        head = drawn_head(self._head, draw, 0.5)
        tokens = draw.tokens(vocabulary := len(head.weight))
        states, targets = draw((tokens, WIDTH), hidden.dtype), draw.indices(vocabulary, tokens)
        return self, (states, head, targets, transform, None if weight is None else _TRIAL_WEIGHT)


HeadShape = tuple[int, torch.dtype, bool, bool]


def head_shape(head: Any) -> HeadShape:
    return len(head.weight), head.weight.dtype, head.weight.requires_grad, head.bias is not None


def drawn_head(shape: HeadShape, draw: Draw, scale: float) -> Any:
    """The width that matters is the vocabulary. Narrow states spare a copy of the head."""
    vocabulary, dtype, trained, has_bias = shape
    head: Any = nn.Linear(WIDTH, vocabulary, device="meta")
    head.weight = draw((vocabulary, WIDTH), dtype, scale, trained)
    head.bias = draw((vocabulary,), dtype, scale, trained) if has_bias else None
    return head


def in_chunks(
    softmax: Softmax,
    accumulate: bool,
    hidden: Tensor,
    head: Any,
    targets: Tensor,
    transform: LogitTransform,
    weight: float | None,
) -> Tensor:
    master = head.weight if accumulate else None
    settings = _Head(softmax, targets, transform, matmul_dtype(head.weight), torch.is_grad_enabled(), master)
    if weight is None:
        return cast(Tensor, _EachLoss.apply(hidden, head.weight, head.bias, settings))  # type: ignore[no-untyped-call]
    return cast(Tensor, _SummedLoss.apply(hidden, head.weight, head.bias, settings, weight))  # type: ignore[no-untyped-call]


def _native(
    logits: Tensor, targets: Tensor, transform: LogitTransform, weights: Tensor | float | None
) -> tuple[Tensor, Tensor | None]:
    """On a CPU a few positions at a time, whose fp32 copy stays in its cache. Their gradient takes their place."""
    if not logits.is_cpu:
        losses, gradient = _softmax_loss(logits, targets, transform, weights)
        return losses, None if gradient is None else gradient.to(logits.dtype)
    losses, size = logits.new_empty(len(logits), dtype=torch.float32), max(1, _CACHED_LOGITS // logits.shape[1])
    room = logits.new_empty(logits[:size].shape, dtype=torch.float32)
    for part in (slice(start, start + size) for start in range(0, len(logits), size)):
        weight, wide = weights[part] if isinstance(weights, Tensor) else weights, room[: len(losses[part])]
        losses[part], gradient = _softmax_loss(wide.copy_(logits[part]), targets[part], transform, weight)
        if gradient is not None:
            logits[part] = gradient
    return losses, None if weights is None else logits


def _softmax_loss(
    logits: Tensor, targets: Tensor, transform: LogitTransform, weights: Tensor | float | None
) -> tuple[Tensor, Tensor | None]:
    logits, targets = transform(logits.float()), targets[:, None]
    reusable = logits.is_cpu and transform.cap is None
    log_probabilities = torch.log_softmax(logits, -1, dtype=None, out=logits if reusable else None)
    losses = -log_probabilities.gather(1, targets)[:, 0]
    if weights is None:
        return losses, None
    gradient = log_probabilities.exp_().scatter_add_(1, targets, -torch.ones_like(targets, dtype=torch.float32))
    if transform.cap is not None:
        gradient *= 1 - (logits / transform.cap) ** 2
    return losses, gradient.mul_(weights * transform.scale)


def _liger(
    logits: Tensor, targets: Tensor, transform: LogitTransform, weights: Tensor | float | None
) -> tuple[Tensor, Tensor | None]:
    """The kernel is launched here, since Liger's own function around it waits for the device three times a call."""
    import triton
    from liger_kernel.ops.cross_entropy import MAX_FUSED_SIZE, liger_cross_entropy_kernel

    if transform.scale != 1:
        logits.mul_(transform.scale)
    # Its "mean" divides by any number, in fp32. Weights that are not one number above zero take a pass of their own.
    is_one_weight = isinstance(weights, float) and weights > 0
    factor = cast(float, weights) * transform.scale if is_one_weight else _lift(logits.dtype, transform)
    losses = logits.new_empty(len(logits), dtype=torch.float32)
    liger_cross_entropy_kernel[(len(logits),)](
        X_ptr=logits,
        X_stride=logits.stride(0),
        Y_ptr=targets,
        Y_stride=targets.stride(0),
        loss_ptr=losses,
        loss_stride=1,
        n_cols=logits.shape[1],
        reduction="mean",
        n_non_ignore=1 / factor,
        ignore_index=-1,
        softcap=transform.cap,
        HAS_SOFTCAPPING=transform.cap is not None,
        HAS_GRADIENTS=weights is not None,
        BLOCK_SIZE=min(MAX_FUSED_SIZE, triton.next_power_of_2(logits.shape[1])),
        num_warps=32,
        **dict.fromkeys(("weight_ptr", "z_loss_ptr", "token_accuracy_ptr", "predicted_tokens_ptr")),
        **dict.fromkeys(("token_accuracy_stride", "predicted_tokens_stride", "sum_non_ignore_weight"), 0),
        **dict.fromkeys(("weight_sum", "lse_square_scale", "label_smoothing"), 0.0),
        **dict.fromkeys(("HAS_WEIGHT", "RETURN_Z_LOSS", "RETURN_TOKEN_ACCURACY", "RETURN_PREDICTED_TOKENS"), False),
    )
    if weights is not None and not is_one_weight:
        logits.mul_(weights * (transform.scale / factor))
    return losses.div_(factor), None if weights is None else logits


def _lift(dtype: torch.dtype, transform: LogitTransform) -> float:
    """For a gradient whose weight comes later: in fp16, small probabilities would be lost meanwhile."""
    return 2.0**10 / max(1.0, transform.scale) if dtype == torch.float16 else 1.0


@dataclass(frozen=True)
class _Head:
    softmax: Softmax
    targets: Tensor
    transform: LogitTransform
    dtype: torch.dtype
    training: bool
    master: Tensor | None
    """The matrix, if its gradient is to be added to in place."""

    def _chunks(self, matrix: Tensor) -> Iterator[slice]:
        size = max(1, logits_at_once(matrix.device.type, self.dtype.itemsize) // len(matrix))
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
            states, weight = (
                hidden[chunk].to(self.dtype),
                weights[chunk, None] if isinstance(weights, Tensor) else weights,
            )
            losses[chunk], gradient = self.softmax(
                nn.functional.linear(states, matrix, bias),
                self.targets[chunk],
                self.transform,
                weight if self.training and any(wanted) else None,
            )
            if gradient is None:
                return
            if grad_hidden is not None:
                grad_hidden[chunk] = gradient @ matrix
            if grad_matrix is not None:
                add_product(grad_matrix, gradient, states)
            if grad_bias is not None:
                grad_bias.add_(gradient.sum(0))

        for chunk in self._chunks(matrix):
            take(chunk)
        return losses, (grad_hidden, grad_matrix if self.master is None else None, grad_bias)


class _SummedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, matrix: Tensor, bias: Tensor | None, head: _Head, weight: float) -> Tensor:
        losses, ctx.gradients = head.losses(hidden, matrix, bias, weight, ctx.needs_input_grad)
        return losses.sum() * weight

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> Gradients:
        gradients, ctx.gradients = ctx.gradients, None
        return *(None if part is None else part.mul_(incoming[0]) for part in gradients), None, None


class _EachLoss(torch.autograd.Function):
    """A state's gradient can be taken ahead and scaled later. The head's own mixes all targets, so it must wait."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, matrix: Tensor, bias: Tensor | None, head: _Head) -> Tensor:
        frozen = not any(ctx.needs_input_grad[1:])
        ctx.lift = _lift(head.dtype, head.transform)
        losses, (ctx.ahead, _, _) = head.losses(hidden, matrix, bias, ctx.lift, (frozen, False, False))
        ctx.head = head
        if not frozen:
            ctx.save_for_backward(hidden, matrix, bias)
        return losses

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> Gradients:
        if ctx.ahead is not None:
            return (ctx.ahead * (incoming[0][:, None] / ctx.lift)).to(ctx.ahead.dtype), None, None, None
        return *ctx.head.losses(*ctx.saved_tensors, incoming[0], ctx.needs_input_grad)[1], None
