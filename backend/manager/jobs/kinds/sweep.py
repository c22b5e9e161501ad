"""The job that checks each combination of a sweep, and queues their runs."""

from typing import Any

from pydantic import BaseModel

from trainwright.backend.errors import Problem, RunNotFoundError
from trainwright.backend.manager.jobs.context import JobContext
from trainwright.backend.manager.sweeps.planning import Asked, Examiner, outline
from trainwright.backend.manager.sweeps.starting import start, widened
from trainwright.backend.preflight.hardware.machine import cache_of
from trainwright.backend.store.run_folder.membership import members_by_sweep


class Started(BaseModel):
    sweep_id: str
    """The job's own id, unless the same sweep was under way already."""
    headline: str
    check_warnings: list[Problem] = []


def work(job: JobContext, widen: str | None = None, **asked: Any) -> Started:
    """With `widen`, a sweep's id, the runs join that one."""
    sweeps, sweep_id, warnings = members_by_sweep(job.root), job.folder.id, []
    if widen and widen not in sweeps:
        raise RunNotFoundError(Problem(widen, "has been removed."))
    if sweep_id not in sweeps:  # Or its process was killed after the runs were queued.
        found = widened(sweeps[widen], **asked) if widen else outline(Asked(**asked), sweep_id)
        examiner = Examiner(job.root, cache_of(job.root), job.say, job.show_progress)
        sweep_id = start(examiner, found, lambda: job.begin_part(can_stop=False))
        warnings = found.checked().warnings
    return Started(sweep_id=sweep_id, headline=f"Queued the runs of sweep {sweep_id}.", check_warnings=warnings)
