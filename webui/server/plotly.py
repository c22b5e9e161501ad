"""Serving the plotly.js that the Python package carries."""

from importlib.metadata import distribution
from pathlib import Path

from fastapi import APIRouter
from fastapi.responses import FileResponse

_PACKAGE = distribution("plotly")
ADDRESS = f"live/plotly-{_PACKAGE.version}.js"


def routes() -> APIRouter:
    router = APIRouter(include_in_schema=False)

    @router.get(f"/{ADDRESS}")
    def script() -> FileResponse:
        """A browser keeps it compiled for as long as it may keep it."""
        file = Path(str(_PACKAGE.locate_file("plotly/package_data/plotly.min.js")))
        return FileResponse(file, headers={"Cache-Control": "private, max-age=31536000, immutable"})

    return router
