"""The machine that a workspace is on: what uses it, and whether it is fit to train."""

import contextlib
import math
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from trainwright.backend.errors import InputError, refusal
from trainwright.backend.manager import recorder
from trainwright.backend.manager.actions.jobs import JobActions
from trainwright.backend.manager.actions.runs import RunActions
from trainwright.backend.manager.diagnostics.doctor import DoctorReport, examine
from trainwright.backend.manager.gpu_report.report import GpuReport
from trainwright.backend.manager.gpu_report.runner import FILE, MINUTES, write_report
from trainwright.backend.manager.jobs.folder import JobInfo
from trainwright.backend.manager.jobs.kinds.llama_cpp import (
    LlamaCppStatus,
    newest_job,
    set_up,
    start_setting_up,
    status,
)
from trainwright.backend.manager.scheduling.leases import Say, silent
from trainwright.backend.manager.scheduling.owners import GpuStatus, gpu_statuses
from trainwright.backend.manager.scheduling.queue import state_now
from trainwright.backend.paths import absolute
from trainwright.backend.store.records import ACTIVE, RunSpec
from trainwright.backend.store.run_folder import RunFolder
from trainwright.backend.store.summaries import RunInfo
from trainwright.backend.telemetry.findings import Finding, findings_of
from trainwright.backend.telemetry.gpus import driver_versions, nvml_fault, read_gpus
from trainwright.backend.telemetry.history import TelemetryHistory, last_samples, read_history
from trainwright.backend.telemetry.host import HOST, LEAST_SECONDS, HostMonitor
from trainwright.backend.telemetry.processes import ProcessInfo, list_processes
from trainwright.backend.telemetry.readings import HostReading, TelemetrySample
from trainwright.backend.units import counted

_LEAVING_SECONDS = 30
"""For which a node may still be sampled after its ranks have begun to end."""


@dataclass(frozen=True)
class MachineStatus:
    name: str
    host: HostReading
    driver: str | None
    gpu_fault: str | None
    gpus: list[GpuStatus]
    processes: list[ProcessInfo]
    runs: dict[str, RunInfo]
    """The active runs by id, in queue order."""
    findings: list[Finding]


@dataclass(frozen=True)
class RunHealth:
    latest: list[TelemetrySample | None]
    """For each node."""
    findings: list[Finding]


@dataclass(frozen=True)
class RunTelemetry:
    run_id: str
    node: int
    nodes: int
    latest: TelemetrySample | None
    findings: list[Finding]
    """Of all nodes, from the last minutes of training."""
    history: TelemetryHistory


class MachineActions(RunActions, JobActions):
    def machine(self, seconds: float = math.inf) -> MachineStatus:
        """Each GPU and who uses it, the host, the processes, and what slows the active runs.

        CPU load is measured between two moments. With `seconds`, which is as for `find_runs`, that is not waited for.
        """
        folders = [RunFolder(self.runs_dir / run) for run in self.find_runs("", 0, 0, seconds).active]
        states = [(folder, state_now(folder)) for folder in folders]
        active = sorted((entry for entry in states if entry[1].status in ACTIVE), key=lambda entry: entry[1].queued_at)
        details = {folder.id: self.details(folder.id) for folder, _ in active}
        running = [(folder, details[folder.id].spec, state) for folder, state in active if state.status == "running"]
        gpus = gpu_statuses(self.runs_dir, read_gpus(), active)

        def measure() -> tuple[HostReading, list[ProcessInfo]]:
            return self._monitor.host(), list_processes(self.runs_dir, gpus, running, self._monitor)

        if seconds == math.inf:
            measure()
            time.sleep(LEAST_SECONDS)
        host, processes = measure()
        runs = {run: each.info for run, each in details.items()}
        findings = [finding for entry in running for finding in findings_of(*entry)]
        return MachineStatus(HOST, host, driver_versions()[0], nvml_fault(), gpus, processes, runs, findings)

    def machine_history(self, *, start: float | None = None, end: float | None = None) -> TelemetryHistory:
        """What consoles have recorded of this machine, between two Unix times, in a few hundred points."""
        _require_span(start, end)
        return read_history(recorder.recorded_file(self.runs_dir), False, start, end)

    def record_machine(self) -> None:
        """Keep the machine's history for as long as this process lives. It never returns."""
        recorder.record(self.runs_dir, self._monitor)

    def telemetry(
        self, run: str, node: int = 0, *, start: float | None = None, end: float | None = None
    ) -> RunTelemetry:
        """What slows a run, and its devices' readings between two Unix times, in a few hundred points."""
        folder, spec = self._folder(run), self.spec(run)
        if node not in range(nodes := spec.compute.nodes):
            raise refusal("node", f"the run has {counted(nodes, 'node')}, numbered from 0. Choose one of them.")
        _require_span(start, end)
        health, history = self.health(folder.id, spec), read_history(folder.telemetry_file(node), True, start, end)
        return RunTelemetry(folder.id, node, nodes, health.latest[node], health.findings, history)

    def health(self, run: str, spec: RunSpec) -> RunHealth:
        """`telemetry` without the history, for a page that has the spec at hand."""
        folder = self._folder(run)
        state = folder.state_or_guess()
        ranks = 1 if state.status == "running" else spec.compute.processes
        nodes = (last_samples(folder.telemetry_file(node), _LEAVING_SECONDS) for node in range(spec.compute.nodes))
        return RunHealth([_last_seen(samples, ranks) for samples in nodes], findings_of(folder, spec, state))

    def doctor(self, *, selftest: bool = False) -> DoctorReport:
        """Examine the machine; with `selftest`, also prove on it that every strategy trains the same model."""
        return examine(self.runs_dir, selftest)

    def llama_cpp(self) -> LlamaCppStatus:
        """Whether llama.cpp, which GGUF export needs, is there. It runs nothing, so it is cheap enough to poll."""
        if not (found := status()).ready and not found.named and (job := newest_job(self.runs_dir)):
            with contextlib.suppress(InputError):  # It has just been deleted.
                newest = self._describe(job)
                # One that is done set up another environment, or a copy that has been deleted since.
                found.job = None if newest.status == "done" else newest
        return found

    def set_up_llama_cpp(self, *, say: Say = silent) -> LlamaCppStatus:
        """Install the pinned llama.cpp, unless it is there or `TRAINWRIGHT_LLAMA_CPP` names a copy."""
        return set_up(say)

    def set_up_llama_cpp_later(self, *, share: bool = True) -> JobInfo:
        """The same, as a job."""
        return self._describe(start_setting_up(self.runs_dir, share))

    def gpu_report(
        self,
        to: str | os.PathLike[str] = FILE,
        *,
        only: Sequence[str] = (),
        minutes: float = MINUTES,
        say: Say = silent,
    ) -> GpuReport:
        """Test and time this machine's GPU within `minutes`, and keep a Markdown report up to date in the file `to`.

        `only` names the parts to run. The workspace lends its disk, and gains no run.
        """
        return write_report(self.runs_dir, absolute(to), only, minutes, say)

    @cached_property
    def _monitor(self) -> HostMonitor:
        return HostMonitor(self.runs_dir)


def _require_span(start: float | None, end: float | None) -> None:
    for name, moment in (("start", start), ("end", end)):
        if moment is not None and not math.isfinite(moment):
            raise refusal(name, "must be a time in Unix seconds.")
    if start is not None and end is not None and start > end:
        raise refusal("start", "is after the end. Give an earlier time.")


def _last_seen(samples: Sequence[TelemetrySample], ranks: int) -> TelemetrySample | None:
    """The newest with that many ranks, or with the most: the very last may have caught them leaving."""
    return max(reversed(samples), key=lambda sample: min(ranks, len(sample.ranks)), default=None)
