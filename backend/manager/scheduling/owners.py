"""Which run holds each GPU."""

from collections.abc import Sequence

from trainwright.backend.manager.scheduling.copies import original_of
from trainwright.backend.store.records import RunState
from trainwright.backend.store.run_folder import RunFolder
from trainwright.backend.telemetry.gpus import read_gpus
from trainwright.backend.telemetry.readings import GpuReading


def gpus_with_owners(runs: Sequence[tuple[RunFolder, RunState]]) -> list[GpuReading]:
    """By the GPUs that a run was given as well as by its pids, which NVML does not see from inside a container."""
    gpus = read_gpus()
    for run, state in runs if gpus else ():
        if state.status == "running" and not original_of(run, state):
            pids = {beat.pid for beat in run.heartbeats(state.attempt)}
            for gpu in gpus:
                if gpu.uuid in state.gpus or pids.intersection(gpu.pids or ()):
                    gpu.run_id = run.id
    return gpus
