"""A linear layer with its LoRA, as one autograd function: fewer passes over memory, and less kept for backward."""

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Self, cast

import torch
from torch import Tensor, nn

from trainwright.backend.core.kernels.ops.gradients import add_product, total_gradient
from trainwright.backend.core.kernels.site import Arguments, Draw, Gradients, Kernel, LayerSite, matmul_dtype


@dataclass(frozen=True)
class Gating:
    """A gated activation, `activation(gate) * up`."""

    forward: Callable[[Tensor, Tensor], Tensor]
    backward: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]
    """From the output's gradient, gate and up, any of which it may overwrite: the output, and their gradients."""


class LinearSite(LayerSite):
    title = "linear layers"

    @classmethod
    def find(cls, network: Any, accumulate: bool) -> Iterator[Self]:
        adapted = [layer for layer in network.modules() if hasattr(layer, "lora_A")]
        inside = {part for layer in adapted for part in layer.modules() if part is not layer}
        head = network.get_output_embeddings()
        for layer in network.modules():
            fusable = layer is not head and layer not in inside and is_fusable(layer)
            if fusable and (hasattr(layer, "lora_A") or layer.weight.requires_grad):
                yield cls(layer, accumulate)

    def kernels(self) -> list[Kernel]:
        return [Kernel("native", lambda x: linear(self.layer, x, self.accumulate))]

    def trial(self, example: Arguments, draw: Draw) -> tuple[Self, Arguments]:
        width = example[0].shape[-1]
        tokens = draw.tokens(max(width, self.layer.out_features))
        return self._with(self._drawn(draw)), (draw((1, tokens, width), example[0].dtype),)


def is_fusable(layer: Any) -> bool:
    if not hasattr(layer, "lora_A"):
        return type(layer) is nn.Linear
    without_dropout = all(isinstance(each, nn.Identity) for each in layer.lora_dropout.values())
    return type(layer.base_layer) is nn.Linear and without_dropout and not layer.lora_variant


def linear(layer: Any, x: Tensor, accumulate: bool, gated: tuple[Gating, Tensor] | None = None) -> Tensor:
    """With `gated`, the layer's input is the gated activation of `x` and another tensor: computed again, not kept."""
    base, a, b, scale = getattr(layer, "base_layer", layer), None, None, 0.0
    if base is not layer and not layer.disable_adapters:
        (name,) = layer.active_adapters
        a, b, scale = layer.lora_A[name].weight, layer.lora_B[name].weight, layer.scaling[name]
    dtype, master = matmul_dtype(base.weight), base.weight if accumulate else None
    inputs: tuple[Tensor | None, ...]
    if gated:
        settings = _Settings(scale, master, gated[0], None)
        inputs = (None, *(each.reshape(-1, x.shape[-1]).to(dtype) for each in (x, gated[1])))
    else:
        shared = _SharedInput.of(x, dtype)
        settings, inputs = _Settings(scale, master, None, shared.gradient), (shared.link, shared.values, None)
    small = (None if each is None else each.to(dtype) for each in (base.bias, a, b))
    output = _Linear.apply(settings, base.weight, *inputs, *small)  # type: ignore[no-untyped-call]
    return cast(Tensor, output.view(*x.shape[:-1], base.out_features))


@dataclass
class _Sum:
    value: Tensor | None = None


class _SharedInput:
    """The tensor that linear layers are reading in turn, as the query's, key's and value's do.

    It is cast once, and each layer adds its gradient inside its matmul, where autograd would make a pass for each.
    The layers hang on `link`, an empty tensor whose backward pass comes after all of theirs and hands on the sum.
    """

    _latest: ClassVar["_SharedInput | None"] = None

    def __init__(self, x: Tensor, dtype: torch.dtype) -> None:
        self._source, self._state = weakref.ref(x, self._forget), self._state_of(x, dtype)
        self.values, self.gradient = x.detach().reshape(-1, x.shape[-1]).to(dtype), _Sum()
        self.link: Tensor = _Link.apply(x, self.gradient)  # type: ignore[no-untyped-call]

    @classmethod
    def of(cls, x: Tensor, dtype: torch.dtype) -> "_SharedInput":
        shared = cls._latest
        if shared is None or shared._source() is not x or shared._state != cls._state_of(x, dtype):
            shared = cls._latest = cls(x, dtype)
        return shared

    @staticmethod
    def _state_of(x: Tensor, dtype: torch.dtype) -> tuple[int, torch.dtype, bool]:
        return x._version, dtype, x.requires_grad and torch.is_grad_enabled()

    @classmethod
    def _forget(cls, _source: object) -> None:
        cls._latest = None


class _Link(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gradient: _Sum) -> Tensor:
        ctx.gradient, ctx.shape = gradient, x.shape
        ctx.set_materialize_grads(False)
        return x.new_empty(0)

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> Gradients:
        total, ctx.gradient.value = ctx.gradient.value, None
        return None if total is None else total.view(ctx.shape), None


@dataclass(frozen=True)
class _Settings:
    scale: float
    master: Tensor | None
    """A weight whose gradient is added to in place."""
    gating: Gating | None
    input_gradient: _Sum | None


def _add_matmul(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    if total is None:
        return torch.mm(left, right)
    return torch.addmm(total, left, right) if total.ndim == 1 else total.addmm_(left, right)


class _Linear(torch.autograd.Function):
    """LoRA's thin matmul comes first each way. The large one then reads its result while it has time to spare."""

    @staticmethod
    def forward(ctx: Any, settings: _Settings, weight: Tensor, *tensors: Any) -> Tensor:
        _link, x, up, output, a, b = tensors  # The output begins as the bias.
        inputs, inner = settings.gating.forward(x, up) if settings.gating else x, None
        if a is not None:
            inner = torch.mm(inputs, a.T).mul_(settings.scale)
            output = _add_matmul(output, inner, b.T)
        ctx.settings = settings
        needs_inputs = settings.gating or ctx.needs_input_grad[1] or ctx.needs_input_grad[6]
        ctx.save_for_backward(x if needs_inputs else None, up, weight, a, b, inner)
        # The weight is cast again for the backward pass, so that no second copy of the model is kept.
        return _add_matmul(output, inputs, weight.to(x.dtype).T)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> Gradients:
        (inputs, up, weight, a, b, inner), settings = ctx.saved_tensors, ctx.settings
        _, for_weight, for_link, for_gate, for_up, for_bias, for_a, for_b = ctx.needs_input_grad
        gradient, total = incoming[0].contiguous(), settings.input_gradient or _Sum()
        grad_inner = None if a is None else torch.mm(gradient, b).mul_(settings.scale)
        grad_gate = grad_up = grad_weight = None
        if for_link or for_gate or for_up:
            if grad_inner is not None:
                total.value = _add_matmul(total.value, grad_inner, a)
            total.value = _add_matmul(total.value, gradient, weight.to(gradient.dtype))
        if for_gate or for_up:
            inputs, grad_gate, grad_up = settings.gating.backward(total.value, inputs, up)
        elif settings.gating:
            inputs = settings.gating.forward(inputs, up)
        if for_weight and settings.master is not None:
            add_product(total_gradient(settings.master), gradient, inputs)
        elif for_weight:
            grad_weight = torch.mm(gradient.T, inputs)
        grad_a = torch.mm(grad_inner.T, inputs) if for_a and grad_inner is not None else None
        grad_b = torch.mm(inner.T, gradient).T if for_b else None  # Twice as fast as the other way round.
        return None, grad_weight, None, grad_gate, grad_up, gradient.sum(0) if for_bias else None, grad_a, grad_b
