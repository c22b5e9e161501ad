"""Trying a kernel out on the run's own device, in its types and at its widths."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from trainwright.backend.core.device import seconds_taken
from trainwright.backend.core.kernels.dispatch import Case
from trainwright.backend.core.kernels.site import Draw, Function, Kernel

_LEAST_LIMIT = 2e-5
_MARGIN = 3
"""Times the error of the model's own code. FlashAttention's own tests allow its gradients as much."""
_PULL_SCALE = 1 / 16
"""A weight's gradient sums over thousands of tokens, and must stay within fp16."""
_CALLS_AT_ONCE, _TIMINGS = 3, 3


@dataclass(frozen=True)
class Bench:
    device: torch.device
    dtype: torch.dtype


class Trial:
    """One call with random values, forward and backward."""

    def __init__(self, case: Case, bench: Bench, tokens: int, exact: bool = False) -> None:
        self._case, self._bench, self._tokens = case, bench, tokens
        self._draw = Draw(bench.device, tokens, exact)
        self._site, self._arguments = case.site.trial(case.example, self._draw)
        self._dtype = self._draw.dtype(bench.dtype)
        self._pulls: list[Tensor] = []
        self.kernels = {each.provider: each for each in self._site.kernels() if each.supports(*self._arguments)}

    def flaw(self, kernel: Kernel) -> str | None:
        """Its output and each gradient must be about as near the fp32 answer as those of the model's own code are."""
        found = self._errors(kernel.run)
        for number, (error, limit) in enumerate(zip(found, self._limits, strict=True)):
            if not error <= limit:
                what = "its output" if number < len(self._pulls) else "a gradient"
                return f"{what} was off by {error:.1e}, where {limit:.1e} is allowed"
        return None

    def seconds(self, kernel: Kernel | None) -> float:
        """None is the model's own code."""

        def work() -> None:
            for _ in range(_CALLS_AT_ONCE):
                self._results(kernel.run if kernel else self._site.own)

        return min(seconds_taken(self._bench.device, work) for _ in range(_TIMINGS)) / _CALLS_AT_ONCE

    @cached_property
    def _expected(self) -> list[Tensor]:
        exact = Trial(self._case, self._bench, self._tokens, exact=True)
        return exact._results(exact._site.own)

    @cached_property
    def _limits(self) -> list[float]:
        rounding = max(torch.finfo(self._dtype).eps, _LEAST_LIMIT)
        if self._dtype == torch.float32:
            return [rounding] * len(self._expected)
        return [
            _MARGIN * error + rounding if math.isfinite(error) else rounding for error in self._errors(self._site.own)
        ]

    def _errors(self, function: Function) -> list[float]:
        return [_error(*pair) for pair in zip(self._results(function), self._expected, strict=True)]

    def _results(self, function: Function) -> list[Tensor]:
        for leaf in self._draw.leaves:
            leaf.grad = None
        with torch.autocast(self._bench.device.type, self._dtype, self._dtype != torch.float32, cache_enabled=False):
            outputs = function(*self._arguments)
        outputs = list(outputs) if isinstance(outputs, tuple) else [outputs]
        self._pulls = self._pulls or [self._pull(each) for each in outputs]
        torch.autograd.backward(outputs, [pull.to(each.dtype) for pull, each in zip(self._pulls, outputs, strict=True)])
        gradients = [torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in self._draw.leaves]
        return [each.detach() for each in (*outputs, *gradients)]

    def _pull(self, output: Tensor) -> Tensor:
        """The output's gradient. A loss is where the backward pass starts."""
        if not output.ndim:
            return torch.ones_like(output)
        return self._draw(output.shape, self._bench.dtype, _PULL_SCALE, trained=False).detach()


def _error(found: Tensor, expected: Tensor) -> float:
    """Of the worst row, against its own size and that of a typical row."""
    if found.shape != expected.shape:
        return torch.inf
    sizes, errors = (torch.atleast_1d(each).norm(dim=-1) for each in (expected, found - expected))
    return float((errors / (sizes + sizes.square().mean().sqrt() + 1e-30)).max())
