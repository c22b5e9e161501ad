"""Machines that the tests do not have."""

from dataclasses import replace

from trainwright.backend.manager.scheduling import leases
from trainwright.backend.preflight.hardware.machine import Machine
from trainwright.backend.telemetry.readings import GpuReading

CPU = Machine(cores=4, memory_bytes=16 << 30, cpu_has_bf16=False, gpus=[], torch_has_cuda=False)


def with_gpus(count=2, capability=(9, 0), memory=80 << 30):
    gpus = [
        GpuReading(uuid=f"GPU-{n}", index=n, capability=capability, memory_total_bytes=memory) for n in range(count)
    ]
    return replace(CPU, gpus=gpus, torch_has_cuda=True)


def with_cards(*cards):
    """Each is a capability and a memory in GiB, and then "MIG" for a slice."""
    gpus = [
        GpuReading(uuid=f"{kind[0] if kind else 'GPU'}-{n}", index=n, capability=level, memory_total_bytes=gib << 30)
        for n, (level, gib, *kind) in enumerate(cards)
    ]
    return replace(CPU, gpus=gpus, torch_has_cuda=True)


def held_by_another_program(monkeypatch):
    """For work that takes turns, in this process: the machine has one GPU, and pid 4242 is on it."""
    machine = with_gpus(1)
    machine.gpus[0].memory_used_bytes, machine.gpus[0].pids = 30 << 30, [4242]
    monkeypatch.setattr(leases, "this_machine", lambda: machine)
    monkeypatch.setattr(leases, "read_gpus", lambda: machine.gpus)
