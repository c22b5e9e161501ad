"""Reading and filling bitsandbytes' linear layers. It is imported only where a model has one."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_BITS = {"Linear4bit": 4, "Linear8bitLt": 8}


def bits_of(layer: Any) -> int | None:
    kind = type(layer)
    return _BITS.get(kind.__name__) if kind.__module__.startswith("bitsandbytes.") else None


def dequantized(layer: Any, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """The scales are read from the layer, since a weight that FSDP has gathered has none."""
    if bits_of(layer) == 8:
        scales = weight.SCB if layer.state.SCB is None else layer.state.SCB  # type: ignore[attr-defined]
        return weight.data.to(dtype).mul_(scales[:, None] / 127)
    from bitsandbytes.functional import dequantize_4bit

    return dequantize_4bit(weight.data, _scales_4bit(layer)).to(dtype)


def refill(layer: Any, random_bytes: Callable[[int], Tensor], dtype: torch.dtype) -> None:
    """Give a copy of a layer that has run other values under the same scales, and a type to compute in."""
    from bitsandbytes.nn.modules import Int8Params, Params4bit

    count = layer.out_features * layer.in_features
    if bits_of(layer) == 8:
        layer.state = copy.copy(layer.state)
        layer.state.CB = random_bytes(count).view(torch.int8).view(layer.out_features, -1)
        layer.weight = Int8Params(layer.state.CB, requires_grad=False)
        return
    scales = layer.quant_state = copy.copy(_scales_4bit(layer))
    scales.dtype, layer.compute_dtype, layer.compute_type_is_set = dtype, dtype, True
    packed = random_bytes(-(-count // 2)).view(-1, 1)
    layer.weight = Params4bit(packed, requires_grad=False, quant_state=scales, bnb_quantized=True)


def _scales_4bit(layer: Any) -> Any:
    return layer.quant_state or layer.weight.quant_state
