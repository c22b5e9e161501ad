"""Who, other than a run, is using each device."""

from pathlib import Path

from trainwright.backend.store.claims import CPU, turn_holder
from trainwright.backend.telemetry.display import is_in_use
from trainwright.backend.telemetry.gpus import read_gpus
from trainwright.backend.telemetry.readings import GpuReading


def devices_in_use(root: Path) -> dict[str, str]:
    """Each with its user in words. A run's GPUs are among them, so ask the runs first."""
    users = {CPU: work} if (work := turn_holder(root, CPU)) else {}
    for gpu in read_gpus():
        if user := turn_holder(root, gpu.uuid) or other_program(gpu):
            users[gpu.uuid] = f"{user}, on {gpu.label}"
    return users


def other_program(gpu: GpuReading) -> str | None:
    if not is_in_use(gpu):
        return None
    return f"another program (pid {', '.join(map(str, gpu.pids[:4]))})" if gpu.pids else "another program"
