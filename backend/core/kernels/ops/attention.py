"""Flash attention over packed rows: torch's variable-length kernel on CUDA; on a CPU, its kernel or our tiles."""

import copy
import functools
import inspect
from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import Any, Self, cast

import numpy as np
import torch
from torch import Tensor

from trainwright.backend.core.batching import packed_attention
from trainwright.backend.core.batching.collators import unpadded_inputs
from trainwright.backend.core.batching.packed_attention import RowLayout, Scores, ungrouped
from trainwright.backend.core.device import Group
from trainwright.backend.core.kernels.ops.cpu_attention import flash_rows
from trainwright.backend.core.kernels.ops.tiled_attention import QUERIES_IN_A_TILE, tiled_rows
from trainwright.backend.core.kernels.site import Arguments, Draw, Kernel, Site
from trainwright.backend.telemetry.limits import cpu_has_bf16

_LONGEST_TRIAL_ROW = 300
_TRIAL_WINDOW = 5
_MOST_THREADS_FOR_TILES = 2
"""A tile is too small to share among more, where torch's kernel gives each thread whole heads."""


class AttentionSite(Site):
    title = "attention"
    in_blocks = False

    @classmethod
    def find(cls, network: Any, accumulate: bool) -> Iterator[Self]:
        yield cls(vars(packed_attention), "attend", packed_attention.attend)

    def kernels(self) -> list[Kernel]:
        return [Kernel("native", _flash, _has_flash)]

    def signature(self, *arguments: Any, **keywords: Any) -> Hashable | None:
        query, key, value, _, scores = arguments
        if scores.eager or scores.dropout or key.shape != value.shape:
            return None
        return query.shape[1], *key.shape[1:], query.dtype, scores

    def trial(self, example: Arguments, draw: Draw) -> tuple[Self, Arguments]:
        """Against the plain formula, on rows that begin alike. A window is narrowed, so that they reach past it."""
        longest = min(draw.tokens(1), _LONGEST_TRIAL_ROW) + _TRIAL_WINDOW + QUERIES_IN_A_TILE * _takes_tiles(example[0])
        scores = example[4]
        rows = [np.arange(longest), np.array([0, 1, *range(3, longest // 2)]), np.array([9])]
        inputs, _ = unpadded_inputs([row.astype(np.int32) for row in rows], Group(draw.device, 0, 1), False, share=True)
        heads = [draw((inputs["input_ids"].numel(), *each.shape[1:]), each.dtype) for each in example[:3]]
        window = _TRIAL_WINDOW if scores.window and draw.device.type == "cuda" else None
        plain = copy.copy(self)
        plain.own = lambda *arguments: self.own(*arguments[:4], replace(arguments[4], eager=True))
        return plain, (*heads, inputs["row_layout"], replace(scores, window=window, scale=heads[0].shape[2] ** -0.5))


def _has_flash(query: Tensor, _key: Tensor, _value: Tensor, layout: RowLayout, scores: Scores) -> bool:
    # Despite its place, the switch is that of the CPU's kernel too.
    if not torch.backends.cuda.flash_sdp_enabled():
        return False
    if not query.is_cuda:
        return scores.window is None or max(layout.lengths) <= scores.window
    if torch.are_deterministic_algorithms_enabled():  # Its backward pass adds in no fixed order.
        return False
    fits = query.dtype != torch.float32 and query.shape[-1] % 8 == 0 and query.shape[-1] <= 256
    return fits and torch.cuda.get_device_capability(query.device) >= (8, 0)


def _flash(query: Tensor, key: Tensor, value: Tensor, layout: RowLayout, scores: Scores) -> Tensor:
    if _takes_tiles(query):
        return tiled_rows(query, key, value, layout, scores.scale)
    if not query.is_cuda:
        return flash_rows(query, key, value, layout.spans, scores.scale)
    from torch.nn.attention.varlen import varlen_attn

    query, key, value = layout.whole_rows(query, key, value)
    options: dict[str, Any] = {"scale": scores.scale, "window_size": ((scores.window or 0) - 1, 0)}
    if _takes_grouped_heads():
        options["enable_gqa"] = query.shape[1] > key.shape[1]
    else:
        key, value = ungrouped(query, key, value)
    longest = max(layout.lengths)
    output = varlen_attn(query, key, value, layout.bounds, layout.bounds, longest, longest, **options)
    return layout.computed(cast(Tensor, output))


def _takes_tiles(query: Tensor) -> bool:
    """With the other kernels switched off, torch's own flash kernel was asked for by name."""
    pays = query.dtype == torch.bfloat16 and cpu_has_bf16() and torch.get_num_threads() <= _MOST_THREADS_FOR_TILES
    return query.is_cpu and pays and torch.backends.cuda.math_sdp_enabled()


@functools.cache
def _takes_grouped_heads() -> bool:
    """From torch 2.12."""
    from torch.nn.attention.varlen import varlen_attn

    return "enable_gqa" in inspect.signature(varlen_attn).parameters
