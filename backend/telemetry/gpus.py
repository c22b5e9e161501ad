"""Readings of NVIDIA GPUs, through NVML. Each reading fails alone."""

import functools
import os
from collections.abc import Callable
from typing import Any, TypeVar

import pynvml

from trainwright.backend.telemetry.readings import GpuReading

Reading = TypeVar("Reading")

# The bits of nvmlClocksEventReasons that mean lost speed; the others mean an idle GPU or a chosen clock.
_THROTTLES = {0x04: "power cap", 0x08: "hardware slowdown", 0x20 | 0x40: "heat", 0x80: "power brake"}


@functools.cache
def nvml_fault() -> str | None:
    """Start NVML once, and say why if it cannot be."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
            return "No NVIDIA driver is installed."
        return f"The NVIDIA driver did not answer ({error})."
    return None


def driver_versions() -> tuple[str | None, int | None]:
    """The driver's own version, and the newest major version of CUDA that it can run."""
    if nvml_fault():
        return None, None
    return _ask(pynvml.nvmlSystemGetDriverVersion), _ask(lambda: pynvml.nvmlSystemGetCudaDriverVersion() // 1000)


def read_gpus() -> list[GpuReading]:
    """Every GPU of the machine."""
    count = 0 if nvml_fault() else _ask(pynvml.nvmlDeviceGetCount) or 0
    return [gpu for index in range(count) if (gpu := _ask(functools.partial(_read_gpu, index)))]


def visible_gpus() -> list[GpuReading]:
    """The GPUs that CUDA_VISIBLE_DEVICES allows, in its order. NVML itself ignores that variable."""
    gpus = read_gpus()
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    if setting is None:
        return gpus
    visible = []
    for entry in map(str.strip, setting.split(",")):
        matches = [
            gpu for gpu in gpus if entry == str(gpu.index) or (entry[:4] == "GPU-" and gpu.uuid.startswith(entry))
        ]
        if entry.startswith("MIG-") and gpus:
            matches = [GpuReading(uuid=entry, name="MIG instance", capability=gpus[0].capability)]
        if len(matches) != 1:
            break  # As CUDA does at the first entry that it cannot match.
        visible += matches
    return visible


def _ask(*queries: Callable[[], Reading]) -> Reading | None:
    """The first answer; later queries are the ones that other driver versions know."""
    for query in queries:
        try:
            return query()
        except (pynvml.NVMLError, AttributeError):
            continue
    return None


def _read_gpu(index: int) -> GpuReading:
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    # Version 2 leaves out what the driver reserves, as nvidia-smi does.
    memory: Any = _ask(
        lambda: pynvml.nvmlDeviceGetMemoryInfo(handle, pynvml.nvmlMemory_v2),
        lambda: pynvml.nvmlDeviceGetMemoryInfo(handle),
    )
    reasons = _ask(
        lambda: pynvml.nvmlDeviceGetCurrentClocksEventReasons(handle),
        lambda: pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(handle),
    )
    return GpuReading(
        uuid=pynvml.nvmlDeviceGetUUID(handle),
        index=index,
        name=_ask(lambda: pynvml.nvmlDeviceGetName(handle)),
        capability=_ask(lambda: pynvml.nvmlDeviceGetCudaComputeCapability(handle)),
        load_percent=_ask(lambda: pynvml.nvmlDeviceGetUtilizationRates(handle).gpu),
        memory_used_bytes=memory and memory.used,
        memory_total_bytes=memory and memory.total,
        temperature_celsius=_ask(
            lambda: pynvml.nvmlDeviceGetTemperatureV(handle, pynvml.NVML_TEMPERATURE_GPU),
            lambda: pynvml.nvmlDeviceGetTemperature(handle, pynvml.NVML_TEMPERATURE_GPU),
        ),
        power_watts=_ask(lambda: pynvml.nvmlDeviceGetPowerUsage(handle) / 1000),
        power_limit_watts=_ask(lambda: pynvml.nvmlDeviceGetEnforcedPowerLimit(handle) / 1000),
        throttled_by=None if reasons is None else [name for bits, name in _THROTTLES.items() if reasons & bits],
        pids=_ask(lambda: [process.pid for process in pynvml.nvmlDeviceGetComputeRunningProcesses(handle)]),
    )
