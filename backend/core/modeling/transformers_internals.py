"""All that the core uses of transformers' private names. `test_library_internals.py` fails when one changes."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.core_model_loading import revert_weight_conversion as revert_weight_conversion
from transformers.initialization import meta_device_safe_creation_ops as meta_device_safe_creation_ops
from transformers.integrations import moe
from transformers.modeling_utils import LoadStateDictConfig
from transformers.models.auto.auto_factory import _get_model_class

_GROUPED_LINEAR = moe._grouped_linear
_BUILT_IN_KERNELS = {
    "_attn_implementation": (None, "eager", "sdpa"),
    "_experts_implementation": (None, "eager", "auto", "grouped_mm", "batched_mm"),
}


def class_loaded_by(auto_class: Any, config: Any) -> Any:
    """None if it knows no such config."""
    known = auto_class._model_mapping
    return _get_model_class(config, known) if type(config) in known else None


def attention_of(network: Any) -> str | None:
    name: str | None = network.config._attn_implementation
    return name


def can_switch_attention(network: Any) -> bool:
    return bool(network._can_set_attn_implementation())


def supports_sdpa(network: Any) -> bool:
    return bool(network._supports_sdpa)


def without_named_kernels(config: Any) -> Any:
    """A model whose config names a kernel, such as `flash_attention_2`, gets transformers' default in its place."""
    for setting, built_in in _BUILT_IN_KERNELS.items():
        if getattr(config, setting, None) not in built_in:
            setattr(config, setting, None)
    for name in config.sub_configs:
        if part := getattr(config, name, None):
            without_named_kernels(part)
    return config


def autocast_experts() -> None:
    """The grouped matmul of a mixture's stacked experts ignores autocast, and follows its weights."""

    def grouped_linear(inputs: Tensor, weight: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
        if torch.is_autocast_enabled(weight.device.type):
            weight = weight.to(torch.get_autocast_dtype(weight.device.type))
        return _GROUPED_LINEAR(inputs, weight, *arguments, **keywords)

    vars(moe)["_grouped_linear"] = grouped_linear


def places_of(model: Any, stored: Iterable[str], needed: dict[str, Tensor]) -> dict[str, str]:
    """The name that loading gives each stored tensor. The model uses it if that is one of the `needed`."""
    places = {}
    rules: list[Any] = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    for name in stored:
        place, _ = rename_source_key(name, renamings, converters, model.base_model_prefix, needed)
        places[name] = name if place not in needed and name in needed else place
    return places


def forget_conversions(network: Any) -> None:
    """Those that unpacked a quantized model's files cannot be reverted. Without a record, the usual ones apply."""
    vars(network).pop("_weight_conversions", None)


def load_on_meta(model: Any, tensors: dict[str, Tensor]) -> tuple[Any, dict[str, str]]:
    """As `from_pretrained` would. Returns its report, and the name that each stored tensor has in the model."""
    places = places_of(model, tensors, model.state_dict())
    rules: list[Any] = get_model_conversion_mapping(model)
    loading = LoadStateDictConfig(device_map={"": "meta"}, weight_mapping=rules)
    report, _ = model._load_pretrained_model(model, tensors, None, loading)
    model._adjust_missing_and_unexpected_keys(report)
    return report, places


def prefill(network: Any, ids: Tensor, settings: Any, state: dict[str, Any]) -> Any:
    """The first pass of `generate`, which fills the cache. `state` is its `model_kwargs`."""
    return network._prefill(ids, settings, state)


def after_pass(network: Any, outputs: Any, state: dict[str, Any]) -> dict[str, Any]:
    """With the cache of `outputs`, and with the masks and positions one token longer."""
    longer: dict[str, Any] = network._update_model_kwargs_for_generation(
        outputs, state, is_encoder_decoder=network.config.is_encoder_decoder
    )
    return longer
