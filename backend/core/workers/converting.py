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
    changes: dict[str, Settings] = {
        CONFIG_FILE: {"dtype": str(dtype).removeprefix("torch.")},
        INDEX_FILE: {"metadata": {"total_size": total}},
    }
    for name, values in changes.items():
        if (settings := read_settings(source / name)) is not None:
            (conversion.to / name).write_text(json.dumps(settings | values, indent=2) + "\n")
    return Finding()
