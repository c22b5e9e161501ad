"""Embeddings whose gradient goes straight to the rows that were read. Autograd would make a whole matrix each pass."""

from collections.abc import Hashable, Iterator
from typing import Any, Self

import torch
from torch import Tensor, nn

from trainwright.backend.core.kernels.ops.gradients import total_gradient
from trainwright.backend.core.kernels.site import Arguments, Draw, Gradients, Kernel, LayerSite

_TRIAL_ROWS = 5


class EmbeddingSite(LayerSite):
    title = "embeddings"

    @classmethod
    def find(cls, network: Any, accumulate: bool) -> Iterator[Self]:
        for layer in network.modules() if accumulate else ():
            is_trained = type(layer) is nn.Embedding and layer.weight.requires_grad
            if is_trained and not (layer.max_norm or layer.scale_grad_by_freq or layer.sparse):
                yield cls(layer, accumulate)

    def kernels(self) -> list[Kernel]:
        return [Kernel("native", lambda ids: _Embedding.apply(ids, self.layer.weight, self.layer.padding_idx))]  # type: ignore[no-untyped-call]

    def signature(self, *arguments: Any, **keywords: Any) -> Hashable | None:
        return None if keywords or len(arguments) != 1 else arguments[0].dtype

    def trial(self, example: Arguments, draw: Draw) -> tuple[Self, Arguments]:
        small = self._drawn(draw, rows=_TRIAL_ROWS)
        small.padding_idx = None if small.padding_idx is None else 1
        return self._with(small), (draw.indices(_TRIAL_ROWS, draw.tokens(small.embedding_dim))[None],)


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, padding: int | None) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.weight, ctx.padding = weight, padding
        return nn.functional.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> Gradients:
        ids = ctx.saved_tensors[0].flatten()
        gradient = incoming[0].reshape(len(ids), -1)
        if ctx.padding is not None:
            gradient = gradient.masked_fill((ids == ctx.padding)[:, None], 0)
        total_gradient(ctx.weight).index_add_(0, ids, gradient)
        return None, None, None
