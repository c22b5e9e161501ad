"""The devices that a run may take, from `compute.devices` and `compute.processes`."""

from dataclasses import dataclass, field, replace

from trainwright.backend.config.schema import ComputeConfig
from trainwright.backend.errors import Problem
from trainwright.backend.preflight.hardware.cards import best_kind, count_for_auto
from trainwright.backend.preflight.hardware.machine import Machine
from trainwright.backend.preflight.hardware.torch_build import build_fault, kernel_faults
from trainwright.backend.telemetry.readings import GpuReading
from trainwright.backend.units import counted, listed

_MOST_PROCESSES_PER_CORE = 4


@dataclass
class Choice:
    gpus: list[GpuReading]
    """Those among which it takes `processes`. Empty on a CPU."""
    processes: int = 1
    reasons: dict[str, str] = field(default_factory=dict)
    errors: list[Problem] = field(default_factory=list)
    warnings: list[Problem] = field(default_factory=list)


def choose_devices(asked: ComputeConfig, machine: Machine) -> Choice:
    choice = Choice(list(machine.gpus) if machine.torch_has_cuda and asked.devices != "cpu" else [])
    if machine.gpus and not machine.torch_has_cuda and asked.devices == "auto":
        message = (
            "this machine has a GPU, but its torch was built without CUDA, so the CPU trains. Install a CUDA build."
        )
        choice.warnings.append(Problem("compute.devices", message))
    if isinstance(asked.devices, list):
        _take_named(choice, asked.devices)
    # On several nodes each takes its first GPUs, whatever this one has.
    may_choose = asked.devices == "auto" and asked.nodes == 1
    _hold_to_torch(choice, machine, may_choose)
    count, reason = len(choice.gpus) or 1, "one for each GPU" if choice.gpus else "one process uses all cores"
    if may_choose and choice.gpus:
        passed_over = _keep_the_best(choice, 1 if asked.processes == "auto" else asked.processes)
        choice.gpus.sort(key=lambda gpu: gpu.uuid in machine.taken.theirs)
        count, reason = count_for_auto(choice.gpus, machine.taken)
        reason += f"; {listed(passed_over)} would hold the others back" if passed_over else ""
    choice.processes = count if asked.processes == "auto" else asked.processes
    choice.reasons["processes"] = reason
    choice.errors += _too_many(choice, asked, machine)
    return choice


def _take_named(choice: Choice, numbers: list[int]) -> None:
    if max(numbers) >= len(choice.gpus) or len(set(numbers)) < len(numbers):
        usable = counted(len(choice.gpus), "GPU")
        message = f"torch can use {usable} here, numbered from 0. Name each at most once, or use auto."
        choice.errors.append(Problem("compute.devices", message))
    else:
        choice.gpus = [choice.gpus[number] for number in numbers]


def _hold_to_torch(choice: Choice, machine: Machine, may_choose: bool) -> None:
    build, driver = machine.torch, machine.driver
    if not (choice.gpus and build and driver):
        return
    fault = build_fault(build, machine.gpus, driver)
    faults = [fault] if fault else kernel_faults(build, choice.gpus, driver)
    if may_choose and not fault and (usable := list(filter(build.has_kernels_for, choice.gpus))):
        choice.gpus = usable
        choice.warnings += [replace(each, message=f"{each.message} Until then it is left out.") for each in faults]
    else:
        choice.errors += [replace(each, fix=("compute.devices=cpu",)) for each in faults]


def _keep_the_best(choice: Choice, least: int) -> list[str]:
    """The next kinds join only if the best has under `least` cards. Returns those that are left out, in words."""
    rest, kept = choice.gpus, list[GpuReading]()
    if least > 1 and sum(not gpu.is_slice for gpu in rest) >= least:
        rest = [gpu for gpu in rest if not gpu.is_slice]
    while rest and len(kept) < least:
        kept += best_kind(rest)
        rest = [gpu for gpu in rest if gpu not in kept]
    choice.gpus = kept
    return [f"{gpu.label} ({gpu.name})" if gpu.name else gpu.label for gpu in rest if not kept[0].is_slice]


def _too_many(choice: Choice, asked: ComputeConfig, machine: Machine) -> list[Problem]:
    gpus, processes = choice.gpus, choice.processes
    if processes * asked.nodes > 1 and any(gpu.is_slice for gpu in gpus):
        key = "nodes" if processes == 1 else "devices" if asked.processes == "auto" else "processes"
        message = "NCCL does not work between MIG slices, so a slice trains alone. Use one process, or whole GPUs."
        return [Problem(f"compute.{key}", message, ("compute.processes=1", *["compute.nodes=1"] * (asked.nodes > 1)))]
    if processes > (most := len(gpus) or _MOST_PROCESSES_PER_CORE * machine.cores):
        devices = counted(len(gpus), "GPU") if gpus else counted(machine.cores, "core")
        return [Problem("compute.processes", f"{processes} is too many for {devices}. Use at most {most}.")]
    return []
