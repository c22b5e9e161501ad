"""A CPU's flash attention over packed rows, as one autograd function.

The kernel takes one row at a time. Through autograd, row by row, every output would be kept twice.
"""

from typing import Any, cast

import torch
from torch import Tensor

from trainwright.backend.core.batching.packed_attention import Span

_FORWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default


def flash_rows(query: Tensor, key: Tensor, value: Tensor, spans: list[Span], scale: float) -> Tensor:
    """Causal, with each tensor as (tokens, heads, head size). In fp32, since 16 bits are several times slower."""
    return cast(Tensor, _FlashRows.apply(query, key, value, spans, scale))  # type: ignore[no-untyped-call]


def _for_kernel(groups: int, repeats: int, *rows: Tensor) -> list[Tensor]:
    """As (key heads, queries to each, tokens, head size). Threads then share out all the heads, not only the keys'."""
    return [row.float().unflatten(1, (groups, -1)).permute(1, 2, 0, 3).expand(-1, repeats, -1, -1) for row in rows]


class _FlashRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, spans: list[Span], scale: float) -> Tensor:
        heads = key.shape[1], query.shape[1] // key.shape[1]
        output, log_sums = query.new_empty(query.shape), []
        for span in spans:
            inputs = _for_kernel(*heads, *map(span.read, (query, key, value)))
            result, log_sum = _FORWARD(*inputs, 0.0, True, scale=scale)
            output[span.own].unflatten(1, heads).copy_(result.permute(2, 0, 1, 3)[span.borrowed :])
            log_sums.append(log_sum)
        ctx.save_for_backward(query, key, value, output, *log_sums)
        ctx.spans, ctx.scale, ctx.heads = spans, scale, heads
        return output

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, *log_sums = ctx.saved_tensors
        grad_query = query.new_empty(query.shape)
        grad_key, grad_value = (key.new_zeros(key.shape, dtype=torch.float32) for _ in range(2))
        for span, log_sum in zip(ctx.spans, log_sums, strict=True):
            gradient, *rest = map(span.read, (incoming[0], query, key, value, output))
            if span.borrowed:
                gradient[: span.borrowed] = 0  # Their outputs count in the row that owns them.
            of_query, *others = _BACKWARD(
                *_for_kernel(*ctx.heads, gradient, *rest), log_sum, 0.0, True, scale=ctx.scale
            )
            grad_query[span.own].unflatten(1, ctx.heads).copy_(of_query.permute(2, 0, 1, 3)[span.borrowed :])
            for total, part in zip((grad_key, grad_value), others, strict=True):
                summed = part.permute(2, 0, 1, 3).sum(2)
                total[span.own].add_(summed[span.borrowed :])
                if span.borrowed:
                    total.index_add_(0, span.whole[: span.borrowed], summed[: span.borrowed])
        return grad_query, grad_key.to(key.dtype), grad_value.to(value.dtype), None, None
