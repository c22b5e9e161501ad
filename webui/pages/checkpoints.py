"""The Checkpoints page: find a model, verify it, download it."""

import math
from collections.abc import Callable

from starlette.datastructures import QueryParams

from trainwright.backend.manager.workspace import Workspace
from trainwright.backend.store.summaries import CheckpointInfo
from trainwright.webui.rendering import render
from trainwright.webui.search import MOST_ROWS, matches

_ORDERS: dict[str, Callable[[CheckpointInfo], float]] = {
    "Newest first": lambda info: -info.created_at,
    "Lowest held-out loss": lambda info: math.inf if (loss := info.scores.get("loss")) is None else loss,
    "Largest first": lambda info: -info.size_bytes,
}


def view(workspace: Workspace, query: QueryParams) -> str:
    checkpoints, text = workspace.checkpoints(), query.get("q", "")
    order = query["order"] if query.get("order") in _ORDERS else next(iter(_ORDERS))
    found = sorted((info for info in checkpoints if matches(text, info.run_id, info.run_name)), key=_ORDERS[order])
    return render(
        "checkpoints.html",
        total=len(checkpoints),
        total_bytes=sum(info.size_bytes for info in checkpoints),
        found=len(found),
        checkpoints=found[:MOST_ROWS],
        text=text,
        orders=list(_ORDERS),
        order=order,
    )
