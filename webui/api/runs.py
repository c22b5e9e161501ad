"""The routes that start, follow and steer runs."""

import asyncio
import csv
import io
import math
import os
import time
from collections.abc import Iterator
from typing import Annotated, BinaryIO

from fastapi import APIRouter, Query
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import PlainTextResponse, Response, StreamingResponse

from trainwright.backend.config.tasks import reward_metric
from trainwright.backend.manager.results import Comparison, ExtensionPreview, JobInfo, Step
from trainwright.backend.manager.workspace import Workspace
from trainwright.backend.store.events import Sampling, StepMetrics
from trainwright.backend.store.history import COLUMNS, History, as_steps
from trainwright.backend.store.records import ACTIVE
from trainwright.backend.store.summaries import RunInfo
from trainwright.webui.api.bodies import Overrides, Submission
from trainwright.webui.api.waiting import POLL_SECONDS, queued_by, started
from trainwright.webui.server.downloads import attachment

_CHUNK_BYTES = 1 << 20
_CHUNK_STEPS = 2000


class Resumption(Overrides):
    fix: bool = False
    """Make the change that the run's diagnosis advises, which is its `fix`."""


class Extending(Overrides):
    step: Step = None
    """The parent's checkpoint. Default: the newest that has its optimizer state."""


class CsvResponse(Response):
    media_type = "text/csv"


def add_routes(router: APIRouter, workspace: Workspace) -> None:
    router.get("/runs", name="list_runs")(workspace.list)
    router.get("/runs/{run}")(workspace.show)
    router.get("/runs/{run}/timeline")(workspace.timeline)
    router.get("/runs/{run}/extensions")(workspace.extensions)
    router.post("/runs/{run}/move")(workspace.move)
    router.get("/runs/{run}/logs/search")(workspace.search_log)

    @router.get("/compare")
    def compare(run: Annotated[list[str], Query()], metric: str | None = None) -> Comparison:
        """What differs between the runs, and which has the best validation score, if that can be said fairly."""
        return workspace.compare(run, metric)

    @router.post("/runs", status_code=201)
    async def train(asked: Submission) -> RunInfo:
        """Check a config and queue its run."""
        job = await started(workspace.train_later, asked.config, asked.overrides, share=False)
        made = await queued_by(workspace, job)
        return await run_in_threadpool(workspace.show, made["run_id"])

    @router.post("/train-later", status_code=202)
    async def train_later(asked: Submission) -> JobInfo:
        """The same, but it returns a job at once, whose `run_id` is set when the run is queued."""
        return await started(workspace.train_later, asked.config, asked.overrides)

    @router.get("/runs/{run}/wait")
    async def wait(run: str, timeout: Annotated[float, Query(ge=0, le=3600)] = 50) -> RunInfo:
        """The run once it has ended, or as it is after `timeout` seconds."""
        info, deadline = await run_in_threadpool(workspace.progress, run), time.monotonic() + timeout
        while info.status in ACTIVE and time.monotonic() < deadline:
            await asyncio.sleep(POLL_SECONDS)
            info = await run_in_threadpool(workspace.progress, info.id)
        return info

    @router.get("/runs/{run}/metrics", response_model=list[StepMetrics])
    def metrics(run: str, after: Annotated[int, Query(ge=0, le=2**53)] = 0) -> Response:
        """One entry for each step past `after`."""
        return StreamingResponse(_json_steps(workspace.history(run), after), media_type="application/json")

    @router.get("/runs/{run}/metrics.csv", response_class=CsvResponse)
    def metrics_csv(run: str) -> Response:
        """One row a step, with the validation scores at the steps that have them."""
        details = workspace.details(run)
        headers = {"Content-Disposition": attachment(f"{details.info.id}-metrics.csv")}
        return StreamingResponse(_csv_steps(details.history), headers=headers, media_type="text/csv")

    @router.get("/runs/{run}/logs", response_class=PlainTextResponse)
    def logs(run: str, offset: int = 0) -> Response:
        """From byte `offset`, or that far before the end if it is negative. `X-Log-Size` is the next offset."""
        log = workspace.open_log(run)
        size = log.seek(0, os.SEEK_END)
        part = range(size)[offset:]
        headers = {"X-Log-Size": str(size), "Content-Length": str(len(part))}
        return StreamingResponse(_chunks(log, part), headers=headers, media_type="text/plain")

    @router.post("/runs/{run}/stop")
    def stop(run: str, force: bool = False) -> RunInfo:
        """Save and stop, or with `force` kill at once; a queued or interrupted run will not start. It does not wait."""
        return workspace.stop(run, force=force, wait=False)

    @router.post("/runs/{run}/resume")
    def resume(run: str, asked: Resumption | None = None) -> RunInfo:
        """Resume from the newest undamaged checkpoint. Only `compute` keys may change."""
        return workspace.resume(run, asked.overrides, fix=asked.fix) if asked else workspace.resume(run)

    @router.post("/runs/{run}/extend", status_code=201)
    def extend(run: str, asked: Extending) -> RunInfo:
        """Queue a new run that goes on from this one, to a new total of `train.epochs` or `train.steps`."""
        return workspace.extend(run, asked.overrides, step=asked.step)

    @router.post("/runs/{run}/extend/preview")
    def preview_extension(run: str, asked: Extending) -> ExtensionPreview:
        """The checkpoint, total and learning rate schedule that it would take. Nothing is started."""
        return workspace.preview_extension(run, asked.overrides, step=asked.step)


def _chunks(file: BinaryIO, part: range) -> Iterator[bytes]:
    with file:
        file.seek(part.start)
        for start in part[::_CHUNK_BYTES]:
            yield file.read(min(_CHUNK_BYTES, part.stop - start))


def _json_steps(history: History, after: int) -> Iterator[str]:
    table = history.table[history.column("step") > after]
    yield "["
    for start in range(0, len(table), _CHUNK_STEPS):
        steps = as_steps(table[start : start + _CHUNK_STEPS], history.sampled)
        yield "," * bool(start) + ",".join(step.model_dump_json() for step in steps)
    yield "]"


def _figures(sampling: Sampling) -> dict[str, float | None]:
    """By the name of their column."""
    own = {name: value for name, value in sampling if not isinstance(value, dict)}
    rewards = {reward_metric(name).name: value for name, value in sampling.rewards.items()}
    return own | rewards | {f"logged/{name}": value for name, value in sampling.logged.items()}


def _csv_steps(history: History) -> Iterator[str]:
    """A value that is unknown or not finite is empty. The scores from before training are on a row for step 0."""
    columns = sorted(COLUMNS, key=lambda name: (name != "step", name in ("attempt", "time")))
    scores = {each.step: each.scores for each in history.evaluations}
    metrics = list(dict.fromkeys(name for each in scores.values() for name in each))
    sampled = {step: _figures(each) for step, each in history.sampled.items()}
    figures = list(dict.fromkeys(name for each in sampled.values() for name in each if each[name] is not None))

    def line(row: list[float]) -> str:
        step = int(row[0])
        values = [*row, *map(sampled.get(step, {}).get, figures), *map(scores.get(step, {}).get, metrics)]
        cells = ("" if value is None or math.isnan(value) else repr(value).removesuffix(".0") for value in values)
        return ",".join(cells) + "\n"

    heading = io.StringIO()  # A user's function chooses the names that it logs.
    csv.writer(heading, lineterminator="\n").writerow([*columns, *figures, *(f"eval_{name}" for name in metrics)])
    yield heading.getvalue()
    if 0 in scores:
        yield line([0, *[math.nan] * (len(columns) - 1)])
    order = [COLUMNS.index(name) for name in columns]
    for start in range(0, len(history.table), _CHUNK_STEPS):
        yield "".join(map(line, history.table[start : start + _CHUNK_STEPS, order].tolist()))
