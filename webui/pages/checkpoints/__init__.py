"""The Checkpoints page: find a model by run, score, step, size or verdict; or verify anyone's folder."""

import shutil

from starlette.datastructures import QueryParams

from trainwright.backend.config.tasks import LOSS, known_metrics, stored_metric
from trainwright.backend.manager.results import CheckpointQuery, JobInfo, RunNames
from trainwright.backend.manager.workspace import Workspace
from trainwright.webui import queries
from trainwright.webui.pages.checkpoints import any_folder
from trainwright.webui.pages.jobs import ACTIVE
from trainwright.webui.pages.layout import region
from trainwright.webui.rendering import render

_KINDS = {
    "all": "All",
    "verified": "Verified",
    "unverified": "Not verified yet",
    "damaged": "Damaged",
    "best": "Best of each run",
    "pinned": "Pinned",
}
_ORDERS = [sign + name for sign in ("", "-") for name in ("saved", "run", "step", "score", "size", "verdict")]
_MIB = 1 << 20
_JOBS_SHOWN = 5
_SEARCH_SECONDS, _GLANCE_SECONDS = 0.5, 0.1


def lay_out(workspace: Workspace) -> None:
    region()
    any_folder.lay_out(workspace)
    region("list")


def view(workspace: Workspace, query: QueryParams) -> str:
    asked = _asked(query)
    for_damage = asked.kind == "damaged"
    search = workspace.search_for_damage(
        thorough=for_damage, seconds=_SEARCH_SECONDS if for_damage else _GLANCE_SECONDS
    )
    page = workspace.find_checkpoints(asked, queries.whole(query, "start"), queries.PAGE_ROWS, queries.INDEXING_SECONDS)
    if not queries.metric(query) and (usual := queries.usual_metric(page.metrics)) != LOSS:
        return view(workspace, QueryParams([*query.multi_items(), ("metric", usual.name)]))
    jobs = workspace.jobs()
    return render(
        "checkpoints.html",
        page=page,
        search=search,
        damaged=workspace.find_checkpoints(CheckpointQuery(kind="damaged"), 0, 0, 0).found,
        waiting=workspace.waiting(),
        folder_jobs=_recent([job for job in jobs if job.kind == "verify" and job.step is None]),
        export_jobs=[job for job in jobs if job.kind == "export" and job.status in (*ACTIVE, "failed")][:_JOBS_SHOWN],
        names=RunNames(workspace.runs_dir),
        rows=queries.PAGE_ROWS,
        touched=workspace.recheck_touched(page.items),
        exports=workspace.exports(wait=False),
        free_bytes=shutil.disk_usage(workspace.runs_dir).free if page.total else None,
        query=query,
        asked=asked,
        scored_by=stored_metric(asked.metric),
        kinds=_KINDS,
        order=queries.choice(query, "sort", _ORDERS),
        metrics=[each.name for each in known_metrics([*page.metrics, asked.metric])],
    )


def _recent(jobs: list[JobInfo]) -> list[JobInfo]:
    """Of those that have ended, only the newest: the Jobs page has the others."""
    return [job for job in jobs if job is jobs[0] or job.status in ACTIVE]


def _asked(query: QueryParams) -> CheckpointQuery:
    """Each order begins with what a person most likely looks for; a leading `-` turns it round."""
    metric = queries.metric(query) or LOSS
    order = queries.choice(query, "sort", _ORDERS)
    sort, score, size = order.lstrip("-"), queries.amount(query, "score"), queries.amount(query, "size")
    largest_first = sort in ("saved", "step", "size") or (sort == "score" and not metric.lower_is_better)
    return CheckpointQuery(
        words=query.get("q", ""),
        kind=queries.choice(query, "kind", _KINDS),
        metric=metric.name,
        worst_score=score and score / (100 if metric.is_share else 1),
        least_step=queries.amount(query, "step"),
        most_bytes=size and size * _MIB,
        sort=sort,
        descending=largest_first != order.startswith("-"),
    )
