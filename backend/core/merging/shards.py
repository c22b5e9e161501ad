"""Writing a model's safetensors files one tensor at a time, where the library's own writer takes a whole file's."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from transformers.modeling_utils import str_to_torch_dtype

from trainwright.backend.checkpoints.verify.model_files import INDEX_FILE, WEIGHTS_FILE
from trainwright.backend.core.modeling.weights.deferred import Deferred

SHARD_BYTES = 2_000_000_000
_TYPE_NAMES = {dtype: name for name, dtype in str_to_torch_dtype.items()}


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
        # The widest values first, so that each tensor is aligned to its own type.
        names.sort(key=lambda name: -types[name].itemsize)
        _write(folder / file, {name: tensors[name] for name in names}, types)
        homes |= dict.fromkeys(names, file)
    if len(shards) > 1:
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": homes}
        (folder / INDEX_FILE).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")


def _write(file: Path, tensors: Mapping[str, Deferred], types: Mapping[str, torch.dtype]) -> None:
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, tensor in tensors.items():
        start, end = end, end + tensor.numel() * types[name].itemsize
        header[name] = {"dtype": _TYPE_NAMES[types[name]], "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with file.open("wb") as content:
        content.write(len(text).to_bytes(8, "little") + text)
        for name, tensor in tensors.items():
            content.write(tensor.read().to("cpu", types[name]).reshape(-1).contiguous().view(torch.uint8).numpy().data)
