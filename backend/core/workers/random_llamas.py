"""Writes Llamas with random weights, as fast as the disk takes them."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from trainwright.backend.core.workers.hardware import write_tiny_model
from trainwright.backend.store.benchmark import Llamas, LlamaShape
from trainwright.backend.workers import send

_POOL = 4_000_037
"""A prime, so that no two rows of a matrix begin at the same place in the pool."""
_WRITERS = 4


def _lay_out(folder: Path, shape: LlamaShape) -> dict[str, torch.Size]:
    """Everything but the weights, whose sizes it returns. The tokenizer is the tiny model's: rows come as ids."""
    write_tiny_model(folder)
    (folder / "model.safetensors").unlink()
    config = AutoConfig.for_model("llama", **shape.model_dump(), max_position_embeddings=32_768, dtype="bfloat16")
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    model.config.save_pretrained(folder)
    sizes = {name: value.shape for name, value in model.named_parameters()}
    index = {
        "metadata": {"total_size": 2 * sum(size.numel() for size in sizes.values())},
        "weight_map": {name: f"{name}.safetensors" for name in sizes},
    }
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return sizes


def write_llamas(llamas: Llamas) -> None:
    """A file to a tensor, so that a model with fewer layers is only links to the files of a deeper one."""
    files: dict[tuple[str, torch.Size], list[Path]] = {}
    for folder, shape in llamas.shapes.items():
        for name, size in _lay_out(folder, shape).items():
            files.setdefault((name, size), []).append(folder / f"{name}.safetensors")
    # Drawing 8 billion values would take a minute, and zeros would flatter the GPU, which multiplies them faster.
    pool = (0.02 * torch.randn(_POOL, generator=torch.Generator().manual_seed(0))).bfloat16()
    values = pool.repeat(max(size.numel() for _, size in files) // _POOL + 2)

    def write(number: int, key: tuple[str, torch.Size]) -> None:
        (name, size), (first, *others) = key, files[key]
        start = number * 1_234_567 % _POOL
        tensor = values[start : start + size.numel()].view(size) if len(size) > 1 else values.new_ones(size)
        save_file({name: tensor}, first, {"format": "pt"})
        for other in others:
            other.hardlink_to(first)

    with ThreadPoolExecutor(_WRITERS) as writers:
        list(writers.map(write, range(len(files)), files))


def main(request: str) -> None:
    write_llamas(llamas := Llamas.model_validate_json(request))
    send(llamas)
