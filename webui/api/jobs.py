"""The routes that list and steer jobs."""

from typing import Annotated

from fastapi import APIRouter, Query

from trainwright.backend.manager.results import JobInfo
from trainwright.backend.manager.workspace import Workspace
from trainwright.webui.api.waiting import awaited


def add_routes(router: APIRouter, workspace: Workspace) -> None:
    router.get("/jobs")(workspace.jobs)
    router.get("/jobs/{job}")(workspace.job)
    router.delete("/jobs/{job}", status_code=204)(workspace.delete_job)
    router.post("/jobs/{job}/retry")(workspace.retry_job)
    router.get("/waiting")(workspace.waiting)
    router.post("/waiting/{work}/cpu", status_code=204)(workspace.use_cpu)

    @router.post("/jobs/{job}/cancel")
    def cancel_job(job: str) -> JobInfo:
        """End a waiting or running job. It does not wait for the end."""
        return workspace.cancel_job(job, wait=False)

    @router.get("/jobs/{job}/wait")
    async def wait_job(job: str, timeout: Annotated[float, Query(ge=0, le=3600)] = 50) -> JobInfo:
        """The job once it has ended, or as it is after `timeout` seconds."""
        return await awaited(workspace, job, workspace.job, timeout)
