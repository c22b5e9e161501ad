"""Who holds each GPU."""

from collections.abc import Sequence
from pathlib import Path

from trainwright.backend.manager.scheduling.copies import original_of
from trainwright.backend.store.claims import active_runs, devices_claimed
from trainwright.backend.store.records import RunState
from trainwright.backend.store.run_folder import RunFolder
from trainwright.backend.telemetry.gpus import read_gpus
from trainwright.backend.telemetry.readings import GpuReading
from trainwright.backend.telemetry.use import UseKind, use_of


class GpuStatus(GpuReading):
    use: UseKind
    user: str | None
    """In the words of whatever waits for it."""
    evidence: str | None

    @property
    def state(self) -> str:
        return (f"in use by {self.user}" if self.user else "free") + (f": {self.evidence}" if self.evidence else "")


def gpu_statuses(
    root: Path, gpus: Sequence[GpuReading], runs: Sequence[tuple[RunFolder, RunState]] | None = None
) -> list[GpuStatus]:
    """`runs` are the active ones, if they are known already."""
    if runs is None:
        found = active_runs(root) if gpus else []
        runs = [(run, state) for run, state in found if state.status == "queued" or run.is_supervised()]
    owners = {gpu.uuid: f"run {gpu.run_id}" for gpu in _with_owners(gpus, runs) if gpu.run_id}
    claimed = devices_claimed(root) if gpus and any(state.status == "queued" for _, state in runs) else {}
    statuses = []
    for gpu in gpus:
        use = use_of(root, gpu, owners)
        kept = f"kept for {claimed[gpu.uuid]}, which is queued" if not use.user and gpu.uuid in claimed else None
        statuses.append(GpuStatus(**vars(gpu), use=use.kind, user=use.user, evidence=kept or use.evidence))
    return statuses


def gpus_with_owners(runs: Sequence[tuple[RunFolder, RunState]]) -> list[GpuReading]:
    return _with_owners(read_gpus(), runs)


def _with_owners(gpus: Sequence[GpuReading], runs: Sequence[tuple[RunFolder, RunState]]) -> list[GpuReading]:
    """By the GPUs that a run was given as well as by its pids, which NVML does not see from inside a container."""
    for run, state in runs if gpus else ():
        if state.status == "running" and not original_of(run, state):
            pids = {beat.pid for beat in run.heartbeats(state.attempt)}
            for gpu in gpus:
                if gpu.uuid in state.gpus or pids.intersection(gpu.pids or ()):
                    gpu.run_id = run.id
    return list(gpus)
