"""The routes that evaluate a model, and read the evaluations that are kept."""

from typing import Literal

from fastapi import APIRouter, Response
from fastapi.responses import StreamingResponse
from pydantic import Field

from trainwright.backend.manager.results import EvaluationReport, JobInfo
from trainwright.backend.manager.workspace import Workspace
from trainwright.webui.api.bodies import LoadsModel, Overrides
from trainwright.webui.api.waiting import result, started
from trainwright.webui.server.downloads import attachment

_ONE = "/evaluations/{evaluation}"


class EvaluationRequest(LoadsModel, Overrides):
    target: str = Field(min_length=1)
    """A run, a model folder on the console's machine, or a model on the Hub."""
    data: str | list[str] = []
    """One or more files on the console's machine. Default: the run's validation rows."""
    step: int | Literal["best"] | None = None
    """Default: the newest checkpoint that is not damaged."""
    metrics: list[str] = []
    """Names, or `FILE.py:FUNCTION`. The first decides the verdict."""
    against: str | None = Field(None, min_length=1)
    """A run or a model folder to compare with, instead of the base."""
    against_step: int | Literal["best"] | None = None
    max_new_tokens: int | None = None
    max_rows: int | None = None


class CsvResponse(Response):
    media_type = "text/csv"


def add_routes(router: APIRouter, workspace: Workspace) -> None:
    @router.post("/evaluate")
    async def evaluate(asked: EvaluationRequest) -> EvaluationReport:
        """Score a model beside its base, or another model, once a device is free."""
        job = await started(workspace.evaluate_later, **dict(asked), share=False)
        return EvaluationReport.model_validate(await result(workspace, job))

    @router.post("/evaluate-later", status_code=202)
    async def evaluate_later(asked: EvaluationRequest) -> JobInfo:
        """The same, but it returns a job at once. The evaluation gets that job's id."""
        return await started(workspace.evaluate_later, **dict(asked))

    router.get("/evaluations")(workspace.evaluations)
    router.get(_ONE)(workspace.evaluation)
    router.get(f"{_ONE}/rows")(workspace.evaluation_rows)
    router.delete(_ONE, status_code=204)(workspace.delete_evaluation)

    @router.get(f"{_ONE}/rows.csv", response_class=CsvResponse)
    def evaluation_csv(evaluation: str, file: int | None = None) -> Response:
        """Every row's answers and scores, of all files or of one."""
        name = workspace.evaluation(evaluation).id
        headers = {"Content-Disposition": attachment(f"evaluation-{name}.csv")}
        return StreamingResponse(workspace.evaluation_csv(name, file), 200, headers, CsvResponse.media_type)
