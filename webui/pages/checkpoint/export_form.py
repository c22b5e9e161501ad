"""The form that exports a checkpoint. The page shows the job, so the form shows only a refusal."""

from collections.abc import AsyncIterator
from typing import get_args

import gradio as gr
from starlette.datastructures import QueryParams

from trainwright.backend.config.schema import Precision
from trainwright.backend.errors import InputError, refusal
from trainwright.backend.manager.results import DEFAULT_FORMAT, GGUF, QUANTIZATIONS, choosing
from trainwright.backend.manager.workspace import Workspace
from trainwright.webui import queries
from trainwright.webui.api.waiting import apart, started
from trainwright.webui.pages.keeping import keep_in_tab
from trainwright.webui.pages.layout import QUIET, region
from trainwright.webui.rendering import render
from trainwright.webui.wording import refusals

_LABELS = {
    "to": "New folder on this machine",
    "base": "Base model folder",
    "push": "Push to the Hub as",
    "public": "Public",
    "dtype": "Dtype",
    "format": "Format",
    "quantize": "Quantizations",
}
_FORMATS = [("Hugging Face folder", DEFAULT_FORMAT), ("GGUF, for llama.cpp and Ollama", GGUF)]
_MERGED, _ADAPTER, _DEFAULT = "Merged into the base model", "Adapter only", "default"


def subject_of(request: gr.Request) -> tuple[str, int]:
    """The run and the step in the page's address."""
    query = QueryParams(dict(request.query_params))
    return query.get("run", ""), queries.whole(query, "step")


def lay_out(workspace: Workspace) -> None:
    heading = "<h3>Export <span class='faint'>kept only if it reproduces the trained model's outputs</span></h3>"
    gr.HTML(f"<div class='tw'>{heading}</div>", apply_default_css=False)
    format = gr.Radio(_FORMATS, value=DEFAULT_FORMAT, label=_LABELS["format"], elem_id="export-format")
    region("no-gguf")
    with gr.Column(elem_classes=["for-gguf", "tw-form"], min_width=0):
        quantize = gr.CheckboxGroup(
            QUANTIZATIONS, value=[choosing.USUAL], label=_LABELS["quantize"], elem_id="export-quantize"
        )
        region("gguf")
    with gr.Row(elem_classes="for-hf"):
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
        format: str,
        quantize: list[str],
        weights: str,
        dtype: Precision,
        to: str,
        base: str,
        push: str,
        public: bool,
        request: gr.Request,
    ) -> AsyncIterator[str]:
        run, step = subject_of(request)
        is_gguf = format == GGUF  # The fields that are hidden say nothing.
        try:
            if is_gguf and not quantize:
                raise refusal("quantize", "needs at least one ticked.")
            if is_gguf:  # The first look at llama.cpp's architectures takes some seconds.
                yield render("form_answer.html", busy="Asking llama.cpp whether it takes this model…")
            await started(
                workspace.export_later,
                run,
                to.strip() or None,
                step=step,
                format=format,
                merge=weights == _MERGED and not is_gguf,
                dtype=dtype if dtype in get_args(Precision) and not is_gguf else None,
                quantize=quantize if is_gguf else (),
                base=base.strip() or None,
                push=push.strip() or None,
                public=public,
            )
        except (InputError, OSError) as error:
            titles = {each.name: each.title for each in await apart(workspace.exports, wait=False)}
            yield render("form_answer.html", refusals=refusals(error, _LABELS | titles | {run: "This run"}))
        else:
            yield ""

    fields = [format, quantize, weights, dtype, to, base, push, public]
    gr.on(
        [button.click, to.submit, base.submit, push.submit], export, fields, answer, concurrency_limit=None, **QUIET
    ).then(None, js="() => trainwright.refresh()")
    keep_in_tab("export", *fields)
