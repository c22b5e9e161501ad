"""The Compare page: several runs' curves on the same axes, and the config keys that differ."""

import json

from starlette.datastructures import QueryParams

from trainwright.backend.config.keys import KEYS
from trainwright.backend.errors import refusal
from trainwright.backend.manager.workspace import Workspace
from trainwright.backend.units import MISSING
from trainwright.webui.charts import curves
from trainwright.webui.rendering import render
from trainwright.webui.webhooks import shown_config

MOST_COMPARED = 6


def view(workspace: Workspace, query: QueryParams) -> str:
    chosen = {each.info.id: each for each in map(workspace.details, query.getlist("id")[:MOST_COMPARED])}.values()
    if not chosen:
        raise refusal("Compare", "no run is selected. Select some on the Runs page.")
    runs = [each.info for each in chosen]
    labels = [f"{run.name[:28]}{'…' * (len(run.name) > 28)} ({run.id[-6:]})" for run in runs]
    configs = [shown_config(each.spec.config) for each in chosen]
    values = {key: [_shown(config.get(key)) for config in configs] for key in KEYS if key != "name"}
    return render(
        "compare.html",
        runs=runs,
        labels=labels,
        **curves.compared({label: each.history for label, each in zip(labels, chosen, strict=True)}, query),
        differences={key: row for key, row in values.items() if len(set(row)) > 1},
    )


def _shown(value: object) -> str:
    if isinstance(value, list):
        return ", ".join(map(_shown, value)) or MISSING
    return MISSING if value is None else value if isinstance(value, str) else json.dumps(value)
