"""A position-wise function in tiles along the sequence, of which the backward pass holds one at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils.checkpoint import get_device_states, set_device_states

from trainwright.backend.core.kernels.site import Gradients
from trainwright.backend.core.monitor.observation import TILE_MARK

PositionWise = Callable[[Tensor], Tensor]


def as_one_row(states: Tensor) -> Tensor:
    return states.reshape(*[1] * (states.ndim - 2), -1, states.shape[-1])


def in_tiles(
    function: PositionWise, parameters: Sequence[Tensor], states: Tensor, tile: int, again: PositionWise | None = None
) -> Tensor:
    """`function` keeps the shape of its input, and `parameters` are those of it that are trained.

    Their gradients leave through autograd, once for all tiles, as DDP and FSDP expect. `again` stands in for
    `function` in the backward pass, which reads none of its output's values.
    """
    row = as_one_row(states)
    if not torch.is_grad_enabled() or not (states.requires_grad or parameters):
        return _joined(function, row, tile).view(states.shape)
    kept = _Kept.apply(row, *parameters)  # type: ignore[no-untyped-call]
    work = _Work(function, again or function, parameters, tile, states.requires_grad)
    return cast(Tensor, _Tiled.apply(work, kept, *parameters).view(states.shape))  # type: ignore[no-untyped-call]


def at_positions(function: PositionWise, states: Tensor, positions: Tensor, elsewhere: float = 0.0) -> Tensor:
    """`positions` are distinct, and counted along the flattened batch."""
    row = as_one_row(states)
    found = function(row.index_select(-2, positions))
    return cast(Tensor, _Spread.apply(found, positions, row.shape, elsewhere).view(states.shape))  # type: ignore[no-untyped-call]


def _joined(function: PositionWise, row: Tensor, tile: int) -> Tensor:
    output = None
    for number, piece in enumerate(row.split(tile, -2)):
        result = function(piece)
        output = result.new_empty(row.shape) if output is None else output
        output.narrow(-2, number * tile, piece.shape[-2]).copy_(result)
    assert output is not None
    return output


@dataclass(frozen=True)
class _Work:
    function: PositionWise
    again: PositionWise
    parameters: Sequence[Tensor]
    tile: int
    input_needs_gradient: bool


class _Kept(torch.autograd.Function):
    """Saves the input before any tile runs, where `_Tiled` could only do so after the last.

    A checkpointed block is recomputed up to the last tensor that it saves, so its MLP then runs twice and not thrice.
    """

    @staticmethod
    def forward(ctx: Any, row: Tensor, *_parameters: Tensor) -> Tensor:
        ctx.save_for_backward(row)
        ctx.set_materialize_grads(False)
        return row.detach()

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> Gradients:
        return incoming[0], *[None] * (len(ctx.needs_input_grad) - 1)


class _Tiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, work: _Work, row: Tensor, *_parameters: Tensor) -> Tensor:
        ctx.work, ctx.keeper, ctx.conditions = work, row.grad_fn, _Conditions(row)
        return _joined(work.function, row, work.tile)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> Gradients:
        work, row = ctx.work, ctx.keeper.saved_tensors[0].detach()
        grad_row = torch.empty_like(row) if work.input_needs_gradient else None
        totals: list[Tensor | None] = [None] * len(work.parameters)
        with ctx.conditions.drawing_the_same():
            for start in range(0, row.shape[-2], work.tile):
                piece = row[..., start : start + work.tile, :].requires_grad_(work.input_needs_gradient)
                with torch.profiler.record_function(TILE_MARK), torch.enable_grad(), ctx.conditions.autocast():
                    output = work.again(piece)
                inputs = [*work.parameters, *[piece] * work.input_needs_gradient]
                # An idle expert has no gradient, nor has a weight to whose total a kernel has added it.
                pull = incoming[0][..., start : start + work.tile, :]
                found = torch.autograd.grad(output, inputs, pull, allow_unused=True)
                totals = [_added(total, part) for total, part in zip(totals, found, strict=False)]
                if grad_row is not None:
                    grad_row[..., start : start + work.tile, :] = found[-1]
                del output, found
        return None, grad_row, *totals


def _added(total: Tensor | None, part: Tensor | None) -> Tensor | None:
    """In fp32, since FSDP's gathered weights have gradients of 16 bits."""
    if part is None:
        return total
    return part.to(torch.float32, copy=True) if total is None else total.add_(part)


class _Conditions:
    """Those of a forward pass, for running it again."""

    def __init__(self, tensor: Tensor) -> None:
        self._kind = kind = tensor.device.type
        self._autocast = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        self._host_state, (self._devices, self._states) = torch.get_rng_state(), get_device_states(tensor)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self._kind, *self._autocast, cache_enabled=False)

    @contextmanager
    def drawing_the_same(self) -> Iterator[None]:
        with torch.random.fork_rng(self._devices):
            torch.set_rng_state(self._host_state)
            set_device_states(self._devices, self._states, device_type=self._kind)
            yield


class _Spread(torch.autograd.Function):
    """`index_copy` would save the positions, and so draw the tiles before it into a block's recomputation."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, positions: Tensor, shape: torch.Size, elsewhere: float) -> Tensor:
        ctx.positions = positions
        return values.new_full(shape, elsewhere).index_copy_(-2, positions, values)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> Gradients:
        return incoming[0].index_select(-2, ctx.positions), None, None, None
