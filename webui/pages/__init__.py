"""One module a page.

New run is a Gradio form. The other pages only show the workspace: each is a function from the address's query to
HTML, which `console.js` asks for again and again. They hold no state, so they outlive a reload or a new console.
"""

from collections.abc import Callable
from dataclasses import dataclass

import gradio as gr
from fastapi import APIRouter, HTTPException, Request
from fastapi.responses import HTMLResponse
from gradio.components.navbar import Navbar
from starlette.datastructures import QueryParams

from trainwright.backend.errors import InputError
from trainwright.backend.manager.workspace import Workspace
from trainwright.webui.pages import checkpoints, machine, new_run, run, runs
from trainwright.webui.rendering import render


@dataclass(frozen=True)
class LivePage:
    title: str
    view: Callable[[Workspace, QueryParams], str]
    every_ms: int


_LIVE_PAGES = {
    "runs": LivePage("Runs", runs.view, 1500),
    "run": LivePage("Run", run.view, 500),
    "checkpoints": LivePage("Checkpoints", checkpoints.view, 2000),
    "machine": LivePage("Machine", machine.view, 1000),
}


def _header(current: str) -> None:
    Navbar(visible=False)
    gr.HTML(render("header.html", current=current), apply_default_css=False, js_on_load=None)


def build_pages(workspace: Workspace) -> gr.Blocks:
    blocks = gr.Blocks(title="Trainwright", analytics_enabled=False, fill_width=True)
    with blocks:
        _header("New run")
        new_run.build(workspace, blocks)
    for path, page in _LIVE_PAGES.items():
        with blocks.route(page.title, path):
            _header(page.title)
            script = f"trainwright.live(element, '{path}', {page.every_ms})"
            gr.HTML("<div class='tw live'></div>", apply_default_css=False, js_on_load=script)
    return blocks


def live_routes(workspace: Workspace) -> APIRouter:
    router = APIRouter()

    @router.get("/live/{page}", response_class=HTMLResponse)
    def live(page: str, request: Request) -> str:
        if page not in _LIVE_PAGES:
            raise HTTPException(404)
        try:
            return _LIVE_PAGES[page].view(workspace, request.query_params)
        except InputError as error:
            return render("not_found.html", message=str(error))

    return router
