"""Finding out which formula a layer computes. No list of architectures says so.

A small copy of it, in fp32 on the CPU, must give the formula's outputs and gradients. In 16 bits, rounding would hide
the difference between two formulas, such as GELU and its approximation.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn

Variant = TypeVar("Variant")

WIDTH = 16


def first_exact(
    small: nn.Module, variants: Iterable[Variant], formula: Callable[[Variant, Tensor], Tensor]
) -> Variant | None:
    # Tiny inputs show an epsilon, and large ones a clamp.
    x = (torch.randn(2, 3, WIDTH) * torch.tensor([[1e-3], [1.0], [20.0]])).requires_grad_()
    sources = [x, *(nn.init.normal_(each, std=0.5) for each in small.parameters())]
    return next(
        (each for each in variants if agree(partial(small.forward, x), partial(formula, each, x), sources)), None
    )


def agree(own: Callable[[], Tensor], formula: Callable[[], Tensor], sources: list[Tensor]) -> bool:
    def results(output: Tensor) -> list[Tensor]:
        pull = torch.linspace(-1, 2, output.numel()).view_as(output)
        return [output.detach(), *torch.autograd.grad(output, sources, pull)]

    try:
        pairs = list(zip(results(own()), results(formula()), strict=True))
        return all(((a - b).norm(dim=-1) <= 1e-4 * a.norm(dim=-1) + 1e-9).all() for a, b in pairs)
    except (TypeError, ValueError, AttributeError, RuntimeError, IndexError):
        return False
