"""The work of one machine in an attempt: its torchrun and its telemetry. On several, srun starts this on each."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil

from trainwright.backend import workers
from trainwright.backend.manager.scheduling.launcher import kill_ranks, kill_tree, launch
from trainwright.backend.manager.scheduling.owners import gpus_with_owners
from trainwright.backend.store.files import Versioned, read_record, write_record
from trainwright.backend.store.records import Heartbeat
from trainwright.backend.store.run_folder import HeldRun, RunFolder
from trainwright.backend.telemetry.gpus import visible_gpus
from trainwright.backend.telemetry.history import HistoryWriter
from trainwright.backend.telemetry.host import HOST, HostMonitor
from trainwright.backend.telemetry.readings import TelemetrySample

_SAMPLE_SECONDS = 1.0
_POLL_SECONDS = 0.2
_MEETING_SECONDS = 300


class Meeting(Versioned):
    """Where the first node waits for the others."""

    host: str
    port: int


class Node:
    def __init__(self, run: RunFolder, number: int) -> None:
        self._run, self._number = run, number
        self._compute, self._state = run.spec().compute, run.state()
        master = self._meet() if self._compute.nodes > 1 else None
        if master and self._compute.device == "cuda":
            self._state.gpus = [gpu.uuid for gpu in visible_gpus()[: self._compute.processes]]
        self._monitor = HostMonitor(run.path)
        self._telemetry = HistoryWriter(run.telemetry_file(number), of_run=True)
        self._next_sample = time.monotonic()
        self._launcher = launch([run], self._compute, self._state.gpus, number, master)

    def _meet(self) -> tuple[str, int]:
        file = self._run.ranks / f"meeting-{self._state.attempt}.json"
        if self._number == 0:
            with socket.create_server(("", 0)) as free:
                write_record(file, Meeting(host=HOST, port=free.getsockname()[1]))
        deadline = time.monotonic() + _MEETING_SECONDS
        while not file.exists() and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        meeting = read_record(file, Meeting)
        return meeting.host, meeting.port

    def _beats(self) -> list[Heartbeat]:
        beats = self._run.heartbeats(self._state.attempt)
        return [beat for beat in beats if beat.rank // self._compute.processes == self._number]

    def goes_on(self) -> bool:
        """Takes a sample if one is due, and waits a moment."""
        if time.monotonic() >= self._next_sample:
            self._next_sample = max(self._next_sample + _SAMPLE_SECONDS, time.monotonic())
            with contextlib.suppress(OSError):  # A full disk is the ranks' to report.
                host, ranks = self._monitor.host(), self._monitor.ranks(self._beats(), self._run)
                gpus = gpus_with_owners([(self._run, self._state)])
                self._telemetry.append(TelemetrySample(time=time.time(), host=host, ranks=ranks, gpus=gpus))
        time.sleep(max(0, min(_POLL_SECONDS, self._next_sample - time.monotonic())))
        return self._launcher.poll() is None

    def any_stopped(self) -> bool:
        """Whether a signal or a debugger has frozen one of its processes."""
        with contextlib.suppress(psutil.Error):
            launcher = psutil.Process(self._launcher.pid)
            frozen = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
            return any(each.status() in frozen for each in (launcher, *launcher.children(recursive=True)))
        return False

    def end(self) -> int:
        """Kill whatever is left, and return the launcher's exit status."""
        if self._launcher.poll() is None:
            kill_tree(psutil.Process(self._launcher.pid))
        status = self._launcher.wait()
        kill_ranks(self._beats(), self._run)
        return status


class AllNodes:
    """A `Node` on each machine of the Slurm allocation."""

    def __init__(self, run: RunFolder) -> None:
        nodes = run.spec().compute.nodes
        command = ["srun", f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1", "--kill-on-bad-exit=1"]
        if cpus := os.environ.get("SLURM_CPUS_PER_TASK"):  # Some versions of srun do not inherit it.
            command.append(f"--cpus-per-task={cpus}")
        command += workers.command("node", run.path)
        self._run = run
        with run.log_file.open("ab") as log:
            self._srun = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
            )

    def goes_on(self) -> bool:
        time.sleep(_POLL_SECONDS)
        return self._srun.poll() is None

    def any_stopped(self) -> bool:
        return False  # Other hosts' processes cannot be seen from here.

    def end(self) -> int:
        if self._srun.poll() is None:
            _end_file(self._run).touch()
            try:
                return self._srun.wait(10)
            except subprocess.TimeoutExpired:
                self._srun.terminate()  # srun answers this by killing its tasks.
        return self._srun.wait()


def _end_file(run: RunFolder) -> Path:
    return run.ranks / f"end-{run.state().attempt}"


def main(folder: str) -> None:
    run = HeldRun(Path(folder))
    request, end = run.signal_file(), _end_file(run)
    signal.signal(signal.SIGTERM, lambda *_: request.touch())
    node = Node(run, int(os.environ["SLURM_PROCID"]))
    while node.goes_on() and not end.exists():
        pass
    sys.exit(abs(node.end()))
