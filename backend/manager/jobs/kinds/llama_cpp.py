"""Setting up llama.cpp, which is a job if nobody waits for it."""

import contextlib
import time
from pathlib import Path

from pydantic import BaseModel

from trainwright.backend.checkpoints.gguf.installer import install
from trainwright.backend.checkpoints.gguf.toolchain import VARIABLE, named_folder, own_folder, require_llama_cpp
from trainwright.backend.errors import InputError, Problem, refusal, spelt_out
from trainwright.backend.manager.jobs.context import JobContext
from trainwright.backend.manager.jobs.control import submit
from trainwright.backend.manager.jobs.folder import JobFolder, JobInfo, JobSpec, job_folders
from trainwright.backend.manager.scheduling.leases import Say


class LlamaCppStatus(BaseModel):
    ready: bool
    folder: str
    named: bool
    """Whether `TRAINWRIGHT_LLAMA_CPP` names the copy. Setting up never replaces or mends such a one."""
    version: str | None = None
    """None also for a build of the user's own, which would have to be run to say."""
    problem: Problem | None = None
    """What an export would be refused with."""
    job: JobInfo | None = None
    """While it is not ready, the newest job that sets it up, unless that is done."""


def status() -> LlamaCppStatus:
    named = named_folder()
    try:
        copy = require_llama_cpp()
    except InputError as error:
        folder = spelt_out(named or str(own_folder()))
        return LlamaCppStatus(ready=False, folder=folder, named=bool(named), problem=error.problems[0])
    folder = spelt_out(str(copy.folder))
    return LlamaCppStatus(ready=True, folder=folder, named=bool(named), version=copy.recorded_version())


def set_up(say: Say) -> LlamaCppStatus:
    if not named_folder():
        install(own_folder(), say)
    elif fault := require_llama_cpp().fault():
        raise refusal(VARIABLE, f"{fault}. Build it again, or unset the variable.")
    return status()


def start_setting_up(root: Path, share: bool) -> JobFolder:
    if named_folder():
        require_llama_cpp()
    spec = JobSpec(kind="llama_cpp", title="Set up llama.cpp", created_at=time.time(), work="the setup")
    return submit(root, spec, {}, share)


def newest_job(root: Path) -> JobFolder | None:
    started = {}
    for job in job_folders(root):
        with contextlib.suppress(InputError):  # It is being deleted, or a newer release made it.
            if (spec := job.spec()).kind == "llama_cpp":
                started[job] = spec.created_at
    return max(started, key=lambda job: (job.is_active(), started[job]), default=None)


def work(job: JobContext) -> LlamaCppStatus:
    return set_up(job.say)
