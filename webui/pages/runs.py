"""The Runs page: every run's state, and a comparison of the chosen ones."""

import json
from collections.abc import Sequence
from typing import Any

from starlette.datastructures import QueryParams

from trainwright.backend.config.documents import flattened
from trainwright.backend.config.keys import KEYS
from trainwright.backend.manager.reports import read_history
from trainwright.backend.manager.workspace import Workspace
from trainwright.backend.store.summaries import RunInfo
from trainwright.backend.units import MISSING
from trainwright.webui.charts import Series, chart
from trainwright.webui.rendering import render
from trainwright.webui.search import MOST_ROWS, matches

_MOST_COMPARED = 6


def view(workspace: Workspace, query: QueryParams) -> str:
    runs, text = workspace.list(), query.get("q", "")
    found = [run for run in runs if matches(text, run.id, run.name, run.model, run.status, run.task, run.method)]
    chosen = [run for run in runs if run.id in query.getlist("compare")][:_MOST_COMPARED]
    comparison = _compare(workspace, chosen) if chosen else None
    return render(
        "runs.html",
        total=len(runs),
        found=len(found),
        runs=found[:MOST_ROWS],
        text=text,
        chosen=chosen,
        comparison=comparison,
    )


def _compare(workspace: Workspace, runs: Sequence[RunInfo]) -> dict[str, Any]:
    training, held_out, configs = [], [], []
    for run in runs:
        folder = workspace._folder(run.id)
        history, label = read_history(folder), f"{run.name[:28]} ({run.id[-6:]})"
        training.append(Series(label, [(step.step, step.loss) for step in history.steps]))
        held_out.append(
            Series(label, [(each.step, each.scores.get("loss")) for each in history.evaluations], dots=True)
        )
        configs.append(flattened(folder.spec().config.model_dump()))
    values = {key: [_shown(config.get(key)) for config in configs] for key in KEYS if key != "name"}
    return {
        "charts": [chart("Training loss", training), chart("Held-out loss", held_out)],
        "labels": [series.name for series in training],
        "differences": {key: row for key, row in values.items() if len(set(row)) > 1},
    }


def _shown(value: object) -> str:
    if isinstance(value, list):
        return ", ".join(map(_shown, value))
    return MISSING if value is None else value if isinstance(value, str) else json.dumps(value)
