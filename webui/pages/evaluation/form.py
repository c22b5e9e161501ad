"""The form that starts an evaluation, and then leads to its page. `evaluation.js` has its part in the browser."""

import json
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gradio as gr

from trainwright.backend.config.tasks import TEXT_METRICS, TaskSpec, reward_metric, reward_name
from trainwright.backend.errors import InputError, refusal
from trainwright.backend.manager.results import Step
from trainwright.backend.manager.workspace import Workspace
from trainwright.webui.api.waiting import started
from trainwright.webui.pages.checkpoint.export_form import subject_of
from trainwright.webui.pages.keeping import keep_in_tab
from trainwright.webui.pages.layout import QUIET
from trainwright.webui.rendering import render
from trainwright.webui.server.uploads import keep_upload
from trainwright.webui.wording import refusals

_LABELS = {
    "target": "Model",
    "step": "Its step",
    "data": "Data files",
    "metrics": "Metrics",
    "against": "Compare with",
    "against_step": "At step",
    "max_new_tokens": "Max new tokens",
    "max_rows": "Max rows a file",
    "overrides": "Other settings",
}
"""By argument. A link can fill in each field under that name."""
_HEADING = "Evaluate <span class='faint'>scores two models on the same rows, and says whether this one is better</span>"


def offered_metrics(task: TaskSpec, rewards: Sequence[str] = ()) -> list[str]:
    each_reward = [reward_metric(reward_name(given)).name for given in rewards]
    return list(dict.fromkeys([*task.score_names, *each_reward, *(TEXT_METRICS if task.takes_text_metrics else ())]))


def _line(key: str, placeholder: str, min_width: int, scale: int = 1) -> gr.Textbox:
    return gr.Textbox(label=_LABELS[key], placeholder=placeholder, max_lines=1, min_width=min_width, scale=scale)


def _refused(error: InputError | OSError, labels: dict[str, str]) -> str:
    return render("form_answer.html", refusals=refusals(error, _LABELS | {"metric": _LABELS["metrics"]} | labels))


def _lines(text: str) -> list[str]:
    return [line.strip() for line in text.splitlines() if line.strip()]


def _count(key: str, text: str, other: str = "") -> int | None:
    if not (digits := text.strip().replace(",", "")):
        return None
    if not (digits.isascii() and digits.isdigit() and len(digits) < 19):
        raise refusal(key, f"must be a whole number{other}.")
    return int(digits)


def _step(key: str, text: str) -> Step:
    return "best" if text.strip().lower() == "best" else _count(key, text, ", or best")


def _asked(given: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `evaluate_later`, from the fields' texts."""
    if not (target := given["target"].strip()):
        raise refusal("target", "needs a model folder, a run, or a model on the Hub.")
    try:
        overrides = shlex.split(given["overrides"])
    except ValueError:
        raise refusal("overrides", "has a quote that is not closed. Close it.") from None
    return {
        "target": target,
        "data": _lines(given["data"]),
        "step": _step("step", given["step"]),
        "metrics": [each.strip() for each in given["metrics"] or () if each.strip()],
        "against": given["against"].strip() or None,
        "against_step": _step("against_step", given["against_step"]),
        "max_new_tokens": _count("max_new_tokens", given["max_new_tokens"]),
        "max_rows": _count("max_rows", given["max_rows"]),
        "overrides": overrides,
    }


def lay_out(workspace: Workspace, any_model: bool) -> None:
    """Of the checkpoint in the page's address, unless it asks for `any_model`. `#evaluate-switch` shows it."""
    fields: dict[str, gr.Textbox | gr.Dropdown] = {}
    with gr.Column(elem_id="evaluate-form", elem_classes=["tw-card", "tw-form"]):
        gr.HTML(f"<div class='tw'><h3>{_HEADING}</h3></div>", apply_default_css=False)
        if any_model:
            with gr.Row():
                fields["target"] = _line("target", "A model folder, a run, or a model on the Hub", 220, 6)
                fields["step"] = _line("step", "Of a run; default: newest", 170)
        with gr.Row(elem_classes="tw-last-row"):
            default = "a run's" if any_model else "the run's"
            fields["data"] = gr.Textbox(
                label=_LABELS["data"],
                placeholder=f"One path a line. Default: {default} validation rows",
                lines=1,
                max_lines=6,
                min_width=220,
            )
            upload = gr.UploadButton("Upload files", file_count="multiple", scale=0, min_width=110)
        with gr.Row():
            fields["metrics"] = gr.Dropdown(
                [],
                label=_LABELS["metrics"],
                multiselect=True,
                allow_custom_value=True,
                min_width=260,
                scale=3,
                elem_id="evaluate-metrics",
            )
            fields["against"] = _line("against", "Its base model; or name a run or a folder", 220, 3)
            fields["against_step"] = _line("against_step", "Of that run, or of this", 160)
        with gr.Row(elem_classes="tw-last-row"):
            fields["max_new_tokens"] = _line("max_new_tokens", "auto", 130)
            fields["max_rows"] = _line("max_rows", "all", 120)
            fields["overrides"] = _line("overrides", "Such as data.columns.prompt=question", 220, 5)
            button = gr.Button("Evaluate", variant="primary", scale=0, min_width=110)
        answer = gr.HTML(apply_default_css=False, elem_id="evaluate-answer", elem_classes="tw-answer")

    def receive(uploads: Sequence[str], data: str) -> tuple[str, str]:
        try:
            kept = [str(keep_upload(Path(each), workspace.runs_dir)) for each in uploads]
        except OSError as error:
            return data, _refused(error, {})
        return "\n".join(dict.fromkeys([*_lines(data), *kept])), ""

    async def evaluate(request: gr.Request, *values: Any) -> str:
        run, step = subject_of(request)
        given = {"target": run, "step": str(step)} | dict(zip(fields, values, strict=True))
        try:
            job = await started(workspace.evaluate_later, **_asked(given))
        except (InputError, OSError) as error:
            return _refused(error, {} if any_model else {run: "This run"})
        return render("evaluation/started.html", job=job)

    every = list(fields.values())
    upload.upload(receive, [upload, fields["data"]], [fields["data"], answer], concurrency_limit=4, **QUIET)
    entered = [each.submit for each in every if isinstance(each, gr.Textbox) and each is not fields["data"]]
    gr.on([button.click, *entered], evaluate, every, answer, concurrency_limit=None, **QUIET).then(
        None, answer, js="(answer) => { trainwright.followEvaluation(answer); }"
    )
    keep_in_tab("evaluate", *every).then(
        None, None, every, js=f"() => trainwright.linkedEvaluation({json.dumps(list(fields))})"
    )
