"""Turning the tensors of a model that was published quantized into plain ones, under the names of a plain model."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from trainwright.backend.core.modeling.quantization import dequantize_across_rows
from trainwright.backend.core.modeling.weights.deferred import Deferred, computed
from trainwright.backend.errors import TrainwrightError

Settings = Mapping[str, Any]
"""A `quantization_config`."""
_Tensors = Mapping[str, Deferred]
_Found = Iterator[tuple[str, list[str], Sequence[int], Callable[[], Tensor]]]
"""For each weight: its plain name, the stored tensors that it replaces, its shape, and its values in fp32."""

_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
_FP4_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)
_OF_ACTIVATIONS = ("activation_scale", "input_scale", "input_scale_ub", "qscale_act", ".k_scale", ".v_scale")
"""They serve only to quantize activations, which training and a plain model do not."""


def method_of(settings: Settings) -> str:
    """Early bitsandbytes configs name none."""
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return "bitsandbytes"
    return str(settings.get("quant_method") or "an unnamed method")


def block_of(settings: Settings) -> Sequence[int] | None:
    """The rows and columns that share one FP8 scale."""
    groups = (group.get("weights") or {} for group in (settings.get("config_groups") or {}).values())
    blocks = [settings.get("weight_block_size"), *(weights.get("block_structure") for weights in groups)]
    return next(filter(None, blocks), (128, 128) if method_of(settings) == "fp8" else None)


def dequantized(tensors: _Tensors, settings: Settings, dtype: torch.dtype) -> dict[str, Deferred]:
    method = method_of(settings)
    found = {"bitsandbytes": _bitsandbytes, "mxfp4": _mxfp4}.get(method, _fp8)(tensors, settings)
    plain = {name: tensor for name, tensor in tensors.items() if not name.endswith(_OF_ACTIVATIONS)}
    for name, parts, shape, compute in found:
        for part in parts:
            del plain[part]
        plain[name] = computed(torch.empty(tuple(shape), dtype=dtype, device="meta"), compute)
    return plain


def _fp8(tensors: _Tensors, settings: Settings) -> _Found:
    for name, weight in tensors.items():
        if weight.dtype not in (*_FP8, torch.int8):
            continue
        layer = name.rpartition(".")[0]
        names = (f"{name}_scale_inv", f"{name}_scale", f"{layer}.scale", f"{layer}.qscale_weight")
        if (scale := next((each for each in names if each in tensors), None)) is None:
            raise TrainwrightError(f"{name} is stored in 8 bits, but without a scale")
        # Some models store their experts in FP4, two values to a byte, with a scale for every 32.
        is_fp4 = weight.dtype == torch.int8
        shape = [*weight.shape[:-1], weight.shape[-1] * (1 + is_fp4)]
        grid, block = _grid(name, shape, tensors[scale].shape, (1, 32) if is_fp4 else block_of(settings))
        yield name, [scale], shape, functools.partial(_scaled, weight, tensors[scale], grid, block)


def _grid(
    name: str, shape: list[int], scales: Sequence[int], block: Sequence[int] | None
) -> tuple[list[int], Sequence[int]]:
    """The scales' shape, with a dimension for each of the weight's, and how many rows and columns each one serves."""
    grid = [1] * len(shape) if math.prod(scales) == 1 else [*scales, *[1] * (len(shape) - len(scales))]
    if len(grid) == len(shape) > 1 and all(count in (1, size) for count, size in zip(grid, shape[:-2], strict=False)):
        if all(count in (1, size) for count, size in zip(grid[-2:], shape[-2:], strict=True)):
            return grid, (1, 1)
        # The last block of a row or column may be cut short, so the grid alone does not tell a block's size.
        if block and grid[-2:] == [-(-size // step) for size, step in zip(shape[-2:], block, strict=True)]:
            return grid, block
    raise TrainwrightError(f"the scales of {name}, {list(scales)}, do not fit its shape, {shape}")


def _scaled(weight: Deferred, scales: Deferred, grid: list[int], block: Sequence[int]) -> Tensor:
    values = _unpacked(weight.read()) if weight.dtype == torch.int8 else weight.read().float()
    factors = _factors(scales.read()).reshape(grid)
    for axis, step in zip((-2, -1), block, strict=True):
        if step > 1:
            factors = factors.repeat_interleave(step, axis).narrow(axis, 0, values.shape[axis])
    return values.mul_(factors)


def _factors(scales: Tensor) -> Tensor:
    """A scale of one byte is a power of two."""
    return (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()


def _unpacked(packed: Tensor) -> Tensor:
    """The first of a byte's two FP4 values is in its low half."""
    table = torch.tensor(_FP4_VALUES)
    pairs = torch.stack([table.repeat(16), table.repeat_interleave(16)], 1)
    return torch.nn.functional.embedding(packed.view(torch.uint8).int(), pairs).flatten(-2)


def _mxfp4(tensors: _Tensors, _settings: Settings) -> _Found:
    def compute(blocks: Deferred, scales: Deferred) -> Tensor:
        return _unpacked(blocks.read()).mul_(_factors(scales.read()).unsqueeze(-1)).flatten(-2).mT.contiguous()

    for name in [name.removesuffix("_blocks") for name in tensors if name.endswith("_blocks")]:
        blocks, scales = tensors[f"{name}_blocks"], tensors.get(f"{name}_scales")
        if scales is None or blocks.dim() != 4 or blocks.shape[:-1] != scales.shape:
            raise TrainwrightError(f"{name}_blocks has no scales of its shape")
        experts, outputs, groups, width = blocks.shape
        shape = (experts, groups * width * 2, outputs)
        yield name, [f"{name}_blocks", f"{name}_scales"], shape, functools.partial(compute, blocks, scales)


def _bitsandbytes(tensors: _Tensors, _settings: Settings) -> _Found:
    from bitsandbytes import functional

    dequantize_across_rows()

    def state_of(name: str, parts: list[str]) -> Any:
        stored = {part.removeprefix(f"{name}."): tensors[part].read() for part in parts}
        state = functional.QuantState.from_dict(stored, torch.device("cpu"))
        state.dtype = torch.float32
        return state

    def from_4bit(name: str, parts: list[str]) -> Tensor:
        return functional.dequantize_4bit(tensors[name].read(), state_of(name, parts))

    def from_8bit(name: str, scales: str) -> Tensor:
        return tensors[name].read() * tensors[scales].read().unsqueeze(1) / 127

    for key in tensors:
        name, is_4bit, _ = key.partition(".quant_state.bitsandbytes__")
        if is_4bit:
            states = (f"{name}.{nested}{part}" for nested in ("", "nested_") for part in ("absmax", "quant_map"))
            parts = [key, *(each for each in states if each in tensors)]
            yield name, parts, state_of(name, parts).shape, functools.partial(from_4bit, name, parts)
        elif key.endswith(".SCB"):
            name = f"{key.removesuffix('.SCB')}.weight"
            parts = [each for each in (key, f"{name}_format") if each in tensors]
            yield name, parts, tensors[name].shape, functools.partial(from_8bit, name, key)
