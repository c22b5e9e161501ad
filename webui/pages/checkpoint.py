"""One checkpoint's page: its verdict in words, getting it out, and trying it beside its base model."""

from starlette.datastructures import QueryParams

from trainwright.backend.config.tasks import PAIR_HINT
from trainwright.backend.manager.results import MOST_TOKENS
from trainwright.backend.manager.workspace import Workspace
from trainwright.webui import queries
from trainwright.webui.rendering import render


def view(workspace: Workspace, query: QueryParams) -> str:
    item = workspace.checkpoint(query.get("run", ""), queries.whole(query, "step"))
    spec = workspace.spec(item.run_id)
    return render(
        "checkpoint.html",
        item=item,
        spec=spec,
        name=f"{item.run_id}-step-{item.step}",
        waiting=[each for each in workspace.waiting() if each.model_dir == item.model_dir],
        touched=workspace.recheck_touched([item]),
        exports=workspace.exports(item),
        hint=PAIR_HINT if "text_pair" in spec.data.columns else spec.config.task_spec.prompt_hint,
        writes=spec.config.task_spec.generates,
        takes_images=workspace.takes_images(item.run_id),
        most_tokens=MOST_TOKENS,
    )
