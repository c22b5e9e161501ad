"""Reading jobs' folders into what the workspace reports. Nothing here writes."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trainwright.backend.errors import InputError, Problem, RunNotFoundError, refusal
from trainwright.backend.manager.jobs.folder import JOBS_FOLDER, JobFolder, JobInfo, JobState
from trainwright.backend.manager.jobs.line import places_in
from trainwright.backend.manager.jobs.names import RunNames
from trainwright.backend.manager.scheduling.waiting import waiting_work
from trainwright.backend.store.summaries import WaitingWork
from trainwright.backend.store.work_dir import work_dirs
from trainwright.backend.units import counted

_KILLED = Problem("job", "ended unfinished: its process was killed, or the machine restarted. Retry it.")


def all_waiting(root: Path) -> list[WaitingWork]:
    """What has its turn for a device next, and the jobs in line behind that. The longest waiting first."""
    found = waiting_work(root)
    for folder in work_dirs(root):
        places = places_in(folder / JOBS_FOLDER)
        for place in places:
            if ahead := place.held_up_by(places):
                with contextlib.suppress(InputError):  # It has just been deleted.
                    spec = JobFolder(place.job).spec()
                    behind = WaitingWork(
                        id=place.job.name,
                        work=spec.work,
                        model_dir=spec.model_dir,
                        waiting_for=counted(ahead, "earlier job"),
                        wants_gpu=place.wants_gpu,
                        since=place.ticket / 1e9,
                    )
                    found.append(behind)
    # A job that was sent to the CPU keeps its ticket, and so can put one that has begun behind it again.
    distinct = {each.id: each for each in reversed(found)}.values()
    return sorted(map(RunNames(root).named, distinct), key=lambda each: each.since)


def settled_state(job: JobFolder) -> JobState:
    """A job that has no process has ended, whatever it last wrote."""
    is_active = job.is_active()  # First, so that what is read after it is final.
    try:
        state = job.state()
    except InputError as error:
        return JobState() if is_active else JobState(status="failed", errors=error.problems)
    if is_active:
        # Until its process is gone, it cannot be retried or deleted.
        return state if state.ended_at is None else JobState(status="running", said=state.said)
    if state.ended_at is None:
        is_cancelled = job.cancel_file.exists()
        state.status, state.errors = ("cancelled", []) if is_cancelled else ("failed", [_KILLED])
        with contextlib.suppress(OSError):
            state.ended_at, state.progress = job.path.stat().st_mtime, None
    return state


def read_job(job: JobFolder, waiting: Sequence[WaitingWork], names: RunNames) -> JobInfo:
    spec, state = job.spec(), settled_state(job)
    is_active = state.status in ("waiting", "running")
    held_up = next((each for each in waiting if each.id == job.id), None) if is_active else None
    message = f"Waiting for {held_up.waiting_for}." if held_up else names.in_words(_message(state))
    run_id = spec.run_id or (state.result or {}).get("run_id")
    return JobInfo(
        id=job.id,
        kind=spec.kind,
        title=spec.title,
        status="waiting" if held_up else state.status,
        message="Cancelling." if is_active and job.cancel_file.exists() else message,
        progress=state.progress,
        run_id=run_id,
        run_name=names.of(run_id),
        folder=spec.uses[0] if spec.kind == "verify" and spec.uses and not run_id else None,
        step=spec.step,
        wants_gpu=bool(held_up and held_up.wants_gpu),
        created_at=spec.created_at,
        ended_at=state.ended_at,
        errors=state.errors,
        result=state.result,
    )


def _message(state: JobState) -> str:
    if state.status == "failed":
        reasons = [f"It {each.message}" if each.key == "job" else str(each) for each in state.errors]
        return " ".join(reasons or (state.result or {}).get("problems", [])[:3])
    if state.status in ("done", "cancelled"):
        return f"{state.status.capitalize()}."
    return state.said[-1] if state.said else "Starting."


def result_of(job: JobFolder) -> dict[str, Any]:
    """Of one that has ended. It raises what the work raised."""
    state = settled_state(job)
    if state.os_error:
        raise OSError(*state.os_error)
    if state.errors:
        raise (RunNotFoundError if state.not_found else InputError)(*state.errors)
    if state.status == "cancelled" or state.result is None:
        raise refusal("job", f"{job.id} was cancelled. Retry it, or ask again.")
    return state.result
