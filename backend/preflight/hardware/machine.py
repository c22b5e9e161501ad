"""What this machine offers a run, learned without importing torch."""

import contextlib
import functools
import importlib.util
import os
import re
import runpy
import shutil
import subprocess
from dataclasses import dataclass, field, replace
from pathlib import Path

from trainwright.backend.config.schema import ComputeConfig
from trainwright.backend.errors import InputError
from trainwright.backend.paths import absolute
from trainwright.backend.preflight.hardware.cards import Occupancy
from trainwright.backend.preflight.hardware.kernels import missing_for_liger
from trainwright.backend.preflight.hardware.torch_build import Driver, TorchBuild, build_fault, cached_build
from trainwright.backend.store.work_dir import is_read_only, spare_dir
from trainwright.backend.telemetry.gpus import driver_versions, nvml_fault, visible_gpus
from trainwright.backend.telemetry.host import memory_of_ranks
from trainwright.backend.telemetry.limits import cpu_has_bf16, memory_after, usable_cores
from trainwright.backend.telemetry.readings import GpuReading


@dataclass(frozen=True)
class Machine:
    cores: int
    memory_bytes: int
    """Main memory that is free, or held by training that a new run would wait for."""
    cpu_has_bf16: bool
    gpus: list[GpuReading]
    """Those that CUDA_VISIBLE_DEVICES allows."""
    torch_has_cuda: bool
    has_deepspeed: bool = False
    has_bitsandbytes: bool = False
    has_compiler: bool = False
    has_slurm: bool = False
    missing_for_liger: str | None = None
    allocated_nodes: int = 1
    """Of the Slurm allocation that this process is in."""
    driver: Driver | None = None
    torch: TorchBuild | None = None
    """Known only after `with_torch`."""
    taken: Occupancy = field(default_factory=Occupancy)


def this_machine() -> Machine:
    return Machine(
        usable_cores(),
        memory_after(memory_of_ranks()),
        cpu_has_bf16(),
        visible_gpus(),
        _torch_has_cuda(),
        has_deepspeed=importlib.util.find_spec("deepspeed") is not None,
        has_bitsandbytes=importlib.util.find_spec("bitsandbytes") is not None,
        has_compiler=any(map(shutil.which, (os.environ.get("CXX", "g++"), "clang++"))),
        has_slurm=shutil.which("sbatch") is not None,
        missing_for_liger=missing_for_liger(),
        allocated_nodes=int(os.environ.get("SLURM_JOB_NUM_NODES", "1")),
        driver=None if nvml_fault() else Driver(*driver_versions()),
    )


def cache_of(runs_dir: Path) -> Path:
    if asked := os.environ.get("TRAINWRIGHT_CACHE"):
        return absolute(asked)
    with contextlib.suppress(OSError):  # With no temporary disk either, whatever needs a cache says so.
        if is_read_only(runs_dir):
            return absolute(spare_dir(runs_dir) / ".cache")
    return absolute(runs_dir / ".cache")


def with_torch(machine: Machine, cache: Path) -> Machine:
    """With what torch makes of its GPUs, which takes a few seconds the first time."""
    if not (machine.gpus and machine.torch_has_cuda and machine.driver):
        return machine
    return replace(machine, torch=cached_build(cache, machine.gpus, machine.driver))


def usable_gpus(machine: Machine, cache: Path) -> list[GpuReading]:
    """Those on which torch can compute."""
    try:
        build = with_torch(machine, cache).torch
    except InputError:  # Whatever goes on to load torch will say why.
        return []
    if not (build and machine.driver):
        return list(machine.gpus) if machine.torch_has_cuda else []
    return [] if build_fault(build, machine.gpus, machine.driver) else list(filter(build.has_kernels_for, machine.gpus))


def machine_for(asked: ComputeConfig) -> Machine:
    """Under Slurm, a stand-in for a node that is not yet known. The job resolves `auto` again on the real one."""
    machine = this_machine()
    if asked.launcher != "slurm" or not machine.has_slurm:
        return machine
    listing = subprocess.run(["sinfo", "--noheader", "--format=%P %G"], capture_output=True, text=True).stdout
    wanted = (asked.slurm.partition or "").split(",")
    counts = [
        _gpus_for_a_job(resources)
        for name, _, resources in (line.partition(" ") for line in listing.splitlines())
        if (name.rstrip("*") in wanted if asked.slurm.partition else name.endswith("*"))  # The default has a star.
    ]
    offered = min(filter(None, counts), default=0)
    processes = offered or 1 if asked.processes == "auto" else asked.processes
    gpus = [GpuReading(uuid=f"Slurm's GPU {number}") for number in range(processes if offered else 0)]
    return replace(machine, cores=max(machine.cores, processes), gpus=gpus, driver=None)


def _gpus_for_a_job(resources: str) -> int:
    """Of a node's `gres`. A MIG slice, whose type is such as `1g.10gb`, trains alone."""
    found = re.findall(r"gpu:(?:([^:,(]+):)?(\d+)(?![\w.])", resources)
    return sum(int(count) for kind, count in found if not re.search(r"\dg\.\d+gb", kind)) or min(1, len(found))


@functools.cache
def _torch_has_cuda() -> bool:
    spec = importlib.util.find_spec("torch")
    return bool(spec and spec.origin and runpy.run_path(str(Path(spec.origin).with_name("version.py"))).get("cuda"))
