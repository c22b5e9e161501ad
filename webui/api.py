"""The HTTP API: the commands, under `/api/`."""

from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Body, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse
from pydantic_core import to_jsonable_python

from trainwright.backend.checkpoints.archive import archive_of
from trainwright.backend.checkpoints.verification import Verdict
from trainwright.backend.errors import InputError, Problem, RunNotFoundError, disk_problem, refusal
from trainwright.backend.manager.workspace import Workspace
from trainwright.backend.store.events import StepMetrics
from trainwright.backend.store.summaries import CheckpointInfo, RunInfo
from trainwright.webui.downloads import download_response


def refused(_request: Request, error: Exception) -> JSONResponse:
    assert isinstance(error, InputError | OSError)
    problems = error.problems if isinstance(error, InputError) else [disk_problem(error)]
    status = 404 if isinstance(error, RunNotFoundError) else 422
    return JSONResponse({"ok": False, "errors": to_jsonable_python(problems)}, status)


def api_routes(workspace: Workspace) -> APIRouter:
    router = APIRouter(prefix="/api")

    @router.get("/runs")
    def runs() -> list[RunInfo]:
        return workspace.list()

    @router.get("/runs/{run}")
    def show(run: str) -> RunInfo:
        return workspace.show(run)

    @router.get("/runs/{run}/metrics")
    def metrics(run: str) -> list[StepMetrics]:
        return workspace.metrics(run)

    @router.get("/runs/{run}/logs", response_class=PlainTextResponse)
    def logs(run: str) -> str:
        return workspace.logs(run)

    @router.post("/runs/{run}/stop")
    def stop(run: str, force: bool = False) -> RunInfo:
        return workspace.stop(run, force=force, wait=False)

    @router.post("/runs/{run}/resume")
    def resume(run: str, overrides: Annotated[tuple[str, ...], Body(embed=True)] = ()) -> RunInfo:
        return workspace.resume(run, overrides)

    @router.get("/checkpoints")
    def all_checkpoints() -> list[CheckpointInfo]:
        return workspace.checkpoints()

    @router.get("/runs/{run}/checkpoints")
    def checkpoints(run: str) -> list[CheckpointInfo]:
        return workspace.checkpoints(run)

    @router.post("/runs/{run}/verify")
    def verify(run: str, step: int | None = None) -> Verdict:
        return workspace.verify(workspace.show(run).dir, step)

    @router.get("/runs/{run}/checkpoints/{step}/download")
    @router.head("/runs/{run}/checkpoints/{step}/download", include_in_schema=False)
    def download(run: str, step: int, request: Request) -> Response:
        found = next((info for info in workspace.checkpoints(run) if info.step == step), None)
        if found is None:
            raise RunNotFoundError(Problem(run, f"has no checkpoint of step {step}."))
        if found.ok is False:
            raise refusal(f"step {step}", f"is damaged, and is not offered. {found.problems[0]}")
        return download_response(archive_of(Path(found.dir), f"{found.run_id}-step-{step}"), request)

    return router
