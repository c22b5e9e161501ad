"""One evaluation's page: its job while that lasts, then the verdict, the scores and the rows."""

import contextlib
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast, get_args
from urllib.parse import urlencode

from starlette.datastructures import QueryParams

from trainwright.backend.errors import InputError, RunNotFoundError, refusal
from trainwright.backend.manager.results import (
    EvaluationFilter,
    EvaluationOrder,
    EvaluationReport,
    EvaluationRows,
    JobInfo,
    RunNames,
    Score,
)
from trainwright.backend.manager.workspace import Workspace
from trainwright.webui import queries
from trainwright.webui.rendering import render

_ROWS = 20
_Model = tuple[str, int | None]
"""A run and its step, or else a folder or a hub id."""


@dataclass(frozen=True)
class Bar:
    """An interval, in percent of its drawing's width. Zero is in the middle, and better is to the right."""

    low: float
    high: float
    point: float


def bar_of(score: Score, among: list[Score]) -> Bar | None:
    """Shares have one scale. Each other metric has its own, since its unit is."""
    if score.interval is None or score.difference is None:
        return None
    alike = [each for each in among if each.is_share] if score.is_share else [score]
    reach = max(abs(value) for each in alike for value in (*(each.interval or ()), each.difference or 0)) or 1
    scale = 46 / reach * (-1 if score.lower_is_better else 1)
    low, high = sorted(round(50 + scale * each, 1) for each in score.interval)
    return Bar(low, high, round(50 + scale * score.difference, 1))


def view(workspace: Workspace, query: QueryParams) -> str:
    asked = query.get("id", "")
    if not asked:
        raise refusal("id", "is missing from this address. Open an evaluation from the list.")
    job = _job(workspace, asked)  # First: one that is done then has its evaluation.
    try:
        report = workspace.evaluation(asked)
    except RunNotFoundError:
        if job is None:
            raise
        return _job_view(workspace, job)
    except InputError as error:
        return render("evaluation/damaged.html", id=asked, message=str(error))
    index = min(queries.whole(query, "file"), len(report.files) - 1)
    order = cast(EvaluationOrder, queries.choice(query, "order", get_args(EvaluationOrder)))
    only = cast(EvaluationFilter, queries.choice(query, "only", get_args(EvaluationFilter)))
    try:
        rows, fault = _rows(workspace, report.id, index, query, order=order, only=only), None
    except InputError as error:
        rows, fault = None, str(error)
    return render(
        "evaluation/page.html",
        report=report,
        index=index,
        file=report.files[index],
        found=rows,
        fault=fault,
        page_rows=_ROWS,
        search=query.get("q", ""),
        order=order,
        only=only,
        bar_of=bar_of,
        links=[each and _link(workspace, each.run_id, each.step) for each in (report.model, report.base)],
        again=lambda **changes: _again(workspace, report, changes),
    )


def _job(workspace: Workspace, asked: str) -> JobInfo | None:
    with contextlib.suppress(InputError):
        if (job := workspace.job(asked)).kind == "evaluate":
            return job
    return None


def _rows(workspace: Workspace, evaluation: str, file: int, query: QueryParams, **asked: Any) -> EvaluationRows:
    offered = workspace.evaluation_rows(evaluation, file, order="file", limit=0).metrics
    asked |= {"search": query.get("q", ""), "metric": query["by"] if query.get("by") in offered else None}
    start = queries.whole(query, "start")
    found = workspace.evaluation_rows(evaluation, file, offset=start, limit=_ROWS, **asked)
    if start and not found.rows:
        last = max(0, found.found - 1) // _ROWS * _ROWS
        return workspace.evaluation_rows(evaluation, file, offset=last, limit=_ROWS, **asked)
    return found


def _link(workspace: Workspace, run: str | None, step: int | None) -> str | None:
    """To a checkpoint's page, unless that has been pruned or deleted."""
    if run is None or step is None or RunNames(workspace.runs_dir).of(run) is None:
        return None
    try:
        workspace.checkpoint(run, step)
    except InputError:
        return None
    return f"checkpoint?{urlencode({'run': run, 'step': step})}"


def _form(workspace: Workspace, model: _Model, other: _Model | None, asked: dict[str, Any]) -> str | None:
    """The address of the form, filled in. None if the checkpoint is gone."""
    (name, step), fields = model, {key: asked[key] for key in ("metrics", "max_new_tokens", "max_rows")}
    # Even if it is empty, `data` tells the form to forget what it had.
    fields |= {"evaluate": "open", "data": "\n".join(asked["data"]), "overrides": shlex.join(asked["overrides"])}
    fields |= {"against": other[0], "against_step": other[1]} if other else {}
    page = f"evaluations?{urlencode({'target': name})}" if step is None else _link(workspace, name, step)
    given = {key: value for key, value in fields.items() if value is not None}
    return page and f"{page}&{urlencode(given, doseq=True)}"


def _again(workspace: Workspace, report: EvaluationReport, changes: dict[str, Any]) -> str | None:
    beside = [report.base] if report.base and not report.base.is_base else []
    model, *other = ((each.run_id or each.folder, each.step) for each in (report.model, *beside))
    return _form(workspace, model, next(iter(other), None), report.asked.model_dump() | changes)


def _job_view(workspace: Workspace, job: JobInfo) -> str:
    asked = workspace.evaluation_arguments(job.id)
    targets = filter(None, (asked.target, asked.against))
    model, *other = ((each.name if each.step is None else Path(each.name).name, each.step) for each in targets)

    def form(*fix: str) -> str | None:
        fields = asked.model_dump() | {"overrides": [*asked.overrides, *fix]}
        return _form(workspace, model, next(iter(other), None), fields)

    fixes = {shlex.join(error.fix): form(*error.fix) for error in job.errors if error.fix}
    return render("evaluation/job.html", job=job, form=form(), fixes=fixes)
