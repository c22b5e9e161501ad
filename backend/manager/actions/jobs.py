"""Listing and steering jobs: long work that is not training."""

import builtins
import contextlib
import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trainwright.backend.checkpoints.verify.gguf_folder import require_no_gguf
from trainwright.backend.config.documents import flattened, nested, parse_value
from trainwright.backend.config.loading import ConfigSource, load_config
from trainwright.backend.data.holds import Hold
from trainwright.backend.errors import InputError, Problem, RunNotFoundError, refusal
from trainwright.backend.manager.actions.lookup import Place, RunLookup, absolute
from trainwright.backend.manager.jobs import control
from trainwright.backend.manager.jobs.folder import JobFolder, JobInfo, JobSpec, job_folder, job_folders
from trainwright.backend.manager.jobs.listing import all_waiting, read_job, result_of
from trainwright.backend.manager.jobs.names import RunNames
from trainwright.backend.manager.scheduling.waiting import send_to_cpu
from trainwright.backend.store.summaries import WaitingWork


class JobActions(RunLookup):
    """A `job` argument is a job's id, or a unique start or end of it.

    A method whose name ends in `_later` returns an active job that was asked the same. Whoever waits for a job, and
    may cancel it, turns that off with `share=False`.
    """

    def jobs(self, run: str | None = None) -> builtins.list[JobInfo]:
        """All jobs, or those of one run, newest first."""
        run_id, waiting, found = None if run is None else self._folder(run).id, self.waiting(), []
        names = RunNames(self.runs_dir)
        for folder in job_folders(self.runs_dir):
            with contextlib.suppress(InputError):  # It is being deleted, or a newer release made it.
                found.append(read_job(folder, waiting, names))
        return sorted((job for job in found if run_id in (None, job.run_id)), key=lambda job: -job.created_at)

    def job(self, job: str) -> JobInfo:
        """What a job is doing or waiting for, or how it ended."""
        return self._describe(self._job(job))

    def wait_job(self, job: str, timeout: float | None = None) -> JobInfo:
        """Return when the job has ended. Raises TimeoutError after `timeout` seconds, and the job continues."""
        with Hold((folder := self._job(job)).path):
            if not control.wait_for(folder, math.inf if timeout is None else timeout):
                raise TimeoutError(f"Job {folder.id} has not ended after {timeout:g} s.")
            return self._describe(folder)

    def hold_job(self, job: str) -> Hold:
        """For whoever polls it: `clean` leaves the job until that has its outcome."""
        return Hold(self._job(job).path)

    def job_is_active(self, job: str) -> bool:
        """Far cheaper than `job`, for polling."""
        return self._job(job).is_active()

    def job_result(self, job: str) -> dict[str, Any]:
        """The result of a job that has ended. It raises what the method that waits would."""
        return result_of(self._job(job))

    def cancel_job(self, job: str, *, wait: bool = True) -> JobInfo:
        """End a waiting or running job. It leaves nothing half made."""
        control.cancel(folder := self._job(job))
        return self.wait_job(folder.id) if wait else self._describe(folder)

    def retry_job(self, job: str) -> JobInfo:
        """Start a failed or cancelled job again, under its id. An export whose push failed is only pushed."""
        control.retry(self.runs_dir, folder := self._job(job))
        return self._describe(folder)

    def delete_job(self, job: str) -> None:
        """Take a job that has ended off the list. What it made stays."""
        control.delete(self.runs_dir, self._job(job))

    def train_later(self, config: ConfigSource, overrides: Sequence[str] = (), *, share: bool = True) -> JobInfo:
        """As `train`, but the check and the tokenizing are a job, whose `run_id` is set once the run is queued."""
        self._require_writable()
        loaded = load_config(config, overrides).config
        paths = [loaded.model.name, *(each.path for split in loaded.data.by_split.values() for each in split)]
        title = f"Start {loaded.name or f'{Path(paths[0]).name} on {Path(paths[1]).stem}'}"
        spec = JobSpec(kind="train", title=title, created_at=time.time(), work="the start")
        spec.uses = paths  # Set apart, since a path that is not UTF-8 is for the check to refuse.
        return self._describe(control.submit(self.runs_dir, spec, {"config": config, "overrides": overrides}, share))

    def job_config(self, job: str) -> dict[str, Any]:
        """What a `train_later` or `sweep_later` was asked, by dotted key, with the values that were refused."""
        if (folder := self._job(job)).spec().kind not in ("train", "sweep") or "config" not in folder.arguments():
            raise refusal(folder.id, "does not start a run, so it has no config.")
        config, overrides = (folder.arguments()[name] for name in ("config", "overrides"))
        loaded = load_config(config, overrides).config
        asked = flattened(nested(config) if isinstance(config, dict) else loaded.model_dump())
        changes = (override.partition("=") for override in overrides)
        rank = {"lora.rank": loaded.lora.rank} if loaded.lora else {}
        return rank | asked | {key: parse_value(key, text) for key, _, text in changes}

    def waiting(self) -> builtins.list[WaitingWork]:
        """The jobs and playground questions that wait for a device, the longest waiting first."""
        return all_waiting(self.runs_dir)

    def use_cpu(self, work: str) -> None:
        """Run the work with this id in `waiting` on the CPU instead of a GPU."""
        if (found := next((each for each in self.waiting() if each.id == work), None)) is None:
            message = "is not waiting; it may have had its turn. See `trainwright waiting`."
            raise RunNotFoundError(Problem(work, message))
        if not found.wants_gpu:
            raise refusal(work, f"waits for the CPU already, behind {found.waiting_for}. Stop that, or let it end.")
        if jobs := [job for job in job_folders(self.runs_dir) if job.id == work]:
            jobs[0].cpu_file.touch()
        else:
            send_to_cpu(self.runs_dir, work)

    def _describe(self, job: JobFolder) -> JobInfo:
        return read_job(job, self.waiting(), RunNames(self.runs_dir))

    def _job(self, job: str) -> JobFolder:
        if whole := job_folder(self.runs_dir, job):
            return whole
        folders = job_folders(self.runs_dir) if job else []
        matches = [each for each in folders if each.id.startswith(job) or each.id.endswith(job)]
        if len(matches) > 1:
            raise refusal(job, f"matches {len(matches)} jobs. Give a full id, such as {matches[0].id}.")
        if not matches:
            raise RunNotFoundError(Problem(job, f"no such job in {self.runs_dir}. See `trainwright jobs`."))
        return matches[0]


def base_given(base: Place | None) -> Path | None:
    if base is not None and not (absolute(base) / "config.json").is_file():
        require_no_gguf(absolute(base))
        raise refusal(str(absolute(base)), "has no config.json. Give the base model's folder.")
    return None if base is None else absolute(base)
