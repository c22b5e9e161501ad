"""Writing a model's weights in another type."""

import json
import math
from collections import Counter
from pathlib import Path

from safetensors.torch import load_file, save_file

from trainwright.backend.checkpoints.base.tensors import base_tensors
from trainwright.backend.checkpoints.outputs import Conversion, Finding, read_recorded
from trainwright.backend.checkpoints.verify.base_model import base_folder
from trainwright.backend.checkpoints.verify.model_files import (
    CONFIG_FILE,
    INDEX_FILE,
    Settings,
    read_settings,
)
from trainwright.backend.core.device import DTYPES


def cast_files(source: Path, conversion: Conversion) -> Finding:
    """A shard at a time, so that a model of any size can be converted."""
    dtype, kept, total = DTYPES[conversion.dtype], _kept_wide(source), 0
    for file in sorted(source.glob("*.safetensors")):
        tensors = load_file(file)
        tensors |= {
            name: each.to(dtype) for name, each in tensors.items() if each.is_floating_point() and name not in kept
        }
        save_file(tensors, conversion.to / file.name, metadata={"format": "pt"})
        total += sum(tensor.nbytes for tensor in tensors.values())
    if (config := read_settings(source / CONFIG_FILE)) is not None:
        _write(conversion.to / CONFIG_FILE, _in_type(config, str(dtype).removeprefix("torch.")))
    if (index := read_settings(source / INDEX_FILE)) is not None:
        _write(conversion.to / INDEX_FILE, index | {"metadata": {"total_size": total}})
    return Finding()


def _kept_wide(source: Path) -> set[str]:
    """What a narrower base stores in fp32, as it does a router's bias, where rounding would change the model."""
    base = read_recorded(source).base
    folder = base_folder(base.name, base.revision) if base else None
    stored = (base_tensors(folder) if folder else None) or {}
    values: Counter[bool] = Counter()
    for tensor in stored.values():
        values[tensor.dtype == "F32"] += math.prod(tensor.shape)
    return {name for name, tensor in stored.items() if tensor.dtype == "F32" and values[True] < values[False]}


def _in_type(config: Settings, dtype: str) -> Settings:
    """A wrapper's parts have configs of their own, each of which may name a type."""
    parts = {key: _in_type(part, dtype) for key, part in config.items() if isinstance(part, dict) and "dtype" in part}
    return config | parts | {"dtype": dtype}


def _write(file: Path, settings: Settings) -> None:
    file.write_text(json.dumps(settings, indent=2) + "\n")
