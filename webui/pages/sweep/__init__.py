"""The Sweep page: which combination won, by how much, and what each key did to the score."""

import contextlib
from typing import Any

from starlette.datastructures import QueryParams

from trainwright.backend.config.tasks import LOSS, stored_metric
from trainwright.backend.errors import InputError, RunNotFoundError, refusal
from trainwright.backend.manager.results import JobInfo, SweepReport, SweepRequest, SweepRun
from trainwright.backend.manager.workspace import Workspace
from trainwright.webui.pages.layout import View
from trainwright.webui.pages.new_run import wording
from trainwright.webui.pages.sweep import charts
from trainwright.webui.rendering import render

_FIRST_ROWS = 10
_RESUMABLE = ("stopped", "cancelled", "interrupted", "failed")


def view(workspace: Workspace, query: QueryParams) -> str:
    """`id` is a sweep's, or that of a job that is to queue its runs."""
    asked = query.get("id", "")
    if not asked:
        raise refusal("Sweep", "no sweep is selected. Choose one on the Runs page.")
    start = _job(workspace, asked)
    sweep_id = start.result["sweep_id"] if start and start.result else asked
    try:
        report = workspace.show_sweep(sweep_id)
    except RunNotFoundError:
        if start is None:
            raise
        if start.status == "done":
            raise refusal("Sweep", "its runs have been removed.") from None
        return render("sweep/starting.html", job=start, request=_request(workspace, start), wording=wording)
    winner = next((entry for entry in report.ranking if entry.run.id == report.best), None)
    return render(
        "sweep/page.html",
        sweep=report,
        wording=wording,
        metric=stored_metric(report.metric) if report.metric else LOSS,
        winner=winner,
        rival=_rival(report),
        notes=[each for each in report.warnings if each.message not in [edge.message for edge in report.edges]],
        check_warnings=start.result["check_warnings"] if start and start.result else [],
        widening=workspace.sweep_jobs(report.id),
        resumable=[
            entry.run.id
            for entry in report.ranking
            if entry.run.status in _RESUMABLE and not (entry.diverged or entry.ended_early)
        ],
        removing=query.get("edit") == "removal",
        **_rows(report, query),
        **charts.of(workspace, report, query),
    )


def _rival(report: SweepReport) -> SweepRun | None:
    """The best run of another setting than the winner's."""
    own = report.groups[0].runs if report.groups else [report.best]
    return next((entry for entry in report.ranking if entry.rank and entry.run.id not in own), None)


def _job(workspace: Workspace, job_id: str) -> JobInfo | None:
    with contextlib.suppress(InputError):
        if (job := workspace.job(job_id)).kind == "sweep":
            return job
    return None


def _request(workspace: Workspace, job: JobInfo) -> SweepRequest | None:
    """None for a job that widens a sweep, which no form can repeat."""
    with contextlib.suppress(InputError):
        workspace.job_config(job.id)
        return workspace.sweep_request(job.id)
    return None


def _rows(report: SweepReport, query: QueryParams) -> dict[str, Any]:
    """Of a long list the best, and whatever is at work or has gone wrong, so that the charts stay within reach."""
    brief = [
        entry
        for at, entry in enumerate(report.ranking)
        if at < _FIRST_ROWS or entry.run.id == report.best or entry.run.status == "running"
    ]
    troubled = [entry for entry in report.ranking if entry.run.status in ("failed", "damaged") and entry not in brief]
    brief += troubled[:3]
    is_long = len(brief) + 2 < len(report.ranking)
    shows_all = not is_long or query.get("runs") == "all"
    return {"rows": report.ranking if shows_all else brief, "is_long": is_long, "shows_all": shows_all}


def removals_view(workspace: Workspace, query: QueryParams) -> str:
    found = workspace.remove_sweep(query.get("id", ""), yes=False)
    may_force = any(each.can_force for each in found.runs)
    forced = workspace.remove_sweep(query["id"], yes=False, force=True) if may_force else None
    return render("removals.html", found=found, forced=forced, then="runs")


PARTS: dict[str, View] = {"removals": removals_view}
