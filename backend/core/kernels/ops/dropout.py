"""Dropout whose mask follows from a seed, so that the backward pass draws it again and nothing is kept."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True)
class Dropout:
    """One call's dropout. It leaves the scaling to its caller, who can do that inside a matmul."""

    probability: float
    seed: int

    @classmethod
    def of(cls, module: nn.Module) -> Self | None:
        """The seed comes from the CPU's generator, which a recomputed block and a resume restore. No GPU is awaited."""
        if not isinstance(module, nn.Dropout) or not module.training:
            return None
        seed = module.seed if isinstance(module, SeededDropout) else int(torch.randint(2**63 - 1, (), device="cpu"))
        return cls(module.p, seed)

    @property
    def scale(self) -> float:
        return 1 / (1 - self.probability)

    def mask(self, like: Tensor) -> Tensor:
        """Integers: 1 for each value that stays, and 0 for the others."""
        if like.device.type == "cpu":
            return self._on_cpu(like.numel()).view(like.shape).to(_INTEGERS[like.itemsize])
        generator = torch.Generator(like.device).manual_seed(self.seed)
        return like.new_empty(like.shape, dtype=torch.uint8).bernoulli_(1 - self.probability, generator=generator)

    def _on_cpu(self, count: int) -> Tensor:
        """Twenty times as fast as `bernoulli_`. One random byte a value gives the probability in whole 256ths.

        The rest comes from hits at random places. With a Poisson number of them, each place is hit independently.
        """
        bits, whole = np.random.SFC64(self.seed), int(256 * self.probability)
        stays = bits.random_raw(-(-count // 8)).view(np.uint8)[:count] >= whole
        generator, hits_each = np.random.Generator(bits), math.log((1 - whole / 256) / (1 - self.probability))
        stays[generator.integers(count, size=generator.poisson(count * hits_each))] = False
        return torch.from_numpy(stays.view(np.uint8))


def masked(values: Tensor, mask: Tensor | None, in_place: bool = False) -> Tensor:
    """Their bits are multiplied as integers, which a CPU need not widen as it does 16-bit floats."""
    if mask is None:
        return values
    bits = values.view(_INTEGERS[values.itemsize])
    return (bits.mul_(mask) if in_place else bits * mask).view(values.dtype)


class SeededDropout(nn.Dropout):
    """In a proof, it gives peft's code the same mask as the kernel."""

    seed = 0

    def forward(self, input: Tensor) -> Tensor:
        return input * Dropout(self.p, self.seed).mask(input) / (1 - self.p) if self.training else input
