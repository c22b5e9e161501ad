"""When a run will not fit: the smallest change with which it would."""

from collections.abc import Iterator
from dataclasses import replace

from trainwright.backend.config.loading import load_config
from trainwright.backend.data.tokenize.encoding import Encoder
from trainwright.backend.errors import InputError, Problem
from trainwright.backend.preflight.activations import ACTIVATION_KEYS
from trainwright.backend.preflight.compute import place, quantization_problems, resolve_compute
from trainwright.backend.preflight.hardware.machine import Machine
from trainwright.backend.preflight.lora.targets import resolve_adapter
from trainwright.backend.preflight.memory import Workload
from trainwright.backend.preflight.published import published_problems
from trainwright.backend.preflight.recipe import resolve_recipe
from trainwright.backend.store.records import Estimate
from trainwright.backend.units import size

Change = tuple[str, ...]

_SHORTEST_LIMIT = 128


def memory_warnings(work: Workload, encoder: Encoder, machine: Machine, estimate: Estimate) -> list[Problem]:
    if estimate.fits:
        return []
    short = f"each process needs about {size(estimate.peak_bytes)} but has {size(estimate.available_bytes)}."
    for change, effect in _changes(work):
        if (after := _with(change, work, encoder, machine)) and after.fits:
            message = f"{short} With {' and '.join(change)} it needs {size(after.peak_bytes)}; {effect}."
            return [Problem("compute", message, change)]
    return [Problem("compute", f"{short} No setting makes it fit. Choose a smaller model, or a larger machine.")]


def _changes(work: Workload) -> Iterator[tuple[Change, str]]:
    """The mildest first: those that cost only speed, then those that change what is learned."""
    config = work.config
    knobs = ("micro_batch_tokens", *ACTIVATION_KEYS, "attention", "strategy", "processes", "devices")
    freed = tuple(f"compute.{key}=auto" for key in knobs if getattr(config.compute, key) not in ("auto", "cpu"))
    freed += ("compute.kernels=auto",) * (config.compute.kernels == "none")
    same = "what is learned stays the same"
    yield from (((each,), same) for each in freed)
    yield from ((freed[:count], same) for count in range(2, len(freed) + 1))
    yield (*freed, "compute.offload=true"), f"{same}, but it is slower and needs main memory"
    if config.compute.precision == "fp32":
        yield (*freed, "compute.precision=auto"), "matmuls are then rounded to 16 bits"
    lora = () if config.lora else ("lora.rank=16",)
    cut = "longer samples are cut off" if config.sampling else "longer rows are cut"
    methods: list[tuple[Change, str]] = [
        ((), cut),
        (("train.optimizer=adamw_8bit",), "the optimizer's state is rounded"),
        (lora, "only an adapter is trained"),
        ((*lora, "model.quantize=8bit"), "an adapter is trained over rounded weights"),
        ((*lora, "model.quantize=4bit"), "an adapter is trained over rounded weights"),
    ]
    for change, effect in methods[1:]:
        yield from (((*others, *change), effect) for others in dict.fromkeys([(), freed]) if change)
    key, longest = "data.max_length", work.data.longest_item
    if config.sampling:
        key, longest = f"{config.task_spec.section}.max_new_tokens", config.sampling.max_new_tokens
    limit = 1 << (longest - 1).bit_length()
    while (limit := limit // 2) >= _SHORTEST_LIMIT:
        for change, effect in methods:
            yield (*freed, *change, f"{key}={limit}"), f"{effect}{f', and {cut}' * bool(change)}"


def _with(change: Change, work: Workload, encoder: Encoder, machine: Machine) -> Estimate | None:
    """None if the change would be refused."""
    loaded = load_config(work.config.model_dump(), change)
    config = loaded.config
    placement = place(config.compute, machine)
    if loaded.problems or placement.errors or quantization_problems(config, machine):
        return None
    if published_problems(config, work.model):
        return None
    if config.compute.offload and not (placement.gpus and work.recipe.trainable_parameters * 16 < machine.memory_bytes):
        return None
    try:
        adapter = resolve_adapter(config, work.model)
    except InputError:
        return None
    data = work.data
    if config.sampling and (before := work.config.sampling):
        shorter = before.max_new_tokens - config.sampling.max_new_tokens
        data = data.model_copy(update={"longest_row": data.longest_row - shorter})
    elif config.data.max_length != "auto":
        longest = config.task_spec.sequences_per_row * config.data.max_length
        data = data.model_copy(
            update={key: min(getattr(data, key), longest) for key in ("longest_row", "fullest_pack")}
        )
    recipe = resolve_recipe(config, work.model, adapter, encoder, data)
    recipe.frozen_model = work.recipe.frozen_model
    return resolve_compute(replace(work, config=config, data=data, recipe=recipe), placement, machine)[1]
