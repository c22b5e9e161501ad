"""The merge, and its proof. It is computed in fp32, where a fault cannot hide behind rounding, and rounded once."""

import copy
import functools
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from trainwright.backend.checkpoints.outputs import BOUNDS, Conversion, Finding, Job, Recorded
from trainwright.backend.core.device import DTYPES
from trainwright.backend.core.merging.layout import as_stored, stored_types
from trainwright.backend.core.merging.shards import write_shards
from trainwright.backend.core.merging.streamed import Streamed, skeleton_of, stream
from trainwright.backend.core.modeling.probing import difference, difference_from, logits_of
from trainwright.backend.core.modeling.quantization import roundings
from trainwright.backend.core.modeling.stock import add_adapter, base_config
from trainwright.backend.core.modeling.weights.deferred import Deferred, computed, forget, values_of
from trainwright.backend.core.modeling.weights.stored import plain_config, quantization_of, stored_weights
from trainwright.backend.units import number

_Layers = dict[tuple[nn.Module, str], Any]
"""peft's layers, by the module and the name of the parameter that each adapts."""


def merge(job: Job, conversion: Conversion, recorded: Recorded, device: torch.device) -> Finding:
    assert job.base and recorded.probe
    base, config = stored_weights(job.base), base_config(job.base, recorded, job.trust_code)
    is_published = quantization_of(config.to_dict()) is not None
    plain_config(config)
    loaded = stream(skeleton_of(config, recorded, job.trust_code), base, recorded, device)
    network, rows, found = loaded.network, recorded.probe.rows, Finding()
    if recorded.loading.labels and type(network).__name__ not in (config.architectures or ()):
        # Another class has no use for the head of the base's own task.
        base = {name: tensor for name, tensor in base.items() if name in loaded.used}
    if recorded.quantize != "none" and not is_published:
        _round_as_trained(network, skeleton_of(config, recorded, job.trust_code), recorded)
    if recorded.loading.grown_rows:
        _grow(network, recorded.loading.grown_rows)
    shared = _shared_names(network)
    model = add_adapter(network, job.model)
    if not recorded.loading.labels:
        with model.disable_adapter():
            found.base_difference = difference_from(recorded.probe, logits_of(network, rows, device))
    layers = _adapted_layers(network)
    adapted, unreached = _run(network, layers, rows, device)
    _unload(model, network)

    # A module that was trained whole no longer shares its tensor.
    unties = _adapts_a_tied_weight(network, layers) or shared != _shared_names(network)
    found.tied = None if (head := network.get_output_embeddings()) is None else not unties and _is_tied(network, head)
    tensors = as_stored(network, base, loaded.origins, dict(_changed(loaded, layers, shared if unties else set())))
    config = _merged_config(network, False if unties else found.tied)
    merged = stream(skeleton_of(config, recorded, job.trust_code), tensors, recorded, device).network
    paths = {module: path for path, module in network.named_modules()}
    alone = [_layer_difference(each, merged.get_submodule(paths[each.get_base_layer()]), device) for each in unreached]
    found.merge_difference = max([difference(logits_of(merged, rows, device), adapted), *alone])
    forget()
    if found.merge_difference > BOUNDS["fp32"]:
        found.faults.append(
            f"Merged, this is not the model that was trained: its outputs differ from those of base plus adapter by "
            f"{number(found.merge_difference)} of the largest logit. Export the adapter without merging it."
        )
        return found

    wanted = DTYPES[conversion.dtype]
    types = stored_types(tensors, stored_weights(job.base, wanted), loaded.origins, wanted)
    write_shards(conversion.to, tensors, types)
    for part in _with_parts(config):
        part.dtype = wanted
    config.save_pretrained(conversion.to)
    return found


def _round_as_trained(network: Any, skeleton: Any, recorded: Recorded) -> None:
    """The adapter was trained to suit the quantized weights, so it goes into those and not into the originals."""
    rounded = roundings(skeleton, recorded.quantize, DTYPES[recorded.precision], recorded.loading.left_whole)
    for name, rounding in rounded.items():
        layer = network.get_submodule(name)
        layer.weight = nn.Parameter(computed(layer.weight, functools.partial(rounding, layer.weight)), False)


def _grow(network: Any, rows: int) -> None:
    """In memory, as the adapter's own copy of them is."""
    layers = list(filter(None, (network.get_input_embeddings(), network.get_output_embeddings())))
    read = {id(value): nn.Parameter(values_of(value).clone()) for layer in layers for value in layer.parameters()}
    for module in network.modules():
        for name, value in list(module.named_parameters(recurse=False)):
            setattr(module, name, read.get(id(value), value))
    network.resize_token_embeddings(rows, mean_resizing=False)


def _adapted_layers(network: nn.Module) -> _Layers:
    layers: list[Any] = [layer for layer in network.modules() if hasattr(layer, "lora_A")]
    return {(layer.get_base_layer(), getattr(layer, "parameter_name", "weight")): layer for layer in layers}


def _run(network: Any, layers: _Layers, rows: list[list[int]], device: torch.device) -> tuple[Tensor, list[Any]]:
    """The logits, and the adapted linear layers that text does not reach, such as a tower's."""
    unreached = dict.fromkeys(layer for (_, name), layer in layers.items() if name == "weight")

    def note(layer: nn.Module, *_: Any) -> None:
        unreached.pop(layer, None)

    with ExitStack() as hooks:
        for layer in unreached:
            hooks.enter_context(layer.register_forward_hook(note))
        return logits_of(network, rows, device), list(unreached)


def _unload(model: Any, network: nn.Module) -> None:
    """Take out peft's layers. Of a module that was trained whole, peft would keep the untrained copy."""
    for path, module in list(network.named_modules()):
        if isinstance(trained := getattr(module, "modules_to_save", None), nn.ModuleDict):
            network.set_submodule(path, trained[model.active_adapter])
    model.unload()


def _layer_difference(adapted: Any, merged: nn.Module, device: torch.device) -> float:
    inputs = torch.randn(8, adapted.in_features, generator=torch.Generator().manual_seed(0)).to(device)
    return difference(merged(inputs), adapted(inputs))


def _is_tied(network: Any, head: Any) -> bool:
    return head.weight is network.get_input_embeddings().weight


def _adapts_a_tied_weight(network: nn.Module, layers: _Layers) -> bool:
    """Merging into a head that shares its tensor would change the embeddings too."""
    users = Counter(id(value) for module in network.modules() for value in module.parameters(recurse=False))
    return any(users[id(getattr(module, name))] > 1 for module, name in layers)


def _shared_names(network: nn.Module) -> set[str]:
    state = network.state_dict(keep_vars=True)
    users = Counter(map(id, state.values()))
    return {name for name, value in state.items() if users[id(value)] > 1}


def _changed(loaded: Streamed, layers: _Layers, untied: set[str]) -> Iterator[tuple[str, Tensor]]:
    """The tensors that the base does not store as they are now."""
    for name, value in loaded.network.state_dict(keep_vars=True).items():
        path, _, own_name = name.rpartition(".")
        layer = layers.get((loaded.network.get_submodule(path), own_name))
        is_new = name in loaded.lacking or name in untied
        if layer and (is_new or name in loaded.origins):
            yield name, computed(value, functools.partial(_merged_weight, layer, own_name))
        elif is_new or (name in loaded.origins and not (isinstance(value, Deferred) and value.sources)):
            yield name, value


def _merged_weight(layer: Any, name: str) -> Tensor:
    """By peft's own arithmetic, on a copy that is in the layer for that long."""
    module = layer.get_base_layer()
    original = getattr(module, name)
    setattr(module, name, nn.Parameter(values_of(original).clone(), requires_grad=False))
    try:
        layer.merge()
        return values_of(getattr(module, name))
    finally:
        layer.merged_adapters.clear()
        setattr(module, name, original)


def _merged_config(network: Any, tied: bool | None) -> Any:
    config = copy.deepcopy(network.config)
    config.architectures = [type(network).__name__]
    if tied is not None and tied != getattr(config, "tie_word_embeddings", tied):
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = tied
    return config


def _with_parts(config: Any) -> Iterator[Any]:
    yield config
    for name in config.sub_configs:
        if part := getattr(config, name, None):
            yield from _with_parts(part)
