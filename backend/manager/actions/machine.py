"""The machine that a workspace is on: what uses it, and whether it is fit to train."""

import builtins
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from trainwright.backend.manager.actions.runs import RunActions
from trainwright.backend.manager.diagnostics.doctor import DoctorReport, examine
from trainwright.backend.manager.gpu_report.report import GpuReport
from trainwright.backend.manager.gpu_report.runner import FILE, MINUTES, write_report
from trainwright.backend.manager.scheduling.devices import other_program
from trainwright.backend.manager.scheduling.leases import Say, silent
from trainwright.backend.manager.scheduling.owners import gpus_with_owners
from trainwright.backend.manager.scheduling.queue import (
    state_now,
)
from trainwright.backend.paths import absolute
from trainwright.backend.store.claims import turn_holder
from trainwright.backend.store.records import ACTIVE
from trainwright.backend.store.run_folder import RunFolder
from trainwright.backend.store.summaries import RunInfo
from trainwright.backend.telemetry.gpus import nvml_fault
from trainwright.backend.telemetry.host import HostMonitor
from trainwright.backend.telemetry.readings import GpuReading, HostReading, RankReading, TelemetrySample, spread_samples


@dataclass(frozen=True)
class MachineStatus:
    host: HostReading
    gpus: list[GpuReading]
    gpu_fault: str | None
    users: dict[str, str | None]
    """What other than a run is using each GPU, by UUID."""
    runs: dict[str, tuple[RunInfo, list[RankReading]]]
    """The active runs by id, in queue order."""


class MachineActions(RunActions):
    def machine(self, seconds: float = math.inf) -> MachineStatus:
        """CPU load is measured between two calls, so the first has none. `seconds` is as for `find_runs`."""
        folders = [RunFolder(self.runs_dir / run) for run in self.find_runs("", 0, 0, seconds).active]
        states = [(folder, state_now(folder)) for folder in folders]
        active = sorted((entry for entry in states if entry[1].status in ACTIVE), key=lambda entry: entry[1].queued_at)
        runs = {
            folder.id: (self.show(folder.id), self._monitor.ranks(folder.heartbeats(state.attempt), folder))
            for folder, state in active
        }
        gpus = gpus_with_owners(active)
        users = {gpu.uuid: turn_holder(self.runs_dir, gpu.uuid) or other_program(gpu) for gpu in gpus}
        return MachineStatus(self._monitor.host(), gpus, nvml_fault(), users, runs)

    def telemetry(self, run: str, node: int = 0) -> builtins.list[TelemetrySample]:
        """A few hundred samples at most, spread over the whole run."""
        return spread_samples(self._folder(run).telemetry_file(node))

    def doctor(self, *, selftest: bool = False) -> DoctorReport:
        """Examine the machine; with `selftest`, also prove on it that every strategy trains the same model."""
        return examine(self.runs_dir, selftest)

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
