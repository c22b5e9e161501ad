"""The routes that read the machine and a run's telemetry, and set up llama.cpp."""

from fastapi import APIRouter

from trainwright.backend.manager.results import JobInfo, LlamaCppStatus, MachineStatus
from trainwright.backend.manager.workspace import Workspace
from trainwright.webui.api.waiting import result, started


def add_routes(router: APIRouter, workspace: Workspace) -> None:
    router.get("/machine/history")(workspace.machine_history)
    router.get("/runs/{run}/telemetry")(workspace.telemetry)
    router.get("/llama-cpp")(workspace.llama_cpp)

    @router.get("/machine")
    def machine() -> MachineStatus:
        """Each GPU and who uses it, the host, the processes, and what slows the active runs."""
        return workspace.machine()

    @router.post("/llama-cpp/setup")
    async def set_up_llama_cpp() -> LlamaCppStatus:
        """Install the pinned llama.cpp, unless it is there or `TRAINWRIGHT_LLAMA_CPP` names a copy."""
        job = await started(workspace.set_up_llama_cpp_later, share=False)
        return LlamaCppStatus.model_validate(await result(workspace, job))

    @router.post("/llama-cpp/setup-later", status_code=202)
    async def set_up_llama_cpp_later() -> JobInfo:
        """The same, but it returns a job at once."""
        return await started(workspace.set_up_llama_cpp_later)
