"""Spoiling a model folder as real tools do."""

import json

from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from trainwright.backend.checkpoints.manifest import file_entry
from trainwright.backend.checkpoints.tensors import stored_tensors


def rewrite(change):
    def damage(file):
        save_file(change({name: tensor.clone() for name, tensor in load_file(file).items()}), file)

    return damage


def set_values(file, **values):
    file.write_text(json.dumps(json.loads(file.read_text()) | values))


def add_a_token(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    tokenizer.save_pretrained(folder)


def as_if_saved_so(checkpoint):
    """Makes the manifest agree with the files as they now are."""
    manifest = json.loads((checkpoint / "manifest.json").read_text())
    stored = [stored_tensors(file) for file in checkpoint.glob("model/*.safetensors")]
    set_values(
        checkpoint / "manifest.json",
        files={name: file_entry(checkpoint / name).model_dump() for name in manifest["files"]},
        tensors={name: tensor.shape for tensors in stored for name, tensor in tensors.items()},
    )
