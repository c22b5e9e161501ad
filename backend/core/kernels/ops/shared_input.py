"""One cast and one gradient for a tensor that several linear layers read."""

import weakref
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from trainwright.backend.core.kernels.site import Gradients


@dataclass
class Sum:
    value: Tensor | None = None


class SharedInput:
    """The tensor that linear layers are reading in turn, as the query's, key's and value's do.

    It is cast once, and each layer adds its gradient inside its matmul, where autograd would make a pass for each.
    The layers hang on `link`, an empty tensor whose backward pass comes after all of theirs and hands on the sum.
    """

    _latest: ClassVar["SharedInput | None"] = None

    def __init__(self, x: Tensor, dtype: torch.dtype) -> None:
        self._source, self._state = weakref.ref(x, self._forget), self._state_of(x, dtype)
        self.values, self.gradient = x.detach().reshape(-1, x.shape[-1]).to(dtype), Sum()
        self.link: Tensor = _Link.apply(x, self.gradient)  # type: ignore[no-untyped-call]

    @classmethod
    def of(cls, x: Tensor, dtype: torch.dtype) -> "SharedInput":
        shared = cls._latest
        if shared is None or shared._source() is not x or shared._state != cls._state_of(x, dtype):
            shared = cls._latest = cls(x, dtype)
        return shared

    @staticmethod
    def _state_of(x: Tensor, dtype: torch.dtype) -> tuple[int, torch.dtype, bool]:
        return x._version, dtype, x.requires_grad and torch.is_grad_enabled()

    @classmethod
    def _forget(cls, _source: object) -> None:
        cls._latest = None


class _Link(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gradient: Sum) -> Tensor:
        ctx.gradient, ctx.shape = gradient, x.shape
        ctx.set_materialize_grads(False)
        return x.new_empty(0)

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> Gradients:
        total, ctx.gradient.value = ctx.gradient.value, None
        return None if total is None else total.view(ctx.shape), None
