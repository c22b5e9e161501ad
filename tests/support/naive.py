"""The usual way of doing things, on two ranks, with none of our code. It writes what came of each to a folder."""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM


def fuse_qkv(bert):
    """Make each layer's q, k and v weights views of one tensor."""
    for layer in bert.base_model.encoder.layer:
        parts = [layer.attention.self.query, layer.attention.self.key, layer.attention.self.value]
        for part, view in zip(parts, torch.cat([part.weight.data for part in parts]).chunk(3), strict=True):
            part.weight.data = view


def checkpoint_with_the_cache_on(phi3):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    model = AutoModelForCausalLM.from_pretrained(phi3, attn_implementation="eager").train()
    apply_activation_checkpointing(model, check_fn=lambda module: type(module).__name__ == "Phi3DecoderLayer")
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=init_device_mesh("cpu", (2,)), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    ids = torch.arange(10)[None]
    try:
        model(input_ids=ids, labels=ids).loss.backward()
    except RuntimeError as error:
        return str(error)
    return "no error"


def save_under_zero3(bert, folder):
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed
    import deepspeed.comm.torch

    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    deepspeed.init_distributed("gloo")
    model = AutoModelForMaskedLM.from_pretrained(bert)
    deepspeed.zero.Init(module=model, dtype=torch.float32)
    if dist.get_rank() == 0:
        model.save_pretrained(folder)


def count_by_gathering():
    mine = torch.ones(10 + 10 * dist.get_rank())
    parts = [torch.zeros_like(mine) for _ in range(2)]
    dist.all_gather(parts, mine)
    return sum(part.numel() for part in parts)


if __name__ == "__main__":
    phi3, bert, out = map(Path, sys.argv[1:])
    dist.init_process_group("gloo")
    save_under_zero3(bert, out / "zero3")
    (out / f"cache-{dist.get_rank()}.txt").write_text(checkpoint_with_the_cache_on(phi3))
    dist.barrier()
    # Last, since it may abort the process.
    (out / f"count-{dist.get_rank()}.json").write_text(json.dumps(count_by_gathering()))
