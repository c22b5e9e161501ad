"""The lines that serve a checkpoint, and those of each kept export."""

from collections.abc import Callable

from starlette.datastructures import QueryParams

from trainwright.backend.errors import InputError, disk_problem
from trainwright.backend.manager.results import Serving
from trainwright.backend.manager.workspace import Workspace
from trainwright.webui.rendering import render


def of_checkpoint(workspace: Workspace, run_dir: str, step: int) -> Serving:
    """The rest of the page is still of use if a file that the lines rest on is damaged."""
    try:
        return workspace.serving(run_dir, step)
    except InputError as error:
        return Serving(obstacle=str(error))
    except OSError as error:
        return Serving(obstacle=str(disk_problem(error)))


def export_view(workspace: Workspace, query: QueryParams) -> str:
    name = query.get("export", "")
    serving = workspace.serving_export(name)
    export = next((each for each in workspace.exports(wait=False) if each.name == name), None)
    return render("serving_export.html", serving=serving, export=export) if export else ""


PARTS: dict[str, Callable[[Workspace, QueryParams], str]] = {"serving": export_view}
