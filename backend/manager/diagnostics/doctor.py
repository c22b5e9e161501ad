"""What this machine has, and which combinations of it are known to be bad."""

import platform
import tempfile
from pathlib import Path

from pydantic import BaseModel

from trainwright.backend.checkpoints.gguf import toolchain
from trainwright.backend.errors import InputError, Problem, spelt_out
from trainwright.backend.manager.diagnostics.selftest import SelftestResult, run_selftest
from trainwright.backend.manager.scheduling.owners import gpu_statuses
from trainwright.backend.preflight.hardware.machine import Machine, this_machine
from trainwright.backend.preflight.hardware.torch_build import Driver, TorchBuild, ask_torch, build_fault, kernel_faults
from trainwright.backend.preflight.hardware.versions import LIBRARIES, installed, kernel_libraries, version_problems
from trainwright.backend.telemetry.gpus import driver_versions, nvml_fault
from trainwright.backend.telemetry.host import free_disk_bytes
from trainwright.backend.units import counted, size

_LEAST_SHARED_MEMORY = 1 << 30


class DoctorReport(BaseModel):
    ok: bool
    facts: dict[str, str]
    errors: list[Problem]
    warnings: list[Problem]
    selftest: list[SelftestResult]


def examine(runs_dir: Path, selftest: bool) -> DoctorReport:
    machine, (driver, driver_cuda) = this_machine(), driver_versions()
    errors, warnings = list(version_problems(with_deepspeed=False)), []
    warnings += [problem for problem in version_problems(with_deepspeed=True) if problem not in errors]
    trials: list[SelftestResult] = []
    with tempfile.TemporaryDirectory() as name:
        model = Path(name) / "model"
        try:
            errors += known_bad(machine, ask_torch(model if selftest else None), Driver(driver, driver_cuda))
        except InputError as error:
            errors += error.problems
        if selftest and not errors:
            trials = run_selftest(Path(name), model, machine)
    if sum(not gpu.is_slice for gpu in machine.gpus) > 1 and free_disk_bytes(Path("/dev/shm")) < _LEAST_SHARED_MEMORY:
        warnings.append(
            Problem("/dev/shm", "has under 1 GiB free, too little for NCCL. Start the container with --shm-size=8g.")
        )
    llama_cpp, its_faults = _llama_cpp()
    warnings += its_faults
    facts = {
        "Python": platform.python_version(),
        **{name: installed(name) or "not installed" for name in ("trainwright", *LIBRARIES)},
        **{name: found or "not installed" for name, found in kernel_libraries().items()},
        "CPU": f"{counted(machine.cores, 'core')}, {'with' if machine.cpu_has_bf16 else 'no'} native bf16",
        "Memory": size(machine.memory_bytes),
        "Disk": f"{size(free_disk_bytes(runs_dir))} free at {runs_dir}",
        "Driver": nvml_fault() or f"{driver or 'unknown'}, for CUDA {driver_cuda or 'unknown'}",
        **{
            f"GPU {number}": f"{gpu.name}, {size(gpu.memory_total_bytes)}; {gpu.state}"
            for number, gpu in enumerate(gpu_statuses(runs_dir, machine.gpus))
        },
        "C++ compiler": "found" if machine.has_compiler else "not found; compute.compile needs one",
        "Slurm": "found" if machine.has_slurm else "not found",
        "llama.cpp": llama_cpp,
    }
    ok = not errors and all(trial.ok for trial in trials)
    return DoctorReport(ok=ok, facts=facts, errors=errors, warnings=warnings, selftest=trials)


def _llama_cpp() -> tuple[str, list[Problem]]:
    """Training does not need it, so its absence is only a fact, and a broken copy a warning."""
    is_named = toolchain.named_folder()
    try:
        copy = toolchain.require_llama_cpp()
    except InputError as error:
        if is_named:
            return f"not found where {toolchain.VARIABLE} says", error.problems
        return f"not set up; for GGUF export, run `{toolchain.setup_command()}`", []
    place = spelt_out(f"in {copy.folder}")
    if copy.folder not in copy.server.parents:
        place += spelt_out(f" and {copy.server.parent}")
    if not (fault := copy.fault()):
        return f"{copy.version()} {place}; its programs run", []
    advice = f"Build it again, or unset {toolchain.VARIABLE}" if is_named else f"Run `{toolchain.setup_command()}`"
    return f"{place}; its programs do not run", [Problem(toolchain.SUBJECT, f"{fault}. {advice}.")]


def known_bad(machine: Machine, build: TorchBuild, driver: Driver) -> list[Problem]:
    if not machine.gpus:
        return []
    fault = build_fault(build, machine.gpus, driver)
    return [fault] if fault else kernel_faults(build, machine.gpus, driver)
