"""The HTTP API: the commands, under `/api/`, with their OpenAPI description."""

import functools
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, Request
from fastapi.exceptions import RequestValidationError
from fastapi.openapi.utils import get_openapi
from fastapi.responses import JSONResponse
from pydantic import BaseModel

from trainwright.backend.errors import InputError, Problem, RunNotFoundError, disk_problem
from trainwright.backend.manager.workspace import Workspace
from trainwright.webui.api import (
    checkpoints,
    evaluations,
    exports,
    handover,
    inputs,
    jobs,
    machine,
    rows,
    runs,
    sweeps,
    tidying,
)

REFUSALS = (InputError, OSError, RequestValidationError)


class Refusal(BaseModel):
    ok: bool = False
    errors: list[Problem]


def refused(_request: Request, error: Exception) -> JSONResponse:
    assert isinstance(error, REFUSALS)
    if isinstance(error, RequestValidationError):
        problems = [_malformed(detail) for detail in error.errors()]
    else:
        problems = error.problems if isinstance(error, InputError) else [disk_problem(error)]
    status = 404 if isinstance(error, RunNotFoundError) else 422
    return JSONResponse(Refusal(errors=problems).model_dump(mode="json"), status)


def _malformed(detail: dict[str, Any]) -> Problem:
    place, *path = detail["loc"]
    if detail["type"] == "json_invalid" or (place == "body" and not path):
        return Problem("body", "must be a JSON object, sent with Content-Type: application/json.")
    if detail["type"] == "missing":
        return Problem(str(path[0]), "is missing. Give it a value.")
    return Problem(str(path[0]), f"{detail['msg']}. See api/openapi.json.")


def api_routes(workspace: Workspace) -> APIRouter:
    meanings = {
        401: "The token is missing or wrong",
        404: "No such run, checkpoint or job",
        413: "The body is too large",
        422: "The input was refused",
    }
    router = APIRouter(
        prefix="/api",
        responses={status: {"model": Refusal, "description": words} for status, words in meanings.items()},
        generate_unique_id_function=lambda route: route.name,
    )
    for module in (inputs, runs, sweeps, checkpoints, exports, evaluations, jobs, tidying, handover, rows, machine):
        module.add_routes(router, workspace)

    @functools.cache
    def description() -> dict[str, Any]:
        # The server is given relative to the description's own address, which holds under any sub-path.
        document = get_openapi(
            title="Trainwright", version=version("trainwright"), routes=router.routes, servers=[{"url": ".."}]
        )
        document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        return document | {"security": [{"token": []}]}

    @router.get("/openapi.json", include_in_schema=False)
    def openapi() -> JSONResponse:
        return JSONResponse(description())

    return router
