"""Resolving which layers and matrices get a LoRA adapter."""

import math
import re

from trainwright.backend.config.schema import LoraConfig, RunConfig
from trainwright.backend.errors import Problem, refusal
from trainwright.backend.store.model_description import Linear, Matrix, ModelDescription, lies_in
from trainwright.backend.store.records import Adapter

_A_NAME = re.compile(r"[\w.-]+")


def resolve_adapter(config: RunConfig, model: ModelDescription) -> Adapter | None:
    if not (lora := config.lora):
        return None
    towers = model.vision_towers if config.model.train_vision else []
    allowed = [linear for linear in model.linears if linear.part != "tower" or lies_in(linear.name, towers)]
    usual = [linear for linear in allowed if linear.adaptable and not (linear.is_head or linear.bypassed)]
    if isinstance(lora.targets, str):
        chosen = [linear for linear in usual if linear.part == "language"]
    else:
        chosen = [linear for target in lora.targets for linear in _named(target, model, allowed, lora.experts)]
    matrices = _expert_matrices(model) if lora.experts else []
    chosen += [linear for linear in usual if lora.experts and linear.part == "expert"]
    for tower in towers:  # It was asked to train, so one that no target reaches is adapted throughout.
        if not any(lies_in(linear.name, [tower]) for linear in chosen):
            inside = [linear for linear in usual if lies_in(linear.name, [tower])]
            chosen += inside
            matrices += [each for each in model.matrices if lies_in(each.name, [tower]) and not inside]
    _require_fit(config, lora, model, chosen, matrices)
    return Adapter(
        rank=lora.rank,
        alpha=2 * lora.rank if lora.alpha == "auto" else lora.alpha,
        dropout=lora.dropout,
        targets=_shortest_names(lora, model, chosen),
        parameters=[matrix.name for matrix in matrices],
        new_modules=model.head_modules if config.task_spec.has_new_head else [],
        unquantized=[*model.head_modules, *model.towers] if model.towers else [],
        embeddings=lora.train_embeddings,
        dora=lora.dora,
        rslora=lora.rslora,
    )


def adapter_size(adapter: Adapter, model: ModelDescription) -> int:
    """In parameters, without what is trained whole."""
    linears = model.linears_named(*adapter.targets)
    widths = [linear.inputs + linear.outputs for linear in linears]
    widths += [
        math.prod(each.shape[:-2]) * sum(each.shape[-2:]) for each in model.matrices if each.name in adapter.parameters
    ]
    return adapter.rank * sum(widths) + adapter.dora * sum(linear.outputs for linear in linears)


def adapter_warnings(adapter: Adapter | None, model: ModelDescription) -> list[Problem]:
    adapted = model.linears_named(*adapter.targets) if adapter else []
    if not (bypassed := _leaves([linear for linear in adapted if linear.bypassed])):
        return []
    message = (
        f"this model's code reads the weight of {', '.join(bypassed)} without calling the layer, at least with some "
        "kernels, and an adapter there then has no effect. Leave it out, or use all-linear."
    )
    return [Problem("lora.targets", message, ("lora.targets=all-linear",))]


def _leaves(linears: list[Linear]) -> list[str]:
    return sorted({linear.name.rpartition(".")[2] for linear in linears})


def _matches(target: str, model: ModelDescription) -> list[Linear]:
    if _A_NAME.fullmatch(target):
        return model.linears_named(target)
    try:
        pattern = re.compile(target)
    except re.error as error:
        message = f"{target} is neither a layer's name nor a regular expression ({error}). Correct it."
        raise refusal("lora.targets", message) from None
    return [linear for linear in model.linears if pattern.fullmatch(linear.name)]


def _named(target: str, model: ModelDescription, allowed: list[Linear], experts: bool) -> list[Linear]:
    """A name such as `q_proj` or `down_proj` reaches into towers and experts only if they were asked for."""
    if not (matched := _matches(target, model)):
        advice = f"Choose among {', '.join(_leaves(allowed))}."
        if not _A_NAME.fullmatch(target) and allowed:
            advice = f"A regular expression must match a whole name, such as {allowed[0].name}. {advice}"
        if any(each.part == "expert" and target.rpartition(".")[2] in each.name for each in model.matrices):
            advice = f"For the routed experts, set lora.experts. {advice}"
        raise refusal("lora.targets", f"{target} matches no layer of this model. {advice}")
    names = {linear.name for linear in allowed}
    if not (matched := [linear for linear in matched if linear.name in names]):
        message = f"{target} matches only layers of a frozen tower. Set model.train_vision, or leave it out."
        raise refusal("lora.targets", message)
    if unfit := [linear.name for linear in matched if not linear.adaptable]:
        raise refusal("lora.targets", f"{target} matches {unfit[0]}, which peft cannot adapt. Leave it out.")
    return [linear for linear in matched if experts or linear.part != "expert"] or matched


def _expert_matrices(model: ModelDescription) -> list[Matrix]:
    matrices = [each for each in model.matrices if each.part == "expert"]
    if not matrices and not any(linear.part == "expert" for linear in model.linears):
        message = f"{model.architecture} has no routed experts that peft can adapt. Turn it off."
        raise refusal("lora.experts", message, "lora.experts=false")
    return matrices


def _require_fit(
    config: RunConfig, lora: LoraConfig, model: ModelDescription, chosen: list[Linear], matrices: list[Matrix]
) -> None:
    if not chosen:
        message = f"{model.architecture} has no layer that peft can adapt. Remove the lora section to train it all."
        raise refusal("lora.targets", message)
    if any(linear.is_head for linear in chosen):
        if config.task_spec.has_new_head and model.head_modules:
            message = "names a layer of the classifier's head, which is trained whole. Leave it out."
            raise refusal("lora.targets", message)
        if lora.train_embeddings:
            message = "names the output head, which lora.train_embeddings trains whole. Leave it out."
            raise refusal("lora.targets", message)
    for key, is_set, off in (("dropout", lora.dropout, "0"), ("dora", lora.dora, "false")):
        if matrices and is_set:
            message = f"peft cannot apply it to {matrices[0].name}, which belongs to no linear layer. Set it to {off}."
            raise refusal(f"lora.{key}", message, f"lora.{key}={off}")


def _shortest_names(lora: LoraConfig, model: ModelDescription, chosen: list[Linear]) -> list[str]:
    """Names by which peft finds exactly these layers."""
    names = {linear.name for linear in chosen}
    short = _leaves(chosen)
    asked = [short] if isinstance(lora.targets, str) else [lora.targets, short]
    # Given a short name such as gate_proj, peft would adapt every stacked expert as well.
    for targets in () if model.fused_experts else asked:
        is_exact = {linear.name for linear in model.linears_named(*targets)} == names
        if is_exact and all(map(_A_NAME.fullmatch, targets)) and set(targets).isdisjoint(model.other_layers):
            return targets
    return [linear.name for linear in model.linears if linear.name in names]
