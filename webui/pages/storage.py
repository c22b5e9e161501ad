"""The Storage page: what takes the room, and freeing what nothing needs."""

from starlette.datastructures import QueryParams

from trainwright.backend.manager.workspace import Workspace
from trainwright.webui.rendering import render


def view(workspace: Workspace, _query: QueryParams) -> str:
    report = workspace.clean()
    alone = {group.name: group for group in report.groups}
    if alone["jobs"].items:  # Unless a failed job goes too, what it needs for a retry stays.
        alone |= {group.name: group for group in workspace.clean(only=("starting-points", "uploads")).groups}
    return render("storage.html", usage=workspace.storage(), report=report, alone=alone, runs_dir=workspace.runs_dir)
