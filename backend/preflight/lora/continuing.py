"""Resolving a run's adapter from the one that `model.name` names. Each of its tensors gets a place, or is refused."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path

from pydantic import ValidationError

from trainwright.backend.checkpoints.base.adapter import ADAPTER_FOLDER, AdapterTensors
from trainwright.backend.checkpoints.outputs import read_recorded
from trainwright.backend.config.schema import LoraConfig, RunConfig
from trainwright.backend.errors import InputError, Problem, refusal
from trainwright.backend.preflight.lora.locating import FoundAdapter
from trainwright.backend.preflight.lora.targets import adapter_on, resolve_adapter
from trainwright.backend.store.model_description import Linear, Matrix, ModelDescription, lies_in
from trainwright.backend.store.records import Adapter
from trainwright.backend.units import word

_PEFT_NAMES = {
    "rank": "r",
    "alpha": "lora_alpha",
    "dropout": "lora_dropout",
    "dora": "use_dora",
    "rslora": "use_rslora",
}
_PEFT_DEFAULTS = {"r": 8, "lora_alpha": 8, "lora_dropout": 0.0, "use_dora": False, "use_rslora": False}


def with_own_settings(config: RunConfig, found: FoundAdapter) -> RunConfig:
    """With the adapter's settings as its `lora` section. Its dropout is no part of its weights, and may change."""
    settings = _PEFT_DEFAULTS | {key: value for key, value in found.settings.items() if value is not None}
    try:
        own = LoraConfig.model_validate({ours: settings[theirs] for ours, theirs in _PEFT_NAMES.items()})
    except ValidationError as error:
        key = _PEFT_NAMES[str(error.errors()[0]["loc"][0])]
        message = f"{found.source.name} sets {key} to {settings[key]!s:.40}, which is not allowed. Mend its config."
        raise refusal("model.name", message) from None
    asked = config.lora.model_dump(exclude_unset=True) if config.lora else {}
    if conflicts := [
        _conflict(key, asked[key], getattr(own, key))
        for key in ("rank", "alpha", "dora", "rslora")
        if asked.get(key, "auto") not in ("auto", getattr(own, key))
    ]:
        raise InputError(*conflicts)
    return config.model_copy(update={"lora": own.model_copy(update=asked | {"alpha": own.alpha})})


def _conflict(key: str, asked: bool | float, own: bool | float) -> Problem:
    asked_words, own_words = (f"{each:g}" if isinstance(each, float) else word(each) for each in (asked, own))
    message = f"is {asked_words}, but the adapter in model.name has {own_words}, which cannot change. Leave it out."
    return Problem(f"lora.{key}", message, (f"lora.{key}={own_words.replace(',', '')}",))


def continued_adapter(
    config: RunConfig, found: FoundAdapter, model: ModelDescription, folder: Path
) -> tuple[RunConfig, Adapter]:
    """`folder` holds the model's description. The config gains the adapter's targets."""
    assert config.lora
    tensors = AdapterTensors.of(folder / ADAPTER_FOLDER)
    linears, matrices = _adapted(config, found, model, tensors)
    plain = config.lora.model_copy(update={"targets": LoraConfig().targets})
    adapter = adapter_on(config, plain, model, linears, matrices)
    own = {"targets": adapter.targets or plain.targets}
    own_experts = "expert" in {each.part for each in linears} | {each.part for each in matrices}
    _require_same_layers(config, model, adapter, own["targets"], own_experts)

    heads = adapter.new_modules
    replaced = {name: shape for name, shape in tensors.whole.items() if not lies_in(name, heads)}
    saved = {
        module: [name for name in replaced if f".{module}." in f".{name}"]
        for module in map(str, found.settings.get("modules_to_save") or ())
    }
    trained = {name for names in saved.values() for name in names}
    embeddings = {name for name, shape in replaced.items() if shape[:1] == [model.embedding_rows]}
    if stray := sorted(replaced.keys() - trained - embeddings):
        raise _no_place(config, found, model, stray[0])
    if adapter.embeddings and trained & embeddings:
        message = "is not needed: the adapter trains its embeddings already, as modules_to_save. Leave it out."
        raise refusal("lora.train_embeddings", message, "lora.train_embeddings=false")
    adapter.start, adapter.saved_modules = found.source, [module for module, names in saved.items() if names]
    adapter.saved_parameters = sum(math.prod(replaced[name]) for name in trained)
    adapter.embedding_rows = model.embedding_rows if embeddings else None
    lora = config.lora.model_copy(update=own | {"experts": own_experts})
    return config.model_copy(update={"lora": lora}), adapter


def _adapted(
    config: RunConfig, found: FoundAdapter, model: ModelDescription, tensors: AdapterTensors
) -> tuple[list[Linear], list[Matrix]]:
    """By its tensors, which settles whatever its config says in patterns, layer numbers and exclusions."""
    assert config.lora
    endings = tuple(f".{name}" for name in found.settings.get("target_parameters") or ())
    owned = (each for each in model.matrices if each.name.rpartition(".")[0] in tensors.lora)
    matrices = [each for each in owned if f".{each.name}".endswith(endings)]
    linears = [each for each in model.linears if each.name in tensors.lora and each.adaptable]
    placed = {each.name for each in linears} | {each.name.rpartition(".")[0] for each in matrices}
    if stray := sorted(tensors.lora.keys() - placed):
        raise _no_place(config, found, model, stray[0])
    if not placed:
        raise refusal("model.name", f"{found.source.name} holds no LoRA tensors. Save the adapter again.")
    rank = config.lora.rank
    for linear in linears:
        wanted = [[rank, linear.inputs], [linear.outputs, rank], *[[linear.outputs]] * config.lora.dora]
        if (shapes := [shape for _, shape in sorted(tensors.lora[linear.name].items())]) != wanted:
            message = (
                f"{found.source.name} has tensors of the shapes {shapes} for {linear.name}, where its config and base "
                f"call for {wanted}. If it was made for another base, give that as model.base."
            )
            raise refusal("model.name", message)
    layers: list[Linear | Matrix] = [*linears, *matrices]
    if not config.model.train_vision and (tower := [each for each in layers if each.part == "tower"]):
        message = f"is off, but the adapter has a layer in a tower ({tower[0].name}), which would train. Turn it on."
        raise refusal("model.train_vision", message, "model.train_vision=true")
    return linears, matrices


def _no_place(config: RunConfig, found: FoundAdapter, model: ModelDescription, name: str) -> InputError:
    message = (
        f"{found.source.name} has a tensor for {name:.200}, which cannot be trained in {model.architecture}, the class "
        f"that {config.task} trains. Choose the task that the adapter was made for, or merge it with peft first."
    )
    return refusal("model.name", message)


def _require_same_layers(
    config: RunConfig, model: ModelDescription, adapter: Adapter, targets: object, experts: bool
) -> None:
    assert config.lora
    asked = config.lora.model_fields_set
    if "experts" in asked and config.lora.experts != experts:
        raise InputError(_conflict("experts", config.lora.experts, experts))
    if "targets" in asked and config.lora.targets != targets:
        other = resolve_adapter(config, model)
        if other and model.linears_named(*other.targets) != model.linears_named(*adapter.targets):
            own = ", ".join(adapter.targets)
            message = f"names other layers than the adapter in model.name has ({own:.200}). Leave it out."
            raise refusal("lora.targets", message, *[f"lora.targets=[{own}]"] * bool(own))


def continuing_warnings(config: RunConfig, folder: Path) -> Iterator[Problem]:
    with contextlib.suppress(InputError):
        if (quantize := read_recorded(folder / ADAPTER_FOLDER).quantize) != config.model.quantize:
            message = f"is {config.model.quantize}, but the adapter was trained with {quantize}, so it will differ."
            yield Problem("model.quantize", message, (f"model.quantize={quantize}",))
