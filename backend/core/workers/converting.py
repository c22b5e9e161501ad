"""Writing a model's weights in another type."""

import json
from pathlib import Path

from safetensors.torch import load_file, save_file

from trainwright.backend.checkpoints.outputs import Conversion, Finding
from trainwright.backend.checkpoints.verify.model_files import (
    CONFIG_FILE,
    INDEX_FILE,
    Settings,
    read_settings,
)
from trainwright.backend.core.device import DTYPES
from trainwright.backend.core.merging.merge import merge as merge


def cast_files(source: Path, conversion: Conversion) -> Finding:
    """A shard at a time, so that a model of any size can be converted."""
    dtype, total = DTYPES[conversion.dtype], 0
    for file in sorted(source.glob("*.safetensors")):
        tensors = {name: each.to(dtype) if each.is_floating_point() else each for name, each in load_file(file).items()}
        save_file(tensors, conversion.to / file.name, metadata={"format": "pt"})
        total += sum(tensor.nbytes for tensor in tensors.values())
    if (config := read_settings(source / CONFIG_FILE)) is not None:
        _write(conversion.to / CONFIG_FILE, _in_type(config, str(dtype).removeprefix("torch.")))
    if (index := read_settings(source / INDEX_FILE)) is not None:
        _write(conversion.to / INDEX_FILE, index | {"metadata": {"total_size": total}})
    return Finding()


def _in_type(config: Settings, dtype: str) -> Settings:
    """A wrapper's parts have configs of their own, each of which may name a type."""
    parts = {key: _in_type(part, dtype) for key, part in config.items() if isinstance(part, dict) and "dtype" in part}
    return config | parts | {"dtype": dtype}


def _write(file: Path, settings: Settings) -> None:
    file.write_text(json.dumps(settings, indent=2) + "\n")
