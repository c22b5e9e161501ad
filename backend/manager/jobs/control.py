"""Starting, following, cancelling, retrying and deleting jobs."""

import contextlib
import json
import secrets
import shutil
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainwright.backend.checkpoints.manifest import MANIFEST_FILE, MODEL_FOLDER
from trainwright.backend.data.holds import Hold
from trainwright.backend.errors import InputError, Problem, RunNotFoundError, not_utf8, refusal, spelt_out
from trainwright.backend.manager.jobs import line
from trainwright.backend.manager.jobs.folder import (
    JOBS_FOLDER,
    JobFolder,
    JobSpec,
    JobState,
    job_draft_places,
    job_folders,
)
from trainwright.backend.manager.jobs.listing import result_of, settled_state
from trainwright.backend.manager.jobs.names import RunNames
from trainwright.backend.manager.locks import queue_lock, take_lock
from trainwright.backend.manager.scheduling.leases import Say
from trainwright.backend.preflight.hardware.machine import this_machine
from trainwright.backend.store.drafts import drafting, remove_folder, sweep_drafts
from trainwright.backend.store.files import link_tree, write_record
from trainwright.backend.store.work_dir import work_dir
from trainwright.backend.units import counted
from trainwright.backend.workers import start_detached

_POLL_SECONDS = 0.1
_RESERVE_BYTES = 1 << 15
_WITHOUT_A_DEVICE = 4
"""How many jobs may tokenize or hash at once."""
_KEPT, _KEPT_SECONDS = 100, 3600
"""Of the jobs that are done or cancelled, the newest stay, and any that a caller may still be waiting for."""


def submit(root: Path, spec: JobSpec, arguments: Mapping[str, Any], share: bool = False) -> JobFolder:
    """With `share`, an active job that was asked the same is returned instead, as after a double click."""
    for path in filter(None, (spec.target, spec.model_dir)):
        if path != spelt_out(path):
            raise refusal("path", not_utf8(path))
    with contextlib.suppress(OSError):  # The folder was deleted.
        spec.cwd = spelt_out(str(Path.cwd()))
    spec.root = spelt_out(str(root))
    spec.title, spec.uses = spelt_out(spec.title), [spelt_out(path) for path in spec.uses]
    asked = json.dumps(arguments, default=lambda each: dict(each) if isinstance(each, Mapping) else str(each)).encode()
    root.mkdir(parents=True, exist_ok=True)
    sweep_jobs(root)
    job = JobFolder(work_dir(root) / JOBS_FOLDER / f"{time.strftime('%y%m%d-%H%M')}-{secrets.token_hex(3)}")
    with contextlib.ExitStack() as stack:
        draft = JobFolder(stack.enter_context(drafting(job.path)))
        write_record(draft.spec_file, spec)
        draft.arguments_file.write_bytes(asked)
        _hold_checkpoint(draft, spec)
        with queue_lock(root):
            for other, its in _active(root):
                is_alike = (its.kind, its.model_dir) == (spec.kind, spec.model_dir)
                if share and is_alike and other.arguments_file.read_bytes() == asked:
                    return other
            _require_own_target(root, spec)
            descriptor = _ready(draft, spec, None)
            draft.path.rename(job.path)
    launch(root, job, descriptor)
    return job


def retry(root: Path, job: JobFolder) -> None:
    """Under its id, at the end of the line, and with the environment of whoever retries it."""
    with queue_lock(root):
        if job.is_active():  # Somebody else has just retried it.
            return
        if (state := settled_state(job)).status == "done":
            raise refusal(job.id, "is done. Only a job that failed or was cancelled can be retried.")
        job.follow_workspace(root)
        _require_own_target(root, spec := job.spec())
        shutil.rmtree(job.held, ignore_errors=True)
        if not (made := state.result if state.result and state.result.get("ok", True) else None):
            if spec.run_id and spec.model_dir and not Path(spec.model_dir).parents[2].exists():
                raise RunNotFoundError(Problem(job.id, f"cannot be retried, since run {spec.run_id} has been removed."))
            _hold_checkpoint(job, spec)
        descriptor = _ready(job, spec, made)
    launch(root, job, descriptor)


def launch(root: Path, job: JobFolder, descriptor: int) -> None:
    start_detached("job", root, job.path, descriptor=descriptor, log=job.log_file)


def _active(root: Path) -> list[tuple[JobFolder, JobSpec]]:
    found = []
    for job in filter(JobFolder.is_active, job_folders(root)):
        with contextlib.suppress(InputError):
            if not job.cancel_file.exists():
                found.append((job, job.spec()))
    return found


def _require_own_target(root: Path, spec: JobSpec) -> None:
    for other, its in _active(root):
        if spec.target and its.target == spec.target:
            raise refusal(spec.target, f"is being exported already, by job {other.id}. Wait for it, or cancel it.")


def _hold_checkpoint(job: JobFolder, spec: JobSpec) -> None:
    if not (spec.holds_checkpoint and spec.model_dir):
        return
    checkpoint = Path(spec.model_dir).parent
    try:
        link_tree(checkpoint / MODEL_FOLDER, job.held / MODEL_FOLDER, otherwise=_point_to)
        shutil.copyfile(checkpoint / MANIFEST_FILE, job.held / MANIFEST_FILE)
    except OSError:
        if not checkpoint.exists():
            lack = f"has no checkpoint of step {spec.step} any more. It was pruned or deleted; choose another."
            raise RunNotFoundError(Problem(str(spec.run_id), lack)) from None
        if (checkpoint / MANIFEST_FILE).exists() and (checkpoint / MODEL_FOLDER).exists():
            raise
        shutil.rmtree(job.held, ignore_errors=True)  # The job's verification names the damage.


def _point_to(origin: str, destination: str) -> None:
    """A copy holds up a request or the queue, and could fill a spare disk. But some disks have no links at all."""
    try:
        Path(destination).symlink_to(origin)
    except OSError:
        shutil.copyfile(origin, destination)


def _ready(job: JobFolder, spec: JobSpec, made: dict[str, Any] | None) -> int:
    """Under the queue lock. Returns the descriptor that the job's process must keep open."""
    gpus = len(this_machine().gpus) if spec.device in ("gpu", "either") else 0
    if spec.device is None or made:
        line.take_place(job.path, "none", _WITHOUT_A_DEVICE)
    else:  # On the CPU one at a time, since each loads a whole model into main memory.
        line.take_place(job.path, spec.device if gpus else "cpu", gpus or 1)
    job.reserve_file.write_bytes(bytes(_RESERVE_BYTES))
    write_record(job.state_file, JobState(result=made))
    for file in (job.cancel_file, job.path / line.LOCK_FILE):  # A copy made of hard links shares the former lock.
        file.unlink(missing_ok=True)
    return take_lock(job.path / line.LOCK_FILE)


def cancel(job: JobFolder) -> None:
    if job.is_active():
        job.reserve_file.unlink(missing_ok=True)  # The disk may be full.
        job.cancel_file.touch()


def wait_for(job: JobFolder, seconds: float) -> bool:
    """Whether it has ended."""
    deadline = time.monotonic() + seconds
    while (is_active := job.is_active()) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    return not is_active


def follow(job: JobFolder, say: Say) -> dict[str, Any]:
    """Its result, or its error raised here. Ctrl-C cancels it, as if the work were this process's own."""
    told, has_ended = 1, False  # The first is only that it has started.
    names = RunNames(Path(job.spec().root))
    with Hold(job.path):
        try:
            if (own := line.place_of(job.path)) and (ahead := own.held_up_by(line.places_in(job.path.parent))):
                say(f"Waiting for {counted(ahead, 'earlier job')}. See `trainwright jobs`.")
            while not has_ended:
                has_ended = wait_for(job, 2 * _POLL_SECONDS)
                for status in settled_state(job).said[told:]:
                    told += 1
                    say(names.in_words(status))
        except BaseException:
            cancel(job)
            wait_for(job, 30)
            raise
        return result_of(job)


def delete(root: Path, job: JobFolder) -> None:
    with queue_lock(root):
        if job.is_active():
            raise refusal(job.id, "has not ended. Cancel it first.")
        remove_folder(job.path)


def sweep_jobs(root: Path) -> None:
    """Lets go of the checkpoints that killed jobs held, and forgets the oldest jobs that did not fail."""
    for folder, names in job_draft_places(root):
        sweep_drafts(folder, names)
    jobs = sorted(job_folders(root), key=lambda job: job.id, reverse=True)
    with contextlib.suppress(OSError), queue_lock(root):  # A workspace may be read-only.
        for job in jobs:
            if job.held.exists() and not job.is_active():
                shutil.rmtree(job.held)
        for job in jobs[_KEPT:]:
            state = settled_state(job)
            if state.status in ("done", "cancelled") and time.time() - (state.ended_at or 0) > _KEPT_SECONDS:
                remove_folder(job.path)
