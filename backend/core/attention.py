"""Attention over rows laid end to end without padding, each row attending only to itself."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from trainwright.backend.config.schema import Attention
from trainwright.backend.core.cpu_attention import Span, flash_rows
from trainwright.backend.core.device import has_varlen_attention, varlen_attention

ROW_ATTENTION = "trainwright_rows"

_BACKENDS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "math": SDPBackend.MATH,
}
# What some architectures add to their attention scores, and this function does not.
_UNSUPPORTED = ("s_aux", "position_bias", "alibi")


def only_kernel(choice: Attention) -> AbstractContextManager[None]:
    """Held for the whole run, so that it covers the backward pass and recomputation too."""
    return sdpa_kernel(_BACKENDS[choice]) if choice in _BACKENDS else nullcontext()


@dataclass
class RowLayout:
    """Passed through the model to each attention layer, which recomputation repeats with the same arguments."""

    lengths: list[int]
    bounds: Tensor
    eager: bool
    spans: list[Span]
    """Of each row that has a token of its own."""
    spread: Tensor | None = None
    """Where rows share tokens: for each token of the whole rows, its place among those that are computed."""
    kept: Tensor | None = None
    """For each token that is computed, its place in the whole rows."""
    windows_met: set[int | None] = field(default_factory=set)


def row_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    row_layout: RowLayout,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes (1, heads, tokens, head size) and returns (1, tokens, heads, head size), as transformers expects."""
    if attention_mask is not None or any(others.get(name) is not None for name in _UNSUPPORTED):
        raise NotImplementedError("its attention takes a mask or bias of its own")
    row_layout.windows_met.add(sliding_window)
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    # Rotary embeddings can leave the query and key wider than the value.
    query, key = query.to(value.dtype), key.to(value.dtype)
    dtype, eager = value.dtype, row_layout.eager or softcap is not None
    # As (tokens, heads, head size), which is how they lie in memory.
    query, key, value = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    plain = not eager and not dropout and key.shape == value.shape
    within_window = sliding_window is None or max(row_layout.lengths) <= sliding_window
    # Despite its place, the switch is that of the CPU's kernel too.
    if plain and within_window and query.device.type == "cpu" and torch.backends.cuda.flash_sdp_enabled():
        return flash_rows(query, key, value, row_layout.spans, scale)[None], None
    if row_layout.spread is not None:
        query, key, value = (tensor.index_select(0, row_layout.spread) for tensor in (query, key, value))
    repeats = query.shape[1] // key.shape[1]
    # Not every kernel takes grouped heads, and one that does not would silently give way to math.
    if repeats > 1 and (eager or query.device.type != "cpu"):
        key, value = key.repeat_interleave(repeats, dim=1), value.repeat_interleave(repeats, dim=1)
    if plain and has_varlen_attention(query):
        output = varlen_attention(query, key, value, row_layout.bounds, max(row_layout.lengths), scale, sliding_window)
    else:
        # A CPU's 16-bit attention is several times slower than its fp32.
        wide = query.device.type == "cpu" and not eager
        rows = zip(
            *((each.float() if wide else each).split(row_layout.lengths) for each in (query, key, value)), strict=True
        )
        with torch.autocast("cpu", enabled=False) if wide else nullcontext():
            outputs = [_one_row(row, eager, dropout, scale, sliding_window, softcap) for row in rows]
        output = (torch.cat(outputs) if len(outputs) > 1 else outputs[0]).to(dtype)
    return (output if row_layout.kept is None else output.index_select(0, row_layout.kept))[None], None


def _one_row(
    row: tuple[Tensor, ...], eager: bool, dropout: float, scale: float, window: int | None, softcap: float | None
) -> Tensor:
    query, key, value = (tensor.transpose(0, 1)[None] for tensor in row)
    mask = _causal_mask(query, window) if eager or (window is not None and query.shape[2] > window) else None
    if mask is not None and eager:
        output = _eager_attention(query, key, value, mask, dropout, scale, softcap)
    else:
        grouped = query.shape[1] > key.shape[1]
        output = scaled_dot_product_attention(
            query, key, value, mask, dropout, is_causal=mask is None, scale=scale, enable_gqa=grouped
        )
    return output.squeeze(0).transpose(0, 1)


def _causal_mask(query: Tensor, window: int | None) -> Tensor:
    length = query.shape[2]
    return torch.ones(length, length, dtype=torch.bool, device=query.device).tril().triu(1 - (window or length))


def _eager_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, dropout: float, scale: float, softcap: float | None
) -> Tensor:
    scores = query @ key.transpose(2, 3) * scale
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    weights = scores.masked_fill(~mask, -torch.inf).softmax(-1, dtype=torch.float32).to(value.dtype)
    return nn.functional.dropout(weights, dropout) @ value


# Never compiled: its loop over rows would be compiled anew for each batch.
AttentionInterface.register(ROW_ATTENTION, torch.compiler.disable(row_attention))
