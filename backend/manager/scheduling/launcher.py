"""Starting and killing the ranks of one attempt, through torchrun."""

import contextlib
import os
import platform
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence

import psutil

from trainwright.backend.store.records import Compute, Heartbeat
from trainwright.backend.store.run_folder import RunFolder
from trainwright.backend.telemetry.gpus import read_gpus
from trainwright.backend.telemetry.host import rank_process
from trainwright.backend.telemetry.limits import usable_cores
from trainwright.backend.workers import PACKAGE, start

# Left by an outer launcher, these would send the ranks to its rendezvous.
_OUTER_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
# None of these holds a secret, since they are kept in the run's folder.
_RECORDED = re.compile(r"(NCCL|GLOO|TORCH|PYTORCH|OMP|MKL|CUBLAS)_\w+|HF_(HOME|HUB_CACHE|HUB_OFFLINE)|TRITON_INTERPRET")
# glibc would hand freed tensors back to the kernel, and the next would fault every page in again. Those over 32 MiB
# still go back, since they would leave wide gaps, and come in huge pages where the kernel has them.
# Its caches of small blocks are off: they pin the slivers left by aligning, so freed neighbours cannot be joined.
KEEP_FREED_MEMORY = ":".join(
    f"glibc.malloc.{setting}"
    for setting in (
        f"mmap_threshold={32 << 20}",
        f"trim_threshold={1 << 40}",
        "hugetlb=1",
        "tcache_count=0",
        "mxfast=0",
    )
)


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


def launch(
    runs: Sequence[RunFolder],
    compute: Compute,
    gpus: Sequence[str],
    node: int = 0,
    master: tuple[str, int] | None = None,
) -> subprocess.Popen[bytes]:
    """The ranks of one node, which train `runs` in turn. Several nodes meet at `master`."""
    run = runs[0]
    # Port 0 has the system pick a free one, so that runs never collide.
    meeting = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    if master:
        meeting = [
            f"--nnodes={compute.nodes}",
            f"--node-rank={node}",
            f"--master-addr={master[0]}",
            f"--master-port={master[1]}",
        ]
    arguments = [f"--nproc-per-node={compute.processes}", *meeting, "--module", PACKAGE, "rank"]
    # It may have been planned under wider limits. The number of threads bears on rounding, though.
    share = max(1, usable_cores() // compute.processes)
    threads = compute.threads if run.spec().config.compute.deterministic else min(compute.threads, share)
    defaults = {
        "OMP_NUM_THREADS": str(threads),
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "TOKENIZERS_PARALLELISM": "false",
        "KINETO_LOG_LEVEL": "6",
    }
    if not master:
        defaults["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    if compute.device == "cpu":
        defaults["GLIBC_TUNABLES"] = KEEP_FREED_MEMORY
    inherited = {name: value for name, value in os.environ.items() if name not in _OUTER_VARIABLES}
    if not (state := run.state()).slurm_job:  # A job is handed the submitter's by Slurm, and then runs its set-up.
        inherited = {name: value for name, value in inherited.items() if not _RECORDED.fullmatch(name)}
        inherited |= state.environment
    if compute.device == "cuda":
        defaults |= cuda_defaults(gpus, compute.ranks, inherited)
    fixed = {
        # By UUID, since CUDA and NVML may number the same GPUs differently.
        "CUDA_VISIBLE_DEVICES": ",".join(gpus),
        "PYTHONIOENCODING": "utf-8:backslashreplace",  # The log is read as UTF-8, whatever the locale.
        "PYTHONSAFEPATH": "1",
        "PYTHONUNBUFFERED": "1",
    }
    # Output goes to a file: a pipe that nobody reads would fill, and stall the run.
    with run.log_file.open("ab") as log:
        return start(
            "torchrun",
            *arguments,
            *(each.path for each in runs),
            env=defaults | inherited | fixed,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd=run.path,
            start_new_session=True,
        )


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
