"""The form that verifies a model folder from any tool, and writes a repaired copy of it."""

from collections.abc import AsyncIterator

import gradio as gr

from trainwright.backend.errors import InputError, refusal
from trainwright.backend.manager.workspace import Workspace
from trainwright.webui.api.waiting import apart, started
from trainwright.webui.pages.keeping import keep_in_tab
from trainwright.webui.pages.layout import QUIET, region
from trainwright.webui.rendering import render
from trainwright.webui.wording import refusals

_LABELS = {
    "folder": "Model folder on this machine",
    "base": "Base model folder",
    "to": "New folder for a repaired copy",
}
_HEADING = "Verify any folder <span class='faint'>from any tool, and repair it if no data was lost</span>"


def _given(key: str, path: str) -> str:
    if not path.strip():
        raise refusal(key, "needs a path.")
    return path.strip()


def _refused(error: InputError | OSError) -> str:
    return render("form_answer.html", refusals=refusals(error, _LABELS))


def lay_out(workspace: Workspace) -> None:
    with gr.Column(elem_id="any-folder", elem_classes=["tw-card", "tw-form"]):
        gr.HTML(f"<div class='tw'><h3>{_HEADING}</h3></div>", apply_default_css=False)
        with gr.Row(elem_classes="tw-last-row"):
            folder = gr.Textbox(
                label=_LABELS["folder"], placeholder="/path/to/model", max_lines=1, min_width=240, scale=2
            )
            base = gr.Textbox(label=_LABELS["base"], placeholder="optional", max_lines=1, min_width=200)
            behaviour = gr.Checkbox(label="Also reload it", scale=0, min_width=120)
            verifying = gr.Button("Verify", variant="primary", scale=0, min_width=90)
        with gr.Row(elem_classes="tw-last-row"):
            to = gr.Textbox(label=_LABELS["to"], placeholder="The original is not changed", max_lines=1, min_width=200)
            repairing = gr.Button("Repair", scale=0, min_width=90)
        answer = gr.HTML(apply_default_css=False, elem_id="folder-answer", elem_classes="tw-answer")
        repaired = gr.HTML(apply_default_css=False, elem_classes="tw-answer")
        region("folder-jobs")

    async def verify(folder: str, base: str, behaviour: bool) -> str:
        try:
            target = _given("folder", folder)
            await started(workspace.verify_folder_later, target, behaviour=behaviour, base=base.strip() or None)
        except (InputError, OSError) as error:
            return _refused(error)
        return ""

    async def repair(folder: str, to: str) -> AsyncIterator[tuple[str, str]]:
        yield render("form_answer.html", busy="Reading every tensor…"), ""
        try:
            verdict = await apart(workspace.repair, _given("folder", folder), _given("to", to))
        except (InputError, OSError) as error:
            yield _refused(error), ""
        else:
            yield "", render("repaired.html", verdict=verdict, to=to.strip())

    asked = [verifying.click, folder.submit, base.submit]
    gr.on(asked, verify, [folder, base, behaviour], answer, concurrency_limit=None, **QUIET).then(
        None, js="() => trainwright.refresh()"
    )
    gr.on(asked, None, None, repaired, js="() => ''")
    gr.on([repairing.click, to.submit], repair, [folder, to], [answer, repaired], concurrency_limit=None, **QUIET)
    of_folder = [folder, base, to, repaired]
    keep_in_tab("any-folder", behaviour, *of_folder).then(
        None, of_folder, of_folder, js="(...now) => trainwright.linkedFolder(...now)"
    )
