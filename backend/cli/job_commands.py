"""The commands that list and steer jobs."""

from collections.abc import Sequence
from typing import Annotated

import typer
from rich.text import Text

from trainwright.backend.checkpoints.gguf.choosing import answer
from trainwright.backend.checkpoints.gguf.report import GgufReport
from trainwright.backend.cli.arguments import command
from trainwright.backend.cli.checkpoint_output import print_damage
from trainwright.backend.cli.output import clock, print_table, say
from trainwright.backend.errors import refusal
from trainwright.backend.manager.results import JobInfo
from trainwright.backend.manager.workspace import Workspace
from trainwright.backend.units import percent

app = typer.Typer()

_STYLES = {"waiting": "yellow", "running": "cyan", "done": "green", "failed": "red", "cancelled": "dim"}


def _gguf_of(job: JobInfo) -> GgufReport | None:
    return GgufReport.model_validate(found) if (found := (job.result or {}).get("gguf")) else None


def _outcome(job: JobInfo) -> str:
    made = job.result or {}
    if job.status == "done" and job.kind == "evaluate":
        return str(made["summary"])
    if job.status == "done" and job.kind == "llama_cpp":
        return f"llama.cpp was set up in {made['folder']}."
    if job.status == "done":
        places = [made.get(key) for key in ("dir", "model", "pushed_to", "headline")]
        places += [answer(gguf)] if job.kind == "export" and (gguf := _gguf_of(job)) else []
        return " ".join([*filter(None, places), *made.get("warnings", [])]) or f"Queued run {job.run_id}."
    return job.message if job.progress is None else f"{job.message} {percent(job.progress)}"


def print_jobs(jobs: Sequence[JobInfo] | JobInfo) -> None:
    if isinstance(jobs, JobInfo):
        of_run = f" ({jobs.run_name})" if jobs.run_name and jobs.kind != "train" else ""
        say(f"Job {jobs.id}: {jobs.title}{of_run}", "bold")
        say(f"{jobs.status}: {_outcome(jobs)}", _STYLES[jobs.status])
        if jobs.result and (gguf := _gguf_of(jobs)):
            print_damage(gguf, jobs.result["ok"])
    elif jobs:
        rows = [
            (
                job.id,
                Text(job.status, _STYLES[job.status]),
                job.title,
                job.run_name or job.run_id or "",
                clock(job.created_at),
                _outcome(job),
            )
            for job in jobs
        ]
        print_table(("Id", "Status", "Job", "Run", "Asked", "Details"), rows)
    else:
        say("No jobs. Exports, merges, reload checks and starts from the console are listed here.")


def job_status(result: object) -> int:
    return int(isinstance(result, JobInfo) and result.status == "failed")


@command(app, print_jobs, job_status)
def jobs(
    workspace: Workspace,
    run: Annotated[str | None, typer.Argument(help="List only this run's jobs.")] = None,
    cancel: Annotated[str | None, typer.Option(metavar="ID", help="End this waiting or running job.")] = None,
    retry: Annotated[str | None, typer.Option(metavar="ID", help="Start this failed or cancelled job again.")] = None,
    wait: Annotated[str | None, typer.Option(metavar="ID", help="Wait until this job has ended.")] = None,
    delete: Annotated[str | None, typer.Option(metavar="ID", help="Take this job off the list.")] = None,
) -> list[JobInfo] | JobInfo:
    """List exports, merges, reload checks and starts, newest first; or cancel, retry or wait for one."""
    if sum(each is not None for each in (run, cancel, retry, wait, delete)) > 1:
        raise refusal("jobs", "takes a run, or one of --cancel, --retry, --wait and --delete. Keep one.")
    if cancel is not None:
        return workspace.cancel_job(cancel)
    if retry is not None:
        return workspace.retry_job(retry)
    if wait is not None:
        return workspace.wait_job(wait)
    if delete is not None:
        workspace.delete_job(delete)
    return workspace.jobs(run)
