"""The layers and matrices of a model that an adapter could be put on, and what each of them is part of."""

import ast
import functools
import inspect
import re
import textwrap
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from trainwright.backend.core.modeling.peft_internals import as_loaded, refuses_layer
from trainwright.backend.core.modeling.transformers_internals import places_of
from trainwright.backend.store.model_description import Linear, Matrix, Part, Routing, lies_in

_READS_WEIGHT = re.compile(r"(?<!isinstance\()self\.(\w+)\.weight\b(?!\.dtype|\.device|\.shape|\[)")
_EXPERTS_PER_TOKEN = re.compile(r"(moe_)?top_?k(_experts)?|(num_)?experts_per_tok(en)?|num_selected_experts|moe_k")


def linear_layers(model: Any, heads: Collection[str], towers: Collection[str]) -> list[Linear]:
    """Of a model on the meta device."""
    parts, found = _parts(model, towers), []
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear | Conv1D):
            owner, _, leaf = name.rpartition(".")
            transposed = isinstance(module, Conv1D)
            outputs, inputs = module.weight.shape[:: -1 if transposed else 1]
            parent = model.get_submodule(owner)
            # Asking peft costs seconds, and it declines only layers of state-space mixers, which have a convolution.
            is_refused = hasattr(parent, "conv1d") and refuses_layer(model, leaf)
            found.append(
                Linear(
                    name=name,
                    inputs=inputs,
                    outputs=outputs,
                    is_head=lies_in(name, heads),
                    transposed=transposed,
                    part=parts[name],
                    bypassed=leaf in _weights_read_by(type(parent)),  # type: ignore[arg-type]
                    adaptable=_maps_rows(module, inputs, outputs) and not is_refused,
                )
            )
    lost = _lost_on_loading(model, [linear.name for linear in found])
    return [linear.model_copy(update={"adaptable": False}) if linear.name in lost else linear for linear in found]


def _lost_on_loading(model: Any, names: list[str]) -> set[str]:
    """peft renames an adapter's tensors by the rules for the base's, and some rules spoil a name that is right."""
    keys = {f"base_model.model.{name}.lora_A.weight": name for name in names}
    # Some rules apply only from the start of a name, and peft puts its prefix before those.
    places = places_of(model, [*keys, *(key.removeprefix("base_model.model.") for key in keys)], {})
    moved = {key.removeprefix("base_model.model.") for key, to in places.items() if to != key}
    renamed = {key: torch.empty(1, 1, device="meta") for key in keys if key.removeprefix("base_model.model.") in moved}
    if not renamed:
        return set()
    import peft

    return {keys[key] for key in renamed.keys() - as_loaded(model, peft.LoraConfig(), renamed).keys()}


def lone_matrices(model: Any, towers: Collection[str]) -> list[Matrix]:
    """The stacked weights of routed experts, and the weights that a tower keeps in no layer of torch's."""
    parts, found = _parts(model, towers), []
    for name, value in model.named_parameters():
        owner = name.rpartition(".")[0]
        is_stack = parts[owner] == "expert" and value.ndim == 3
        is_projection = owner in towers and value.ndim == 2 and min(value.shape) > 1
        if is_stack or (is_projection and not isinstance(model.get_submodule(owner), nn.Linear | nn.Embedding)):
            found.append(Matrix(name=name, part=parts[owner], shape=list(value.shape)))
    return found


def routing_of(model: Any, towers: Collection[str]) -> Routing | None:
    """Read from the routers and the layers that hold the experts, or else from the config."""
    parts, text = _parts(model, towers), model.config.get_text_config()
    holders = {name.rpartition(".")[0] for name, part in parts.items() if part == "expert"}
    if not holders:
        return None
    layers = [each for name, each in model.named_modules() if name in holders or parts[name] == "router"]

    def counts(owners: list[Any]) -> list[int]:
        named = (value for each in owners for key, value in vars(each).items() if _EXPERTS_PER_TOKEN.fullmatch(key))
        return [value for value in named if type(value) is int and value > 0]

    # Experts that are not told the routing, as Llama 4's, each run on every token.
    stacks = {name.rpartition(".")[0]: len(each) for name, each in model.named_parameters() if each.ndim == 3}
    unrouted = [count for name, count in stacks.items() if parts[name] == "expert" and _takes_one_input(model, name)]
    return Routing(
        experts_per_token=max(unrouted or counts(layers) or counts([text]), default=None),
        balancing_loss=bool(getattr(text, "output_router_logits", False)),
    )


def _takes_one_input(model: nn.Module, name: str) -> bool:
    parameters = inspect.signature(model.get_submodule(name).forward).parameters.values()
    return [each.kind for each in parameters] == [inspect.Parameter.POSITIONAL_OR_KEYWORD]


def _parts(model: nn.Module, towers: Collection[str]) -> dict[str, Part]:
    """By module. A module is part of whatever its parent is, unless that is the language model at large."""
    parts: dict[str, Part] = {"": "language"}
    for name, module in model.named_modules(remove_duplicate=False):
        children = dict(module.named_children())
        routed = {leaf for leaf, child in children.items() if _holds_routed_experts(leaf, child)}
        for leaf, child in module._modules.items():
            path, part = f"{name}.{leaf}".removeprefix("."), parts[name]
            if path in towers:
                part = "tower"
            elif part != "tower" and routed and re.search(r"(?i)^(shared_expert_)?gate |router", _title(leaf, child)):
                part = "router"
            elif part == "language" and leaf in routed:
                part = "expert"
            parts[path] = part
    return parts


def _title(leaf: str, module: nn.Module | None) -> str:
    return f"{leaf} {type(module).__name__}"


def _holds_routed_experts(leaf: str, module: nn.Module) -> bool:
    return "share" not in leaf and bool(re.search(r"(?i)experts( |$)", _title(leaf, module)))


@functools.cache
def _weights_read_by(kind: type) -> set[str]:
    """The layers whose weight this class uses without calling them, perhaps only on a GPU or only in decoding."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(kind)))
    except (OSError, TypeError, SyntaxError):
        return set()
    methods = [each for each in ast.walk(tree) if isinstance(each, ast.FunctionDef)]
    running = (ast.unparse(each) for each in methods if not re.search("init|reset|tie|resize", each.name))
    return {leaf for source in running for leaf in _READS_WEIGHT.findall(source)}


def _maps_rows(layer: nn.Module, inputs: int, outputs: int) -> bool:
    """Some subclasses of `Linear` return a tuple, or multiply in groups. An adapter's output cannot be added there."""
    if type(layer).forward in (nn.Linear.forward, Conv1D.forward):
        return True
    try:
        result = layer(torch.empty(2, 3, inputs, device="meta", dtype=next(layer.parameters()).dtype))
    except (RuntimeError, TypeError, ValueError, IndexError):
        return False
    return isinstance(result, Tensor) and result.shape == (2, 3, outputs)
