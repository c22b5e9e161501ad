"""The Machine page: every GPU and its owner, with CPU, memory and disk."""

import socket

from starlette.datastructures import QueryParams

from trainwright.backend.manager.workspace import Workspace
from trainwright.webui.queries import INDEXING_SECONDS
from trainwright.webui.rendering import render


def view(workspace: Workspace, _query: QueryParams) -> str:
    return render(
        "machine.html",
        name=socket.gethostname(),
        waiting=workspace.waiting(),
        runs_dir=workspace.runs_dir,
        **vars(workspace.machine(INDEXING_SECONDS)),
    )
