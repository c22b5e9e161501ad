"""Running a model on the fixed input whose outputs are kept with a checkpoint. Live and reloaded models share this."""

import inspect
from typing import Any

import torch
from torch import Tensor

from trainwright.backend.checkpoints.outputs import ImageProbe, Probe
from trainwright.backend.core.modeling.processor import noise, process

_IMAGE_SIZE, _IMAGE_POSITIONS = (112, 84), 8


def logits_of(network: Any, rows: list[list[int]], device: torch.device) -> Tensor:
    """As (positions, outputs); a classifier has one position to a row."""
    ids = torch.tensor(rows, device=device)
    inputs: dict[str, Any] = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if network.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = ids.roll(1, 0)
    if getattr(network.config.get_text_config(), "use_cache", False):
        inputs["use_cache"] = False
    logits: Tensor = network(**inputs).logits
    return logits.flatten(0, -2).float()


def image_logits_of(network: Any, processor: Any, text: str, device: torch.device, dtype: torch.dtype) -> Tensor:
    """At the last positions of a text that follows a fixed image."""
    inputs = {
        name: value.to(device, dtype if value.is_floating_point() else None) if isinstance(value, Tensor) else value
        for name, value in process(processor, [text], [[noise(_IMAGE_SIZE, seed=0)]]).items()
    }
    if "logits_to_keep" in inspect.signature(network.forward).parameters:
        inputs["logits_to_keep"] = _IMAGE_POSITIONS
    logits: Tensor = network(**inputs, use_cache=False).logits
    return logits[0, -_IMAGE_POSITIONS:].float()


def kept_values(logits: Tensor, columns: Tensor) -> Tensor:
    """The last column stands for all the logits that are not kept."""
    return torch.cat([logits.gather(1, columns), logits.logsumexp(1, keepdim=True)], 1)


def difference(found: Tensor, expected: Tensor) -> float:
    # A number that JSON can carry, and that no bound admits.
    worst = (found - expected).abs().nan_to_num(1e9, 1e9).max()
    return float(worst / expected.abs().nan_to_num(0, 0).max().clamp(min=1))


def difference_from(probe: Probe | ImageProbe, logits: Tensor) -> float:
    return difference(kept_values(logits.cpu(), torch.tensor(probe.columns)), torch.tensor(probe.values))
