"""The proof, on the model being trained, that its training pass computes what it will compute when it is served."""

import math
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel

from trainwright.backend.core.device import device_fault, is_out_of_memory
from trainwright.backend.core.modeling.cached_generation import cached_differences
from trainwright.backend.core.strategies.base import Strategy
from trainwright.backend.core.tasks.generation.batches import generating
from trainwright.backend.errors import TrainwrightError, in_brief
from trainwright.backend.store.events import Observation
from trainwright.backend.units import number

_TEXT = (
    "The ferry left the harbour at six, and by noon the coast had gone from sight. A cook brought soup to the deck, "
    "where two children were counting the gulls. Nobody spoke of the storm until the lights of the island came up."
)
_ROWS, _ROW_TOKENS = 3, 12


def observe_cached_generation(network: PreTrainedModel, strategy: Strategy, tokenizer: Any) -> Observation:
    """Every rank must call this together. It stops a run that would train another function than the one served."""
    group = strategy.group
    length = max(1, min(_ROW_TOKENS, strategy.spec.recipe.max_length - 4))
    ids = np.array(tokenizer.encode(_TEXT, add_special_tokens=False) or [0], dtype=np.int64)
    prompts = group.upload(np.resize(ids, (_ROWS, length)))
    if tokenizer.bos_token_id is not None:
        prompts[:, 0] = tokenizer.bos_token_id
    with generating(network), strategy.evaluating():
        try:
            errors = strategy.forward(lambda: cached_differences(network, prompts))
        except Exception as error:  # A model's own code can fail in any way.
            if is_out_of_memory(error) or device_fault(error, group.device):
                raise
            note = f"transformers could not generate with this model's cache ({in_brief(error)})"
            return Observation(asked="auto", ran="not tried", note=note)
    first, later = (error / group.size for error in group.sum(errors.double()))
    if math.isnan(first + later):
        return Observation(asked="auto", ran="not tried", note="the model's logits were not finite")
    bound = 2e-3 if strategy.dtype == torch.float32 and strategy.spec.config.model.quantize != "8bit" else 0.25
    # Code that comes with a model often predates the library's cache, and then generation is the one at fault.
    if first > bound and not network.is_remote_code():
        raise TrainwrightError(
            f"This model's training pass does not compute what it computes in generation: after the same prompt, the "
            f"logits differ by {number(first)} of their size. It would be trained as one model and served as "
            "another, so the run was stopped before its first step. Upgrade transformers, or choose another model."
        )
    if max(first, later) > bound:
        note = (
            f"The logits that transformers decodes from its cache differ from those of the training pass by "
            f"{number(max(first, later))} of their size. Check the answers of the trained model."
        )
        return Observation(asked="auto", ran="differs", note=note)
    note = f"the logits of the training pass are within {number(max(first, later))} of those generated with the cache"
    return Observation(asked="auto", ran="equal", note=note)
