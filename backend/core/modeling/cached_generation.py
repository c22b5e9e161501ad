"""Comparing the pass that trains a model, which has no key-value cache, with the cached generation that serves it."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

_NEW_TOKENS = 4


def contiguous_head_input(network: Any) -> AbstractContextManager[object]:
    """Generation hands the head a slice of each row, for which a CPU would copy a frozen head's weight once a row."""
    if not isinstance(head := network.get_output_embeddings(), nn.Module):
        return nullcontext()
    return head.register_forward_pre_hook(
        lambda _, given: tuple(each.contiguous() if isinstance(each, Tensor) else each for each in given)
    )


def cached_differences(network: Any, prompts: Tensor) -> Tensor:
    """The relative error of the logits that follow the prompt, and of those that are decoded from the cache.

    The first is large if the model needs its cache, or looks ahead. Each is a median over the rows of `prompts`,
    since rounding can send one token to another expert. The model must be in evaluation mode.
    """
    with contiguous_head_input(network):
        made = network.generate(
            input_ids=prompts,
            attention_mask=torch.ones_like(prompts),
            do_sample=False,
            num_beams=1,
            num_return_sequences=1,
            max_length=None,
            min_new_tokens=_NEW_TOKENS,
            max_new_tokens=_NEW_TOKENS,
            use_cache=True,
            disable_compile=True,
            output_logits=True,
            return_dict_in_generate=True,
        )
    served, ids = torch.stack(made.logits, 1).float(), made.sequences
    logits = network(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits
    trained = logits[:, prompts.shape[1] - 1 : -1].float()
    # A model may rule tokens out with an infinite or huge logit, which would drown the others.
    counts = ~((served.abs() >= 1e4) & (trained.abs() >= 1e4))
    served, trained = served.where(counts, 0), trained.where(counts, 0)
    errors = (trained - served).norm(dim=-1) / served.norm(dim=-1).clamp(min=1e-12)
    return torch.stack([errors[:, 0].median(), errors[:, 1:].median()])
