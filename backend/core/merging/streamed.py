"""A model that transformers itself loads, in fp32, but whose weights stay in their files."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import PreTrainedModel

from trainwright.backend.checkpoints.outputs import Recorded
from trainwright.backend.core.modeling.stock import model_class
from trainwright.backend.core.modeling.weights.deferred import Deferred, recording, stored, values_of


@dataclass(frozen=True)
class Streamed:
    network: Any
    origins: dict[str, Deferred]
    """Each parameter that was stored, as loading made it. One that is only tied to another is not here."""
    used: set[str]
    """The stored tensors that became a parameter or a buffer."""
    lacking: set[str]
    """The tensors that loading had to make up, since none of that name and shape was stored."""


def skeleton_of(config: Any, recorded: Recorded, trust: bool) -> Any:
    kind, config = model_class(recorded), copy.deepcopy(config)
    with torch.device("meta"):
        return kind(config) if issubclass(kind, PreTrainedModel) else kind.from_config(config, trust_remote_code=trust)


def stream(skeleton: Any, weights: Mapping[str, Deferred], recorded: Recorded, device: torch.device) -> Streamed:
    """Loading renames, joins and splits the stored tensors as ever, and each result remembers how.

    It loads for the CPU, since on a GPU it would reserve memory for the whole model.
    """
    widened = {name: stored(name, _widened(each), each.read) for name, each in weights.items()}
    first_places: dict[int, tuple[nn.Module, str, Deferred]] = {}

    def note(module: nn.Module, name: str, value: Tensor | None) -> None:
        if isinstance(value, Deferred):
            first_places.setdefault(id(value), (module, name, value))

    with recording(), register_module_parameter_registration_hook(note):
        network, report = type(skeleton).from_pretrained(
            None,
            config=skeleton.config,
            state_dict=widened,
            dtype=torch.float32,
            attn_implementation=recorded.attention,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    paths = {module: f"{path}." if path else "" for path, module in network.named_modules()}
    used = {source for *_, value in first_places.values() for source in value.sources}
    used.update(*(buffer.sources for buffer in network.buffers() if isinstance(buffer, Deferred)))
    _place(network, device)
    # A copy, which keeps its sources if the adapter overwrites the parameter.
    origins: dict[str, Any] = {paths[module] + name: value.detach() for module, name, value in first_places.values()}
    lacking = {*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])}
    return Streamed(network, origins, used, lacking)


def _place(network: nn.Module, device: torch.device) -> None:
    """Only matrices stay deferred. A model may hand a vector or a buffer straight to a kernel, by its address."""

    def placed(value: Tensor) -> Tensor:
        return value.on(device) if isinstance(value, Deferred) and value.dim() > 1 else _in_memory(value, device)

    parameters = {id(value): nn.Parameter(placed(value), requires_grad=False) for value in network.parameters()}
    slots = [(module, *each) for module in network.modules() for each in module.named_parameters(recurse=False)]
    for module, name, value in slots:
        setattr(module, name, parameters[id(value)])
    for module in network.modules():
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            setattr(module, name, _in_memory(buffer, device))


def _in_memory(tensor: Tensor, device: torch.device) -> Tensor:
    return values_of(tensor).to(device, copy=True)


def _widened(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=torch.float32 if tensor.is_floating_point() else tensor.dtype, device="meta")
