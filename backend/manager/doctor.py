"""What this machine has, and which combinations of it are known to be bad."""

import json
import platform
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from trainwright.backend.errors import Problem
from trainwright.backend.manager.selftest import Trial, run_selftest
from trainwright.backend.preflight.machine import Machine, this_machine
from trainwright.backend.preflight.versions import LIBRARIES, installed, version_problems
from trainwright.backend.telemetry.gpus import driver_versions, nvml_fault
from trainwright.backend.telemetry.host import free_disk_bytes
from trainwright.backend.units import counted, size

_LEAST_SHARED_MEMORY = 1 << 30


class DoctorReport(BaseModel):
    ok: bool
    facts: dict[str, str]
    errors: list[Problem]
    warnings: list[Problem]
    selftest: list[Trial]


def examine(runs_dir: Path, selftest: bool) -> DoctorReport:
    machine, (driver, driver_cuda) = this_machine(), driver_versions()
    errors, warnings = list(version_problems(with_deepspeed=False)), []
    warnings += [problem for problem in version_problems(with_deepspeed=True) if problem not in errors]
    trials: list[Trial] = []
    with tempfile.TemporaryDirectory() as name:
        model = Path(name) / "model"
        command = [sys.executable, "-P", "-m", "trainwright.backend.core.hardware", *[str(model)] * selftest]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode:
            cause = (result.stderr.strip().splitlines() or ["it crashed"])[-1]
            errors.append(Problem("torch", f"the training libraries do not load ({cause:.300}). Install them again."))
        else:
            errors += known_bad(machine, json.loads(result.stdout.splitlines()[-1]), driver_cuda)
        if selftest and not errors:
            trials = run_selftest(Path(name), model, machine)
    if len(machine.gpus) > 1 and free_disk_bytes(Path("/dev/shm")) < _LEAST_SHARED_MEMORY:
        warnings.append(
            Problem("/dev/shm", "has under 1 GiB free, too little for NCCL. Start the container with --shm-size=8g.")
        )
    facts = {
        "Python": platform.python_version(),
        **{name: installed(name) or "not installed" for name in ("trainwright", *LIBRARIES)},
        "CPU": f"{counted(machine.cores, 'core')}, {'with' if machine.cpu_has_bf16 else 'no'} native bf16",
        "Memory": size(machine.memory_bytes),
        "Disk": f"{size(free_disk_bytes(runs_dir))} free at {runs_dir}",
        "Driver": nvml_fault() or f"{driver or 'unknown'}, for CUDA {driver_cuda or 'unknown'}",
        **{f"GPU {number}": f"{gpu.name}, {size(gpu.memory_total_bytes)}" for number, gpu in enumerate(machine.gpus)},
        "C++ compiler": "found" if machine.has_compiler else "not found; compute.compile needs one",
        "Slurm": "found" if machine.has_slurm else "not found",
    }
    ok = not errors and all(trial.ok for trial in trials)
    return DoctorReport(ok=ok, facts=facts, errors=errors, warnings=warnings, selftest=trials)


def known_bad(machine: Machine, torch: dict[str, Any], driver_cuda: int | None) -> list[Problem]:
    """`torch` is what the core's `cuda_facts` gave."""
    if not machine.gpus:
        return []
    if not torch["cuda"]:
        return [Problem("torch", "was built without CUDA, so the GPUs would stay idle. Install a CUDA build.")]
    if driver_cuda and driver_cuda < int(torch["cuda"].split(".")[0]):
        message = (
            f"needs CUDA {torch['cuda']}, but the driver runs only {driver_cuda}. Update the driver, or use an "
            "older build."
        )
        return [Problem("torch", message)]
    if torch["usable_gpus"] != len(machine.gpus):
        message = (
            f"can use {torch['usable_gpus']} of the {len(machine.gpus)} GPUs that the driver lists. See nvidia-smi."
        )
        return [Problem("torch", message)]
    problems = [] if torch["nccl"] else [Problem("torch", "was built without NCCL. Install an official CUDA build.")]
    # Compiled code runs on later GPUs of its own major version; PTX ("compute_") runs on any later one.
    built = [
        (found[1], divmod(int(found[2]), 10))
        for name in torch["architectures"]
        if (found := re.match(r"(sm|compute)_(\d+)", name))
    ]
    for gpu in machine.gpus:
        has = gpu.capability
        if has and not any(level <= has and (kind == "compute" or level[0] == has[0]) for kind, level in built):
            problems.append(
                Problem("torch", f"has no kernels for the {gpu.name}. Install a build for sm_{has[0]}{has[1]}.")
            )
    return problems
