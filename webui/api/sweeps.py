"""The routes that start, follow and steer sweeps."""

import asyncio
import time
from typing import Annotated, Any

from fastapi import APIRouter, Query
from fastapi.concurrency import run_in_threadpool

from trainwright.backend.errors import Problem
from trainwright.backend.manager.results import JobInfo, Removals, SweepCheck, SweepReport
from trainwright.backend.manager.workspace import Workspace
from trainwright.backend.store.records import ACTIVE
from trainwright.backend.store.summaries import RunInfo
from trainwright.webui.api.bodies import Overrides, Submission
from trainwright.webui.api.waiting import POLL_SECONDS, apart, queued_by, started


class SweepSubmission(Submission):
    vary: dict[str, list[Any] | str] | list[str]
    """By key, a list of values or a range such as `loguniform(1e-5,1e-3)`; or texts such as `lora.rank=8,16`."""
    random: int | None = None
    """Draw this many combinations, instead of taking all."""
    random_seed: int | None = None
    """Of the draw. Default: the config's `seed`."""
    prune: bool = False
    """End poor runs early, by the median rule."""


class SweepCheckRequest(SweepSubmission):
    quick: bool = False
    """Read neither the model nor the data."""


def add_routes(router: APIRouter, workspace: Workspace) -> None:
    router.get("/sweeps")(workspace.sweeps)
    router.get("/sweeps/{sweep}")(workspace.show_sweep)

    @router.post("/sweeps", status_code=201)
    async def sweep(asked: SweepSubmission) -> SweepReport:
        """Check every combination, and queue a run for each."""
        made = await queued_by(workspace, await started(workspace.sweep_later, **dict(asked), share=False))
        report = await run_in_threadpool(workspace.show_sweep, made["sweep_id"])
        report.warnings += [Problem(**each) for each in made["check_warnings"]]
        return report

    @router.post("/sweep-later", status_code=202)
    async def sweep_later(asked: SweepSubmission) -> JobInfo:
        """The same, but it returns a job at once, whose result has the `sweep_id`."""
        return await started(workspace.sweep_later, **dict(asked))

    @router.post("/check-sweep")
    async def check_sweep(asked: SweepCheckRequest) -> SweepCheck:
        """The runs that a sweep would queue, and every problem. Nothing is queued."""
        return await apart(workspace.check_sweep, **dict(asked))

    @router.get("/sweeps/{sweep}/wait")
    async def wait_sweep(sweep: str, timeout: Annotated[float, Query(ge=0, le=3600)] = 50) -> SweepReport:
        """The sweep once all of its runs have ended, or as it is after `timeout` seconds."""
        info, deadline = await run_in_threadpool(workspace.sweep_progress, sweep), time.monotonic() + timeout
        while info.status in ACTIVE and time.monotonic() < deadline:
            await asyncio.sleep(2 * POLL_SECONDS)
            info = await run_in_threadpool(workspace.sweep_progress, info.id)
        return await run_in_threadpool(workspace.show_sweep, info.id)

    @router.post("/sweeps/{sweep}/stop")
    def stop_sweep(sweep: str, force: bool = False) -> SweepReport:
        """Cancel its queued runs, and have the others save and stop, or with `force` kill them. It does not wait."""
        return workspace.stop_sweep(sweep, force=force, wait=False)

    @router.post("/sweeps/{sweep}/resume")
    def resume_sweep(sweep: str, asked: Overrides | None = None) -> SweepReport:
        """Queue its runs again, but for those that finished, diverged or were ended early."""
        return workspace.resume_sweep(sweep, asked.overrides if asked else ())

    @router.post("/sweeps/{sweep}/widen", status_code=202)
    async def widen_sweep(sweep: str, key: str, values: str | None = None) -> JobInfo:
        """Add runs such as the winner, for more values of one key. It returns the job that checks and queues them."""
        return await started(workspace.widen_sweep_later, sweep, key, values)

    @router.delete("/sweeps/{sweep}")
    def remove_sweep(sweep: str, force: bool = False) -> Removals:
        """Delete each of its runs that nothing stands in the way of."""
        return workspace.remove_sweep(sweep, force=force)

    @router.post("/runs/{run}/end-early")
    def end_early(run: str) -> RunInfo:
        """Stop one run of a sweep as a poor one, which resuming the sweep leaves out. It does not wait."""
        return workspace.end_early(run, wait=False)
