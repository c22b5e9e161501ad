"""The routes that hand a run over."""

from fastapi import APIRouter
from fastapi.responses import Response

from trainwright.backend.manager.results import Serving, Step
from trainwright.backend.manager.workspace import Workspace
from trainwright.webui.server.downloads import attachment


class YamlResponse(Response):
    media_type = "application/yaml"


def add_routes(router: APIRouter, workspace: Workspace) -> None:
    router.get("/runs/{run}/config")(workspace.config)
    router.get("/exports/{name}/serving")(workspace.serving_export)

    @router.get("/runs/{run}/serving")
    def serving(run: str, step: Step = None) -> Serving:
        """The lines that put a checkpoint behind an OpenAI-compatible API, with the paths of the console's machine."""
        return workspace.serving(workspace.show(run).dir, step)

    @router.get("/runs/{run}/config.yaml", response_class=YamlResponse)
    def config_yaml(run: str) -> Response:
        """The same config as a file, with its notes as comments."""
        found = workspace.config(run)
        return YamlResponse(found.yaml, headers={"Content-Disposition": attachment(f"{found.run_id}.yaml")})
