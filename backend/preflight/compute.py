"""Resolving the `compute` section against the machine."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from trainwright.backend.config.keys import KEYS
from trainwright.backend.config.schema import ComputeConfig, Precision, RunConfig, StrategyName
from trainwright.backend.errors import Problem, how_to_install
from trainwright.backend.preflight.activations import activation_errors, fit_activations, fits_safely
from trainwright.backend.preflight.hardware.choice import choose_devices
from trainwright.backend.preflight.hardware.kernels import liger_errors, liger_warnings
from trainwright.backend.preflight.hardware.machine import Machine
from trainwright.backend.preflight.memory import Workload
from trainwright.backend.store.records import Compute, Estimate
from trainwright.backend.telemetry.readings import GpuReading
from trainwright.backend.units import counted


@dataclass(frozen=True)
class Placement:
    gpus: list[GpuReading]
    """Those among which it takes `processes`. Empty on a CPU."""
    processes: int
    precision: Precision
    reasons: dict[str, str]
    errors: list[Problem] = field(default_factory=list)
    warnings: list[Problem] = field(default_factory=list)
    may_widen: bool = False
    """Whether it may wait for more of `gpus`, if it does not fit on `processes` of them."""


def threads_each(placement: Placement, machine: Machine) -> int:
    return max(1, machine.cores // (len(machine.gpus) if placement.gpus else placement.processes))


def place(asked: ComputeConfig, machine: Machine) -> Placement:
    """The devices and precision, which need no knowledge of the model."""
    choice = choose_devices(asked, machine)
    gpus, processes, errors, warnings = choice.gpus, choice.processes, choice.errors, choice.warnings

    ampere = bool(gpus) and all(gpu.has_bf16 for gpu in gpus)
    native_bf16 = ampere if gpus else machine.cpu_has_bf16
    best: Precision = "bf16" if native_bf16 else "fp16" if gpus else "fp32"
    precision = best if asked.precision == "auto" else asked.precision
    reason = f"this {'GPU' if gpus else 'CPU'} has {'' if native_bf16 else 'no '}native bf16"
    if precision == "bf16" and gpus and not ampere:
        errors.append(Problem("compute.precision", "this GPU has no bf16, which came with Ampere. Use fp16."))
    elif not gpus and precision not in ("fp32", best):
        message = f"this CPU emulates {precision}, several times slower than {best}. Use auto unless you need it."
        warnings.append(Problem("compute.precision", message))

    if asked.attention in ("efficient", "cudnn") and not gpus:
        errors.append(Problem("compute.attention", f"{asked.attention} exists only on CUDA. Use flash, math or auto."))
    elif asked.attention in ("flash", "cudnn") and gpus and (precision == "fp32" or not ampere):
        message = f"{asked.attention} needs bf16 or fp16, and an Ampere or newer GPU. Use efficient or auto."
        errors.append(Problem("compute.attention", message))
    elif asked.attention == "cudnn":
        message = "cudnn plans anew for each shape, and micro-batches vary in shape, so steps may be slow. Use auto."
        warnings.append(Problem("compute.attention", message, ("compute.attention=auto",)))
    errors += [*_unworkable(asked, machine), *liger_errors(asked, bool(gpus), machine.missing_for_liger)]
    warnings += [*_caveats(asked, bool(gpus), processes), *liger_warnings(asked, bool(gpus), machine.missing_for_liger)]
    may_widen = asked.processes == "auto" and not any(gpu.is_slice for gpu in gpus)
    return Placement(gpus, processes, precision, choice.reasons | {"precision": reason}, errors, warnings, may_widen)


def _unworkable(asked: ComputeConfig, machine: Machine) -> Iterator[Problem]:
    """Each refusal names the nearest setting that works."""
    if asked.strategy in ("zero2", "zero3") and not machine.has_deepspeed:
        message = f"{asked.strategy} needs DeepSpeed. Run {how_to_install('deepspeed')}, or use fsdp."
        yield Problem("compute.strategy", message, ("compute.strategy=fsdp",))
    if asked.offload and asked.strategy == "ddp":
        yield Problem(
            "compute.offload", "needs a strategy that shards. Set compute.strategy to fsdp.", ("compute.strategy=fsdp",)
        )
    yield from activation_errors(asked)
    if asked.compile is True and not machine.has_compiler:
        message = "needs a C++ compiler, and none is on the path. Install g++, or set it to false."
        yield Problem("compute.compile", message, ("compute.compile=false",))
    if asked.launcher == "slurm" and not machine.has_slurm:
        yield Problem(
            "compute.launcher", "slurm needs sbatch, which is not on the path. Use local.", ("compute.launcher=local",)
        )
    if asked.launcher == "local" and asked.nodes > machine.allocated_nodes:
        advice = "Set compute.launcher to slurm, or start inside an allocation of that size."
        yield Problem("compute.nodes", f"{asked.nodes} machines need Slurm. {advice}")


def quantization_problems(config: RunConfig, machine: Machine) -> list[Problem]:
    """Of the settings that need bitsandbytes, of whose tensors only 4-bit weights can be sharded."""
    quantize, asked = config.model.quantize, config.compute
    packing = {"model.quantize": quantize != "none", "train.optimizer": config.train.optimizer == "adamw_8bit"}
    problems = [
        Problem(key, f"needs bitsandbytes. Run {how_to_install('quantize')}.", (f"{key}={KEYS[key].default}",))
        for key, applies in packing.items()
        if applies and not machine.has_bitsandbytes
    ]
    shards = asked.strategy not in ("auto", "ddp") or asked.offload
    for setting, way_out in unshardable(config).items() if shards else ():
        message = f"{setting} holds quantized tensors, which cannot be sharded or offloaded. Use ddp, or {way_out}."
        problems.append(Problem("compute.strategy", message, ("compute.strategy=ddp", "compute.offload=false")))
    if quantize == "4bit" and (asked.strategy in ("zero2", "zero3") or asked.offload):
        message = "4-bit weights are sharded only by fsdp or hsdp, and are not offloaded. Use fsdp without offload."
        problems.append(Problem("compute.strategy", message, ("compute.strategy=fsdp", "compute.offload=false")))
    return problems


def unshardable(config: RunConfig) -> dict[str, str]:
    """Each setting, with the nearest one that can be sharded."""
    found = {"model.quantize: 8bit": "4bit with fsdp"} if config.model.quantize == "8bit" else {}
    return found | ({"train.optimizer: adamw_8bit": "adamw"} if config.train.optimizer == "adamw_8bit" else {})


def _caveats(asked: ComputeConfig, on_gpu: bool, processes: int) -> Iterator[Problem]:
    if asked.strategy in ("zero2", "zero3"):
        yield Problem(
            "compute.strategy",
            "DeepSpeed cannot reshard its optimizer state, so this run can resume only under the same strategy and "
            "number of processes. fsdp has no such limit.",
        )
    if asked.strategy == "hsdp" and asked.nodes == 1 and (processes < 4 or processes % 2 == 1):
        advice = "It needs several nodes, or 4, 6 or 8 processes."
        yield Problem("compute.strategy", f"hsdp makes a single group here, and so works as fsdp does. {advice}")
    if asked.launcher == "local" and asked.nodes > 1 and asked.devices == "auto" and not on_gpu:
        advice = "For GPUs, start on a node of the allocation."
        yield Problem("compute.devices", f"this host has no GPU, so every node will train on its CPU. {advice}")
    for key in () if on_gpu else ("offload", "activation_offloading"):
        if getattr(asked, key) is True:
            yield Problem(f"compute.{key}", "saves nothing on a CPU, where everything is in main memory already.")


def resolve_compute(work: Workload, placement: Placement, machine: Machine) -> tuple[Compute, Estimate]:
    """The fastest settings that fit, among those left to `auto`; if none does, the leanest."""
    tried = [_resolve(work, placement, machine)]
    for count in range(placement.processes + 1, len(placement.gpus) + 1) if placement.may_widen else ():
        if tried[-1][1].fits:
            break
        reason = f"it does not fit on {counted(placement.processes, 'GPU')}, so it waits for {count}"
        wider = replace(placement, processes=count, reasons=placement.reasons | {"processes": reason})
        tried.append(_resolve(work, wider, machine))
    return min(tried, key=lambda each: (not each[1].fits, each[1].peak_bytes))


def _resolve(work: Workload, placement: Placement, machine: Machine) -> tuple[Compute, Estimate]:
    asked, gpus, processes = work.config.compute, placement.gpus, placement.processes
    sizes = [gpu.usable_bytes for gpu in gpus if gpu.usable_bytes]
    available = min(sizes, default=None) if gpus else machine.memory_bytes // processes
    may_shard = processes * asked.nodes > 1 and not unshardable(work.config)
    simple_first: list[StrategyName] = ["fsdp"] if asked.offload else ["ddp", "fsdp"] if may_shard else ["ddp"]
    strategies = simple_first if asked.strategy == "auto" else [asked.strategy]
    tried = []
    for strategy in strategies:
        reasons = placement.reasons | {
            "strategy": "the simplest that fits" if strategy == "ddp" else "a whole copy does not fit each device",
            "compile": "it pays only in long runs",
        }
        layout = Compute(
            device="cuda" if gpus else "cpu",
            gpus=[gpu.uuid for gpu in gpus],
            nodes=asked.nodes,
            processes=processes,
            compile=asked.compile is True,
            threads=threads_each(placement, machine),
            strategy=strategy,
            precision=placement.precision,
            activation_checkpointing=False,
            micro_batch_tokens=1,
            reasons={key: reason for key, reason in reasons.items() if getattr(asked, key) == "auto"},
        )
        # Sharding comes before offloading, which pins much of the main memory.
        spare = machine.memory_bytes if strategy == strategies[-1] else 0
        compute, estimate = fit_activations(work, layout, available, spare)
        if fits_safely(estimate):
            return compute, estimate
        tried.append((compute, estimate))
    return min(tried, key=lambda each: each[1].peak_bytes)
