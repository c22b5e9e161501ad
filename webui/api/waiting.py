"""Long requests, which must leave the server's threads to the short ones, such as Stop."""

import asyncio
import functools
import math
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, ParamSpec, TypeVar

from anyio import CapacityLimiter, to_thread
from fastapi.concurrency import run_in_threadpool

from trainwright.backend.errors import InputError
from trainwright.backend.manager.results import JobInfo
from trainwright.backend.manager.workspace import Workspace

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

POLL_SECONDS = 0.25
_SLOW, _STARTING = CapacityLimiter(8), CapacityLimiter(2)


async def apart(work: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
    """For work that may take minutes, such as hashing a model. It has threads of its own."""
    return await to_thread.run_sync(functools.partial(work, *args, **kwargs), limiter=_SLOW)


async def started(start: Callable[Arguments, JobInfo], *args: Arguments.args, **kwargs: Arguments.kwargs) -> JobInfo:
    """Jobs are made a few at a time, since each takes the queue's lock, as Stop does."""
    return await to_thread.run_sync(functools.partial(start, *args, **kwargs), limiter=_STARTING)


async def awaited(workspace: Workspace, job: str, read: Callable[[str], Result], seconds: float = math.inf) -> Result:
    """Waiting holds no thread. The job goes on if the caller leaves, or the console stops."""
    deadline = time.monotonic() + seconds
    with await run_in_threadpool(workspace.hold_job, job):
        while await run_in_threadpool(workspace.job_is_active, job) and time.monotonic() < deadline:
            await asyncio.sleep(POLL_SECONDS)
        return await run_in_threadpool(read, job)


async def result(workspace: Workspace, job: JobInfo) -> dict[str, Any]:
    return await awaited(workspace, job.id, workspace.job_result)


async def queued_by(workspace: Workspace, job: JobInfo) -> dict[str, Any]:
    """The result of a job that starts runs. If it is refused the caller is told, so the console need not report it."""
    try:
        return await result(workspace, job)
    except InputError:
        with suppress(InputError):
            await run_in_threadpool(workspace.delete_job, job.id)
        raise
