"""The routes that export a checkpoint, and hand out the exports that stay in the workspace."""

from fastapi import APIRouter, Request, Response

from trainwright.backend.manager.results import ExportReport, JobInfo, KeptExport
from trainwright.backend.manager.workspace import Workspace
from trainwright.webui.api.bodies import ExportRequest
from trainwright.webui.api.waiting import result, started
from trainwright.webui.server.downloads import BytesResponse, TarResponse, download_response


def add_routes(router: APIRouter, workspace: Workspace) -> None:
    router.delete("/exports/{name}", status_code=204)(workspace.delete_export)

    @router.post("/runs/{run}/export")
    async def export(run: str, asked: ExportRequest) -> ExportReport:
        """Export a checkpoint once a device is free. An export that fails verification is not kept, and is not `ok`."""
        job = await started(workspace.export_later, run, **dict(asked), share=False)
        return ExportReport.model_validate(await result(workspace, job))

    @router.post("/runs/{run}/export-later", status_code=202)
    async def export_later(run: str, asked: ExportRequest) -> JobInfo:
        """The same, but it returns a job at once."""
        return await started(workspace.export_later, run, **dict(asked))

    @router.get("/exports")
    def exports() -> list[KeptExport]:
        """The exports kept in the workspace, newest first."""
        return workspace.exports()

    @router.get("/exports/{name}/download", response_class=TarResponse)
    @router.head("/exports/{name}/download", include_in_schema=False)
    def download_export(name: str, request: Request) -> Response:
        """The export as a tar archive. A `Range` header resumes it."""
        return download_response(workspace.export_archive(name), request)

    @router.get("/exports/{name}/files/{file:path}", response_class=BytesResponse)
    @router.head("/exports/{name}/files/{file:path}", include_in_schema=False)
    def download_export_file(name: str, file: str, request: Request) -> Response:
        """One file that the export's manifest lists, such as a GGUF file. A `Range` header resumes it."""
        return download_response(workspace.export_file(name, file), request, BytesResponse)
