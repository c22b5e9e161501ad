"""The form's layout, and how its controls reach the scripts.

The browser holds the form, since only it knows what has been typed while the console was answering. `draft.js` reads
and sets the controls, and `form.js` asks `routes.py` for each edit and check.
"""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import gradio as gr
from gradio.components import Component

from trainwright.backend.config.keys import KEYS, SECRET_KEYS
from trainwright.backend.data.formats import SUFFIXES
from trainwright.backend.errors import InputError
from trainwright.backend.manager.results import CheckReport
from trainwright.backend.manager.workspace import Workspace
from trainwright.webui import form, source_table
from trainwright.webui.pages.layout import QUIET
from trainwright.webui.pages.new_run import dropped, edits, wording
from trainwright.webui.pages.new_run.routes import problems_of, rehearsed
from trainwright.webui.pages.new_run.wording import render

# The folded groups, and the keys that each takes from those not already in view.
_GROUPS = {
    "Column mapping": (form.COLUMNS,),
    "Training": ("train.", "lora.", "preference.", *form.TASK_SECTIONS, "seed"),
    "Data and model": ("data.", "model."),
    "Evaluation and checkpoints": ("eval.", "checkpoint."),
    "Compute": ("compute.",),
    "Recovery and reporting": ("recovery.", "report."),
}
_OF_A_TASK = {
    form.REWARDS: "Choose built-in ones, or type `FILE.py:FUNCTION` and press Enter. That is your own code, with TRL's "
    "signature, and runs with your permissions.",
    "grpo.pattern": "A regular expression. An answer that holds a match scores 1.",
    "grpo.target_length": "An answer up to this long scores 1.",
    "grpo.reward_model": "A run or checkpoint of a reward model, a folder or a Hub id.",
    "grpo.reward_weights": "In the rewards' order, such as 1, 0.2.",
    "grpo.generations": "Samples for each prompt.",
    "grpo.max_new_tokens": "A longer one is cut off.",
    "distill.teacher": None,
    form.ON_POLICY: None,
}
"""The essentials of one task, each with any help that is shorter than its key's."""
_IN_THE_BROWSER: dict[str, Any] = {"fn": None, "trigger_mode": "multiple", **QUIET}


def _panel(value: str = "", js_on_load: str | None = None, elem_id: str | None = None) -> gr.HTML:
    return gr.HTML(value, apply_default_css=False, js_on_load=js_on_load, elem_id=elem_id)


def _place(name: str, content: str = "", attributes: str = "") -> None:
    """For the script to draw in."""
    _panel(f"<div class='tw stack' id='{name}' {attributes}>{content}</div>", elem_id=f"{name}-panel")


def _zone(name: str, label: str) -> gr.File:
    return gr.File(label=label, file_count="multiple", show_label=False, height=52, elem_id=name)


class NewRunPage:
    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.controls: dict[str, Component] = {}
        self.groups: dict[str, str] = {}
        """The id of the group that holds a control, by the control's name."""
        self.idle_in: dict[str, str] = {}
        """Of the group that lists its value while it does not apply."""
        with gr.Row(elem_id="new-run"):
            with gr.Column(scale=6, min_width=320, elem_classes="tw-card"):
                self.bridge = _panel(render("draft", secrets=SECRET_KEYS), "trainwright.draft.connect(trigger)")
                self._lay_out_essentials()
                _place("notice", attributes="role='status'")
                self._lay_out_groups()
                with gr.Accordion("Import a config", open=False, elem_id="group-import"):
                    self.foreign = _zone("foreign", "Import config files")
                    _place("imported")
                with gr.Accordion("YAML and command", open=False):
                    _place("source")
            with gr.Column(scale=5, min_width=320, elem_id="answer"):
                self._lay_out_answer()

    def _add(self, *names: str, **options: Any) -> None:
        for name in names:
            info = wording.plain(form.FIELDS[name].help) if name in form.FIELDS else None
            self.controls[name] = form.control(
                name, **{"info": info, "visible": form.applies(name, form.BLANK)} | options
            )

    def _lay_out_essentials(self) -> None:
        with gr.Row():
            self.controls[form.PRESET] = gr.Dropdown(
                list(edits.presets()), value=None, label="Preset", filterable=False, elem_id="preset", min_width=240
            )
            self._add("task", info=None, min_width=240)
        self._add("model.name")
        _panel(render("models", names=form.suggested_models()), elem_id="suggestions")
        sources = "A file, folder or glob on this machine, or a dataset on the Hub. Upload rows and images as one zip."
        self._add("data.train", info=sources)
        self.upload = _zone("upload", f"Upload data ({', '.join(SUFFIXES)}, or a zip or tar archive), or a config")
        with gr.Row(elem_id="of-a-task"):
            for name, info in _OF_A_TASK.items():
                self._add(name, **({"info": info} if info else {}))
        with gr.Row():
            self._add(form.METHOD, min_width=230)
            self._add("name", info=None, min_width=200)
        with gr.Row():
            self._add("train.epochs", min_width=150)
            self._add("train.batch_size", info="Rows in each optimizer step, over all processes.", min_width=150)
            with gr.Column(min_width=190, elem_id="rate"):
                self._add("train.learning_rate", info="The peak value. Several, between commas, make a sweep.")
                self.rates = gr.Button("Try 3 rates", size="sm", elem_id="rates")

    def _lay_out_groups(self) -> None:
        with gr.Accordion("Data mixture", open=False):
            _panel(render("mixture_help"))
            self.sources = gr.Dataframe(
                source_table.to_table(""),
                headers=source_table.HEADERS,
                datatype="str",
                type="array",
                column_widths=["39%", "17%", "16%", "28%"],
                interactive=True,
                wrap=True,
                buttons=[],
                label="Sources of training data",
                show_label=False,
                elem_id="sources",
            )
        self.groups |= dict.fromkeys(form.SWEEP_FIELDS, "group-sweep")
        with gr.Accordion("Sweep", open=False, elem_id="group-sweep"):
            _panel(render("sweep_help"))
            with gr.Row(elem_classes="tw-fields"):
                self._add(*form.SWEEP_FIELDS)
        for number, (title, prefixes) in enumerate(_GROUPS.items()):
            names = [name for name in KEYS if name.startswith(prefixes) and name not in self.controls]
            self.groups |= dict.fromkeys(names, f"group-{number}")
            self.idle_in |= {name: f"group-{number}" for name in _OF_A_TASK if name.startswith(prefixes)}
            with gr.Accordion(title, open=False, elem_id=f"group-{number}"), gr.Row(elem_classes="tw-fields"):
                self._add(*names)

    def _lay_out_answer(self) -> None:
        with gr.Column(elem_classes="tw-card"):
            _panel(render("answer"), elem_id="verdict-panel")
            _place("starting")
            self.rehearsal = _panel(elem_id="rehearsal-panel")
            with gr.Row(elem_id="launch"):
                self.again = gr.Button("Check again", scale=1, min_width=100, elem_id="again")
                self.rehearse = gr.Button("Dry run", scale=1, min_width=80, elem_id="rehearse")
                self.start = gr.Button("Start", variant="primary", scale=2, min_width=80, elem_id="start")
        with gr.Column(elem_classes="tw-card"):
            _place("preview", render("preview", data=None, fault=None))
            self.row = gr.Number(1, label="Row", minimum=1, precision=0, elem_id="preview-row")

    def _description(self) -> str:
        """For `draft.js`, with the controls in the order in which it is given their values."""
        fields = {
            name: {
                "label": form.label(name),
                "blank": form.BLANK[name],
                "group": self.groups.get(name),
                "idleIn": self.idle_in.get(name) or self.groups.get(name),
                "conditions": form.conditions(name),
                "secret": name in SECRET_KEYS,
            }
            if name != form.PRESET
            else {"blank": None, "conditions": [{}]}
            for name in self.controls
        }
        workspace = str(self.workspace.runs_dir)
        return json.dumps({"workspace": workspace, "fields": fields, "headers": source_table.HEADERS})

    def wire(self, blocks: gr.Blocks) -> None:
        controls = list(self.controls.values())
        blocks.load(js=f"() => {{ trainwright.form.open({self._description()}); }}", **_IN_THE_BROWSER)
        self.bridge.select(inputs=controls, js="(...values) => trainwright.draft.give(values)", **_IN_THE_BROWSER)
        self.bridge.apply(
            outputs=[*controls, self.sources], js="() => trainwright.draft.take()", **_IN_THE_BROWSER
        ).then(js="() => trainwright.draft.taken()", **_IN_THE_BROWSER)
        changes = [control.change for control in controls]  # type: ignore[attr-defined]
        gr.on(changes, js="() => trainwright.form.changed()", **_IN_THE_BROWSER)
        self.sources.input(inputs=self.sources, js="(table) => trainwright.form.tableEdited(table)", **_IN_THE_BROWSER)
        self.row.change(inputs=self.row, js="(row) => trainwright.form.showRow(row)", **_IN_THE_BROWSER)
        for zone in (self.upload, self.foreign):
            received = gr.Textbox(visible=False)
            receive = partial(self._receive, takes_data=zone is self.upload)
            zone.upload(receive, zone, received, concurrency_limit=4, **QUIET).then(
                inputs=received,
                outputs=[zone, received],
                js=f"(answer) => trainwright.form.received('{zone.elem_id}', answer)",
                **_IN_THE_BROWSER,
            )
        for button in (self.again, self.rehearse, self.start, self.rates):
            button.click(js=f"() => {{ trainwright.form.{button.elem_id}(); }}", **_IN_THE_BROWSER)
        self.bridge.submit(self._run_rehearsal, None, self.rehearsal, concurrency_limit=4, **QUIET).then(
            js="() => trainwright.form.rehearsed()", **_IN_THE_BROWSER
        )

    def _receive(self, uploads: list[str], takes_data: bool) -> str:
        return dropped.sort_out(uploads, self.workspace, takes_data).model_dump_json()

    async def _run_rehearsal(self, asked: gr.EventData) -> AsyncIterator[str]:
        """It has a thread of its own, and takes none of those that answer requests."""
        began, pool = time.monotonic(), ThreadPoolExecutor(1)
        rehearsing = asyncio.wrap_future(pool.submit(rehearsed, asked.values, self.workspace))
        pool.shutdown(wait=False)
        while not rehearsing.done():
            yield render("rehearsal", ticket=asked.ticket, seconds=time.monotonic() - began)
            await asyncio.wait([rehearsing], timeout=1)
        try:
            report, combination = rehearsing.result()
        except (InputError, OSError) as error:
            report, combination = CheckReport(errors=problems_of(error)), None
        yield render("rehearsal", ticket=asked.ticket, seconds=None, report=report, combination=combination)
