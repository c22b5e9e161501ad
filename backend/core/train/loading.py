"""Loading the model that a run trains."""

import copy
import re
import warnings
from contextlib import nullcontext
from pathlib import Path
from typing import Any, cast

import torch
from accelerate import init_empty_weights
from accelerate.utils import set_seed
from safetensors.torch import load_file
from torch import nn
from transformers import AutoConfig, PreTrainedModel

from trainwright.backend.checkpoints.verify.model_files import ADAPTER_FILE
from trainwright.backend.core.device import DTYPES
from trainwright.backend.core.kernels.ops.linear import leave_unfused
from trainwright.backend.core.modeling.classes import caps_attention, parameters_in
from trainwright.backend.core.modeling.embeddings import embedding_weights, fit_embeddings
from trainwright.backend.core.modeling.quantization import (
    loading_options,
    patch_bitsandbytes_on_cpu,
    quantizing,
    without_idle_bitsandbytes,
)
from trainwright.backend.core.modeling.transformers_internals import autocast_experts, without_named_kernels
from trainwright.backend.core.modeling.weights.published import loader_for, sharded_loader_for
from trainwright.backend.core.modeling.weights.stored import plain_config
from trainwright.backend.core.tasks.base import Task
from trainwright.backend.core.train.adapter_values import load_adapter
from trainwright.backend.errors import TrainwrightError
from trainwright.backend.store.events import Observation
from trainwright.backend.store.records import RunSpec


def load_model(
    spec: RunSpec, task: type[Task], tokenizer: Any, resumed: Path | None, device: torch.device
) -> tuple[nn.Module, PreTrainedModel]:
    """The model to train and save, which is peft's wrapper under LoRA, and the transformers model inside it."""
    set_seed(spec.config.seed)
    autocast_experts()
    adapter = spec.recipe.adapter
    with nullcontext() if spec.config.model.quantize == "none" else quantizing(waits_on_cpu=spec.compute.shards > 1):
        network = _load_network(spec, task, tokenizer, None if adapter else resumed, device)
        fit_embeddings(network, len(tokenizer), adapter.embedding_rows if adapter else None)
    _repair_generation_config(network, spec.recipe.stop_token_id)
    if adapter is None:
        # Those that the architecture itself holds still, such as sinusoidal positions, were not asked to train.
        fixed = [name for name, value in network.named_parameters() if not value.requires_grad]
        vars(network)["frozen_parts"] = [*spec.recipe.frozen, *fixed]
        for parameter in parameters_in(network, spec.recipe.frozen):
            parameter.requires_grad_(False)
        return network, network

    import peft  # A run without LoRA need not spend the time.

    config = peft.LoraConfig(
        task_type=task.peft_task,
        r=adapter.rank,
        lora_alpha=adapter.alpha,  # type: ignore[arg-type]
        lora_dropout=adapter.dropout,
        target_modules=adapter.targets,
        target_parameters=adapter.parameters or None,
        modules_to_save=[*adapter.new_modules, *adapter.saved_modules] or None,
        use_dora=adapter.dora,
        use_rslora=adapter.rslora,
    )
    with warnings.catch_warnings(), without_idle_bitsandbytes():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft notes that it has set this for GPT-2's layers.
        model = peft.get_peft_model(network, config, revision=spec.model.revision)
    if adapter.dropout and spec.recipe.stock_dropout:
        leave_unfused(model)
    for weight in embedding_weights(network) if adapter.embeddings else ():
        weight.requires_grad_()
    if resumed:
        load_adapter(model, load_file(resumed / ADAPTER_FILE))
    return model, network


def _load_network(
    spec: RunSpec, task: type[Task], tokenizer: Any, folder: Path | None, device: torch.device
) -> PreTrainedModel:
    auto_class, trust = task.auto_class_in(spec), {"trust_remote_code": spec.config.model.trust_remote_code}
    name, revision = (str(folder), None) if folder else (spec.model.name, spec.model.revision)
    config = without_named_kernels(AutoConfig.from_pretrained(name, revision=revision, **trust))
    task.configure(config, spec, tokenizer)
    options = trust | (
        {"attn_implementation": "eager"} if spec.config.compute.attention == "eager" or caps_attention(config) else {}
    )
    if spec.config.model.from_scratch and not folder:
        return cast(PreTrainedModel, auto_class.from_config(plain_config(config), dtype=torch.float32, **options))
    whole = (adapter.unquantized or adapter.new_modules) if (adapter := spec.recipe.adapter) else []
    # In the stored type, the weights stay mapped from their files until the strategy places them.
    is_sharded = spec.compute.shards > 1 and spec.config.model.quantize == "none"
    loader = sharded_loader_for if is_sharded else loader_for
    load = loader(auto_class, config, DTYPES[spec.compute.precision if spec.recipe.adapter else "fp32"])
    network, report = load(
        name,
        config=config,
        revision=revision,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
        **options | loading_options(spec.config.model.quantize, DTYPES[spec.compute.precision], device, whole),
    )
    fresh = sorted({*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])})
    if spec.config.task_spec.has_new_head and not folder:
        _settle_head(network, spec, fresh)
        # A classifier's head may be new, and so may BERT's pooler, as long as it is trained.
        body = f"{network.base_model_prefix}."
        fresh = [key for key in fresh if key.startswith(body) and (spec.recipe.adapter or ".pooler." not in key)]
    if fresh:
        raise TrainwrightError(
            f"{name} lacks {len(fresh)} of the weights that {type(network).__name__} needs ({fresh[0]}, for one), "
            "which would silently be random. Choose a complete model, or set model.from_scratch."
        )
    _widen_computed_buffers(network, auto_class, trust)
    patch_bitsandbytes_on_cpu(network)
    return cast(PreTrainedModel, network)


def _settle_head(network: Any, spec: RunSpec, fresh: list[str]) -> None:
    """Loading keeps any stored layer of the right size, whatever labels or task it was trained for."""
    if (outputs := spec.data.outputs) is None:
        return
    *_, (name, last) = (
        (name, layer)
        for name, layer in network.named_modules()
        if isinstance(layer, nn.Linear) and not name.startswith(f"{network.base_model_prefix}.")
    )
    was_loaded = f"{name}.weight" not in fresh
    if was_loaded and not outputs.kept:
        spread = getattr(network.config.get_text_config(), "initializer_range", None) or 0.02
        last.weight.data = (spread * torch.randn(last.weight.shape)).to(last.weight)
        if last.bias is not None:
            last.bias.data = torch.zeros_like(last.bias)
    network.head_is_lacking = outputs.kept and not was_loaded


def observe_head(spec: RunSpec, network: PreTrainedModel) -> dict[str, Observation]:
    """For a model that has been loaded from its base."""
    if (outputs := spec.data.outputs) is None:
        return {}
    if getattr(network, "head_is_lacking", False):
        note = "new, since the base model's config names a head that its weights lack"
        return {"head": Observation(asked="kept", ran="new", note=note)}
    return {"head": Observation(asked="auto", ran="kept" if outputs.kept else "new", note=outputs.note)}


def _widen_computed_buffers(network: PreTrainedModel, auto_class: Any, trust: dict[str, bool]) -> None:
    """Buffers that a model computes for itself were rounded to the stored type of its weights."""
    stored = network.state_dict()
    rounded = {
        name: buffer
        for name, buffer in network.named_buffers()
        if name not in stored and buffer.dtype in (torch.bfloat16, torch.float16)
    }
    if rounded:
        with init_empty_weights(include_buffers=False):
            skeleton = auto_class.from_config(copy.deepcopy(network.config), dtype=torch.float32, **trust)
        for name, buffer in rounded.items():
            buffer.data = skeleton.get_buffer(name)


def _repair_generation_config(network: PreTrainedModel, stop_token_id: int | None) -> None:
    """Now, so that a fault in it cannot spoil a save hours later."""
    config: Any = getattr(network, "generation_config", None)
    if config is None:
        return
    if stop_token_id is not None:
        known = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
        if stop_token_id not in known:
            config.eos_token_id = [stop_token_id, *(token for token in known if token is not None)]
    try:
        config.validate(strict=True)
    except ValueError as error:
        # Each such setting has no effect as it stands, so dropping it changes no generation.
        for setting in re.findall(r"^- `(\w+)`", str(error), flags=re.MULTILINE):
            setattr(config, setting, None)
    try:
        config.validate(strict=True)
    except ValueError as error:
        raise TrainwrightError(
            f"The model's generation_config.json could not be saved. Mend it first: {error}"
        ) from None
