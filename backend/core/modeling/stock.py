"""Loading a saved folder as a user would, with transformers and peft alone. Nothing here may import training code."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, GenerationConfig

from trainwright.backend.checkpoints.outputs import Recorded
from trainwright.backend.checkpoints.verify.model_files import GENERATION_FILE
from trainwright.backend.config.tasks import TASKS
from trainwright.backend.core.device import DTYPES, set_cuda_defaults
from trainwright.backend.core.modeling.quantization import loading_options, patch_4bit_on_cpu
from trainwright.backend.core.modeling.transformers_internals import without_named_kernels
from trainwright.backend.errors import TrainwrightError

_EARLIER_PROBLEM_TYPES = {"classifier": "single_label_classification", "scorer": "regression"}
"""For checkpoints of releases that did not record it."""


class UnfitError(TrainwrightError):
    """The folder's tensors are not those of its architecture."""


def best_device() -> torch.device:
    """The environment shows only the GPU whose turn it is."""
    set_cuda_defaults()
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def as_trained(recorded: Recorded, device: torch.device, dtype: torch.dtype) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, dtype, enabled=dtype == DTYPES[recorded.precision] != torch.float32)


def load_whole(folder: Path, recorded: Recorded, device: torch.device, dtype: torch.dtype, trust: bool) -> Any:
    network, report = getattr(transformers, recorded.loading.auto_class).from_pretrained(
        folder,
        config=without_named_kernels(AutoConfig.from_pretrained(folder, trust_remote_code=trust)),
        dtype=dtype,
        use_safetensors=True,
        output_loading_info=True,
        trust_remote_code=trust,
        attn_implementation=recorded.attention,
    )
    for kind, fate in (("missing_keys", "made up"), ("unexpected_keys", "dropped")):
        if names := sorted(report[kind]):
            raise UnfitError(f"loading {fate} {len(names):,} of its tensors, such as {names[0]}")
    return network.to(device).eval()


def load_base(
    folder: Path, recorded: Recorded, device: torch.device, dtype: torch.dtype, trust: bool, adapted: bool = True
) -> Any:
    """In the form in which it was trained. If it is to be `adapted`, also with room for the adapter's head and rows."""
    loading = recorded.loading
    config = without_named_kernels(AutoConfig.from_pretrained(folder, trust_remote_code=trust))
    if adapted and loading.labels:
        config.id2label = dict(enumerate(loading.labels))
        config.label2id = {label: number for number, label in enumerate(loading.labels)}
        config.problem_type = loading.problem_type or _EARLIER_PROBLEM_TYPES.get(TASKS[recorded.task].head)
        config.get_text_config().pad_token_id = loading.pad_token_id
    quantized = recorded.quantize != "none"
    network = getattr(transformers, loading.auto_class).from_pretrained(
        folder,
        config=config,
        ignore_mismatched_sizes=True,
        trust_remote_code=trust,
        attn_implementation=recorded.attention,
        **loading_options(recorded.quantize, dtype, device, loading.new_modules) if quantized else {"dtype": dtype},
    )
    patch_4bit_on_cpu(network)
    if adapted and loading.grown_rows:
        network.resize_token_embeddings(loading.grown_rows, mean_resizing=False)
    return (network if quantized else network.to(device)).eval()


def add_adapter(network: Any, folder: Path) -> Any:
    """Returns peft's wrapper; `network` is changed in place."""
    import peft

    config = peft.LoraConfig.from_pretrained(str(folder))
    config.megatron_config = None  # It would import the module that the config names.
    if (folder / GENERATION_FILE).exists():
        network.generation_config = GenerationConfig.from_pretrained(folder)
    return peft.PeftModel.from_pretrained(network, folder, config=config).eval()
