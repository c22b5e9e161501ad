"""One LoRA pass of the real core on the simulated GPU, with its memory traffic counted and nothing computed."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from functools import partial
from importlib import import_module

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from support import simulated_cuda
from support.traffic import Traffic, launching

BASELINE = "baseline"
"""In place of a value of `compute.kernels`, for a core from before the registry of kernels."""
ROWS, LENGTH, RANK = 4, 2048, 16
_TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
_IN_THE_BASELINE = {
    "core.train.blocks": "core.blocks",
    "core.train.loading": "core.models",
    "data.tokenize.encoding": "data.encoding",
}


def count(shape, kernels, checkpointing, source=None):
    """By kernels and checkpointing, the `bytes` and `launches` of a `Traffic`. `source` holds another `trainwright`."""
    environment = os.environ | simulated_cuda.environment() | {"USE_HUB_KERNELS": "0", "HF_HUB_OFFLINE": "1"}
    if source:
        environment["PYTHONPATH"] = f"{source}{os.pathsep}{environment['PYTHONPATH']}"
    job = json.dumps([shape.model_dump(), kernels, checkpointing])
    command = [sys.executable, "-P", "-m", "support.traffic_step", job]
    lines = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout.splitlines()
    return {tuple(case): counts for case, counts in map(json.loads, lines)}


class _WithoutValues(TorchDispatchMode):
    """An operator on floats gives memory that is never touched, in the layout that its meta kernel says.

    Integers keep their values, since masks and row bounds choose branches. A float that is asked for is zero, so each
    proof finds no difference and its fast path is taken.
    """

    def __torch_dispatch__(self, operator, _types, arguments=(), keywords=None):
        given = arguments, keywords or {}
        tensors = [each for each in tree_leaves(given) if isinstance(each, torch.Tensor)]
        floats = [each for each in tensors if each.dtype in (torch.float32, torch.bfloat16)]
        if operator.is_view or not floats:
            return operator(*arguments, **given[1])
        if operator in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.equal.default):
            return True if operator is torch.ops.aten.equal.default else 0.0
        device = given[1].get("device") or next((each.device for each in tensors if each.is_cuda), "cpu")
        originals = {}

        def on_meta(tensor):
            twin = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
            originals[id(twin)] = tensor
            return twin

        def on_device(twin):
            if id(twin) in originals:
                return originals[id(twin)]
            return torch.empty_strided(twin.shape, twin.stride(), dtype=twin.dtype, device=device)

        if operator is torch.ops.aten._unsafe_view.default:
            return operator(*arguments)
        arguments, keywords = tree_map_only(torch.Tensor, on_meta, given)
        result = operator(*arguments, **keywords | ({"device": "meta"} if "device" in keywords else {}))
        return tree_map_only(torch.Tensor, on_device, result)


def _flash_attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, **_):
    """What SDPA chooses on an H100, where the simulated GPU has only the plain formula."""
    assert attn_mask is None and query.dtype == torch.bfloat16
    return torch.ops.aten._scaled_dot_product_flash_attention(query, key, value, dropout_p, is_causal, scale=scale)[0]


def _spec(folder, kernels):
    """Only the fields that one pass reads."""
    from trainwright.backend.config.loading import load_config
    from trainwright.backend.store.records import Adapter, Compute, DataSummary, ModelSource, Recipe, RunSpec

    settings = {"task": "sft", "model.name": folder, "model.from_scratch": True, "data.train": "unused"}
    plain = dict.fromkeys(("embeddings", "dora", "rslora"), False)
    adapter = Adapter(rank=RANK, alpha=2 * RANK, dropout=0, targets=_TARGETS, new_modules=[], **plain)
    return RunSpec.model_construct(
        config=load_config(settings | ({} if kernels == BASELINE else {"compute.kernels": kernels})).config,
        model=ModelSource.model_construct(name=folder, revision=None),
        recipe=Recipe.model_construct(adapter=adapter, max_length=LENGTH, stop_token_id=None),
        data=DataSummary.model_construct(longest_row=LENGTH),
        compute=Compute.model_construct(
            device="cuda", nodes=1, processes=1, strategy="ddp", precision="bf16", compile=False
        ),
    )


def _rows(vocabulary):
    """Every token that can be is trained, and no two rows begin alike."""
    from trainwright.backend.data.tokenize.encoding import EncodedRow

    ids = np.arange(ROWS * LENGTH, dtype=np.int32).reshape(ROWS, LENGTH) % vocabulary
    return [EncodedRow(row, np.arange(LENGTH) > 0) for row in ids]


@contextmanager
def _fast_paths(network, spec, kernels):
    """Gives a function that, from a trial pass, chooses the kernels that a run would whose proofs all pass."""
    if kernels == BASELINE:
        from trainwright.backend.core.fusion import Fusion

        fusion = Fusion(network, spec)
        yield lambda _: fusion.apply()
        return
    from trainwright.backend.core.kernels.dispatch import Dispatcher
    from trainwright.backend.core.kernels.registry import OPERATIONS

    def choose(trial_pass):
        for case in dispatcher.survey(trial_pass):
            offered = [each.provider for each in case.site.kernels()]
            dispatcher.use(case, [each for each in offered if each in (kernels, "native")])

    with Dispatcher(network, () if kernels == "none" else OPERATIONS, spec.compute.unwrapped) as dispatcher:
        yield choose


def _passes(folder, kernels, checkpointing):
    from trainwright.backend.core.device import join_group
    from trainwright.backend.core.strategies.ddp import Replicated
    from trainwright.backend.core.tasks.causal import CausalTask
    from trainwright.backend.core.train.blocks import recompute_in_backward, repeated_blocks
    from trainwright.backend.core.train.loading import load_model

    spec = _spec(folder, kernels)
    group = join_group(spec.compute, deterministic=False)
    with _WithoutValues():
        model, network = load_model(spec, CausalTask, (), None, group.device)
    # Layers are matched to their formulas on small copies, with real values.
    with _fast_paths(network, spec, kernels) as choose, _WithoutValues():
        blocks = repeated_blocks(network)
        strategy = Replicated(spec, group, model, blocks)
        task = CausalTask(spec, network, strategy, None)
        batch = task.batch_of(_rows(network.config.vocab_size))
        forward = partial(strategy.forward, partial(task.loss, batch, 1 / len(batch.targets)))
        with strategy.evaluating():
            choose(forward)
        for recomputing in sorted(checkpointing):
            for block in blocks if recomputing else ():
                recompute_in_backward(block)
            with Traffic() as traffic, launching(traffic.launch):
                strategy.backward(forward())
            assert all(each.grad is not None for each in strategy.trainable.values())
            strategy.drop_gradients()
            yield recomputing, traffic


def _main(shape, all_kernels, checkpointing):
    from transformers import AutoConfig

    for now, then in _IN_THE_BASELINE.items() if BASELINE in all_kernels else ():
        sys.modules[f"trainwright.backend.{now}"] = import_module(f"trainwright.backend.{then}")
    os.environ.update(LOCAL_RANK="0", WORLD_SIZE="1")
    library = torch.library.Library("aten", "IMPL")
    for key in ("CUDA", "AutogradCUDA"):
        library.impl("scaled_dot_product_attention", _flash_attention, key, allow_override=True)
    with tempfile.TemporaryDirectory() as folder:
        AutoConfig.for_model("llama", **shape, max_position_embeddings=8192).save_pretrained(folder)
        for kernels in all_kernels:
            for recomputing, traffic in _passes(folder, kernels, checkpointing):
                print(json.dumps([[kernels, recomputing], {"bytes": traffic.bytes, "launches": traffic.launches}]))


if __name__ == "__main__":
    _main(*json.loads(sys.argv[1]))
