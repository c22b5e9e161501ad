"""The routes that remove, rename and annotate runs, and free disk space."""

from fastapi import APIRouter

from trainwright.backend.manager.workspace import Workspace


def add_routes(router: APIRouter, workspace: Workspace) -> None:
    pass
