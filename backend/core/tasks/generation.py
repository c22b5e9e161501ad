"""Generating text from the model that is being trained."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import PreTrainedModel, StoppingCriteriaList

from trainwright.backend.core.batching.packed_attention import ROW_ATTENTION
from trainwright.backend.core.modeling.transformers_internals import attention_of
from trainwright.backend.core.strategies.base import Strategy


@contextmanager
def generating(network: PreTrainedModel) -> Iterator[None]:
    """The fast paths and the chosen kernel are for training's shapes, so the model's own code runs meanwhile."""
    unpadded = attention_of(network) == ROW_ATTENTION
    compiled = any(hasattr(module, "is_compiled") for module in network.modules())
    kernels = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    if unpadded:
        network.set_attn_implementation("eager")
    try:
        with sdpa_kernel(kernels), torch.compiler.set_stance("force_eager") if compiled else nullcontext():
            yield
    finally:
        if unpadded:
            network.set_attn_implementation(ROW_ATTENTION)


def greedy(
    network: Any, strategy: Strategy, inputs: dict[str, Any], most_tokens: int, beat: Callable[[], None]
) -> Tensor:
    """Every rank must call this together: a sharded model needs them all for each token."""

    def never_stop(ids: Tensor, *_: Any, **__: Any) -> Tensor:
        beat()
        return ids.new_zeros(len(ids), dtype=torch.bool)

    in_step = strategy.spec.compute.shards > 1
    settings = {
        "do_sample": False,
        "num_beams": 1,
        "max_length": None,
        "max_new_tokens": most_tokens,
        "use_cache": True,
        "stopping_criteria": StoppingCriteriaList([never_stop]),
    }
    return cast(Tensor, network.generate(**inputs, **settings, synced_gpus=in_step))
