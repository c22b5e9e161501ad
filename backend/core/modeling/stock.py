"""Loading a saved folder as a user would, with transformers and peft alone. Nothing here may import training code."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, GenerationConfig

from trainwright.backend.checkpoints.outputs import Recorded
from trainwright.backend.checkpoints.tensors import stored_tensors
from trainwright.backend.checkpoints.verify.model_files import ADAPTER_FILE, GENERATION_FILE, plain_name
from trainwright.backend.core.device import DTYPES, set_cuda_defaults
from trainwright.backend.core.modeling.peft_internals import as_loaded
from trainwright.backend.core.modeling.quantization import loading_options, patch_bitsandbytes_on_cpu
from trainwright.backend.core.modeling.transformers_internals import without_named_kernels
from trainwright.backend.core.modeling.weights.published import loader_for
from trainwright.backend.errors import TrainwrightError
from trainwright.backend.scoring.messages import Weights


class UnfitError(TrainwrightError):
    """The folder's tensors are not those of its architecture."""


def best_device() -> torch.device:
    """The environment shows only the GPU whose turn it is."""
    set_cuda_defaults()
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def as_trained(recorded: Recorded, device: torch.device, dtype: torch.dtype) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, dtype, enabled=dtype == DTYPES[recorded.precision] != torch.float32)


def model_class(recorded: Recorded) -> Any:
    """The one that the base's config names, which its next user will load, whichever class it was trained as."""
    return getattr(transformers, recorded.loading.base_class or recorded.loading.auto_class)


def load_whole(folder: Path, recorded: Recorded, device: torch.device, dtype: torch.dtype, trust: bool) -> Any:
    network, report = model_class(recorded).from_pretrained(
        folder,
        config=without_named_kernels(AutoConfig.from_pretrained(folder, trust_remote_code=trust)),
        dtype=dtype,
        use_safetensors=True,
        output_loading_info=True,
        trust_remote_code=trust,
        attn_implementation=recorded.attention,
    )
    carried = recorded.loading.unused
    if carried is None:  # An earlier release's checkpoint carries nothing over, but a merge of it does.
        carried = report["unexpected_keys"] if recorded.merged else []
    dropped = set(report["unexpected_keys"]) - set(carried)
    for fate, names in (("made up", sorted(report["missing_keys"])), ("dropped", sorted(dropped))):
        if names:
            raise UnfitError(f"loading {fate} {len(names):,} of its tensors, such as {names[0]}")
    return network.to(device).eval()


def base_config(folder: Path, recorded: Recorded, trust: bool, adapted: bool = True) -> Any:
    """If the base is to be `adapted`, with the labels of the adapter's head."""
    loading = recorded.loading
    config = without_named_kernels(AutoConfig.from_pretrained(folder, trust_remote_code=trust))
    if adapted and loading.labels:
        config.id2label = dict(enumerate(loading.labels))
        config.label2id = {label: number for number, label in enumerate(loading.labels)}
        config.problem_type = loading.problem_of(recorded.task)
        config.get_text_config().pad_token_id = loading.pad_token_id
    return config


def load_base(
    folder: Path,
    recorded: Recorded,
    device: torch.device,
    dtype: torch.dtype,
    trust: bool,
    adapted: bool = True,
    complete: bool = False,
) -> Any:
    """In the form in which it was trained. If it is to be `adapted`, also with room for the adapter's head and rows.

    If it must be `complete`, no weight may be made up.
    """
    loading, config = recorded.loading, base_config(folder, recorded, trust, adapted)
    quantized = recorded.quantize != "none"
    network, report = loader_for(model_class(recorded), config, dtype, loading.published, is_placed_later=False)(
        folder,
        config=config,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
        trust_remote_code=trust,
        attn_implementation=recorded.attention,
        **loading_options(recorded.quantize, dtype, device, loading.left_whole) if quantized else {"dtype": dtype},
    )
    if complete and (names := sorted({*report["missing_keys"], *(each[0] for each in report["mismatched_keys"])})):
        raise UnfitError(f"it lacks {len(names):,} of the weights of {type(network).__name__}, such as {names[0]}")
    patch_bitsandbytes_on_cpu(network)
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
    model = peft.PeftModel.from_pretrained(network, folder, config=config).eval()
    # peft passes over a name that has no place, and leaves a layer that gets no values as it began.
    shapes = {
        name: torch.empty(each.shape, device="meta") for name, each in stored_tensors(folder / ADAPTER_FILE).items()
    }
    stored = set(map(plain_name, as_loaded(model, config, shapes)))
    own = dict(model.named_parameters(remove_duplicate=False))
    needed = peft.get_peft_model_state_dict(model, own, save_embedding_layers=False).keys()
    kind = type(network).__name__
    if names := sorted(stored - needed - own.keys()):
        raise UnfitError(f"{len(names):,} of the adapter's tensors have no place in {kind}, such as {names[0]}")
    if names := sorted(needed - stored):
        raise UnfitError(f"the adapter lacks {len(names):,} tensors that it needs on {kind}, such as {names[0]}")
    return model


def load_weights(weights: Weights, recorded: Recorded, device: torch.device, dtype: torch.dtype, trust: bool) -> Any:
    """A whole model, or a base with its adapter."""
    recorded.quantize = weights.quantize
    settings = recorded, device, dtype, trust
    if weights.base:
        network = load_base(weights.base, *settings, complete=not recorded.loading.new_modules)
        add_adapter(network, weights.folder)
    elif weights.folder == weights.recorded_in and weights.quantize == "none":
        network = load_whole(weights.folder, *settings)
    else:
        network = load_base(weights.folder, *settings, adapted=False, complete=True)
    return network
