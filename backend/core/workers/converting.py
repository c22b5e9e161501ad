"""Writing a model's weights in another form: in another type, or with its adapter merged in."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import nn

from trainwright.backend.checkpoints.outputs import BOUNDS, Conversion, Finding, Job, Recorded
from trainwright.backend.checkpoints.verify.model_files import (
    CONFIG_FILE,
    GENERATION_FILE,
    INDEX_FILE,
    Settings,
    read_settings,
)
from trainwright.backend.core.device import DTYPES
from trainwright.backend.core.modeling.probing import difference, difference_from, logits_of
from trainwright.backend.core.modeling.stock import add_adapter, load_base
from trainwright.backend.core.modeling.transformers_internals import dequantized
from trainwright.backend.units import number

_SHARD_SIZE = "2GB"


def cast_files(source: Path, conversion: Conversion) -> Finding:
    """A shard at a time, so that a model of any size can be converted."""
    dtype, total = DTYPES[conversion.dtype], 0
    for file in sorted(source.glob("*.safetensors")):
        tensors = {name: each.to(dtype) if each.is_floating_point() else each for name, each in load_file(file).items()}
        save_file(tensors, conversion.to / file.name, metadata={"format": "pt"})
        total += sum(tensor.nbytes for tensor in tensors.values())
    changes: dict[str, Settings] = {
        CONFIG_FILE: {"dtype": str(dtype).removeprefix("torch.")},
        INDEX_FILE: {"metadata": {"total_size": total}},
    }
    for name, values in changes.items():
        if (settings := read_settings(source / name)) is not None:
            (conversion.to / name).write_text(json.dumps(settings | values, indent=2) + "\n")
    return Finding()


def merge(job: Job, conversion: Conversion, recorded: Recorded, device: torch.device) -> Finding:
    """Always in fp32, where a fault cannot hide behind rounding. Only the result is rounded, and once."""
    assert job.base and recorded.probe
    trained_in, wanted = DTYPES[recorded.precision], DTYPES[conversion.dtype]
    network = load_base(job.base, recorded, device, trained_in, job.trust_code)
    if recorded.quantize != "none":
        # The adapter was trained to suit the rounded weights, so it goes into those and not into the originals.
        network = dequantized(network, trained_in)
    _cast_parameters(network, torch.float32)
    model, rows, found = add_adapter(network, job.model), recorded.probe.rows, Finding()
    if not recorded.loading.labels:
        with model.disable_adapter():
            found.base_difference = difference_from(recorded.probe, logits_of(network, rows, device))
    adapted = logits_of(network, rows, device)
    found.tied = _untie_if_adapted(network)
    merged = model.merge_and_unload(safe_merge=True)
    found.merge_difference = difference(logits_of(merged, rows, device), adapted)
    if found.merge_difference > BOUNDS["fp32"]:
        found.faults.append(
            f"Merged, this is not the model that was trained: its outputs differ from those of base plus adapter by "
            f"{number(found.merge_difference)} of the largest logit. Export the adapter without merging it."
        )
        return found
    _cast_parameters(merged, wanted)
    merged.config.dtype = wanted
    for stale in conversion.to.glob("model*.safetensors*"):  # From a try that made way for a run.
        stale.unlink()
    merged.save_pretrained(conversion.to, max_shard_size=_SHARD_SIZE)
    if (job.model / GENERATION_FILE).exists():
        (conversion.to / GENERATION_FILE).write_bytes((job.model / GENERATION_FILE).read_bytes())
    return found


def _cast_parameters(network: nn.Module, dtype: torch.dtype) -> None:
    """Not the buffers, which a model keeps in fp32 for a reason."""
    for parameter in network.parameters():
        if parameter.is_floating_point():
            parameter.data = parameter.data.to(dtype)


def _untie_if_adapted(network: Any) -> bool | None:
    """Merging into a head that shares its tensor would change the embeddings too. Returns whether they stay tied."""
    head, embeddings = network.get_output_embeddings(), network.get_input_embeddings()
    if head is None:
        return None
    tied = head.weight is embeddings.weight
    if tied and any(hasattr(layer, "base_layer") for layer in (head, embeddings)):
        getattr(head, "base_layer", head).weight = nn.Parameter(head.weight.detach().clone())
        network.config.tie_word_embeddings = tied = False
        network.all_tied_weights_keys = {}
    return tied
