"""The Machine page: every GPU and its owner, with CPU, memory and disk."""

import functools
import socket

from starlette.datastructures import QueryParams

from trainwright.backend.manager.run_info import open_index
from trainwright.backend.manager.scheduling.devices import other_program
from trainwright.backend.manager.scheduling.owners import gpus_with_owners
from trainwright.backend.manager.workspace import Workspace
from trainwright.backend.store.claims import turn_holder
from trainwright.backend.store.run_folder import RunFolder
from trainwright.backend.telemetry.gpus import nvml_fault
from trainwright.backend.telemetry.host import HostMonitor
from trainwright.webui.queries import INDEXING_SECONDS
from trainwright.webui.rendering import render

_monitor = functools.cache(HostMonitor)


def view(workspace: Workspace, _query: QueryParams) -> str:
    root, monitor = workspace.runs_dir, _monitor(workspace.runs_dir)
    folders = [RunFolder(root / run_id) for run_id in open_index(root).find_runs("", 0, 0, INDEXING_SECONDS).active]
    active = sorted(((folder, folder.state()) for folder in folders), key=lambda entry: entry[1].queued_at)
    runs = {
        folder.id: (workspace._report(folder), monitor.ranks(folder.heartbeats(state.attempt)))
        for folder, state in active
    }
    gpus = gpus_with_owners(active)
    return render(
        "machine.html",
        name=socket.gethostname(),
        host=monitor.host(),
        gpus=gpus,
        users={gpu.uuid: turn_holder(root, gpu.uuid) or other_program(gpu) for gpu in gpus},
        waiting=workspace.waiting(),
        gpu_fault=nvml_fault(),
        runs=runs,
        runs_dir=workspace.runs_dir,
    )
