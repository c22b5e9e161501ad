"""One checkpoint's page: its verdict in words, getting it out, and trying it beside its base model."""

from starlette.datastructures import QueryParams

from trainwright.backend.checkpoints.catalogue import list_checkpoints
from trainwright.backend.manager.jobs.playground import MOST_TOKENS
from trainwright.backend.manager.workspace import Workspace
from trainwright.webui import queries
from trainwright.webui.exports import kept_exports
from trainwright.webui.lookup import of_step, recheck_touched
from trainwright.webui.rendering import render


def view(workspace: Workspace, query: QueryParams) -> str:
    folder = workspace._folder(query.get("run", ""))
    spec = folder.spec()
    item = of_step(list_checkpoints(folder, spec), folder.id, queries.whole(query, "step"))
    name = f"{folder.id}-step-{item.step}"
    return render(
        "checkpoint.html",
        item=item,
        spec=spec,
        name=name,
        waiting=[each for each in workspace.waiting() if each.model_dir == item.model_dir],
        touched=recheck_touched([item]),
        exports=[each for each in kept_exports(workspace.runs_dir) if f"{each.name}-".startswith(f"{name}-")],
        hint=spec.config.task_spec.prompt_hint,
        writes=spec.config.task_spec.generates,
        most_tokens=MOST_TOKENS,
    )
