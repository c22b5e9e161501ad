"""Layers written as one autograd function each: fewer passes over memory, and less kept for the backward pass."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional

Gradients = tuple[Tensor | None, ...]

_PRODUCT_AT_ONCE = {"cpu": 1 << 20, "cuda": 1 << 25}
_LEAST_SCALE = 1e-12
"""It stands in for a norm's scale of zero, so that the scaling can be undone."""


@dataclass(frozen=True)
class Activation:
    forward: Callable[[Tensor], Tensor]
    backward: Callable[[Tensor, Tensor], Tensor]
    """Of the output's gradient and the input."""


ACTIVATIONS = (
    Activation(functional.silu, torch.ops.aten.silu_backward),
    Activation(partial(functional.gelu, approximate="tanh"), partial(torch.ops.aten.gelu_backward, approximate="tanh")),
)


@dataclass(frozen=True)
class Adapter:
    a: Tensor
    b: Tensor
    scale: float


@dataclass(frozen=True)
class _Settings:
    scale: float
    activation: Activation | None
    master: Tensor | None
    """A weight whose gradient is added to in place."""


def _product_dtype(otherwise: Tensor) -> torch.dtype:
    device = otherwise.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else otherwise.dtype


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    adapter: Adapter | None,
    gated: tuple[Activation, Tensor] | None = None,
    accumulate: bool = False,
) -> Tensor:
    """With `gated`, the layer's input is `activation(x) * other`, which is computed again and not kept."""
    dtype, (activation, other) = _product_dtype(weight), gated or (None, None)
    flat = [None if each is None else each.reshape(-1, x.shape[-1]) for each in (x, other)]
    tensors = (*flat, bias, *((adapter.a, adapter.b) if adapter else (None, None)))
    settings = _Settings(adapter.scale if adapter else 0, activation, weight if accumulate else None)
    output = _Linear.apply(settings, weight, *(None if each is None else each.to(dtype) for each in tensors))  # type: ignore[no-untyped-call]
    return cast(Tensor, output.view(*x.shape[:-1], -1))


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: _Settings, weight: Tensor, *tensors: Any) -> Tensor:
        x, other, bias, a, b = tensors
        matrix = weight.to(x.dtype).T  # Cast again for the backward pass, so that no second copy of the model is kept.
        inputs = settings.activation.forward(x).mul_(other) if settings.activation else x
        output = torch.mm(inputs, matrix) if bias is None else torch.addmm(bias, inputs, matrix)
        inner = None
        if a is not None:
            inner = torch.mm(inputs, a.T).mul_(settings.scale)
            output.addmm_(inner, b.T)
        ctx.settings = settings
        needs_inputs = settings.activation or ctx.needs_input_grad[1] or ctx.needs_input_grad[5]
        ctx.save_for_backward(x if needs_inputs else None, other, weight, a, b, inner)
        return output

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> Gradients:
        (x, other, weight, a, b, inner), settings, gradient = ctx.saved_tensors, ctx.settings, incoming[0].contiguous()
        _, for_weight, for_x, for_other, for_bias, for_a, for_b = ctx.needs_input_grad
        activated = settings.activation.forward(x) if settings.activation else None
        inputs = x if activated is None else activated * other
        grad_inner = None if a is None else torch.mm(gradient, b).mul_(settings.scale)
        grad_x = grad_other = grad_weight = None
        if for_x or for_other:
            grad_x = torch.mm(gradient, weight.to(gradient.dtype))
            if grad_inner is not None:
                grad_x.addmm_(grad_inner, a)
            if activated is not None:
                grad_other = activated.mul_(grad_x)
                grad_x = settings.activation.backward(grad_x.mul_(other), x)
        if for_weight and settings.master is not None:
            add_product(total_gradient(settings.master), gradient, inputs)
        elif for_weight:
            grad_weight = torch.mm(gradient.T, inputs)
        grad_a = torch.mm(grad_inner.T, inputs) if for_a and grad_inner is not None else None
        grad_b = torch.mm(inner.T, gradient).T if for_b else None  # Twice as fast as the other way round.
        return None, grad_weight, grad_x, grad_other, gradient.sum(0) if for_bias else None, grad_a, grad_b


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Add `left.T @ right` to a total that may be of a wider type."""
    if total.dtype == left.dtype:
        total.addmm_(left.T, right)
        return
    # In pieces, since the product is made before it is added, and a CPU even widens it first.
    rows = max(1, _PRODUCT_AT_ONCE[total.device.type] // total.shape[1])
    for part, columns in zip(total.split(rows), left.split(rows, 1), strict=True):
        part.add_(columns.T @ right)


def total_gradient(weight: Tensor) -> Tensor:
    """The sum over the step's passes so far, to be added to in place.

    Every step uses the same memory for it. Made anew, it would land among the activations and split the room they free.
    """
    if weight.grad is None:
        if "gradient_room" not in vars(weight):
            vars(weight)["gradient_room"] = torch.empty_like(weight)
        weight.grad = vars(weight)["gradient_room"].zero_()
    return weight.grad


def embedding(ids: Tensor, weight: Tensor, padding: int | None) -> Tensor:
    """Its gradient goes straight to the rows that were read. Autograd would make a whole matrix in every pass."""
    return cast(Tensor, _Embedding.apply(ids, weight, padding))  # type: ignore[no-untyped-call]


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, padding: int | None) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.weight, ctx.padding = weight, padding
        return functional.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> Gradients:
        ids = ctx.saved_tensors[0].flatten()
        gradient = incoming[0].reshape(len(ids), -1)
        if ctx.padding is not None:
            gradient = gradient.masked_fill((ids == ctx.padding)[:, None], 0)
        total_gradient(ctx.weight).index_add_(0, ids, gradient)
        return None, None, None


def rms_norm(x: Tensor, weight: Tensor, epsilon: float, offset: float, keep_output: bool) -> Tensor:
    """Scaled by `offset + weight`, in fp32.

    With `keep_output` the backward pass needs no input, which saves memory where the next layer keeps the output. That
    is then in the type of the products, so that the layers after it share one copy.
    """
    scale = weight.float() + offset if offset else weight.float()
    return cast(Tensor, _RmsNorm.apply(x, scale, epsilon, keep_output and _product_dtype(x) != torch.float16))  # type: ignore[no-untyped-call]


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor, epsilon: float, keep_output: bool) -> Tensor:
        norms = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
        inverse = norms.square_().div_(x.shape[-1]).add_(epsilon).rsqrt_()
        if keep_output:
            scale = scale.masked_fill(scale.abs() < _LEAST_SCALE, _LEAST_SCALE)
        output: Tensor = (x * inverse).mul_(scale).to(_product_dtype(x) if keep_output else x.dtype)
        ctx.save_for_backward(output if keep_output else x, scale, inverse)
        ctx.keep_output, ctx.version, ctx.dtype = keep_output, output._version, x.dtype
        return output

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> Gradients:
        (kept, scale, inverse), gradient = ctx.saved_tensors, incoming[0]
        if ctx.keep_output and kept._version != ctx.version:  # Autograd does not look in a recomputed block.
            raise RuntimeError("The model changes a norm's output in place. Set compute.compile to true.")
        normed = kept / scale if ctx.keep_output else kept * inverse
        products = (gradient * normed).reshape(-1, len(scale))
        along = torch.mv(products, scale).view_as(inverse).div_(-len(scale))
        grad_x = normed.mul_(along).addcmul_(gradient, scale).mul_(inverse).to(ctx.dtype)
        return grad_x, products.sum(0) if ctx.needs_input_grad[1] else None, None, None


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary position embedding, which pairs the two halves of the last dimension."""
    return cast(Tensor, _Rotation.apply(x, cos, sin))  # type: ignore[no-untyped-call]


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        output = x * cos
        (first, second), (low, high), (sin_low, sin_high) = (each.chunk(2, -1) for each in (output, x, sin))
        first.addcmul_(high, sin_low, value=-1)
        second.addcmul_(low, sin_high)
        return output.to(x.dtype)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> Gradients:
        (cos, sin), gradient = ctx.saved_tensors, incoming[0]
        output = gradient * cos
        (first, second), (low, high), (sin_low, sin_high) = (each.chunk(2, -1) for each in (output, gradient, sin))
        first.addcmul_(high, sin_high)
        second.addcmul_(low, sin_low, value=-1)
        return output, None, None
