"""Who, other than a run, is using each device."""

from pathlib import Path

from trainwright.backend.store.claims import CPU, turn_holder
from trainwright.backend.telemetry.gpus import read_gpus
from trainwright.backend.telemetry.use import use_of


def devices_in_use(root: Path) -> dict[str, str]:
    """Each with its user in words. A run's GPUs are among them, so ask the runs first."""
    users = {CPU: work} if (work := turn_holder(root, CPU)) else {}
    for gpu in read_gpus():
        if user := use_of(root, gpu, {}).user:
            users[gpu.uuid] = f"{user}, on {gpu.label}"
    return users
