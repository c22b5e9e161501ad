"""The routes that list, verify, keep, download and try checkpoints."""

import asyncio
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import aclosing
from typing import Any, Literal

from anyio import CapacityLimiter, to_thread
from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse

from trainwright.backend.manager.results import JobInfo, StartingPoint, Step, Update, Verdict
from trainwright.backend.manager.workspace import Workspace
from trainwright.backend.store.summaries import CheckpointInfo
from trainwright.webui.api.bodies import FolderCheck, Prompt, Repair
from trainwright.webui.api.waiting import apart, result, started
from trainwright.webui.server.downloads import TarResponse, download_response

_ONE = "/runs/{run}/checkpoints/{step}"
_Step = int | Literal["best"]
_ASKING = CapacityLimiter(8)
"""A question that waits holds one of these threads for a second at a time, and none that other routes need."""


class LinesResponse(Response):
    media_type = "application/x-ndjson"


def add_routes(router: APIRouter, workspace: Workspace) -> None:
    router.delete(_ONE, status_code=204)(workspace.delete_checkpoint)

    async def verified(target: str, step: Step, behaviour: bool, base: str | None, cpu: bool) -> Verdict:
        if not behaviour:
            return await apart(workspace.verify, target, step, base=base, cpu=cpu)
        later = workspace.verify_folder_later
        job = await started(later, target, step, behaviour=True, base=base, cpu=cpu, share=False)
        return Verdict.model_validate(await result(workspace, job))

    @router.get("/checkpoints")
    def all_checkpoints() -> list[CheckpointInfo]:
        """The checkpoints of all runs, newest first."""
        return workspace.checkpoints()

    @router.get("/runs/{run}/checkpoints")
    def checkpoints(run: str) -> list[CheckpointInfo]:
        """One run's checkpoints, oldest first."""
        return workspace.checkpoints(run)

    @router.post("/runs/{run}/verify")
    async def verify(run: str, step: Step = None, behaviour: bool = False, cpu: bool = False) -> Verdict:
        """Files and tensors of each checkpoint, or of one. With `behaviour` it waits for a device, and reloads too."""
        return await verified((await run_in_threadpool(workspace.show, run)).dir, step, behaviour, None, cpu)

    @router.post(f"{_ONE}/verify-later", status_code=202)
    async def verify_later(run: str, step: _Step, cpu: bool = False) -> CheckpointInfo:
        """All three levels, as a job. The verdict shows in the run's checkpoints."""
        await started(workspace.verify_later, run, step, cpu=cpu)
        return await run_in_threadpool(workspace.checkpoint, run, step)

    @router.post("/verify")
    async def verify_folder(asked: FolderCheck) -> Verdict:
        """Check a model folder from any tool."""
        return await verified(asked.folder, None, asked.behaviour, asked.base, asked.cpu)

    @router.post("/verify-later", status_code=202)
    async def verify_folder_later(asked: FolderCheck) -> JobInfo:
        """The same, but it returns a job at once."""
        later = workspace.verify_folder_later
        return await started(later, asked.folder, behaviour=asked.behaviour, base=asked.base, cpu=asked.cpu)

    @router.post("/repair")
    async def repair(asked: Repair) -> Verdict:
        """Write a repaired copy of a model folder, if no data was lost. The verdict is on the copy."""
        return await apart(workspace.repair, asked.folder, asked.to)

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
    async def starting_point(run: str, step: _Step, cpu: bool = False) -> StartingPoint:
        """A model folder to start a new run from, which outlives the checkpoint. An adapter is merged first."""
        job = await started(workspace.starting_point_later, run, step, cpu=cpu, share=False)
        return StartingPoint.model_validate(await result(workspace, job))

    @router.post(f"{_ONE}/starting-point-later", status_code=202)
    async def starting_point_later(run: str, step: _Step, cpu: bool = False) -> JobInfo:
        """The same, but it returns a job at once."""
        return await started(workspace.starting_point_later, run, step, cpu=cpu)

    @router.post(f"{_ONE}/ask", response_class=LinesResponse)
    def ask(run: str, step: _Step, asked: Prompt) -> Response:
        """The checkpoint's answer beside its base model's, as lines of JSON that each hold all written so far."""
        given: dict[str, Any] = {"images": asked.image_files(), "system": asked.system, "history": asked.turns()}
        updates = workspace.ask(run, step, asked.prompt, asked.max_tokens, asked.temperature, asked.cpu, **given)
        # Or nginx would hold the lines back until it had a buffer full.
        return StreamingResponse(_lines(updates), 200, {"X-Accel-Buffering": "no"}, LinesResponse.media_type)


async def _lines(updates: Iterator[Update]) -> AsyncIterator[str]:
    async with aclosing(streamed(updates)) as stream:
        async for update in stream:
            yield update.model_dump_json() + "\n"


async def streamed(updates: Iterator[Update]) -> AsyncGenerator[Update, None]:
    """A caller that leaves ends the answer."""
    in_use = threading.Lock()  # It may leave while a thread is still waiting for the next update.

    def following() -> Update | None:
        with in_use:
            return next(updates, None)

    def close() -> None:
        with in_use:
            updates.close()  # type: ignore[attr-defined]

    try:
        while update := await to_thread.run_sync(following, limiter=_ASKING):
            yield update
    finally:
        asyncio.get_running_loop().run_in_executor(None, close)
