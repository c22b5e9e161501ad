"""The routes to what a step trained on."""

from fastapi import APIRouter

from trainwright.backend.manager.workspace import Workspace


def add_routes(router: APIRouter, workspace: Workspace) -> None:
    router.get("/runs/{run}/steps/{step}/rows")(workspace.rows)
    router.get("/runs/{run}/samples")(workspace.samples)
