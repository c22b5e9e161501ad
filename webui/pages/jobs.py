"""The Jobs page, and the choice of jobs that the other pages show."""

from collections.abc import Iterable
from dataclasses import dataclass

from starlette.datastructures import QueryParams

from trainwright.backend.manager.results import JobInfo
from trainwright.backend.manager.workspace import Workspace
from trainwright.webui import queries
from trainwright.webui.rendering import failure_key, render

ACTIVE = ("waiting", "running")
_GROUPS = {"active": ACTIVE, "failed": ("failed",), "done": ("done",), "cancelled": ("cancelled",)}


@dataclass(frozen=True)
class Counts:
    active: int
    failed: list[str]


def counts(workspace: Workspace) -> Counts:
    jobs = workspace.jobs()
    return Counts(
        sum(job.status in ACTIVE for job in jobs), [failure_key(job) for job in jobs if job.status == "failed"]
    )


def worth_showing(jobs: Iterable[JobInfo], kind: str, others: int = 1) -> list[JobInfo]:
    """Of one kind, in their order: all that are active or failed, and the first few `others`."""
    of_kind = [job for job in jobs if job.kind == kind]
    older = [job.id for job in of_kind if job.status in ("done", "cancelled")][others:]
    return [job for job in of_kind if job.id not in older]


def view(workspace: Workspace, query: QueryParams) -> str:
    jobs = workspace.jobs()
    groups = {"all": jobs} | {name: [job for job in jobs if job.status in among] for name, among in _GROUPS.items()}
    group, rows = queries.choice(query, "show", groups), queries.PAGE_ROWS
    # What is at work comes first, however many have been asked for since.
    found = sorted(groups[group], key=lambda job: (job.status != "running", job.status != "waiting"))
    start = min(queries.whole(query, "start"), max(0, len(found) - 1) // rows * rows)
    shown = found[start : start + rows]
    ids = {job.id for job in jobs}
    return render(
        "jobs.html",
        jobs=shown,
        counts={name: len(members) for name, members in groups.items()},
        group=group,
        start=start,
        rows=rows,
        exports=workspace.exports(wait=False),
        waiting=[each for each in workspace.waiting() if each.id not in ids],
    )
