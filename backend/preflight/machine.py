"""What this machine offers a run, learned without importing torch."""

import functools
import importlib.util
import runpy
from dataclasses import dataclass
from pathlib import Path

from trainwright.backend.telemetry.gpus import visible_gpus
from trainwright.backend.telemetry.host import usable_cores, usable_memory_bytes
from trainwright.backend.telemetry.readings import GpuReading


@dataclass(frozen=True)
class Machine:
    cores: int
    memory_bytes: int
    cpu_has_bf16: bool
    gpus: list[GpuReading]
    """Those that CUDA_VISIBLE_DEVICES allows."""
    torch_has_cuda: bool


def this_machine() -> Machine:
    return Machine(usable_cores(), usable_memory_bytes(), _cpu_has_bf16(), visible_gpus(), _torch_has_cuda())


@functools.cache
def _cpu_has_bf16() -> bool:
    try:
        return not {"avx512_bf16", "amx_bf16"}.isdisjoint(Path("/proc/cpuinfo").read_text().split())
    except OSError:
        return False


@functools.cache
def _torch_has_cuda() -> bool:
    spec = importlib.util.find_spec("torch")
    return bool(spec and spec.origin and runpy.run_path(str(Path(spec.origin).with_name("version.py"))).get("cuda"))
