"""The Runs page: the queue, and every run's state."""

from starlette.datastructures import QueryParams

from trainwright.backend.manager.workspace import Workspace
from trainwright.webui import queries
from trainwright.webui.pages.compare import MOST_COMPARED
from trainwright.webui.pages.jobs import worth_showing
from trainwright.webui.pages.layout import View, region
from trainwright.webui.rendering import render


def lay_out(_workspace: Workspace) -> None:
    region()


def view(workspace: Workspace, query: QueryParams) -> str:
    text = query.get("q", "")
    page = workspace.find_runs(text, queries.whole(query, "start"), queries.PAGE_ROWS, queries.INDEXING_SECONDS)
    # The index knows that a run is active, but not how far it has come.
    active = {run_id: workspace.show(run_id) for run_id in page.active}
    return render(
        "runs.html",
        page=page,
        rows=queries.PAGE_ROWS,
        runs=[active.get(run.id, run) for run in page.items],
        running=[run for run in active.values() if run.status == "running"],
        queue=sorted((run for run in active.values() if run.status == "queued"), key=lambda run: run.queued_at),
        names={f"run {run.id}": run.name for run in active.values()},
        starts=worth_showing(workspace.jobs(), "train", others=0),
        text=text,
        ticked=query.getlist("compare"),
        most_compared=MOST_COMPARED,
    )


PARTS: dict[str, View] = {}
