"""What a run may do with a base model that was published quantized."""

from trainwright.backend.config.schema import RunConfig
from trainwright.backend.errors import Problem
from trainwright.backend.preflight.memory import Workload
from trainwright.backend.store.model_description import ModelDescription, Published
from trainwright.backend.store.records import Compute
from trainwright.backend.units import size

_ORIGINAL = "the model that it was quantized from, which its card names"


def published_base(config: RunConfig, model: ModelDescription) -> Published | None:
    return None if config.model.from_scratch else model.published


def as_published(config: RunConfig, model: ModelDescription) -> RunConfig:
    """LoRA over weights that bitsandbytes has packed already is QLoRA, whether or not `model.quantize` says so."""
    form = published_base(config, model)
    if not (form and form.packed and config.lora) or config.model.quantize != "none":
        return config
    return config.model_copy(update={"model": config.model.model_copy(update={"quantize": form.packed})})


def published_problems(config: RunConfig, model: ModelDescription) -> list[Problem]:
    if (form := published_base(config, model)) is None:
        return []
    fact, quantize = f"{config.model.name} was published in {form.name}", config.model.quantize
    if form.obstacle:
        advice = f"Train {_ORIGINAL}. To save memory there, add a lora section and set model.quantize to 4bit."
        return [Problem("model.name", f"{fact}, {form.obstacle}. {advice}")]
    if form.packed and not config.lora:
        message = f"{fact}, whose packed weights take no gradient. Add a lora section, or train {_ORIGINAL}."
        return [Problem("model.name", message, ("lora.rank=16",))]
    if form.packed and config.task_spec.has_new_head:
        message = f"{fact}, and loading would take a new head for a packed one. Train {_ORIGINAL}, with model.quantize."
        return [Problem("model.name", message)]
    if quantize != (wanted := form.packed or "none"):
        message = f"{fact}, and cannot be quantized a second time. Set it to {wanted}, or train {_ORIGINAL}."
        return [Problem("model.quantize", message, (f"model.quantize={wanted}",))]
    return []


def published_warnings(work: Workload, compute: Compute) -> list[Problem]:
    if (form := work.recipe.published) is None:
        return []
    fact = f"it was published in {form.name}"
    if form.packed:
        return [Problem("model.name", f"{fact}, so the run is QLoRA on those weights, as they are stored.")]
    precision = compute.precision if work.recipe.adapter else "fp32"
    held = size(work.model.parameters * (4 if precision == "fp32" else 2))
    message = (
        f"{fact}, whose kernels cannot train, so its weights are dequantized on loading and take {held} in "
        f"{precision}. {'A merged export' if work.recipe.adapter else 'Each checkpoint'} is a plain model."
    )
    return [Problem("model.name", message)]
