"""Spoiling a model folder as real tools do."""

import json

from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer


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
