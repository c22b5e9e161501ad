"""What follows a failed attempt. Only kernels and what was left to `auto` may change, and never the recipe."""

from dataclasses import dataclass

from trainwright.backend.config.schema import ComputeConfig, LoraConfig
from trainwright.backend.manager.scheduling.recount import AFTER_OUT_OF_MEMORY
from trainwright.backend.manager.scheduling.submission import restarts_left
from trainwright.backend.manager.supervision.diagnosis import Failure
from trainwright.backend.preflight.activations import further_savings
from trainwright.backend.preflight.compute import unshardable
from trainwright.backend.preflight.hardware.machine import this_machine
from trainwright.backend.preflight.memory import Workload
from trainwright.backend.store.model_description import read_description
from trainwright.backend.store.records import Compute, RunSpec, RunState
from trainwright.backend.store.run_folder import RunFolder
from trainwright.backend.units import counted


@dataclass(frozen=True)
class Decision:
    words: str
    restart_with: Compute | None = None
    forgiven: bool = False
    """Whether the restart does not count against `recovery.max_restarts`."""
    fix: tuple[str, ...] = ()
    """Where no restart follows, the overrides that the words advise."""


def decide(failure: Failure, run: RunFolder, spec: RunSpec, state: RunState) -> Decision:
    left, limit = restarts_left(spec, state), spec.config.recovery.max_restarts
    if failure.fault == "lasting":
        return Decision(failure.cause, fix=_made_possible(failure.fix, spec.config.compute))
    if failure.fault == "kernel":
        return _without_kernel(failure, spec.compute)
    spent = f" It had used its {counted(limit, 'restart')}." if limit and left <= 0 else ""
    if failure.fault == "passing":
        if left <= 0:
            return Decision(f"{failure.cause}{spent} Resume to go on from the last checkpoint.")
        return Decision(f"{failure.cause} Restart {limit - left + 1} of {limit}.", spec.compute)
    work = Workload(spec.config, read_description(run.base_model), spec.data, spec.recipe)
    if left > 0 and (changes := _leaner(spec, work, last_chance=left == 1)):
        reasons = spec.compute.reasons | dict.fromkeys(changes, AFTER_OUT_OF_MEMORY)
        told = changes | ({"checkpointed_blocks": work.model.layers} if "checkpointed_blocks" in changes else {})
        settings = " and ".join(f"compute.{key}={str(value).lower()}" for key, value in told.items())
        words = f"{failure.cause} Restart {limit - left + 1} of {limit}, with {settings}; the recipe is unchanged."
        return Decision(words, spec.compute.model_copy(update={**changes, "reasons": reasons}))
    advice, fix = _memory_advice(spec, work)
    return Decision(f"{failure.cause}{spent} {advice}", fix=fix)


def _made_possible(fix: tuple[str, ...], asked: ComputeConfig) -> tuple[str, ...]:
    """With the default in place of each setting that a resume would refuse beside it."""
    in_the_way = {
        "compute.devices=cpu": {
            "compute.attention=auto": asked.attention in ("efficient", "cudnn"),
            "compute.kernels=auto": asked.kernels == "liger",
        },
        "compute.precision=fp32": {"compute.attention=auto": asked.attention in ("flash", "cudnn")},
        "compute.strategy=ddp": {"compute.offload=false": asked.offload},
    }
    return (*fix, *(other for each in fix for other, applies in in_the_way.get(each, {}).items() if applies))


def _without_kernel(failure: Failure, compute: Compute) -> Decision:
    """These restarts need no limit, since each name goes off only once."""
    name = failure.kernel
    if not name or name in compute.kernels_off:
        again = f" That was with {name} switched off already." if name else ""
        words = f"{failure.cause}{again} Resume with compute.kernels=none, which runs the model's own code."
        return Decision(words, fix=("compute.kernels=none",))
    title = "all of Liger's kernels" if name == "liger" else name
    words = f"{failure.cause} Restart with {title} switched off; the recipe is unchanged."
    kernels_off = compute.kernels_off | {name: failure.evidence}
    return Decision(words, compute.model_copy(update={"kernels_off": kernels_off}), forgiven=True)


def _leaner(spec: RunSpec, work: Workload, last_chance: bool) -> dict[str, int | bool | None]:
    """The next step, or on the last chance all that are left. The estimate was wrong, so no step is a small one."""
    asked, compute, floor, tokens = spec.config.compute, spec.compute, spec.data.longest_row, spec.micro_batch_in_effect
    changes: dict[str, int | bool | None] = {}
    if asked.micro_batch_tokens == "auto" and tokens > floor:
        changes["micro_batch_tokens"] = floor if last_chance else max(floor, tokens // 4)
        if not last_chance:
            return changes
    if asked.activation_checkpointing == "auto" and not compute.activation_checkpointing:
        changes["activation_checkpointing"] = True
    if asked.checkpointed_blocks == "auto" and compute.checkpointed_blocks:
        changes["checkpointed_blocks"] = None
    for key in _further_savings(work, compute.model_copy(update=changes)):
        # Tiles cost next to nothing in a block that is recomputed, so they do not take a restart of their own.
        if getattr(asked, key) == "auto" and (last_chance or not changes or key == "tiled_mlp"):
            changes[key] = True
    return changes


def _further_savings(work: Workload, compute: Compute) -> list[str]:
    return further_savings(work, compute, this_machine().memory_bytes)


def _memory_advice(spec: RunSpec, work: Workload) -> tuple[str, tuple[str, ...]]:
    """In words, and as overrides."""
    asked, compute, floor = spec.config.compute, spec.compute, spec.data.longest_row
    # A resume resolves each `auto` again, and would spend on one setting the memory that another saves.
    is_least = asked.micro_batch_tokens != "auto" and asked.micro_batch_tokens <= floor
    leanest = [f"compute.micro_batch_tokens={floor}"] * (not is_least)
    leanest += ["compute.activation_checkpointing=true"] * (asked.activation_checkpointing is not True)
    leanest += ["compute.checkpointed_blocks=auto"] * (asked.checkpointed_blocks != "auto")
    leanest += ["compute.activation_offloading=true"] * (
        compute.activation_offloading and asked.activation_offloading == "auto"
    )
    leanest += ["compute.kernels=auto"] * (asked.kernels == "none")
    recomputes_all = compute.blocks_recomputed(work.model.layers) == work.model.layers
    if spec.micro_batch_in_effect > floor or not recomputes_all or asked.kernels == "none":
        return f"Resume with {' and '.join(leanest)}; the recipe is unchanged.", tuple(leanest)
    may_shard = not unshardable(spec.config)
    if may_shard and compute.strategy == "ddp" and compute.ranks > 1:
        words = "Resume with compute.strategy=fsdp, which shards the model; the recipe is unchanged."
        return words, ("compute.strategy=fsdp", *leanest)
    if further := [f"compute.{key}=true" for key in _further_savings(work, compute)]:
        return f"Resume with {' and '.join([*further, *leanest])}; the recipe is unchanged.", (*further, *leanest)
    start = "Resume on more devices with compute.strategy=fsdp, or start" if may_shard else "Start"
    key, length = "data.max_length", floor
    if (sampling := spec.config.sampling) and 2 * sampling.max_new_tokens >= floor:
        key, length = f"{spec.config.task_spec.section}.max_new_tokens", sampling.max_new_tokens
    elif sampling:
        length -= sampling.max_new_tokens
    words = f"{start} a run with LoRA or a lower {key}."
    if spec.recipe.adapter or spec.config.model.from_scratch:
        return words, (f"{key}={max(2, length // 2)}",)
    return words, (f"lora.rank={LoraConfig().rank}", "train.learning_rate=auto")
