"""Attention for padding-free packing, in which each row attends only to itself."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from trainwright.backend.config.schema import Attention

ROW_ATTENTION = "trainwright_rows"
TILED_MARK = "trainwright::tiled_attention"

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


@dataclass(frozen=True)
class Span:
    """Where a row lies among the tokens that are computed."""

    own: slice
    """The end of the row, from the first token that it does not take from another."""
    whole: Tensor | None
    """The place of each of its tokens, unless all are its own."""

    def read(self, tensor: Tensor) -> Tensor:
        return tensor[self.own] if self.whole is None else tensor.index_select(0, self.whole)

    @property
    def borrowed(self) -> int:
        return 0 if self.whole is None else len(self.whole) - (self.own.stop - self.own.start)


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
    tiling: Any = None
    """What an attention kernel has worked out from the rows, for the next layer."""

    def whole_rows(self, *tensors: Tensor) -> list[Tensor]:
        return [each if self.spread is None else each.index_select(0, self.spread) for each in tensors]

    def computed(self, tensor: Tensor) -> Tensor:
        return tensor if self.kept is None else tensor.index_select(0, self.kept)


@dataclass(frozen=True)
class Scores:
    """How attention scores are made."""

    scale: float
    window: int | None
    softcap: float | None
    dropout: float
    eager: bool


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
    scores = Scores(scale, sliding_window, softcap, dropout, row_layout.eager or softcap is not None)
    # As they lie in memory. Rotary embeddings can leave the query and key wider than the value.
    query, key, value = (each.to(value.dtype).squeeze(0).transpose(0, 1) for each in (query, key, value))
    return attend(query, key, value, row_layout, scores)[None], None


def attend(query: Tensor, key: Tensor, value: Tensor, layout: RowLayout, scores: Scores) -> Tensor:
    """A row at a time, with each tensor as (tokens, heads, head size). A kernel may stand in for this function."""
    dtype, on_cpu = value.dtype, query.device.type == "cpu"
    query, key, value = layout.whole_rows(query, key, value)
    # Not every kernel takes grouped heads, and one that does not would silently give way to math.
    if scores.eager or not on_cpu:
        key, value = ungrouped(query, key, value)
    wide = on_cpu and not scores.eager  # A CPU's 16-bit attention is several times slower than its fp32.
    rows = zip(*((each.float() if wide else each).split(layout.lengths) for each in (query, key, value)), strict=True)
    with torch.autocast("cpu", enabled=False) if wide else nullcontext():
        outputs = [_one_row(row, scores) for row in rows]
    return layout.computed((torch.cat(outputs) if len(outputs) > 1 else outputs[0]).to(dtype))


def ungrouped(query: Tensor, *tensors: Tensor) -> list[Tensor]:
    """With a copy of each head for every query head that shares it."""
    repeats = query.shape[1] // tensors[0].shape[1]
    return [each.repeat_interleave(repeats, dim=1) if repeats > 1 else each for each in tensors]


def _one_row(row: tuple[Tensor, ...], scores: Scores) -> Tensor:
    query, key, value = (tensor.transpose(0, 1)[None] for tensor in row)
    if scores.eager:
        output = _eager_attention(query, key, value, scores)
    else:
        mask = _causal_mask(query, scores.window) if scores.window and query.shape[2] > scores.window else None
        grouped = query.shape[1] > key.shape[1]
        output = scaled_dot_product_attention(
            query, key, value, mask, scores.dropout, is_causal=mask is None, scale=scores.scale, enable_gqa=grouped
        )
    return output.squeeze(0).transpose(0, 1)


def _causal_mask(query: Tensor, window: int | None) -> Tensor:
    length = query.shape[2]
    return torch.ones(length, length, dtype=torch.bool, device=query.device).tril().triu(1 - (window or length))


def _eager_attention(query: Tensor, key: Tensor, value: Tensor, scores: Scores) -> Tensor:
    logits = query @ key.transpose(2, 3) * scores.scale
    if scores.softcap is not None:
        logits = torch.tanh(logits / scores.softcap) * scores.softcap
    logits = logits.masked_fill(~_causal_mask(query, scores.window), -torch.inf)
    return nn.functional.dropout(logits.softmax(-1, dtype=torch.float32).to(value.dtype), scores.dropout) @ value


# Never compiled: its loop over rows would be compiled anew for each batch.
AttentionInterface.register(ROW_ATTENTION, torch.compiler.disable(row_attention))
