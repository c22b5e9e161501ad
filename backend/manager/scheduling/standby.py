"""Starting a foreground run's rank while the run is still being checked, so that it imports its libraries meanwhile.

It is started as the run will most likely start it. It reads nothing of the run until `launch` finds that its arguments
and environment are exactly those wanted. Any other is killed, and the run starts as it does from the queue.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from trainwright.backend.config.schema import RunConfig
from trainwright.backend.manager.scheduling.launcher import STANDBY, Standby, torchrun_for, training_environment
from trainwright.backend.manager.scheduling.queue import least_used_gpus
from trainwright.backend.manager.scheduling.submission import new_run
from trainwright.backend.preflight.compute import Placement, threads_each
from trainwright.backend.preflight.hardware.machine import Machine
from trainwright.backend.store.run_folder import RunFolder


@contextlib.contextmanager
def standing_by(root: Path, foreground: bool) -> Iterator[None]:
    """Surrounds the check of one run and its submission, on one thread."""
    standby = Standby(new_run(root)) if foreground else None
    token = STANDBY.set(standby)
    try:
        yield
    finally:
        STANDBY.reset(token)
        if standby:
            standby.dismiss()


def _unused() -> Standby | None:
    return standby if (standby := STANDBY.get()) and not standby.run.path.exists() else None


def expected_run() -> RunFolder | None:
    """The folder that the waiting rank was told of."""
    return standby.run if (standby := _unused()) else None


def start_standby(config: RunConfig, placement: Placement, machine: Machine) -> None:
    """Several ranks would meet through torchrun, and one core has no time to spare."""
    is_alone = placement.processes == config.compute.nodes == 1 and config.compute.launcher == "local"
    if not ((standby := _unused()) and is_alone and machine.cores > 1):
        return
    with contextlib.suppress(OSError):  # Whatever is in the way, the run's own start will name it.
        offered = [gpu.uuid for gpu in placement.gpus]
        gpus = offered and least_used_gpus(standby.run.path.parent, offered, 1)
        device, threads = "cuda" if gpus else "cpu", threads_each(placement, machine)
        standby.start(torchrun_for([standby.run], device, gpus, threads, training_environment()))
