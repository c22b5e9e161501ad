"""The form that exports a checkpoint. The page shows the job, so the form shows only a refusal."""

from typing import get_args

import gradio as gr
from starlette.datastructures import QueryParams

from trainwright.backend.config.schema import Precision
from trainwright.backend.errors import InputError
from trainwright.backend.manager.workspace import Workspace
from trainwright.webui import queries
from trainwright.webui.api.waiting import apart, started
from trainwright.webui.pages.keeping import keep_in_tab
from trainwright.webui.pages.layout import QUIET
from trainwright.webui.rendering import render
from trainwright.webui.wording import refusals

_LABELS = {
    "to": "New folder on this machine",
    "base": "Base model folder",
    "push": "Push to the Hub as",
    "public": "Public",
    "dtype": "Dtype",
}
_MERGED, _ADAPTER, _DEFAULT = "Merged into the base model", "Adapter only", "default"


def subject_of(request: gr.Request) -> tuple[str, int]:
    """The run and the step in the page's address."""
    query = QueryParams(dict(request.query_params))
    return query.get("run", ""), queries.whole(query, "step")


def lay_out(workspace: Workspace) -> None:
    heading = "<h3>Export <span class='faint'>kept only if it reproduces the trained model's outputs</span></h3>"
    gr.HTML(f"<div class='tw'>{heading}</div>", apply_default_css=False)
    with gr.Row():
        weights = gr.Dropdown(
            [_MERGED, _ADAPTER], label="Weights", filterable=False, min_width=230, scale=2, elem_classes="for-adapter"
        )
        dtype = gr.Dropdown([_DEFAULT, *get_args(Precision)], label=_LABELS["dtype"], filterable=False, min_width=110)
    with gr.Row():
        to = gr.Textbox(
            label=_LABELS["to"], placeholder="Default: keep it here for download", max_lines=1, min_width=250
        )
        base = gr.Textbox(
            label=_LABELS["base"],
            placeholder="Only if it has moved",
            max_lines=1,
            min_width=200,
            elem_classes="for-adapter",
        )
    with gr.Row(elem_classes="tw-last-row"):
        push = gr.Textbox(label=_LABELS["push"], placeholder="owner/name; optional", max_lines=1, min_width=200)
        public = gr.Checkbox(label=_LABELS["public"], scale=0, min_width=70)
        button = gr.Button("Export", variant="primary", scale=0, min_width=90)
    answer = gr.HTML(apply_default_css=False, elem_id="export-answer", elem_classes="tw-answer")

    async def export(
        weights: str, dtype: Precision, to: str, base: str, push: str, public: bool, request: gr.Request
    ) -> str:
        run, step = subject_of(request)
        try:
            await started(
                workspace.export_later,
                run,
                to.strip() or None,
                step=step,
                merge=weights == _MERGED,
                dtype=dtype if dtype in get_args(Precision) else None,
                base=base.strip() or None,
                push=push.strip() or None,
                public=public,
            )
        except (InputError, OSError) as error:
            titles = {each.name: each.title for each in await apart(workspace.exports, wait=False)}
            return render("form_answer.html", refusals=refusals(error, _LABELS | titles | {run: "This run"}))
        return ""

    fields = [weights, dtype, to, base, push, public]
    gr.on(
        [button.click, to.submit, base.submit, push.submit], export, fields, answer, concurrency_limit=None, **QUIET
    ).then(None, js="() => trainwright.refresh()")
    keep_in_tab("export", *fields)
