"""The routes that read the machine, and a run's telemetry."""

from fastapi import APIRouter

from trainwright.backend.manager.results import MachineStatus
from trainwright.backend.manager.workspace import Workspace


def add_routes(router: APIRouter, workspace: Workspace) -> None:
    router.get("/machine/history")(workspace.machine_history)
    router.get("/runs/{run}/telemetry")(workspace.telemetry)

    @router.get("/machine")
    def machine() -> MachineStatus:
        """Each GPU and who uses it, the host, the processes, and what slows the active runs."""
        return workspace.machine()
