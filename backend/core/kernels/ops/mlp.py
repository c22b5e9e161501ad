"""A gated MLP. Its activation is fused into the last linear layer, where that is of a kind that we know."""

import importlib
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Self, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainwright.backend.core.kernels.ops.linear import FusingSite, Gating, base_of, is_fusable, linear
from trainwright.backend.core.kernels.ops.matching import WIDTH, first_exact
from trainwright.backend.core.kernels.site import (
    Arguments,
    Draw,
    Kernel,
    has_32_bit_offsets,
    kind_of,
    matmul_dtype,
    shell,
)
from trainwright.backend.core.modeling.packed_layers import bits_of

_PARTS = {"gate_proj", "up_proj", "gate_up_proj", "down_proj"}


@dataclass(frozen=True)
class _Activation:
    liger_name: str
    liger_function: str
    function: Callable[[Tensor], Tensor]
    derivative: Callable[[Tensor, Tensor], Tensor]
    """Of the output's gradient and the input."""

    def native(self) -> Gating:
        def backward(gradient: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            activated = self.function(gate)
            output, grad_up = activated * up, activated.mul_(gradient)
            return output, self.derivative(gradient.mul_(up), gate), grad_up

        return Gating(lambda gate, up: self.function(gate).mul_(up), backward)

    def of_liger(self, name: str) -> Any:
        return getattr(importlib.import_module(f"liger_kernel.ops.{self.liger_name}"), name)

    def liger(self) -> Gating:
        def call(direction: str, *tensors: Tensor) -> Any:
            return self.of_liger(f"{self.liger_name}_{direction}")(*tensors)

        def backward(gradient: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            gate, up, output = call("forward", gate.contiguous(), up.contiguous())
            grad_gate, grad_up = call("backward", gate, up, gradient.contiguous())
            return output, grad_gate, grad_up

        return Gating(lambda gate, up: call("forward", gate.contiguous(), up.contiguous())[2], backward)


_ACTIVATIONS = (
    _Activation("swiglu", "LigerSiLUMulFunction", functional.silu, torch.ops.aten.silu_backward),
    _Activation(
        "geglu",
        "LigerGELUMulFunction",
        partial(functional.gelu, approximate="tanh"),
        partial(torch.ops.aten.gelu_backward, approximate="tanh"),
    ),
)


class MlpSite(FusingSite):
    title = "gated MLPs"
    liger_modules = ("swiglu", "geglu")

    def __init__(self, layer: Any, accumulate: bool, activation: _Activation) -> None:
        super().__init__(layer, accumulate)
        self._activation, self._fuses = activation, is_fusable(layer.down_proj)

    @classmethod
    def find(cls, network: Any, accumulate: bool) -> Iterator[Self]:
        matched: dict[Hashable, _Activation | None] = {}
        for layer in filter(is_gated_mlp, network.modules()):
            if (kind := kind_of(layer)) not in matched:
                matched[kind] = _activation_of(layer)
            if activation := matched[kind]:
                yield cls(layer, accumulate, activation)

    def kernels(self) -> list[Kernel]:
        def supports(x: Tensor) -> bool:
            # An 8-bit layer rounds its input, which turns a difference in the last bit into more than fp32 allows.
            if bits_of(base_of(self.layer.down_proj)) == 8 and matmul_dtype(x) == torch.float32:
                return False
            return has_32_bit_offsets(x.numel() // x.shape[-1] * self.layer.down_proj.in_features)

        if not self._fuses:
            return [Kernel("liger", self._apart, supports)]
        return [
            Kernel("liger", partial(self._fused, self._activation.liger()), supports),
            Kernel("native", partial(self._fused, self._activation.native())),
        ]

    def _fused(self, gating: Gating, x: Tensor) -> Tensor:
        gate, up = _gate_and_up(self.layer, x)
        return linear(self.layer.down_proj, gate, self.accumulate, (gating, up))

    def _apart(self, x: Tensor) -> Tensor:
        gate, up = (each.to(matmul_dtype(each)) for each in _gate_and_up(self.layer, x))
        function = self._activation.of_liger(self._activation.liger_function)
        return cast(Tensor, self.layer.down_proj(function.apply(gate, up)))

    def trial(self, example: Arguments, draw: Draw) -> tuple[Self, Arguments]:
        """Layers that the kernel only calls are narrow on their far side, which spares most of the memory."""
        width, dtype = self.layer.down_proj.in_features, example[0].dtype
        small = shell(self.layer)
        for name in sorted(_PARTS & small._modules.keys()):
            if name == "down_proj" and self._fuses:
                small.down_proj = self._drawn_linear(draw, name)
                continue
            shape = (WIDTH, width) if name == "down_proj" else (width * (1 + (name == "gate_up_proj")), WIDTH)
            small.add_module(name, part := nn.Linear(shape[1], shape[0], bias=False, device="meta"))
            part.weight = cast(nn.Parameter, draw(shape, dtype, shape[1] ** -0.5))
        return self._with(small), (draw((1, draw.tokens(width), WIDTH), dtype),)


def is_gated_mlp(module: Any) -> bool:
    parts = _PARTS & module._modules.keys()
    others = [child for name, child in module.named_children() if name not in parts]
    # Another layer with weights, or a setting such as a clamp, could matter in ways that one trial does not show.
    settings = [name for name, value in vars(module).items() if isinstance(value, float) or ("limit" in name and value)]
    return (
        parts in ({"gate_proj", "up_proj", "down_proj"}, {"gate_up_proj", "down_proj"})
        and hasattr(module.down_proj, "in_features")
        and len(others) == 1
        and not [*others[0].parameters(), *module.parameters(recurse=False), *settings]
    )


def _gate_and_up(layer: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    if hasattr(layer, "gate_up_proj"):
        return cast(tuple[Tensor, Tensor], layer.gate_up_proj(x).chunk(2, -1))
    return layer.gate_proj(x), layer.up_proj(x)


def _activation_of(layer: nn.Module) -> _Activation | None:
    def formula(activation: _Activation, x: Tensor) -> Tensor:
        gate, up = _gate_and_up(small, x)
        return cast(Tensor, small.down_proj(activation.function(gate) * up))

    small = shell(layer)
    for name in sorted(_PARTS & layer._modules.keys()):
        small.add_module(name, nn.Linear(WIDTH, WIDTH * (1 + (name == "gate_up_proj"))))
    return first_exact(small, _ACTIVATIONS, formula)
