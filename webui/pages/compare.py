"""The Compare page: which run won, their curves on the same axes, and how they really differ."""

from starlette.datastructures import QueryParams

from trainwright.backend.config.tasks import known_metrics
from trainwright.backend.errors import RunNotFoundError, refusal
from trainwright.backend.manager.workspace import Workspace
from trainwright.webui import queries
from trainwright.webui.charts import curves
from trainwright.webui.rendering import render

MOST_COMPARED = 6


def view(workspace: Workspace, query: QueryParams) -> str:
    asked, chosen, missing = list(dict.fromkeys(query.getlist("id"))), {}, []
    for run in asked[:MOST_COMPARED]:
        try:
            details = workspace.details(run)
            chosen[details.info.id] = details
        except RunNotFoundError:
            missing.append(run)
    if not chosen:
        cause = "none of these runs is in the workspace" if missing else "no run is selected"
        raise refusal("Compare", f"{cause}. Select some on the Runs page.")
    found = workspace.compare(list(chosen), metric.name if (metric := queries.metric(query)) else None)
    histories = {label: each.history for label, each in zip(found.labels, chosen.values(), strict=True)}
    return render(
        "compare.html",
        found=found,
        runs=found.runs,
        labels=found.labels,
        metrics=[each.name for each in known_metrics(name for run in found.runs for name in run.best_scores)],
        saved={run: [info.step for info in each.checkpoints if info.ok is not False] for run, each in chosen.items()},
        missing=missing,
        surplus=len(asked[MOST_COMPARED:]),
        **curves.compared(histories, query, found.runs),
    )
