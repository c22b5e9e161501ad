"""Base models that were published quantized: which of them can be trained, and loading those.

FP8 and MXFP4 weights are dequantized, since their kernels have no backward pass. bitsandbytes' stay packed.
"""

import copy
import functools
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers import GenerationConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION

from trainwright.backend.checkpoints.base.download import download_weights
from trainwright.backend.checkpoints.verify.model_files import GENERATION_FILE
from trainwright.backend.core.modeling.quantization import is_quantized
from trainwright.backend.core.modeling.transformers_internals import forget_conversions
from trainwright.backend.core.modeling.weights.deferred import Deferred, read_into_memory, recording
from trainwright.backend.core.modeling.weights.dequantizing import Settings, block_of, method_of
from trainwright.backend.core.modeling.weights.stored import plain_config, quantization_of, stored_weights
from trainwright.backend.errors import TrainwrightError
from trainwright.backend.store.events import Observation
from trainwright.backend.store.model_description import Published, lies_in
from trainwright.backend.store.records import RunSpec

_NAMES = {"fp8": "FP8", "fbgemm_fp8": "FP8 (fbgemm)", "mxfp4": "MXFP4", "gptq": "GPTQ", "awq": "AWQ"}


def published_form(name: str, model: Any, towers: Collection[str]) -> Published | None:
    """`model` may be on the meta device. The tensors' headers are checked too, if `name` is a folder."""
    if (settings := quantization_of(model.config.to_dict())) is None:
        return None
    method = method_of(settings)
    form = Published(name=_NAMES.get(method, method))
    if method == "bitsandbytes":
        form.packed = "4bit" if settings.get("load_in_4bit") else "8bit"
        form.name = f"bitsandbytes {form.packed}"
    elif method == "compressed-tensors" and _is_plain_fp8(settings):
        form.name = "FP8 (compressed-tensors)"
    elif method not in ("fp8", "fbgemm_fp8", "mxfp4"):
        return form.model_copy(update={"obstacle": "which cannot be trained or dequantized here"})
    form.obstacle = _layout_obstacle(method, model)
    if not form.obstacle and not form.packed and any(Path(name).glob("*.safetensors")):
        try:
            stored_weights(Path(name))
        except TrainwrightError as error:
            form.obstacle = f"and {error}"
    if method == "mxfp4":
        form.stock_config = "Mxfp4Config"
    elif method == "fp8" and not _has_partial_blocks(model, settings, towers):
        form.stock_config = "FineGrainedFP8Config"
    return form


def _is_plain_fp8(settings: Settings) -> bool:
    schemes = [group["weights"] for group in (settings.get("config_groups") or {}).values() if group.get("weights")]
    is_dense = (settings.get("sparsity_config") or {}).get("format", "dense") == "dense"
    return bool(schemes and is_dense and not settings.get("transform_config")) and all(
        (scheme.get("type"), scheme.get("num_bits")) == ("float", 8)
        and scheme.get("symmetric", True)
        and scheme.get("strategy") in ("tensor", "channel", "block")
        for scheme in schemes
    )


def _layout_obstacle(method: str, model: nn.Module) -> str | None:
    stacks = any(each.ndim == 3 and "experts" in name for name, each in model.named_parameters())
    patches: list[Any] = [MODULES_TO_PATCH_FOR_QUANTIZATION.get(type(module).__name__) for module in model.modules()]
    is_rebuilt = any(method in patch["quantization_methods"] for patch in patches if patch)
    if is_rebuilt or (stacks and method in ("bitsandbytes", "fbgemm_fp8")):
        return "which stores this model's experts in a layout that cannot be trained"
    if method == "bitsandbytes" and any(isinstance(module, Conv1D) for module in model.modules()):
        return "which stores this model's matrices transposed"
    return None


def _has_partial_blocks(model: Any, settings: Settings, towers: Collection[str]) -> bool:
    """transformers takes a block's size from the number of scales, which is wrong where the last is cut short."""
    whole, block = settings.get("modules_to_not_convert") or (), block_of(settings) or ()
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    return any(
        size > step and size % step
        for path, module in model.named_modules()
        if (isinstance(module, nn.Linear) or path.endswith("experts")) and module not in ends
        if not lies_in(path, towers) and not any(part in path for part in whole)
        for weight in module.parameters(recurse=False)
        if weight.ndim > 1
        for size, step in zip(weight.shape[-2:], block, strict=True)
    )


def loader_for(
    auto_class: Any, config: Any, dtype: torch.dtype, stock: Published | None = None, is_placed_later: bool = True
) -> Callable[..., Any]:
    """What to call in place of `from_pretrained`. With `stock`, transformers does the dequantizing where it can.

    Training does not pass it, so the reload check compares two ways of dequantizing.
    """
    if (settings := quantization_of(config.to_dict())) is None:
        return auto_class.from_pretrained  # type: ignore[no-any-return]
    if method_of(settings) == "bitsandbytes":
        return functools.partial(_load_packed, auto_class, settings, dtype)
    if stock and stock.stock_config:
        return functools.partial(_load_by_stock, auto_class, getattr(transformers, stock.stock_config), dtype)
    return functools.partial(_load_deferred, auto_class, dtype, is_placed_later)


def sharded_loader_for(auto_class: Any, config: Any, dtype: torch.dtype) -> Callable[..., Any]:
    """As `loader_for`, where no rank may hold the whole model.

    Most mixtures store each expert apart, and `from_pretrained` stacks them all in memory.
    """
    has_experts = any("experts" in name and value for name, value in config.get_text_config().to_dict().items())
    if not has_experts or quantization_of(config.to_dict()):
        return loader_for(auto_class, config, dtype)
    return functools.partial(_load_deferred, auto_class, config.dtype or torch.float32, True)


def _load_by_stock(auto_class: Any, config_class: Any, precision: torch.dtype, name: str, /, **options: Any) -> Any:
    loaded = auto_class.from_pretrained(name, quantization_config=config_class(dequantize=True), **options)
    _cast_what_kept_its_type(_network_in(loaded), precision)
    return loaded


def _load_packed(auto_class: Any, settings: Settings, dtype: torch.dtype, name: str, /, **options: Any) -> Any:
    """The stored weights are used as they are, but computed with as in any other quantized run."""
    ours = {"bnb_4bit_compute_dtype": str(dtype).removeprefix("torch."), "llm_int8_threshold": 0.0}
    options["config"].quantization_config = {**settings, **ours}
    options.pop("quantization_config", None)
    loaded = auto_class.from_pretrained(name, **options | {"dtype": dtype})
    forget_conversions(_network_in(loaded))
    _cast_what_kept_its_type(_network_in(loaded), dtype)
    return loaded


def _cast_what_kept_its_type(network: nn.Module, dtype: torch.dtype) -> None:
    """transformers leaves some of a quantized model's plain weights in 16 bits, whatever type it is asked for."""
    for parameter in network.parameters():
        if parameter.dtype in (torch.bfloat16, torch.float16) and not is_quantized(parameter):
            parameter.data = parameter.data.to(dtype)


def _network_in(loaded: Any) -> Any:
    """`from_pretrained` returns its report too, if asked to."""
    return loaded[0] if isinstance(loaded, tuple) else loaded


def _load_deferred(kind: Any, precision: torch.dtype, is_placed_later: bool, name: str, /, **options: Any) -> Any:
    """The blocks can stay in their files until a strategy places them, so that no rank ever holds them all."""
    revision = options.pop("revision", None)
    folder = Path(name) if Path(name).is_dir() else download_weights(name, revision)
    config, trust = plain_config(copy.deepcopy(options.pop("config"))), options.pop("trust_remote_code", False)
    if not issubclass(kind, PreTrainedModel):  # An Auto class would read the folder's own config again.
        with torch.device("meta"):
            skeleton = kind.from_config(copy.deepcopy(config), trust_remote_code=trust)
        kind, config = type(skeleton), config if type(config) is type(skeleton.config) else config.get_text_config()
    with recording():
        options |= {"config": config, "dtype": precision, "state_dict": stored_weights(folder)}
        loaded = kind.from_pretrained(None, **options)
    network = _network_in(loaded)
    network.name_or_path = network.config.name_or_path = str(name)
    if network.can_generate() and (folder / GENERATION_FILE).exists():
        network.generation_config = GenerationConfig.from_pretrained(folder)
    lists = [module for module in network.modules() if is_placed_later and isinstance(module, nn.ModuleList)]
    later = {id(value) for blocks in lists for value in blocks.parameters()}
    for tensor in (*network.parameters(), *network.buffers()):
        if isinstance(tensor, Deferred) and id(tensor) not in later:
            read_into_memory(tensor)
    return loaded


def observe_base(spec: RunSpec, model: nn.Module) -> dict[str, Observation]:
    """For a model that its strategy has placed."""
    if (form := spec.recipe.published) is None or form.packed:
        return {}
    types = sorted({str(each.dtype).removeprefix("torch.") for each in model.parameters()})
    note = f"the base model was published in {form.name}; the weights are held in {' and '.join(types)}"
    return {"base_weights": Observation(asked="auto", ran="dequantized", note=note)}
