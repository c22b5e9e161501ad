"""Rotary position embeddings that pair the two halves of each head."""

import sys
from collections.abc import Hashable, Iterator
from typing import Any, Self, cast

import torch
from torch import Tensor

from trainwright.backend.core.kernels.ops.matching import WIDTH, agree
from trainwright.backend.core.kernels.site import Arguments, Draw, Function, Gradients, Kernel, Site, has_32_bit_offsets

_NAME = "apply_rotary_pos_emb"


class RotarySite(Site):
    """It is a function of the model's source file, not a layer, and so is replaced for the whole process."""

    title = "rotary embeddings"
    liger_modules = ("rope",)

    @classmethod
    def find(cls, network: Any, accumulate: bool) -> Iterator[Self]:
        for source in dict.fromkeys(type(module).__module__ for module in network.modules()):
            names = vars(sys.modules[source])
            if _NAME in names and _pairs_halves(names[_NAME]):
                yield cls(names, _NAME, names[_NAME])

    def kernels(self) -> list[Kernel]:
        return [Kernel("liger", _liger, lambda query, *_: has_32_bit_offsets(query.numel())), Kernel("native", _native)]

    def signature(self, *arguments: Any, **keywords: Any) -> Hashable | None:
        if keywords or len(arguments) != 4:
            return None
        query, key, cos, _ = arguments
        if (query.ndim, key.ndim, cos.ndim) != (4, 4, 3) or query.shape[2:] != key.shape[2:]:
            return None
        if query.shape[2:] != cos.shape[1:] or cos.requires_grad:
            return None
        return query.shape[1], key.shape[1], query.shape[3], query.dtype, key.dtype, cos.dtype

    def trial(self, example: Arguments, draw: Draw) -> tuple[Self, Arguments]:
        """With the model's own angles: Liger reads only the first half of each, which most models repeat."""
        tokens = draw.tokens(example[0].shape[1] * example[0].shape[3])
        heads = [draw((1, tokens, each.shape[1], each.shape[3]), each.dtype).transpose(1, 2) for each in example[:2]]
        places = draw.indices(example[2].shape[1], tokens)
        return self, (*heads, *(each[:1, places].to(draw.dtype(each.dtype)) for each in example[2:]))


def _pairs_halves(own: Function) -> bool:
    x, angles = torch.randn(2, 3, 5, WIDTH, requires_grad=True), torch.randn(2, 2, 5, WIDTH)
    return agree(lambda: torch.cat(own(x, 2 * x, *angles)), lambda: torch.cat(_native(x, 2 * x, *angles)), [x])


def _liger(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    """Its other function overwrites its inputs, which a norm of each head may have kept."""
    from liger_kernel.ops.rope import LigerStridedRopeFunction

    # It takes one table for all rows, so a batch goes in as one long row.
    rows, _, tokens, size = query.shape
    heads = [each.transpose(1, 2).reshape(1, rows * tokens, -1, size) for each in (query, key)]
    tables = [each.expand(rows, -1, -1).reshape(-1, size) for each in (cos, sin)]
    rotated = LigerStridedRopeFunction.apply(*heads, *tables, size, 1)
    return tuple(each.view(rows, tokens, -1, size).transpose(1, 2) for each in rotated)


def _native(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    return tuple(cast(Tensor, _Rotation.apply(each, cos[:, None], sin[:, None])) for each in (query, key))  # type: ignore[no-untyped-call]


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
