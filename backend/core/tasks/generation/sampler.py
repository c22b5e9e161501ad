"""Drawing tokens so that a sample depends on its own seed alone, and not on its batch, its rank or its device."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from trainwright.backend.config.schema import SamplingSettings
from trainwright.backend.core.device import Group

Seed = tuple[int, ...]


class Sampler:
    """For one call of `generate`."""

    def __init__(self, settings: SamplingSettings, group: Group, vocabulary: int | None, is_watched: bool) -> None:
        """With a `vocabulary`, no id from there on is drawn."""
        self.settings, self._group, self._vocabulary = settings, group, vocabulary
        self.log_probabilities: dict[int, list[float]] = {}
        """By the prompt's number, for those that this rank has drawn. They are before top-p and top-k."""
        self.unasked: set[str] = set()
        """The processors that changed the logits before it got them."""
        self.watched = torch.zeros(4, dtype=torch.float64, device=group.device) if is_watched else None
        """Over its draws: their count, their negative log-probability, and that sum's expected mean and variance."""

    def chooser(self, numbers: Sequence[int], seeds: Sequence[Seed]) -> Callable[[Tensor, list[int]], Tensor]:
        """A `Decoder`'s `choose`, for a batch with these seeds. It has no `numbers` if it only keeps a rank in step."""
        # Unlike numpy's newer generators, RandomState promises the same stream in every release.
        streams = [np.random.RandomState(seed) for seed in seeds]
        kept: list[list[float]] = [[] for _ in seeds]
        self.log_probabilities |= zip(numbers, kept, strict=False)

        def choose(logits: Tensor, rows: list[int]) -> Tensor:
            logs = torch.log_softmax(logits / self.settings.temperature, -1)
            weights = self._allowed(logs[:, : self._vocabulary].exp())
            side = math.isqrt(weights.shape[1] - 1) + 1
            noise = np.stack([streams[row].standard_exponential((2, side)) for row in rows], 1, dtype=np.float32)
            tokens = draw(weights, self._group.upload(noise))
            drawn = logs.gather(1, tokens[:, None])[:, 0]
            if self.watched is not None and numbers:
                self.watched += _surprise(drawn, weights, logs[:, : self._vocabulary])
            for row, value in zip(rows, drawn.tolist(), strict=True):
                kept[row].append(value)
            return tokens

        return choose

    def _allowed(self, weights: Tensor) -> Tensor:
        """Top-k comes before top-p, as in transformers."""
        if (count := self.settings.top_k) and count < weights.shape[1]:
            weights = weights * (weights >= weights.topk(count).values[:, -1:])
        if self.settings.top_p < 1:
            ordered = weights.sort(descending=True).values
            # On the host, since a GPU has no cumulative sum that `compute.deterministic` allows.
            totals = (ordered.cpu() if torch.are_deterministic_algorithms_enabled() else ordered).cumsum(-1)
            last = (totals[:, :-1] < self.settings.top_p * totals[:, -1:]).sum(-1, keepdim=True)
            weights = weights * (weights >= ordered.gather(1, last.to(ordered.device)))
        return weights


def draw(weights: Tensor, noise: Tensor) -> Tensor:
    """A column of each row, in proportion to its weight. `noise` is exponential, of shape (2, rows, √columns).

    It is the Gumbel-max trick twice: for a block of columns, then for a column in it. That takes 2√V random numbers in
    place of V. A single one with a cumulative sum would let rounding move every border, and change a token in fifty.
    """
    rows, side = len(weights), noise.shape[-1]
    blocks = torch.nn.functional.pad(weights, (0, side * side - weights.shape[1])).view(rows, side, side)
    noise = noise.clamp(min=1e-30)
    block = (blocks.sum(-1) / noise[0]).argmax(-1)
    inside = blocks.gather(1, block[:, None, None].expand(rows, 1, side))[:, 0]
    # Weights that are not finite could pick the padding. The comparison with the trainer then shows them.
    return (block * side + (inside / noise[1]).argmax(-1)).clamp(max=weights.shape[1] - 1)


def _surprise(drawn: Tensor, weights: Tensor, logs: Tensor) -> Tensor:
    shares, surprises = weights / weights.sum(-1, keepdim=True), -logs.clamp(min=-200)
    mean = (shares * surprises).sum(-1)
    variance = (shares * (surprises - mean[:, None]) ** 2).sum(-1)
    return torch.stack([torch.ones_like(mean), -drawn, mean, variance]).sum(1)
