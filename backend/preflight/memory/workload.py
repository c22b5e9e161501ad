"""A run as the estimates see it: which of the model's weights a token meets, and which are trained."""

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

from trainwright.backend.config.schema import RunConfig
from trainwright.backend.store.model_description import Linear, ModelDescription
from trainwright.backend.store.records import Compute, DataSummary, Recipe

_USUAL_EXPERTS_PER_TOKEN = 8


@dataclass(frozen=True)
class Projection:
    """One matrix of each routed expert of a layer, such as their `down_proj`."""

    layer: str
    experts: int
    shape: tuple[int, int]
    """Either way round."""
    stacked: bool
    """Whether they are one tensor, and not a linear layer each."""
    adapted: bool

    @property
    def parameters(self) -> int:
        return self.experts * math.prod(self.shape)


@dataclass(frozen=True)
class Workload:
    config: RunConfig
    model: ModelDescription
    data: DataSummary
    recipe: Recipe

    @cached_property
    def body(self) -> list[Linear]:
        return [linear for linear in self.model.linears if not linear.is_head]

    @cached_property
    def language(self) -> list[Linear]:
        """The layers of the body that every token passes through."""
        return [linear for linear in self.body if linear.part not in ("tower", "expert")]

    @cached_property
    def adapted(self) -> set[str]:
        """The names of the layers and matrices that have an adapter."""
        if not (adapter := self.recipe.adapter):
            return set()
        return {linear.name for linear in self.model.linears_named(*adapter.targets)} | {*adapter.parameters}

    @cached_property
    def projections(self) -> list[Projection]:
        found = [
            Projection(each.name.rpartition("experts")[0], each.shape[0], (a, b), True, each.name in self.adapted)
            for each in self.model.matrices
            if each.part == "expert"
            for a, b in [each.shape[1:]]
        ]
        alike = defaultdict(list)
        for linear in (each for each in self.body if each.part == "expert"):
            alike[linear.name.rsplit(".", 2)[0], linear.name.rpartition(".")[2]].append(linear)
        return found + [
            Projection(layer, 1 + len(others), (first.inputs, first.outputs), False, first.name in self.adapted)
            for (layer, _), (first, *others) in alike.items()
        ]

    def experts_per_token(self, projection: Projection) -> int:
        known = self.model.routing and self.model.routing.experts_per_token
        return min(projection.experts, known or _USUAL_EXPERTS_PER_TOKEN)

    @cached_property
    def active_parameters(self) -> int:
        """Those of the body that one token is multiplied by."""
        routed = sum(self.experts_per_token(each) * math.prod(each.shape) for each in self.projections)
        return routed + sum(linear.inputs * linear.outputs for linear in self.language)

    @cached_property
    def frozen_parameters(self) -> int:
        if self.recipe.adapter:
            return self.model.parameters
        return sum(self.model.towers[name] for name in self.recipe.frozen)

    @cached_property
    def linear_parameters(self) -> int:
        """Those of the language model's linear layers, which are all that is quantized or fused."""
        return sum(linear.inputs * linear.outputs for linear in self.body if linear.part != "tower")

    @cached_property
    def body_parameters(self) -> int:
        stacks = sum(each.parameters for each in self.projections if each.stacked)
        return stacks + sum(linear.inputs * linear.outputs for linear in self.body)

    @property
    def has_kernels(self) -> bool:
        return self.config.compute.kernels != "none"

    @property
    def has_balancing_loss(self) -> bool:
        """It takes the model's own forward pass, so the logits are whole and the MLPs are not tiled."""
        return bool(self.model.routing and self.model.routing.balancing_loss)

    def has_fused_linears(self, compute: Compute) -> bool:
        in_the_way = compute.compile or compute.strategy == "zero3" or any(each.transposed for each in self.body)
        stock_dropout = self.recipe.stock_dropout and self.recipe.adapter and self.recipe.adapter.dropout
        return self.has_kernels and not (in_the_way or stock_dropout)

    def tokens_at_once(self, compute: Compute) -> int:
        rows = -(-self.config.train.batch_size // compute.ranks)
        return max(self.data.longest_row, min(compute.micro_batch_tokens, rows * self.data.longest_item))

    def mlp_tokens(self, compute: Compute, tokens: int) -> int:
        """How many of a micro-batch's an MLP takes at a time."""
        is_tiled = compute.tiled_mlp and not self.has_balancing_loss
        return min(tokens, compute.tile_tokens(self.model.hidden_size, tokens)) if is_tiled else tokens

    def stream_bytes(self, compute: Compute) -> int:
        """Of a value of the residual stream. Trained embeddings are fp32, and so is the stream that they begin."""
        return value_bytes(compute) if self.recipe.adapter and not self.recipe.adapter.embeddings else 4


def value_bytes(compute: Compute) -> int:
    return 4 if compute.precision == "fp32" else 2
