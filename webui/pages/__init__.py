"""One module or package a page. Each is a Gradio route.

Forms and chat are Gradio's components. All else is a function from the address's query to HTML, which `live.js` asks
for again and again. No page holds state in the console, so each outlives a reload or a new console.
"""

from collections.abc import Callable
from dataclasses import dataclass

import gradio as gr
from gradio.components.navbar import Navbar

from trainwright.backend.manager.workspace import Workspace
from trainwright.webui.pages import (
    checkpoint,
    checkpoints,
    compare,
    jobs,
    machine,
    runs,
    storage,
    sweep,
)
from trainwright.webui.pages.evaluation import listing as evaluations
from trainwright.webui.pages.evaluation import page as evaluation
from trainwright.webui.pages.layout import View, region
from trainwright.webui.pages.new_run.page import NewRunPage
from trainwright.webui.pages.run import page as run
from trainwright.webui.rendering import render


@dataclass(frozen=True)
class LivePage:
    title: str
    view: View
    every_ms: int
    section: str
    """The link in the header that it lies under."""
    lay_out: Callable[[Workspace], object] = lambda _workspace: region()


LIVE_PAGES = {
    "runs": LivePage("Runs", runs.view, 1000, "runs", runs.lay_out),
    "run": LivePage("Run", run.view, 500, "runs", run.lay_out),
    "compare": LivePage("Compare", compare.view, 1000, "runs"),
    "sweep": LivePage("Sweep", sweep.view, 1000, "runs"),
    "checkpoints": LivePage("Checkpoints", checkpoints.view, 2000, "checkpoints", checkpoints.lay_out),
    "checkpoint": LivePage("Checkpoint", checkpoint.view, 1000, "checkpoints", checkpoint.lay_out),
    "evaluations": LivePage("Evaluations", evaluations.view, 2000, "checkpoints", evaluations.lay_out),
    "evaluation": LivePage("Evaluation", evaluation.view, 1000, "checkpoints"),
    "jobs": LivePage("Jobs", jobs.view, 1000, "jobs"),
    "storage": LivePage("Storage", storage.view, 5000, "storage"),
    "machine": LivePage("Machine", machine.view, 1000, "machine"),
}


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
    for path, page in LIVE_PAGES.items():
        with blocks.route(page.title, path):
            _header(page.section, f"trainwright.live('live/{path}', {page.every_ms});")
            page.lay_out(workspace)
    # Gradio keeps half a megabyte for each page load, by default for 10,000 of them. No handler of ours needs it.
    blocks.state_session_capacity = 16
    return blocks
