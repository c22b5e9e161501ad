"""Writing a model's safetensors files one tensor at a time."""

import json
from collections.abc import Mapping
from pathlib import Path

import torch

from trainwright.backend.checkpoints.verify.model_files import INDEX_FILE, WEIGHTS_FILE
from trainwright.backend.core.modeling.weights.deferred import Deferred
from trainwright.backend.core.save.files import write_safetensors

SHARD_BYTES = 2_000_000_000


def write_shards(folder: Path, tensors: Mapping[str, Deferred], types: Mapping[str, torch.dtype]) -> None:
    for stale in folder.glob("model*.safetensors*"):  # From a try that made way for a run.
        stale.unlink()
    sizes = {name: tensor.numel() * types[name].itemsize for name, tensor in tensors.items()}
    shards: list[list[str]] = [[]]
    filled = 0
    for name, size in sizes.items():
        if filled and filled + size > SHARD_BYTES:
            shards.append([])
            filled = 0
        shards[-1].append(name)
        filled += size
    homes: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        file = f"model-{number:05d}-of-{len(shards):05d}.safetensors" if len(shards) > 1 else WEIGHTS_FILE
        with (folder / file).open("wb") as content:
            write_safetensors(content, {name: tensors[name] for name in names}, types)
        homes |= dict.fromkeys(names, file)
    if len(shards) > 1:
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": homes}
        (folder / INDEX_FILE).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")
