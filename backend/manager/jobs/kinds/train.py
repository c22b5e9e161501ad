"""The job that checks a config, tokenizes its data and queues its run."""

from typing import Any

from pydantic import BaseModel

from trainwright.backend.errors import InputError
from trainwright.backend.manager.jobs.context import JobContext
from trainwright.backend.manager.workspace import Workspace


class Started(BaseModel):
    run_id: str


def work(job: JobContext, config: dict[str, Any] | str, overrides: list[str]) -> Started:
    if job.state.result:  # Its process was killed after the run was queued.
        return Started.model_validate(job.state.result)
    workspace = Workspace(job.root)
    job.say("Checking the config and tokenizing the data.")
    report, plan = workspace.plan(config, overrides, on_progress=job.show_progress)
    if plan is None:
        raise InputError(*report.errors)
    job.begin_part(can_stop=False)
    return Started(run_id=workspace.submit(plan, on_created=lambda run: job.keep(Started(run_id=run))).id)
