"""The Runs page: the queue, every run's state, and what can be done to several at once."""

from typing import Any, get_args

from starlette.datastructures import QueryParams

from trainwright.backend.config.tasks import LOSS, TASKS, known_metrics
from trainwright.backend.manager.results import RunSort, SweepInfo, largest_first
from trainwright.backend.manager.workspace import Workspace
from trainwright.webui import queries
from trainwright.webui.pages import relabelling
from trainwright.webui.pages.compare import MOST_COMPARED
from trainwright.webui.pages.jobs import worth_showing
from trainwright.webui.pages.layout import View, region
from trainwright.webui.pages.new_run import wording
from trainwright.webui.rendering import render

_ORDERS = [sign + name for sign in ("", "-") for name in get_args(RunSort)]
"""A leading `-` turns one round."""
_NEWEST_SWEEPS = 3


def lay_out(workspace: Workspace) -> None:
    region()
    relabelling.lay_out(workspace, several=True)


def view(workspace: Workspace, query: QueryParams) -> str:
    text, order = query.get("q", ""), queries.choice(query, "sort", _ORDERS)
    task = queries.choice(query, "task", ["", *TASKS])
    metric = queries.metric(query) or queries.usual_metric(TASKS[task].score_names if task else ())
    sweeps, sweep = workspace.sweeps(), query.get("sweep", "")
    sort: Any = order.lstrip("-")
    page = workspace.find_runs(
        text,
        queries.whole(query, "start"),
        queries.PAGE_ROWS,
        queries.INDEXING_SECONDS,
        sort=sort,
        reverse=order != sort,
        metric=metric.name,
        task=task,
        sweep=sweep,
        selected=query.getlist("id"),
    )
    if not queries.metric(query) and (usual := queries.usual_metric(page.metrics)) not in (metric, LOSS):
        return view(workspace, QueryParams([*query.multi_items(), ("metric", usual.name)]))
    # The index knows that a run is active, but not how far it has come.
    active = {run_id: workspace.show(run_id) for run_id in page.active}
    jobs = workspace.jobs()
    editing = queries.choice(query, "edit", ["", "name", "note", "removal"]) if page.selected else ""
    return render(
        "runs.html",
        page=page,
        rows=queries.PAGE_ROWS,
        runs=[active.get(run.id, run) for run in page.items],
        running=[run for run in active.values() if run.status == "running"],
        queue=sorted((run for run in active.values() if run.status == "queued"), key=lambda run: run.queued_at),
        names={f"run {run.id}": run.name for run in active.values()},
        starts=[job for kind in ("sweep", "train") for job in worth_showing(jobs, kind, others=0)],
        sweeps=_listed(sweeps, query),
        sweep_count=len(sweeps),
        sweep=sweep and next((each.name for each in sweeps if each.id == sweep), "that is gone"),
        title_of=wording.title,
        text=text,
        task=task,
        order=order,
        descending=largest_first(sort, metric) != (order != sort),
        scored_by=metric,
        metrics=known_metrics([*page.metrics, queries.usual_metric(page.metrics).name, metric.name]),
        editing=editing,
        removal_key=hash(tuple(page.selected)),
        most_compared=MOST_COMPARED,
        **(relabelling.preview(workspace, page.selected, query.get("name", "{name}")) if editing == "name" else {}),
    )


def _listed(sweeps: list[SweepInfo], query: QueryParams) -> list[SweepInfo]:
    """The one that the runs are filtered by; or those that match the search; or the newest and the active."""
    if chosen := query.get("sweep"):
        return [each for each in sweeps if each.id == chosen]
    shows_all = "sweeps" in query or "q" in query
    found = [each for each in sweeps if query.get("q", "").strip().lower() in each.name.lower()]
    return [each for at, each in enumerate(found) if at < _NEWEST_SWEEPS or each.current or shows_all]


def removals_view(workspace: Workspace, query: QueryParams) -> str:
    runs = list(workspace.find_runs("", 0, 0, 0, selected=query.getlist("id")).selected)
    found = workspace.removals(runs)
    may_force = any(each.can_force for each in found.runs)
    return render("removals.html", found=found, forced=workspace.removals(runs, force=True) if may_force else None)


PARTS: dict[str, View] = {"removals": removals_view}
