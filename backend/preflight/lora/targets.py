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
    experts = _routed_experts(model) if lora.experts else []
    if isinstance(lora.targets, str):
        chosen = [linear for linear in usual if linear.part == "language"]
    else:
        chosen = [linear for target in lora.targets for linear in _named(target, model, allowed, experts)]
        patterns = [re.compile(target) for target in lora.targets if not _A_NAME.fullmatch(target)]
        experts = [each for each in experts if any(one.fullmatch(each.name) for one in patterns)] or experts
    chosen += [each for each in experts if isinstance(each, Linear)]
    matrices = [each for each in experts if isinstance(each, Matrix)]
    for tower in towers:  # It was asked to train, so one that no target reaches is adapted throughout.
        if not any(lies_in(linear.name, [tower]) for linear in chosen):
            inside = [linear for linear in usual if lies_in(linear.name, [tower])]
            chosen += inside
            matrices += [each for each in model.matrices if lies_in(each.name, [tower]) and not inside]
    return adapter_on(config, lora, model, chosen, matrices)


def adapter_on(
    config: RunConfig, lora: LoraConfig, model: ModelDescription, chosen: list[Linear], matrices: list[Matrix]
) -> Adapter:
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


def _reaches(target: str, layer: Linear | Matrix) -> bool:
    if not _A_NAME.fullmatch(target):
        try:
            return bool(re.fullmatch(target, layer.name))
        except re.error as error:
            message = f"{target} is neither a layer's name nor a regular expression ({error}). Correct it."
            raise refusal("lora.targets", message) from None
    # People know the halves of a stack such as gate_up_proj by their own names.
    is_half = isinstance(layer, Matrix) and set(target.split("_")) <= set(layer.name.rpartition(".")[2].split("_"))
    return is_half or f".{layer.name}".endswith(f".{target}")


def _named(target: str, model: ModelDescription, allowed: list[Linear], experts: list[Linear | Matrix]) -> list[Linear]:
    """Without routers and routed experts, unless it names nothing else."""
    matched = [linear for linear in allowed if _reaches(target, linear)]
    chosen = [linear for linear in matched if linear.part not in ("router", "expert")]
    if not chosen and any(_reaches(target, each) for each in experts):
        return []
    if unfit := [linear.name for linear in chosen or matched if not linear.adaptable]:
        raise refusal("lora.targets", f"{target} matches {unfit[0]}, which peft cannot adapt. Leave it out.")
    if matched:
        return chosen or matched
    if any(_reaches(target, linear) for linear in model.linears):
        message = f"{target} matches only layers of a frozen tower. Set model.train_vision, or leave it out."
        raise refusal("lora.targets", message)
    advice = f"Choose among {', '.join(_leaves(allowed))}."
    if any(each.part == "expert" and _reaches(target, each) for each in model.matrices):
        advice = f"For the routed experts, set lora.experts. {advice}"
    elif not _A_NAME.fullmatch(target) and allowed:
        advice = f"A regular expression must match a whole name, such as {allowed[0].name}. {advice}"
    raise refusal("lora.targets", f"{target} matches no layer of this model. {advice}")


def _routed_experts(model: ModelDescription) -> list[Linear | Matrix]:
    layers: list[Linear | Matrix] = [*model.matrices, *(linear for linear in model.linears if linear.adaptable)]
    if not (experts := [each for each in layers if each.part == "expert"]):
        message = f"{model.architecture} has no routed experts that peft can adapt. Turn it off."
        raise refusal("lora.experts", message, "lora.experts=false")
    return experts


def _require_fit(
    config: RunConfig, lora: LoraConfig, model: ModelDescription, chosen: list[Linear], matrices: list[Matrix]
) -> None:
    if not chosen and not matrices:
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
    # Given a short name such as gate_proj, peft would adapt every stacked expert as well. On a wrapper's text-only
    # class it would make an adapter that none of the stored tensors fits, where full names give an error.
    for targets in () if model.fused_experts or model.towers else asked:
        is_exact = {linear.name for linear in model.linears_named(*targets)} == names
        if is_exact and all(map(_A_NAME.fullmatch, targets)) and set(targets).isdisjoint(model.other_layers):
            return targets
    return [linear.name for linear in model.linears if linear.name in names]
