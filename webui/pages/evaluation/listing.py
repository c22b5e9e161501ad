"""The Evaluations page: all that are kept or under way, and the form for a model that is no checkpoint."""

from collections.abc import Iterable

from starlette.datastructures import QueryParams

from trainwright.backend.config.tasks import METRICS
from trainwright.backend.manager.results import EvaluationReport, JobInfo, RunNames
from trainwright.backend.manager.workspace import Workspace
from trainwright.webui import queries
from trainwright.webui.pages.evaluation import form
from trainwright.webui.pages.jobs import ACTIVE
from trainwright.webui.pages.layout import region
from trainwright.webui.rendering import render

_JOBS_SHOWN = 5


def lay_out(workspace: Workspace) -> None:
    region()
    form.lay_out(workspace, any_model=True)
    region("list")


def unfinished(jobs: Iterable[JobInfo]) -> list[JobInfo]:
    return [job for job in jobs if job.kind == "evaluate" and job.status in (*ACTIVE, "failed")][:_JOBS_SHOWN]


def _has_words(report: EvaluationReport, words: str) -> bool:
    names = [report.id, report.verdict, *(each.name for each in (report.model, report.base) if each)]
    text = " ".join([*names, *(file.path for file in report.files)]).casefold()
    return all(word in text for word in words.casefold().split())


def view(workspace: Workspace, query: QueryParams) -> str:
    run, rows = query.get("run") or None, queries.PAGE_ROWS
    kept = workspace.evaluations(run)
    found = [each for each in kept if _has_words(each, query.get("q", ""))]
    start = min(queries.whole(query, "start"), max(0, len(found) - 1) // rows * rows)
    return render(
        "evaluation/list.html",
        query=query,
        run=run and (RunNames(workspace.runs_dir).of(run) or run),
        total=len(kept),
        found=len(found),
        shown=found[start : start + rows],
        start=start,
        rows=rows,
        jobs=unfinished(workspace.jobs(run)),
        metrics=list(METRICS),
    )
