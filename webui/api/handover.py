"""The routes that hand a run over."""

from fastapi import APIRouter

from trainwright.backend.manager.workspace import Workspace


def add_routes(router: APIRouter, workspace: Workspace) -> None:
    pass
