"""One module a page.

New run is a Gradio form. The other pages only show the workspace: each is a function from the address's query to
HTML, which `live.js` asks for again and again. They hold no state, so they outlive a reload or a new console.
"""

import contextlib
import hashlib
import shutil
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache

import gradio as gr
from fastapi import APIRouter, HTTPException, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import HTMLResponse, Response
from gradio.components.navbar import Navbar
from starlette.datastructures import QueryParams
from starlette.types import ASGIApp, Receive, Scope, Send

from trainwright.backend.errors import InputError, disk_problem
from trainwright.backend.manager.workspace import Workspace
from trainwright.webui.pages import (
    checkpoint,
    checkpoints,
    compare,
    jobs,
    machine,
    runs,
    storage,
)
from trainwright.webui.pages.layout import View, region
from trainwright.webui.pages.new_run import routes as form_routes
from trainwright.webui.pages.new_run.page import NewRunPage
from trainwright.webui.pages.run import page as run
from trainwright.webui.pages.run import step_rows
from trainwright.webui.rendering import render


@dataclass(frozen=True)
class LivePage:
    title: str
    view: View
    every_ms: int
    section: str
    """The link in the header that it lies under."""
    lay_out: Callable[[Workspace], object] = lambda _workspace: region()


_LIVE_PAGES = {
    "runs": LivePage("Runs", runs.view, 1000, "runs", runs.lay_out),
    "run": LivePage("Run", run.view, 500, "runs", run.lay_out),
    "compare": LivePage("Compare", compare.view, 1000, "runs"),
    "checkpoints": LivePage("Checkpoints", checkpoints.view, 2000, "checkpoints", checkpoints.lay_out),
    "checkpoint": LivePage("Checkpoint", checkpoint.view, 1000, "checkpoints", checkpoint.lay_out),
    "jobs": LivePage("Jobs", jobs.view, 1000, "jobs"),
    "storage": LivePage("Storage", storage.view, 5000, "storage"),
    "machine": LivePage("Machine", machine.view, 1000, "machine"),
}

_NEARLY_FULL_BYTES = 16 << 20
_PARTS = {"run": run.PARTS | step_rows.PARTS, "runs": runs.PARTS}
"""Too slow for each poll: `live.js` asks for one once, when it comes into view."""


def _header(section: str, script: str = "") -> None:
    Navbar(visible=False)
    gr.HTML(
        render("header.html", section=section),
        apply_default_css=False,
        js_on_load=f"{script}trainwright.countJobs(element)",
    )


def build_pages(workspace: Workspace) -> gr.Blocks:
    blocks = gr.Blocks(title="Trainwright", analytics_enabled=False, fill_width=True)
    with blocks:
        _header("./")
        NewRunPage(workspace).wire(blocks)
    for path, page in _LIVE_PAGES.items():
        with blocks.route(page.title, path):
            _header(page.section, f"trainwright.live('live/{path}', {page.every_ms});")
            page.lay_out(workspace)
    return blocks


class ReadAhead:
    """Reads a long run's history, or the index, while the browser is still starting Gradio for the page."""

    def __init__(self, app: ASGIApp, workspace: Workspace) -> None:
        self._app, self._workspace = app, workspace

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        page, query = _LIVE_PAGES.get(scope.get("path", "")[1:]), scope.get("query_string", b"")
        await self._app(scope, receive, send)
        if page:
            with contextlib.suppress(InputError, OSError):  # The page's own request will report it.
                await run_in_threadpool(page.view, self._workspace, QueryParams(query))


@dataclass
class _Rendering:
    """The newest of one address, which all the browsers that show it share."""

    html: str = ""
    began: float = float("-inf")
    lock: threading.Lock = field(default_factory=threading.Lock)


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


def live_routes(workspace: Workspace) -> APIRouter:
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

    @lru_cache(maxsize=64)
    def shared(_page: str, _query: str) -> _Rendering:
        return _Rendering()

    @router.get("/live/{page}")
    def live(page: str, request: Request) -> Response:
        if page not in _LIVE_PAGES:
            raise HTTPException(404)
        # Only a poll may get what another browser got a moment ago. After a click, the page must show its effect.
        oldest = time.monotonic() - (_LIVE_PAGES[page].every_ms / 2000 if "x-poll" in request.headers else 0)
        rendering = shared(page, request.url.query)
        with rendering.lock:
            if rendering.began < oldest:
                began = time.monotonic()
                rendering.html = _workspace_state(workspace, page)
                try:
                    rendering.html += _LIVE_PAGES[page].view(workspace, request.query_params)
                except (InputError, OSError) as error:
                    message, section = _in_words(error), _LIVE_PAGES[page].section
                    rendering.html += render("not_found.html", message=message, section=section)
                rendering.began = began
            html = rendering.html.encode()
        # A page with charts is large, and may come through a slow tunnel.
        headers = {"Cache-Control": "no-store", "X-Version": hashlib.blake2b(html, digest_size=8).hexdigest()}
        if request.headers.get("x-version") == headers["X-Version"]:
            return Response(status_code=204, headers=headers)
        return HTMLResponse(html, headers=headers)

    return router
