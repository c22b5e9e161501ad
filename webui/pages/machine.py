"""The Machine page: every GPU and its owner, with CPU, memory and disk."""

import functools
import socket

from starlette.datastructures import QueryParams

from trainwright.backend.manager.devices import active_runs
from trainwright.backend.manager.owners import gpus_with_owners
from trainwright.backend.manager.workspace import Workspace
from trainwright.backend.telemetry.gpus import nvml_fault
from trainwright.backend.telemetry.host import HostMonitor
from trainwright.webui.rendering import render

_monitor = functools.cache(HostMonitor)


def view(workspace: Workspace, _query: QueryParams) -> str:
    monitor, active = _monitor(workspace.runs_dir), active_runs(workspace.runs_dir)
    runs = {
        folder.id: (workspace.show(folder.id), monitor.ranks(folder.heartbeats(state.attempt)))
        for folder, state in active
    }
    return render(
        "machine.html",
        name=socket.gethostname(),
        host=monitor.host(),
        gpus=gpus_with_owners(active),
        gpu_fault=nvml_fault(),
        runs=runs,
        runs_dir=workspace.runs_dir,
    )
