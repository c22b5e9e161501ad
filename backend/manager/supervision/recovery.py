"""What follows a failed attempt. Only kernels and what was left to `auto` may change, and never the recipe."""

from dataclasses import dataclass

from trainwright.backend.config.schema import ComputeConfig, LoraConfig
from trainwright.backend.manager.scheduling.recount import AFTER_OUT_OF_MEMORY
from trainwright.backend.manager.scheduling.submission import restarts_left
from trainwright.backend.manager.supervision.diagnosis import Failure
from trainwright.backend.preflight.compute import unshardable
from trainwright.backend.store.records import Compute, RunSpec, RunState
from trainwright.backend.units import counted


@dataclass(frozen=True)
class Decision:
    words: str
    restart_with: Compute | None = None
    forgiven: bool = False
    """Whether the restart does not count against `recovery.max_restarts`."""
    fix: tuple[str, ...] = ()
    """Where no restart follows, the overrides that the words advise."""


def decide(failure: Failure, spec: RunSpec, state: RunState) -> Decision:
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
    if left > 0 and (changes := _leaner(spec, last_chance=left == 1)):
        reasons = spec.compute.reasons | dict.fromkeys(changes, AFTER_OUT_OF_MEMORY)
        settings = " and ".join(f"compute.{key}={str(value).lower()}" for key, value in changes.items())
        words = f"{failure.cause} Restart {limit - left + 1} of {limit}, with {settings}; the recipe is unchanged."
        return Decision(words, spec.compute.model_copy(update={**changes, "reasons": reasons}))
    advice, fix = _memory_advice(spec)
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


def _leaner(spec: RunSpec, last_chance: bool) -> dict[str, int | bool]:
    asked, floor, tokens = spec.config.compute, spec.data.longest_row, spec.micro_batch_in_effect
    changes: dict[str, int | bool] = {}
    if asked.micro_batch_tokens == "auto" and tokens > floor:
        changes["micro_batch_tokens"] = floor if last_chance else max(floor, tokens // 4)
    may_recompute = asked.activation_checkpointing == "auto" and not spec.compute.activation_checkpointing
    if may_recompute and (last_chance or not changes):
        changes["activation_checkpointing"] = True
    return changes


def _memory_advice(spec: RunSpec) -> tuple[str, tuple[str, ...]]:
    """In words, and as overrides."""
    asked, compute, floor = spec.config.compute, spec.compute, spec.data.longest_row
    if spec.micro_batch_in_effect > floor or not compute.activation_checkpointing or asked.kernels == "none":
        # A resume resolves each `auto` again, and would spend on one setting the memory that the other saves.
        is_least = asked.micro_batch_tokens != "auto" and asked.micro_batch_tokens <= floor
        settings = [f"compute.micro_batch_tokens={floor}"] * (not is_least)
        settings += ["compute.activation_checkpointing=true"] * (asked.activation_checkpointing is not True)
        settings += ["compute.kernels=auto"] * (asked.kernels == "none")
        return f"Resume with {' and '.join(settings)}; the recipe is unchanged.", tuple(settings)
    may_shard = not unshardable(spec.config)
    if may_shard and compute.strategy == "ddp" and compute.ranks > 1:
        leanest = (f"compute.micro_batch_tokens={floor}", "compute.activation_checkpointing=true")
        words = "Resume with compute.strategy=fsdp, which shards the model; the recipe is unchanged."
        return words, ("compute.strategy=fsdp", *leanest)
    start = "Resume on more devices with compute.strategy=fsdp, or start" if may_shard else "Start"
    words = f"{start} a run with LoRA or a lower data.max_length."
    if spec.recipe.adapter or spec.config.model.from_scratch:
        return words, (f"data.max_length={max(2, floor // 2)}",)
    return words, (f"lora.rank={LoraConfig().rank}", "train.learning_rate=auto")
