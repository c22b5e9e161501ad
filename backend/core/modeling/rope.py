"""LongRoPE, with each sequence's frequencies chosen by its own length.

The model takes its long factors for a whole batch once one position is past the original limit, so a short row's loss
would depend on its neighbours. Keeping rows in separate micro-batches would not do: the two sides of a pair share one.
Dynamic NTK scaling begins only past `max_position_embeddings`, which `data.max_length` may not exceed.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainwright.backend.core.device import Group


def keep_rope_apart(network: nn.Module, group: Group, longest: int) -> int | None:
    """The length that divides short sequences from long ones, if one of `longest` tokens is past it."""
    limits = []
    for owner in network.modules():
        for rotary in owner.children():
            for limit in _limits(rotary):
                if limit < longest:
                    # An evaluation makes a task for each file, on one network.
                    if limit not in (kept_apart := vars(rotary).setdefault("kept_apart_at", [])):
                        _RopeByRow(owner, rotary, limit, group)
                        kept_apart.append(limit)
                    limits.append(limit)
    return min(limits, default=None)


def rope_limit(network: nn.Module) -> int | None:
    """The length past which the model takes LongRoPE's long factors, if it has any."""
    return min((limit for module in network.modules() for limit in _limits(module)), default=None)


def _limits(rotary: Any) -> Iterator[int]:
    """A model may have one setting for each kind of layer."""
    if hasattr(rotary, "rope_type"):
        settings = getattr(getattr(rotary, "config", None), "rope_parameters", None) or {}
        kinds = [each for each in (settings, *settings.values()) if isinstance(each, dict)]
        yield from {each["original_max_position_embeddings"] for each in kinds if each.get("rope_type") == "longrope"}


class _RopeByRow:
    def __init__(self, owner: nn.Module, rotary: nn.Module, limit: int, group: Group) -> None:
        self._limit, self._group = limit, group
        self._is_long: Tensor | None = None
        owner.register_forward_pre_hook(self._see_lengths, with_kwargs=True)
        rotary.forward = partial(self._tables, rotary.forward)

    def _see_lengths(self, _owner: nn.Module, _arguments: Any, inputs: dict[str, Any]) -> None:
        mask, self._is_long = inputs.get("attention_mask"), None
        if layout := inputs.get("row_layout"):
            lengths = np.array(layout.lengths)
            self._is_long = self._group.upload(np.repeat(lengths > self._limit, lengths))[None, :, None]
        elif isinstance(mask, Tensor) and mask.ndim == 2:
            self._is_long = (mask.sum(1) > self._limit)[:, None, None]

    def _tables(
        self, own: Callable[..., tuple[Tensor, ...]], x: Tensor, position_ids: Tensor, *others: Any, **keywords: Any
    ) -> tuple[Tensor, ...]:
        """The model's own code makes both tables: once with no position past the limit, and once with one added."""
        if self._is_long is None:
            return own(x, position_ids, *others, **keywords)
        short = own(x, position_ids.clamp(max=self._limit - 1), *others, **keywords)
        long = own(x, nn.functional.pad(position_ids, (0, 1), value=self._limit), *others, **keywords)
        return tuple(torch.where(self._is_long, far[:, :-1], near) for near, far in zip(short, long, strict=True))
