"""The routes that list, verify, keep, download and try checkpoints."""

from collections.abc import AsyncIterator, Iterator
from typing import Literal

from fastapi import APIRouter, Request, Response
from fastapi.concurrency import iterate_in_threadpool
from fastapi.responses import StreamingResponse
from pydantic import BaseModel

from trainwright.backend.manager.results import Step, Update, Verdict
from trainwright.backend.manager.workspace import Workspace
from trainwright.backend.store.summaries import CheckpointInfo
from trainwright.webui.api.bodies import FolderCheck, Prompt, Repair
from trainwright.webui.server.downloads import TarResponse, download_response

_ONE = "/runs/{run}/checkpoints/{step}"
_Step = int | Literal["best"]


class StartingPoint(BaseModel):
    model: str
    """A folder for a new run's `model.name`."""


class LinesResponse(Response):
    media_type = "application/x-ndjson"


def add_routes(router: APIRouter, workspace: Workspace) -> None:
    router.get("/waiting")(workspace.waiting)
    router.post("/waiting/{work}/cpu", status_code=204)(workspace.use_cpu)
    router.delete(_ONE, status_code=204)(workspace.delete_checkpoint)

    @router.get("/checkpoints")
    def all_checkpoints() -> list[CheckpointInfo]:
        """The checkpoints of all runs, newest first."""
        return workspace.checkpoints()

    @router.get("/runs/{run}/checkpoints")
    def checkpoints(run: str) -> list[CheckpointInfo]:
        """One run's checkpoints, oldest first."""
        return workspace.checkpoints(run)

    @router.post("/runs/{run}/verify")
    def verify(run: str, step: Step = None, behaviour: bool = False, cpu: bool = False) -> Verdict:
        """Files and tensors of each checkpoint, or of one. With `behaviour` it waits for a device, and reloads too."""
        return workspace.verify(workspace.show(run).dir, step, behaviour=behaviour, cpu=cpu)

    @router.post(f"{_ONE}/verify-later", status_code=202)
    def verify_later(run: str, step: _Step, cpu: bool = False) -> CheckpointInfo:
        """All three levels, in the background. The verdict shows in the run's checkpoints."""
        workspace.verify_later(run, step, cpu=cpu)
        return workspace.checkpoint(run, step)

    @router.post("/verify")
    def verify_folder(asked: FolderCheck) -> Verdict:
        """Check a model folder from any tool."""
        return workspace.verify(asked.folder, behaviour=asked.behaviour, base=asked.base, cpu=asked.cpu)

    @router.post("/repair")
    def repair(asked: Repair) -> Verdict:
        """Write a repaired copy of a model folder, if no data was lost. The verdict is on the copy."""
        return workspace.repair(asked.folder, asked.to)

    @router.put(f"{_ONE}/pin")
    def pin(run: str, step: _Step) -> CheckpointInfo:
        """Protect a checkpoint from pruning and deletion."""
        return workspace.pin(run, step)

    @router.delete(f"{_ONE}/pin")
    def unpin(run: str, step: _Step) -> CheckpointInfo:
        """Let a checkpoint be pruned or deleted again."""
        return workspace.pin(run, step, pinned=False)

    @router.get(f"{_ONE}/download", response_class=TarResponse)
    @router.head(f"{_ONE}/download", include_in_schema=False)
    def download(run: str, step: _Step, request: Request) -> Response:
        """The model folder as a tar archive. A `Range` header resumes it."""
        return download_response(workspace.checkpoint_archive(run, step), request)

    @router.post(f"{_ONE}/starting-point")
    def starting_point(run: str, step: _Step, cpu: bool = False) -> StartingPoint:
        """A model folder to start a new run from, which outlives the checkpoint. An adapter is merged first."""
        return StartingPoint(model=workspace.starting_point(run, step, cpu=cpu))

    @router.post(f"{_ONE}/ask", response_class=LinesResponse)
    def ask(run: str, step: _Step, asked: Prompt) -> Response:
        """The checkpoint's answer beside its base model's, as lines of JSON that each hold all written so far."""
        images = asked.image_files()
        updates = workspace.ask(run, step, asked.prompt, asked.max_tokens, asked.temperature, asked.cpu, images=images)
        # Or nginx would hold the lines back until it had a buffer full.
        return StreamingResponse(_lines(updates), 200, {"X-Accel-Buffering": "no"}, LinesResponse.media_type)


async def _lines(updates: Iterator[Update]) -> AsyncIterator[str]:
    try:
        async for update in iterate_in_threadpool(updates):
            yield update.model_dump_json() + "\n"
    finally:
        updates.close()  # type: ignore[attr-defined]  # A caller that has left ends the answer.
