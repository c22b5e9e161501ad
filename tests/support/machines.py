"""Machines that the tests do not have."""

from dataclasses import replace

from trainwright.backend.preflight.machine import Machine
from trainwright.backend.telemetry.readings import GpuReading

CPU = Machine(cores=4, memory_bytes=16 << 30, cpu_has_bf16=False, gpus=[], torch_has_cuda=False)


def with_gpus(count=2, capability=(9, 0), memory=80 << 30):
    gpus = [
        GpuReading(uuid=f"GPU-{n}", index=n, capability=capability, memory_total_bytes=memory) for n in range(count)
    ]
    return replace(CPU, gpus=gpus, torch_has_cuda=True)
