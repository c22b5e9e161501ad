"""One module a page.

New run is a Gradio form. The other pages only show the workspace: each is a function from the address's query to
HTML, which `live.js` asks for again and again. They hold no state, so they outlive a reload or a new console.
"""

import contextlib
import json
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache

import gradio as gr
from fastapi import APIRouter, HTTPException, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import HTMLResponse
from gradio.components.navbar import Navbar
from starlette.datastructures import QueryParams
from starlette.types import ASGIApp, Receive, Scope, Send

from trainwright.backend.errors import InputError
from trainwright.backend.manager.workspace import Workspace
from trainwright.webui.pages import checkpoint, checkpoints, compare, machine, new_run, run, runs
from trainwright.webui.rendering import render


@dataclass(frozen=True)
class LivePage:
    title: str
    view: Callable[[Workspace, QueryParams], str]
    every_ms: int
    section: str
    """The link in the header that it lies under."""


_LIVE_PAGES = {
    "runs": LivePage("Runs", runs.view, 1000, "runs"),
    "run": LivePage("Run", run.view, 500, "runs"),
    "compare": LivePage("Compare", compare.view, 1000, "runs"),
    "checkpoints": LivePage("Checkpoints", checkpoints.view, 2000, "checkpoints"),
    "checkpoint": LivePage("Checkpoint", checkpoint.view, 1000, "checkpoints"),
    "machine": LivePage("Machine", machine.view, 1000, "machine"),
}


def _header(section: str) -> None:
    Navbar(visible=False)
    gr.HTML(render("header.html", section=section), apply_default_css=False, js_on_load=None)


def build_pages(workspace: Workspace) -> gr.Blocks:
    blocks = gr.Blocks(title="Trainwright", analytics_enabled=False, fill_width=True)
    with blocks:
        _header("./")
        new_run.NewRunPage(workspace).wire(blocks)
    # Gradio takes any quoted word in the script for an event, so none may be the name of one of `gr.HTML`'s arguments.
    table = json.dumps(
        {path: {"everyMs": page.every_ms, "section": page.section} for path, page in _LIVE_PAGES.items()}
    )
    for path, page in _LIVE_PAGES.items():
        with blocks.route(page.title, path):
            _header(page.section)
            script = f"trainwright.live(element.querySelector('.live'), {table})"
            gr.HTML("<div class='tw live'></div>", apply_default_css=False, js_on_load=script)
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


def live_routes(workspace: Workspace) -> APIRouter:
    router = APIRouter(include_in_schema=False)

    @lru_cache(maxsize=64)
    def shared(_page: str, _query: str) -> _Rendering:
        return _Rendering()

    @router.get("/live/{page}")
    def live(page: str, request: Request) -> HTMLResponse:
        if page not in _LIVE_PAGES:
            raise HTTPException(404)
        # Only a poll may get what another browser got a moment ago. After a click, the page must show its effect.
        oldest = time.monotonic() - (_LIVE_PAGES[page].every_ms / 2000 if "x-poll" in request.headers else 0)
        rendering = shared(page, request.url.query)
        with rendering.lock:
            if rendering.began < oldest:
                began = time.monotonic()
                try:
                    rendering.html = _LIVE_PAGES[page].view(workspace, request.query_params)
                except InputError as error:
                    rendering.html = render("not_found.html", message=str(error), section=_LIVE_PAGES[page].section)
                rendering.began = began
            return HTMLResponse(rendering.html, headers={"Cache-Control": "no-store"})

    return router
