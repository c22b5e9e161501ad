"""A model folder's tensors under their stored names, each read only when it is used."""

import functools
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor
from transformers.modeling_utils import load_state_dict
from transformers.utils import WEIGHTS_INDEX_NAME, WEIGHTS_NAME

from trainwright.backend.checkpoints.verify.model_files import CONFIG_FILE, read_model_files, read_settings
from trainwright.backend.checkpoints.verify.verdict import Findings
from trainwright.backend.core.modeling.weights.deferred import Deferred, computed
from trainwright.backend.core.modeling.weights.dequantizing import Settings, dequantized


def stored_weights(folder: Path, dequantize_to: torch.dtype = torch.float32) -> dict[str, Deferred]:
    """All that a loader would read, used or not. A quantized weight and its scales come as one plain tensor."""
    weights = {
        name: computed(mapped, functools.partial(_read, file, name))
        for file in read_model_files(folder, Findings(1, "")).files
        for name, mapped in load_file(file).items()
    } or _pickled(folder)
    settings = quantization_of(read_settings(folder / CONFIG_FILE) or {})
    return dequantized(weights, settings, dequantize_to) if settings else weights


def quantization_of(config: Settings) -> Settings | None:
    return config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config") or None


def plain_config(config: Any) -> Any:
    """Changed in place, to that of the same model with plain weights."""
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
    return config


def _read(file: Path, name: str) -> Tensor:
    """Mapped anew each time, so that its pages leave the process with the tensor."""
    with safe_open(file, framework="pt") as opened:
        return opened.get_tensor(name)  # type: ignore[no-any-return]


def _pickled(folder: Path) -> dict[str, Deferred]:
    index = read_settings(folder / WEIGHTS_INDEX_NAME)
    files = sorted(set(index["weight_map"].values())) if index else [WEIGHTS_NAME]
    tensors = {name: each for file in files for name, each in load_state_dict(folder / file, weights_only=True).items()}
    return {name: computed(each, functools.partial(torch.clone, each)) for name, each in tensors.items()}
