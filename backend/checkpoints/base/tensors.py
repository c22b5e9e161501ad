"""The tensors that a base model stores, as its files name them."""

import contextlib
import json
from collections import Counter
from collections.abc import Collection
from pathlib import Path

from trainwright.backend.checkpoints.tensors import Stored
from trainwright.backend.checkpoints.verify.model_files import read_model_files
from trainwright.backend.checkpoints.verify.verdict import Findings
from trainwright.backend.units import counted, first_listed


def base_tensors(folder: Path) -> Stored | None:
    """Those of the safetensors files that transformers would read. None unless all of these files are there."""
    layout = read_model_files(folder, Findings(1, ""), as_model=True)
    stored = {name: tensor for tensors in layout.files.values() for name, tensor in tensors.items()}
    return stored if layout.complete else None


def hub_tensor_names(name: str, revision: str | None) -> list[str] | None:
    """From the shard index, or the header of the only file. No weights are downloaded."""
    from huggingface_hub import hf_hub_download, parse_safetensors_file_metadata

    # The HTTP client, and so its errors, differ between versions of the hub library.
    with contextlib.suppress(Exception):
        index = hf_hub_download(name, "model.safetensors.index.json", revision=revision)
        return list(json.loads(Path(index).read_bytes())["weight_map"])
    with contextlib.suppress(Exception):
        return list(parse_safetensors_file_metadata(name, "model.safetensors", revision=revision).tensors)
    return None


def in_parts(names: Collection[str], among: Collection[str]) -> str:
    """Such as "24 tensors (model.visual.* and lm_head.weight)": each by the widest part that holds no other."""

    def parts(name: str) -> list[str]:
        words = name.split(".")
        return [".".join(words[:depth]) + ".*" for depth in range(1, len(words))]

    shared = {part for name in set(among) - set(names) for part in parts(name)}
    widest = {name: next((part for part in parts(name) if part not in shared), name) for name in names}
    sizes = Counter(widest.values())
    shown = sorted({part if sizes[part] > 1 else name for name, part in widest.items()})
    return f"{counted(len(names), 'tensor')} ({first_listed(shown, 4)})"
