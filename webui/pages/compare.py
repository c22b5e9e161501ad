"""The Compare page: several runs' curves on the same axes, and the config keys that differ."""

import json

from starlette.datastructures import QueryParams

from trainwright.backend.config.keys import KEYS
from trainwright.backend.errors import refusal
from trainwright.backend.manager.run_info import read_history
from trainwright.backend.manager.workspace import Workspace
from trainwright.backend.units import MISSING
from trainwright.webui import curves, queries
from trainwright.webui.rendering import render
from trainwright.webui.webhooks import shown_config

MOST_COMPARED = 6


def view(workspace: Workspace, query: QueryParams) -> str:
    folders = list(dict.fromkeys(workspace._folder(run) for run in query.getlist("id")[:MOST_COMPARED]))
    if not folders:
        raise refusal("Compare", "no run is chosen. Tick some on the Runs page.")
    runs = [workspace._report(folder) for folder in folders]
    labels = [f"{run.name[:28]}{'…' * (len(run.name) > 28)} ({run.id[-6:]})" for run in runs]
    configs = [shown_config(folder.spec().config) for folder in folders]
    values = {key: [_shown(config.get(key)) for config in configs] for key in KEYS if key != "name"}
    axis = queries.choice(query, "by", curves.AXES)
    return render(
        "compare.html",
        runs=runs,
        labels=labels,
        axes=curves.AXES,
        axis=axis,
        charts=curves.overlaid(dict(zip(labels, map(read_history, folders), strict=True)), axis),
        differences={key: row for key, row in values.items() if len(set(row)) > 1},
    )


def _shown(value: object) -> str:
    if isinstance(value, list):
        return ", ".join(map(_shown, value)) or MISSING
    return MISSING if value is None else value if isinstance(value, str) else json.dumps(value)
