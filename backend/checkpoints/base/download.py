"""Downloading the weights that transformers would read of a model on the hub, and no other copy of them."""

import glob
import json
from pathlib import Path


def download_weights(name: str, revision: str | None) -> Path:
    """The model's folder in the Hugging Face cache. Its index says what the shards are called."""
    from huggingface_hub import snapshot_download

    folder = Path(snapshot_download(name, revision=revision, allow_patterns=["*.json", "*.py"]))
    for whole in ("model.safetensors", "pytorch_model.bin"):
        index = folder / f"{whole}.index.json"
        files = set(json.loads(index.read_bytes())["weight_map"].values()) if index.exists() else set()
        snapshot_download(name, revision=revision, allow_patterns=[whole, *map(glob.escape, files)])
        if any((folder / file).exists() for file in (whole, *files)):
            break
    return folder
