"""The routes that export a checkpoint, and hand out the exports that stay in the workspace."""

from contextlib import nullcontext
from pathlib import Path

from fastapi import APIRouter, Request, Response

from trainwright.backend.checkpoints.archive import archive_of
from trainwright.backend.manager.jobs.export import ExportReport
from trainwright.backend.manager.workspace import Workspace
from trainwright.backend.store.drafts import remove_folder
from trainwright.webui.api.bodies import ExportRequest
from trainwright.webui.exports import KeptExport, export_folder, keeping, kept_exports
from trainwright.webui.server.downloads import TarResponse, download_response


class Exported(ExportReport):
    name: str | None
    """Under `exports/`, if it stays in the workspace."""


def add_routes(router: APIRouter, workspace: Workspace) -> None:
    @router.post("/runs/{run}/export")
    def export(run: str, asked: ExportRequest) -> Exported:
        """It waits for its turn on a device. An export that fails verification is not kept, and is not `ok`."""
        folder = workspace._folder(run)
        step, merge = workspace._choose(folder, asked.step).step, asked.merge and bool(folder.spec().recipe.adapter)
        name = "-".join(filter(None, [f"{folder.id}-step-{step}", "merged" * merge, asked.dtype]))
        with nullcontext(Path(asked.to)) if asked.to else keeping(workspace.runs_dir, name) as target:
            report = workspace.export(
                folder.id,
                target,
                step=step,
                merge=merge,
                dtype=asked.dtype,
                push=asked.push,
                public=asked.public,
                cpu=asked.cpu,
            )
        return Exported(**dict(report), name=name if report.ok and not asked.to else None)

    @router.get("/exports")
    def exports() -> list[KeptExport]:
        """Those that stay in the workspace, newest first."""
        return kept_exports(workspace.runs_dir)

    @router.get("/exports/{name}/download", response_class=TarResponse)
    @router.head("/exports/{name}/download", include_in_schema=False)
    def download_export(name: str, request: Request) -> Response:
        """As a tar archive. A `Range` header resumes it."""
        return download_response(archive_of(export_folder(workspace.runs_dir, name), name), request)

    @router.delete("/exports/{name}", status_code=204)
    def delete_export(name: str) -> None:
        """Free its room on the disk."""
        remove_folder(export_folder(workspace.runs_dir, name))
