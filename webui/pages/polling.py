"""The routes that the open pages poll."""

import hashlib
import shutil
import threading
import time
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Literal

from fastapi import APIRouter, HTTPException, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import HTMLResponse, Response
from starlette.datastructures import QueryParams
from starlette.types import ASGIApp, Receive, Scope, Send

from trainwright.backend.errors import InputError, disk_problem
from trainwright.backend.manager.workspace import Workspace
from trainwright.webui.pages import (
    LIVE_PAGES,
    jobs,
    runs,
    sweep,
)
from trainwright.webui.pages.checkpoint import serving
from trainwright.webui.pages.new_run import routes as form_routes
from trainwright.webui.pages.run import page as run
from trainwright.webui.pages.run import step_rows
from trainwright.webui.rendering import render

_NEARLY_FULL_BYTES = 16 << 20
_PARTS = {"run": run.PARTS | step_rows.PARTS, "runs": runs.PARTS, "sweep": sweep.PARTS, "checkpoint": serving.PARTS}
"""Too slow for each poll: `live.js` asks for one once, when it comes into view."""
_AHEAD_SECONDS = 3


@dataclass
class _Rendering:
    html: bytes = b""
    began: float = float("-inf")
    is_unclaimed: bool = False
    """It was made ahead, for a page that has yet to ask for it."""
    lock: threading.Lock = field(default_factory=threading.Lock)


class Renderings:
    """The newest of each recent address, which all the browsers that show it share."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._shared = lru_cache(maxsize=16)(lambda _page, _query: _Rendering())

    def get(self, page: str, query: str, purpose: Literal["ahead", "first", "poll", "click"]) -> bytes:
        """After a click, the page must show its effect. A poll may get what another browser got a moment ago."""
        asked, rendering = time.monotonic(), self._shared(page, query)
        with rendering.lock:
            ages = {"first": _AHEAD_SECONDS * rendering.is_unclaimed, "poll": LIVE_PAGES[page].every_ms / 2000}
            if rendering.began < asked - ages.get(purpose, 0):
                began = time.monotonic()
                rendering.html, rendering.began = self._render(page, QueryParams(query)).encode(), began
            rendering.is_unclaimed = purpose == "ahead"
            return rendering.html

    def _render(self, page: str, query: QueryParams) -> str:
        state = _workspace_state(self._workspace, page)
        try:
            return state + LIVE_PAGES[page].view(self._workspace, query)
        except (InputError, OSError) as error:
            return state + render("not_found.html", message=_in_words(error), section=LIVE_PAGES[page].section)


class ReadAhead:
    """Renders a page's content while the browser is still starting Gradio for it."""

    def __init__(self, app: ASGIApp, renderings: Renderings) -> None:
        self._app, self._renderings = app, renderings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        page, query = scope.get("path", "")[1:], scope.get("query_string", b"").decode("latin-1")
        await self._app(scope, receive, send)
        if page in LIVE_PAGES:
            await run_in_threadpool(self._renderings.get, page, query, "ahead")


def _workspace_state(workspace: Workspace, page: str) -> str:
    """What would make any button fail."""
    try:
        free = shutil.disk_usage(workspace.runs_dir).free
    except OSError:  # The page says why.
        return ""
    values = {"read_only": workspace.read_only, "free_bytes": free, "is_full": free < _NEARLY_FULL_BYTES}
    return render("workspace_state.html", page=page, **values)


def _in_words(error: InputError | OSError) -> str:
    return str(error if isinstance(error, InputError) else disk_problem(error))


def live_routes(workspace: Workspace, renderings: Renderings) -> APIRouter:
    router = APIRouter(include_in_schema=False)

    form_routes.add_routes(router, workspace)

    @router.get("/live/header/jobs")
    def job_counts() -> jobs.Counts:
        return jobs.counts(workspace)

    @router.get("/live/{page}/{part}")
    def page_part(page: str, part: str, request: Request) -> HTMLResponse:
        if part not in _PARTS.get(page, ()):
            raise HTTPException(404)
        try:
            html = _PARTS[page][part](workspace, request.query_params)
        except (InputError, OSError) as error:
            html = render("refusal.html", message=_in_words(error))
        return HTMLResponse(html, headers={"Cache-Control": "no-store"})

    @router.get("/live/{page}")
    def live(page: str, request: Request) -> Response:
        if page not in LIVE_PAGES:
            raise HTTPException(404)
        shown = request.headers.get("x-version")
        is_poll = "x-poll" in request.headers
        html = renderings.get(page, request.url.query, "poll" if is_poll else "first" if shown == "" else "click")
        # A page with charts is large, and may come through a slow tunnel.
        headers = {"Cache-Control": "no-store", "X-Version": hashlib.blake2b(html, digest_size=8).hexdigest()}
        if shown == headers["X-Version"]:
            return Response(status_code=204, headers=headers)
        return HTMLResponse(html, headers=headers)

    return router
