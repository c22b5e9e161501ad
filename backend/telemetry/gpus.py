"""Readings of NVIDIA GPUs, through NVML. Each reading fails alone."""

import functools
import os
from collections.abc import Callable
from typing import Any, TypeVar

import pynvml

from trainwright.backend.telemetry.readings import GpuReading
from trainwright.backend.telemetry.use import display_bytes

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
    """Every GPU of the machine. A card in MIG mode is given as its slices, since CUDA can use nothing else of it."""
    # If cards with no slices are all that there is, they are shown, or the CPU would train and nobody know why.
    return _read_all(whole=False) or read_cards()


def read_cards() -> list[GpuReading]:
    """As nvidia-smi lists them: whole, in MIG mode too."""
    return _read_all(whole=True)


def _read_all(whole: bool) -> list[GpuReading]:
    count = 0 if nvml_fault() else _ask(pynvml.nvmlDeviceGetCount) or 0
    return [gpu for index in range(count) for gpu in _ask(functools.partial(_read_card, index, whole)) or ()]


def visible_gpus() -> list[GpuReading]:
    """The GPUs that CUDA_VISIBLE_DEVICES allows, in its order. NVML itself ignores that variable."""
    gpus = read_gpus()
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    if setting is None:
        return gpus
    visible = []
    for entry in map(str.strip, setting.split(",")):
        matches = [gpu for gpu in gpus if _answers_to(gpu, entry)]
        if len({gpu.index for gpu in matches}) == 1:
            del matches[1:]  # Of a card in MIG mode, CUDA takes the first slice.
        elif entry.startswith("MIG-") and gpus and not matches:  # The driver may refuse to list the slices.
            matches = [GpuReading(uuid=entry, name="MIG instance", capability=gpus[0].capability)]
        if len(matches) != 1:
            break  # As CUDA does at the first entry that it cannot match.
        visible += matches
    return visible


def _answers_to(gpu: GpuReading, entry: str) -> bool:
    card = (gpu.mig_path or "").removeprefix("MIG-")
    is_named = entry[:4] in ("GPU-", "MIG-") and (gpu.uuid.startswith(entry) or card.startswith(entry))
    return is_named or entry in (str(gpu.index), gpu.mig_path)


def _ask(*queries: Callable[[], Reading]) -> Reading | None:
    """The first answer; later queries are the ones that other driver versions know."""
    for query in queries:
        try:
            return query()
        except (pynvml.NVMLError, AttributeError):
            continue
    return None


def _read_card(index: int, whole: bool) -> list[GpuReading]:
    card = pynvml.nvmlDeviceGetHandleByIndex(index)
    if whole or _ask(lambda: pynvml.nvmlDeviceGetMigMode(card)[0]) != pynvml.NVML_DEVICE_MIG_ENABLE:
        return [_read_gpu(index, card, card)]
    numbers = range(_ask(lambda: pynvml.nvmlDeviceGetMaxMigDeviceCount(card)) or 0)
    return [gpu for number in numbers if (gpu := _ask(functools.partial(_read_slice, index, card, number)))]


def _read_slice(index: int, card: Any, number: int) -> GpuReading:
    handle = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(card, number)
    gpu = _read_gpu(index, card, handle)
    instances = _ask(
        lambda: f"{pynvml.nvmlDeviceGetGpuInstanceId(handle)}/{pynvml.nvmlDeviceGetComputeInstanceId(handle)}"
    )
    gpu.mig_slice, gpu.mig_path = number, f"MIG-{pynvml.nvmlDeviceGetUUID(card)}/{instances}"
    return gpu


def _processes(query: Callable[[Any], Any], handle: Any) -> dict[int, int] | None:
    return _ask(lambda: {process.pid: process.usedGpuMemory or 0 for process in query(handle)})


def _read_gpu(index: int, card: Any, handle: Any) -> GpuReading:
    """`handle` is the card's own, or that of one of its slices."""
    # Version 2 leaves out what the driver reserves, as nvidia-smi does.
    memory: Any = _ask(
        lambda: pynvml.nvmlDeviceGetMemoryInfo(handle, pynvml.nvmlMemory_v2),
        lambda: pynvml.nvmlDeviceGetMemoryInfo(handle),
    )
    reasons = _ask(
        lambda: pynvml.nvmlDeviceGetCurrentClocksEventReasons(card),
        lambda: pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(card),
    )
    drawing = _processes(pynvml.nvmlDeviceGetGraphicsRunningProcesses, handle) or {}
    users = _processes(pynvml.nvmlDeviceGetComputeRunningProcesses, handle)
    computing = {pid: held for pid, held in (users or {}).items() if pid not in drawing}
    has_display = bool(_ask(lambda: pynvml.nvmlDeviceGetDisplayActive(handle)))
    return GpuReading(
        uuid=pynvml.nvmlDeviceGetUUID(handle),
        index=index,
        name=_ask(lambda: pynvml.nvmlDeviceGetName(handle)),
        capability=_ask(lambda: pynvml.nvmlDeviceGetCudaComputeCapability(card)),
        load_percent=_ask(lambda: pynvml.nvmlDeviceGetUtilizationRates(handle).gpu),
        memory_used_bytes=memory and memory.used,
        memory_total_bytes=memory and memory.total,
        temperature_celsius=_ask(
            lambda: pynvml.nvmlDeviceGetTemperatureV(card, pynvml.NVML_TEMPERATURE_GPU),
            lambda: pynvml.nvmlDeviceGetTemperature(card, pynvml.NVML_TEMPERATURE_GPU),
        ),
        power_watts=_ask(lambda: pynvml.nvmlDeviceGetPowerUsage(card) / 1000),
        power_limit_watts=_ask(lambda: pynvml.nvmlDeviceGetEnforcedPowerLimit(card) / 1000),
        throttled_by=None if reasons is None else [name for bits, name in _THROTTLES.items() if reasons & bits],
        clock_mhz=_ask(lambda: pynvml.nvmlDeviceGetClockInfo(card, pynvml.NVML_CLOCK_SM)),
        max_clock_mhz=_ask(lambda: pynvml.nvmlDeviceGetMaxClockInfo(card, pynvml.NVML_CLOCK_SM)),
        process_bytes=drawing | computing,
        pids=None if users is None else list(computing),
        display_bytes=display_bytes(memory.used, has_display, drawing, computing) if memory else 0,
        virtual=_ask(lambda: pynvml.nvmlDeviceGetVirtualizationMode(card)) == pynvml.NVML_GPU_VIRTUALIZATION_MODE_VGPU,
    )
