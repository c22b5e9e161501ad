"""The routes that list, verify, keep, download and try checkpoints."""

from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Request, Response
from fastapi.concurrency import iterate_in_threadpool
from fastapi.responses import StreamingResponse
from pydantic import BaseModel

from trainwright.backend.checkpoints.archive import archive_of
from trainwright.backend.checkpoints.verify.verdict import Verdict
from trainwright.backend.errors import refusal
from trainwright.backend.manager.checkpoint_actions import Step
from trainwright.backend.manager.jobs.playground import Playground, Update
from trainwright.backend.manager.workspace import Workspace
from trainwright.backend.store.summaries import CheckpointInfo, WaitingWork
from trainwright.webui.api.bodies import FolderCheck, Prompt, Repair
from trainwright.webui.lookup import of_step
from trainwright.webui.server.downloads import TarResponse, download_response

_ONE = "/runs/{run}/checkpoints/{step}"


class StartingPoint(BaseModel):
    model: str
    """A folder for a new run's `model.name`."""


class LinesResponse(Response):
    media_type = "application/x-ndjson"


def add_routes(router: APIRouter, workspace: Workspace) -> None:
    playground = Playground(workspace.runs_dir)

    def numbered(run: str, step: int | Literal["best"]) -> int:
        return workspace._choose(workspace._folder(run), step).step if step == "best" else step

    chosen = Depends(numbered)

    def whole(run: str, step: int) -> CheckpointInfo:
        found = of_step(workspace.checkpoints(run), run, step)
        if found.ok is False:
            raise refusal(f"step {step}", f"is damaged, and is not offered. {found.problems[0]}")
        return found

    @router.get("/checkpoints")
    def all_checkpoints() -> list[CheckpointInfo]:
        """Those of all runs, newest first."""
        return workspace.checkpoints()

    @router.get("/runs/{run}/checkpoints")
    def checkpoints(run: str) -> list[CheckpointInfo]:
        """Oldest first."""
        return workspace.checkpoints(run)

    @router.post("/runs/{run}/verify")
    def verify(run: str, step: Step = None, behaviour: bool = False, cpu: bool = False) -> Verdict:
        """Files and tensors of each checkpoint, or of one. With `behaviour` it waits for a device, and reloads too."""
        return workspace.verify(workspace.show(run).dir, step, behaviour=behaviour, cpu=cpu)

    @router.post(f"{_ONE}/verify-later", status_code=202)
    def verify_later(run: str, number: Annotated[int, chosen], cpu: bool = False) -> CheckpointInfo:
        """All three levels, in the background. The verdict shows in the run's checkpoints."""
        workspace.verify_later(run, number, cpu=cpu)
        return of_step(workspace.checkpoints(run), run, number)

    @router.post("/verify")
    def verify_folder(asked: FolderCheck) -> Verdict:
        """Check a model folder from any tool."""
        return workspace.verify(asked.folder, behaviour=asked.behaviour, base=asked.base, cpu=asked.cpu)

    @router.get("/waiting")
    def waiting() -> list[WaitingWork]:
        """The reload checks, exports and playground questions that wait for a device, and for what."""
        return workspace.waiting()

    @router.post("/waiting/{work}/cpu", status_code=204)
    def use_cpu(work: str) -> None:
        """Have work that waits for a GPU take the CPU."""
        workspace.use_cpu(work)

    @router.post("/repair")
    def repair(asked: Repair) -> Verdict:
        """Write a mended copy of a model folder, where nothing was lost. The verdict is on the copy."""
        return workspace.repair(asked.folder, asked.to)

    @router.put(f"{_ONE}/pin")
    def pin(run: str, number: Annotated[int, chosen]) -> CheckpointInfo:
        """Keep it from being pruned or deleted."""
        return workspace.pin(run, number)

    @router.delete(f"{_ONE}/pin")
    def unpin(run: str, number: Annotated[int, chosen]) -> CheckpointInfo:
        """Let it be pruned or deleted again."""
        return workspace.pin(run, number, pinned=False)

    @router.delete(_ONE, status_code=204)
    def delete_checkpoint(run: str, step: int) -> None:
        """Refused if it is pinned, or if an active run would resume from it."""
        workspace.delete_checkpoint(run, step)

    @router.get(f"{_ONE}/download", response_class=TarResponse)
    @router.head(f"{_ONE}/download", include_in_schema=False)
    def download(run: str, number: Annotated[int, chosen], request: Request) -> Response:
        """The model folder as a tar archive. A `Range` header resumes it."""
        found = whole(run, number)
        return download_response(archive_of(Path(found.dir), f"{found.run_id}-step-{number}"), request)

    @router.post(f"{_ONE}/starting-point")
    def starting_point(run: str, number: Annotated[int, chosen], cpu: bool = False) -> StartingPoint:
        """A model folder to start a new run from, which outlives the checkpoint. An adapter is merged first."""
        return StartingPoint(model=workspace.starting_point(run, number, cpu=cpu))

    @router.post(f"{_ONE}/ask", response_class=LinesResponse)
    def ask(run: str, number: Annotated[int, chosen], asked: Prompt) -> Response:
        """The checkpoint's answer beside its base model's, as lines of JSON that each hold all written so far."""
        checkpoint = Path(whole(run, number).dir)
        updates = playground.ask(
            checkpoint, asked.prompt, max_tokens=asked.max_tokens, temperature=asked.temperature, cpu=asked.cpu
        )
        # Or nginx would hold the lines back until it had a buffer full.
        return StreamingResponse(_lines(updates), 200, {"X-Accel-Buffering": "no"}, LinesResponse.media_type)


async def _lines(updates: Iterator[Update]) -> AsyncIterator[str]:
    try:
        async for update in iterate_in_threadpool(updates):
            yield update.model_dump_json() + "\n"
    finally:
        updates.close()  # type: ignore[attr-defined]  # A caller that has left ends the answer.
