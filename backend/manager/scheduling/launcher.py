"""Starting and killing the ranks of one attempt, through torchrun."""

import contextlib
import os
import platform
import re
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import psutil

from trainwright.backend.allocator import KEEP_FREED_MEMORY
from trainwright.backend.store.records import Compute, Heartbeat
from trainwright.backend.store.run_folder import RunFolder
from trainwright.backend.telemetry.gpus import read_gpus
from trainwright.backend.telemetry.host import rank_process
from trainwright.backend.telemetry.limits import usable_cores
from trainwright.backend.workers import PACKAGE, STANDBY_VARIABLE, start

# Left by an outer launcher, these would send the ranks to its rendezvous.
_OUTER_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
# None of these holds a secret, since they are kept in the run's folder.
_RECORDED = re.compile(r"(NCCL|GLOO|TORCH|PYTORCH|OMP|MKL|CUBLAS)_\w+|HF_(HOME|HUB_CACHE|HUB_OFFLINE)|TRITON_INTERPRET")


def training_environment() -> dict[str, str]:
    """The variables of this process that bear on training."""
    return {name: value for name, value in os.environ.items() if _RECORDED.fullmatch(name)}


def cuda_defaults(gpus: Sequence[str], ranks: int, given: Mapping[str, str]) -> dict[str, str]:
    """`given` are the user's own variables. torch reads most settings under two names, and either overrules ours."""
    defaults = {}
    # Micro-batches vary in size, and leave fixed segments in slivers that the next cannot use. Segments that grow
    # need the driver's virtual memory calls, which fail under WSL, on MIG slices and on some vGPUs.
    is_partial = any(uuid.startswith("MIG-") for uuid in gpus) or any(gpu.virtual for gpu in read_gpus())
    is_wsl = "microsoft" in platform.release().lower()
    if not (is_partial or is_wsl or given.keys() & {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"}):
        defaults["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    # It marks each collective's start, which tells a rank whose kernel hangs from those that wait for it. With a
    # single queue to the GPU, the marks would keep collectives from overlapping with matmuls.
    if ranks > 1 and "NCCL_ENABLE_TIMING" not in given and given.get("CUDA_DEVICE_MAX_CONNECTIONS") != "1":
        defaults["TORCH_NCCL_ENABLE_TIMING"] = "1"
    return defaults


@dataclass(frozen=True)
class Torchrun:
    arguments: list[object]
    environment: dict[str, str]

    def start(self, output: IO[bytes], folder: Path, log_to_come: Path | None = None) -> subprocess.Popen[bytes]:
        """Output goes to a file: a pipe that nobody reads would fill, and stall the run."""
        return start(
            "torchrun",
            *self.arguments,
            env=self.environment | ({STANDBY_VARIABLE: str(log_to_come)} if log_to_come else {}),
            stdin=subprocess.PIPE if log_to_come else subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            cwd=folder,
            start_new_session=True,
        )


class Standby:
    """A launcher and its one rank, which wait for a run that has no folder yet."""

    def __init__(self, run: RunFolder) -> None:
        self.run = run
        self._waiting: tuple[Torchrun, subprocess.Popen[bytes]] | None = None

    def start(self, torchrun: Torchrun) -> None:
        with tempfile.TemporaryFile("ab+") as output:
            self._waiting = torchrun, torchrun.start(output, Path(self.run.path.anchor), self.run.log_file)

    def release(self, wanted: Torchrun) -> subprocess.Popen[bytes] | None:
        """The launcher, which now trains the run, if it is alive and the very one that is wanted."""
        if self._waiting and self._waiting[0] == wanted and (process := self._waiting[1]).poll() is None:
            assert process.stdin
            with contextlib.suppress(BrokenPipeError):
                with process.stdin:
                    process.stdin.write(b"\n\n")  # One for the launcher, and one for the rank.
                self._waiting = None
                return process
        self.dismiss()
        return None

    def dismiss(self) -> None:
        if self._waiting:
            (_, process), self._waiting = self._waiting, None
            with process:
                if process.poll() is None:
                    kill_tree(psutil.Process(process.pid))


STANDBY: ContextVar[Standby | None] = ContextVar("standby", default=None)


def launch(
    runs: Sequence[RunFolder],
    compute: Compute,
    gpus: Sequence[str],
    node: int = 0,
    master: tuple[str, int] | None = None,
) -> subprocess.Popen[bytes]:
    """The ranks of one node, which train `runs` in turn. Several nodes meet at `master`."""
    run, meeting = runs[0], None
    if master:
        meeting = [
            f"--nnodes={compute.nodes}",
            f"--node-rank={node}",
            f"--master-addr={master[0]}",
            f"--master-port={master[1]}",
        ]
    # It may have been planned under wider limits. The number of threads bears on rounding, though.
    share = max(1, usable_cores() // compute.processes)
    threads = compute.threads if run.spec().config.compute.deterministic else min(compute.threads, share)
    # A job is handed the submitter's by Slurm, and then runs its set-up.
    recorded = training_environment() if (state := run.state()).slurm_job else state.environment
    torchrun = torchrun_for(runs, compute.device, gpus, threads, recorded, compute.processes, compute.nodes, meeting)
    with run.log_file.open("ab") as log:
        return ((standby := STANDBY.get()) and standby.release(torchrun)) or torchrun.start(log, run.path)


def torchrun_for(
    runs: Sequence[RunFolder],
    device: str,
    gpus: Sequence[str],
    threads: int,
    recorded: Mapping[str, str],
    processes: int = 1,
    nodes: int = 1,
    meeting: Sequence[str] | None = None,
) -> Torchrun:
    """`recorded` takes the place of this process's `training_environment`. A lone node needs no `meeting`."""
    defaults = {
        "OMP_NUM_THREADS": str(threads),
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "TOKENIZERS_PARALLELISM": "false",
        "KINETO_LOG_LEVEL": "6",
    }
    if not meeting:
        # Port 0 has the system pick a free one, so that runs never collide.
        meeting = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
        defaults["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    if device == "cpu":
        defaults["GLIBC_TUNABLES"] = KEEP_FREED_MEMORY
    left_out = {*_OUTER_VARIABLES, *training_environment()}
    inherited = {name: value for name, value in os.environ.items() if name not in left_out} | dict(recorded)
    if device == "cuda":
        defaults |= cuda_defaults(gpus, processes * nodes, inherited)
    fixed = {
        # By UUID, since CUDA and NVML may number the same GPUs differently.
        "CUDA_VISIBLE_DEVICES": ",".join(gpus),
        "PYTHONIOENCODING": "utf-8:backslashreplace",  # The log is read as UTF-8, whatever the locale.
        "PYTHONSAFEPATH": "1",
        "PYTHONUNBUFFERED": "1",
    }
    arguments = [f"--nproc-per-node={processes}", *meeting, "--module", PACKAGE, "rank", *(each.path for each in runs)]
    return Torchrun(arguments, defaults | inherited | fixed)


def kill_tree(root: psutil.Process) -> None:
    with contextlib.suppress(psutil.Error):
        root.suspend()  # So that it starts nothing new meanwhile.
        for process in [*root.children(recursive=True), root]:
            with contextlib.suppress(psutil.Error):
                process.kill()


def kill_ranks(beats: Sequence[Heartbeat], run: RunFolder) -> None:
    for beat in beats:
        if process := rank_process(beat, run):
            kill_tree(process)
