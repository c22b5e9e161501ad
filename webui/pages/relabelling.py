"""The form that renames and annotates: one run on its own page, or those that are selected on the Runs page."""

from typing import Any

import gradio as gr
from starlette.datastructures import QueryParams

from trainwright.backend.errors import InputError, Problem, disk_problem
from trainwright.backend.manager.workspace import Workspace
from trainwright.webui.pages.layout import QUIET, region
from trainwright.webui.rendering import render

_PREVIEWED = 5
_ADD, _REPLACE = "Add to each note", "Replace each note"
_FIELDS = "Fills in {name}, {id}, {n} for a count from 1, and any config key, such as {train.learning_rate}."


def lay_out(workspace: Workspace, several: bool) -> None:
    """`runs.css` shows it while the page has `relabel.html`'s heading, and `runs.js` fills it from that."""

    def save(name: str, note: str, address: str, mode: str = _REPLACE) -> str:
        """Returns why it was refused, if it was."""
        query = QueryParams(address.removeprefix("?"))
        runs, edit = query.getlist("id"), query.get("edit")
        try:
            if several:  # The address may hold some that have been removed since, which the page does not count.
                runs = list(workspace.find_runs("", 0, 0, selected=runs).selected) or runs
            if edit == "note":
                workspace.relabel_runs(runs, note=note or "", append=mode == _ADD)
            elif edit == "name" and several:
                workspace.relabel_runs(runs, name=name or "")
            elif edit == "name":
                workspace.rename(query.get("id", ""), name or "")
        except (InputError, OSError) as error:
            return render("relabel_refusal.html", problems=_problems(error))
        return ""

    with gr.Column(elem_id="relabel", elem_classes=["tw-card", "several" if several else "one"]):
        region("relabel")
        name = gr.Textbox(label="Name", info=_FIELDS if several else None, max_lines=1, elem_id="relabel-name")
        note = gr.Textbox(
            label="Note",
            info="Its first line is shown in the list of runs.",
            placeholder="Why it was trained, and what came of it",
            lines=3,
            max_lines=10,
            elem_id="relabel-note",
        )
        inputs: list[Any] = [name, note, gr.Textbox(visible=False)]
        if several:
            inputs.append(gr.Radio([_ADD, _REPLACE], value=_ADD, show_label=False, elem_id="relabel-mode"))
        refused = gr.HTML(apply_default_css=False, elem_id="relabel-refusal")
        with gr.Row(elem_id="relabel-buttons"):
            confirm = gr.Button("Save", variant="primary", size="md", scale=0, min_width=80)
            cancel = gr.Button("Cancel", size="md", scale=0, min_width=80, elem_id="relabel-cancel")
    with_address = "(name, note, _, ...mode) => [name, note, location.search, ...mode]"
    saving = gr.on(
        [confirm.click, name.submit, note.submit], save, inputs, refused, js=with_address, queue=False, **QUIET
    )
    saving.success(None, refused, js="(refused) => { if (!refused) trainwright.closeEditor() }")
    cancel.click(None, None, refused, js="() => { trainwright.closeEditor(); return '' }")
    gr.on([name.focus, note.focus], None, None, refused, js="() => ''")


def preview(workspace: Workspace, names: dict[str, str], pattern: str) -> dict[str, Any]:
    """What the first few of the selected runs would be called. `names` are theirs now, by id."""
    first = list(names)[:_PREVIEWED]
    try:
        renamed = zip([names[run] for run in first], workspace.new_names(first, pattern), strict=True)
    except InputError as error:
        return {"pattern": pattern, "renamed": [], "problems": error.problems}
    return {"pattern": pattern, "renamed": list(renamed), "problems": []}


def _problems(error: InputError | OSError) -> list[Problem]:
    return error.problems if isinstance(error, InputError) else [disk_problem(error)]
