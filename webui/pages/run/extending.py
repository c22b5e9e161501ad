"""The "Train more" form. What is typed is kept in the address, from which the page draws the schedule it would take."""

from typing import Any, get_args

import gradio as gr
from gradio.context import Context
from starlette.datastructures import QueryParams

from trainwright.backend.config.schema import Schedule
from trainwright.backend.errors import InputError, refusal
from trainwright.backend.manager.results import RunDetails
from trainwright.backend.manager.workspace import Workspace
from trainwright.webui.charts.curves import planned_rates
from trainwright.webui.pages.layout import QUIET, View, region
from trainwright.webui.pages.run.reading import Reading
from trainwright.webui.rendering import render
from trainwright.webui.wording import refusals

_AS_BEFORE = "as before"
_LABELS = {
    "train.epochs": "New total",
    "train.steps": "New total",
    "step": "From step",
    "train.learning_rate": "Peak learning rate",
    "train.schedule": "Schedule",
    "eval.patience": "Early stopping's patience",
}
_FIELDS = ("total", "unit", "from", "rate", "schedule")
"""Their names in the address, and the ends of their ids."""


def lay_out(workspace: Workspace) -> None:
    """`train_more.css` shows it while the page has `run/train_more.html`'s heading."""

    def start(*values: str) -> tuple[str, str]:
        """Why it was refused, or else the new run's id."""
        *typed, address = values
        run = QueryParams(address.removeprefix("?")).get("id", "")
        try:
            overrides, step = _asked(workspace.details(run), dict(zip(_FIELDS, typed, strict=True)))
            return "", workspace.extend(run, overrides, step=step).id
        except (InputError, OSError) as error:
            return render("form_answer.html", refusals=refusals(error, _LABELS | {run: "This run"})), ""

    def box(name: str, label: str, hint: str) -> gr.Textbox:
        return gr.Textbox(label=label, placeholder=hint, max_lines=1, min_width=130, elem_id=f"more-{name}")

    def choice(name: str, label: str, options: list[str]) -> gr.Dropdown:
        return gr.Dropdown(options, label=label, filterable=False, min_width=130, elem_id=f"more-{name}")

    with gr.Column(elem_id="more", elem_classes=["tw-card", "tw-form"]):
        region("more")
        with gr.Row():
            total = box("total", _LABELS["train.epochs"], "One more epoch")
            unit = choice("unit", "Counted in", ["epochs", "steps"])
            step = box("from", _LABELS["step"], "The newest")
            rate = box("rate", _LABELS["train.learning_rate"], "auto")
            schedule = choice("schedule", _LABELS["train.schedule"], [_AS_BEFORE, *get_args(Schedule)])
        region("more-preview")
        refused = gr.HTML(apply_default_css=False, elem_id="more-refusal", elem_classes="tw-answer")
        with gr.Row(elem_id="more-buttons"):
            confirm = gr.Button("Start the new run", variant="primary", size="md", scale=0, min_width=150)
            cancel = gr.Button("Cancel", size="md", scale=0, min_width=80, elem_id="more-cancel")
    fields, hidden = [total, unit, step, rate, schedule], gr.Textbox(visible=False)
    with_address = "(...values) => [...values.slice(0, -1), location.search]"
    triggers = [confirm.click, total.submit, step.submit, rate.submit]
    starting = gr.on(triggers, start, [*fields, hidden], [refused, hidden], js=with_address, queue=False, **QUIET)
    starting.success(None, hidden, js="(id) => trainwright.more.follow(id)")
    cancel.click(None, None, refused, js="() => { trainwright.more.close(); return '' }")
    gr.on(
        [unit.input, schedule.input],
        None,
        [unit, schedule],
        js="(unit, schedule) => trainwright.more.keep({ unit, schedule })",
    )
    gr.on([each.change for each in (total, unit, step, rate, schedule)], None, None, refused, js="() => ''")
    assert Context.root_block
    Context.root_block.load(None, None, fields, js=f"() => trainwright.more.kept({[*_FIELDS]})")


def _asked(run: RunDetails, typed: dict[str, str | None]) -> tuple[list[str], int | None]:
    """The overrides and the step."""
    total, unit, step, rate, schedule = ((typed.get(name) or "").strip() for name in _FIELDS)
    if (digits := step.replace(",", "")) and not (digits.isascii() and digits.isdigit() and len(digits) < 19):
        raise refusal("step", "must be a checkpoint's step. Leave it empty for the newest.")
    per_epoch = run.spec.recipe.steps_per_epoch
    done = int(digits) if digits else max((each.step for each in run.checkpoints if each.resumable), default=0)
    if unit == "steps" or (not total and done % per_epoch):
        overrides = [f"train.steps={total.replace(',', '') or done + per_epoch}"]
    else:
        overrides = [f"train.epochs={total or done // per_epoch + 1}"]
    overrides += [f"train.learning_rate={rate}"] * (rate not in ("", "auto"))
    overrides += [f"train.schedule={schedule}"] * (schedule not in ("", _AS_BEFORE))
    return overrides, int(digits) if digits else None


def overview(run: Reading) -> dict[str, Any]:
    info, whole = run.info, [each for each in run.checkpoints if each.ok is not False]
    can_extend = bool(whole) and info.status not in ("queued", "running", "damaged")
    if not (can_extend and run.query.get("more")):
        return {"can_extend": can_extend, "more": None}
    more: dict[str, Any] = {"steps": [each.step for each in whole if each.resumable], "preview": None, "instead": None}
    try:
        overrides, step = _asked(run, dict(run.query))
        lacking = [each for each in whole if not each.resumable and (each.step == step or not more["steps"])]
        more["instead"] = lacking[-1] if lacking else None
        preview = more["preview"] = run.workspace.preview_extension(info.id, overrides, step=step)
        more["chart"] = planned_rates(run.history, preview.step, preview.rates, run.query)
        more["warnings"] = refusals(InputError(*preview.warnings), _LABELS)
    except InputError as error:
        more["refusals"] = refusals(error, _LABELS | {info.id: "This run"})
    return {"can_extend": True, "more": more}


def extensions_view(workspace: Workspace, query: QueryParams) -> str:
    return render("run/extensions.html", runs=workspace.extensions(query.get("id", "")))


PARTS: dict[str, View] = {"extensions": extensions_view}
