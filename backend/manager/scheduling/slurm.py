"""Slurm's commands: submitting a run as a job, and asking after it."""

import functools
import shlex
import subprocess
import sys
import time
from pathlib import Path

from trainwright.backend import workers
from trainwright.backend.errors import refusal
from trainwright.backend.manager.scheduling.copies import is_another_run, original_of, unshare
from trainwright.backend.store.records import RunSpec
from trainwright.backend.store.run_folder import RunFolder

_SAVE_SECONDS = 300
_ASK_EVERY_SECONDS = 5
_CPUS_PER_GPU = 4


def _call(*command: str, script: str = "") -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(command, input=script, capture_output=True, text=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(command, 1, "", str(error))


def warning_seconds(limit: str | None) -> int:
    """How long before its time limit a job is told to save: five minutes, or a third of a shorter job."""
    if not limit or not limit.replace(":", "").isdecimal():  # Unset, unlimited, or of days.
        return _SAVE_SECONDS
    parts = [int(part or 0) for part in limit.split(":")]
    seconds = parts[0] * 60 if len(parts) == 1 else functools.reduce(lambda total, part: total * 60 + part, parts)
    return min(_SAVE_SECONDS, seconds // 3) or _SAVE_SECONDS


def submit(run: RunFolder, spec: RunSpec) -> str:
    """The job's id."""
    settings, compute = spec.config.compute.slurm, spec.compute
    on_gpu = compute.device == "cuda"
    options = {
        "job-name": f"trainwright-{run.id}",
        "nodes": compute.nodes,
        "ntasks-per-node": 1,
        "cpus-per-task": compute.processes * (_CPUS_PER_GPU if on_gpu else 1),
        "gres": f"gpu:{compute.processes}" if on_gpu else None,
        "chdir": run.path,
        "output": run.log_file.name,
        "open-mode": "append",
        "signal": f"B:USR1@{warning_seconds(settings.time)}",
        **settings.model_dump(include={"partition", "account", "time"}),
    }
    arguments = [f"--{name}={value}" for name, value in options.items() if value is not None]
    job = shlex.join(workers.command("slurm-job", run.path))
    # The model was fetched before submitting, and a node may have no network.
    script = "\n".join(["#!/bin/bash", "set -e", "export HF_HUB_OFFLINE=1", *(settings.setup or ()), f"exec {job}\n"])
    unshare(run)  # Before Slurm opens the log.
    result = _call("sbatch", "--parsable", "--requeue", *arguments, *(settings.extra_args or ()), script=script)
    if result.returncode:
        cause = " ".join(result.stderr.split())
        raise refusal("compute.slurm", f"Slurm refused the job ({cause:.400}). Resume with other compute.slurm values.")
    return result.stdout.strip().partition(";")[0]


def job_state(job: str) -> str | None:
    """Slurm's word for it, such as PENDING; None once the job has left the queue."""
    return _listed(job)[0] or None


def other_folder(job: str, run: RunFolder) -> Path | None:
    """The run folder that the job trains, if that is not this one. A copy names its original's job."""
    place = _listed(job)[1]
    return Path(place) if place and is_another_run(Path(place), run) else None


def _listed(job: str) -> tuple[str, str]:
    return _ask(job, int(time.monotonic() // _ASK_EVERY_SECONDS))


@functools.lru_cache(maxsize=256)
def _ask(job: str, _period: int) -> tuple[str, str]:
    """Its state and its working folder."""
    result = _call("squeue", "--noheader", f"--jobs={job}", "--format=%T %Z")
    if result.returncode and "Invalid job id" not in result.stderr:
        return "UNKNOWN", ""  # A controller that does not answer says nothing of the job.
    state, _, place = result.stdout.strip().partition(" ")
    return state, place


def cancel(job: str, run: RunFolder) -> None:
    if not (original_of(run, run.state_or_guess()) or other_folder(job, run)):
        _call("scancel", job)


def requeue(job: str) -> None:
    print(_call("scontrol", "requeue", job).stderr, end="", file=sys.stderr)
