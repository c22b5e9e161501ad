"""The routes that come before a run: upload, data, import and check."""

import shutil
import tempfile
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Form, Request, UploadFile

from trainwright.backend.errors import InputError, Problem
from trainwright.backend.manager.results import CheckReport, DataReport, Imported
from trainwright.backend.manager.workspace import Workspace
from trainwright.webui.api.bodies import Check, DataRequest
from trainwright.webui.api.waiting import apart
from trainwright.webui.server.uploads import Upload, plain_name, receive_upload

_RAW_BODY = {"requestBody": {"required": True, "content": {"application/octet-stream": {}}}}


def add_routes(router: APIRouter, workspace: Workspace) -> None:
    @router.put("/uploads/{name}", status_code=201, openapi_extra=_RAW_BODY)
    async def upload(name: str, request: Request) -> Upload:
        """Keep the request's body as a file in the workspace, where a config can name it."""
        announced = int(request.headers.get("content-length", 0))
        return await receive_upload(name, announced, request.stream(), workspace.runs_dir)

    @router.post("/data")
    async def data(asked: DataRequest) -> DataReport:
        """How data would be read. The overrides may set `task`, `model.name` and any `data` key."""
        return await apart(workspace.data, asked.data, asked.overrides, row=asked.row, whole=asked.whole)

    @router.post("/import")
    def import_config(files: list[UploadFile], overrides: Annotated[list[str] | None, Form()] = None) -> Imported:
        """Convert another tool's config, and list every key that was not carried over."""
        with tempfile.TemporaryDirectory() as folder:
            paths = [Path(folder, plain_name(file.filename or "")) for file in files]
            for file, path in zip(files, paths, strict=True):
                with path.open("xb") as copy:
                    shutil.copyfileobj(file.file, copy)
            try:
                return workspace.import_config(*paths, overrides=overrides or ())
            except InputError as error:
                raise InputError(*(Problem(Path(each.key).name, each.message) for each in error.problems)) from None

    @router.post("/check")
    async def check(asked: Check) -> CheckReport:
        """Report every problem in a config. The answer is 200 whether or not `ok` is true."""
        return await apart(workspace.check, asked.config, asked.overrides, rehearse=asked.rehearse)
