"""The New run page: pick a model, drop a file, see which tokens are trained, press Start."""

import asyncio
import json
import shlex
import time
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import gradio as gr
from gradio.components import Component

from trainwright.backend.config.documents import Document, flattened, parse_value, to_yaml
from trainwright.backend.config.keys import KEYS
from trainwright.backend.config.presets import load_presets
from trainwright.backend.data.formats import SUFFIXES
from trainwright.backend.errors import InputError, Problem, disk_problem
from trainwright.backend.manager.results import CheckReport, DataReport, Plan
from trainwright.backend.manager.workspace import Workspace
from trainwright.webui import form, source_table, webhooks
from trainwright.webui.pages import starting
from trainwright.webui.rendering import render
from trainwright.webui.server.uploads import keep_upload

# The folded groups, and the keys that each takes from those not already in view.
_GROUPS = {
    "Column mapping": (form.COLUMNS,),
    "Training": ("train.", "lora.", "preference.", "seed"),
    "Data and model": ("data.", "model."),
    "Evaluation and checkpoints": ("eval.", "checkpoint."),
    "Compute": ("compute.",),
    "Recovery and reporting": ("recovery.", "report."),
}
_QUIET: dict[str, Any] = {"show_progress": "hidden", "api_visibility": "private"}
_EDITED = "(...values) => trainwright.edited(values)"
_PRESET = "preset"


def _panel(value: str = "", js_on_load: str | None = None, elem_id: str | None = None) -> gr.HTML:
    return gr.HTML(value, apply_default_css=False, js_on_load=js_on_load, elem_id=elem_id)


class NewRunPage:
    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.presets = {preset.title: preset.values for preset in load_presets()}
        self.controls: dict[str, Component] = {}
        with gr.Row(elem_id="new-run"):
            with gr.Column(scale=6, min_width=320, elem_classes="tw-card"):
                self.draft = _panel(
                    render("draft.html"), js_on_load="trainwright.draftButtons(element, () => trigger('clear'))"
                )
                self._lay_out_essentials()
                self._lay_out_groups()
                with gr.Accordion("Import another tool's config", open=False):
                    self.foreign = gr.File(
                        label="LLaMA-Factory, Axolotl, TRL, accelerate or DeepSpeed",
                        file_count="multiple",
                        show_label=False,
                        height=52,
                        elem_id="foreign",
                    )
                    self.imported = _panel(render("imported.html", imported=None, problems=[]))
                with gr.Accordion("YAML and command", open=False):
                    self.source = _panel()
            with gr.Column(scale=5, min_width=320, elem_id="answer"):
                with gr.Column(elem_classes="tw-card"):
                    self.verdict = _panel(_verdict(None, None), js_on_load="trainwright.form(element, trigger)")
                    _panel("<div class='tw' id='starting'></div>", elem_id="starting-panel")
                    self.rehearsal = _panel(elem_id="rehearsal-panel")
                    with gr.Row(elem_id="launch"):
                        self.rehearse = gr.Button("Dry run", scale=1, min_width=110, elem_id="rehearse")
                        self.start = gr.Button("Start", variant="primary", scale=2, min_width=110, elem_id="start")
                with gr.Column(elem_classes="tw-card"):
                    self.preview = _panel(value=render("preview.html", data=None, fault=None))
                    self.row = gr.Number(1, label="Row", minimum=1, precision=0, elem_id="preview-row")
        self.opening = gr.Textbox(visible=False)
        self.columns = {name: control for name, control in self.controls.items() if name.startswith(form.COLUMNS)}

    def _add(self, *names: str, **options: Any) -> None:
        for name in names:
            self.controls[name] = form.control(name, visible=form.applies(name, form.FIRST_SWITCHES), **options)

    def _lay_out_essentials(self) -> None:
        with gr.Row():
            self.preset = gr.Dropdown(
                list(self.presets), label="Preset", filterable=False, elem_id="preset", min_width=240
            )
            self._add("task", info=None)
        self._add("model.name")
        _panel(render("models.html", names=form.suggested_models()), elem_id="suggestions")
        sources = "A file, folder or glob on this machine, or a dataset on the Hub. Upload rows and images as one zip."
        self._add("data.train", info=sources)
        kinds = f"{', '.join(SUFFIXES)}, or a zip or tar archive of rows and images"
        self.upload = gr.File(label=f"Upload {kinds}", show_label=False, height=52, elem_id="upload")
        with gr.Row():
            self._add(form.METHOD, min_width=230)
            self._add("name", info=None, min_width=200)
        with gr.Row():
            self._add("train.epochs", "train.batch_size", min_width=150)
            self._add(
                "train.learning_rate", info="The peak value. `auto` depends on the task and method.", min_width=150
            )

    def _lay_out_groups(self) -> None:
        with gr.Accordion("Data mixture", open=False):
            _panel(render("mixture_help.html"))
            self.sources = gr.Dataframe(
                source_table.to_table(""),
                headers=source_table.HEADERS,
                datatype="str",
                type="array",
                column_widths=["39%", "17%", "16%", "28%"],
                interactive=True,
                wrap=True,
                buttons=[],
                show_label=False,
                elem_id="sources",
            )
        for title, prefixes in _GROUPS.items():
            names = [name for name in KEYS if name.startswith(prefixes) and name not in self.controls]
            with gr.Accordion(title, open=False), gr.Row(elem_classes="tw-fields"):
                self._add(*names)

    def wire(self, blocks: gr.Blocks) -> None:
        controls = list(self.controls.values())
        everything = [self.preset, *controls]
        answers = [self.verdict, self.preview, self.source]
        changes = [control.change for control in everything]  # type: ignore[attr-defined]
        # The browser waits for a pause in the changes, then asks for one check at a time, so answers come in order.
        gr.on(changes, None, everything, js=_EDITED)
        self.row.change(None, js="() => trainwright.changed(false)")
        self.verdict.submit(
            self.check, [self.row, *controls], answers, trigger_mode="always_last", concurrency_limit=4, **_QUIET
        ).then(None, js="() => trainwright.checked()")
        # The browser puts the values in, since only it knows what has been typed while the console was answering.
        draft = f"() => trainwright.draft({json.dumps(str(self.workspace.runs_dir))})"
        gr.on([blocks.load, self.draft.clear], self.open, self.opening, self.opening, js=draft, **_QUIET).success(
            None, [self.opening, *everything], everything, js="(...values) => trainwright.opened(...values)"
        )
        data = self.controls["data.train"]
        self.upload.upload(self.take_upload, [self.upload, data], [data, self.upload], **_QUIET)
        for filling in (
            self.preset.input(self.apply_preset, everything, controls, **_QUIET),
            self.verdict.apply(self.apply_fix, controls, controls, **_QUIET),
            self.foreign.upload(
                self.take_foreign, [self.foreign, *controls], [self.foreign, self.imported, *controls], **_QUIET
            ),
        ):
            filling.then(None, everything, js=_EDITED)  # A field of a group that was never unfolded tells of no change.
        self.foreign.upload(None, None, self.preset, js="() => null")
        data.change(self.show_sources, [data, self.sources], self.sources, trigger_mode="always_last", **_QUIET)  # type: ignore[attr-defined]
        self.sources.input(source_table.from_table, self.sources, data, trigger_mode="always_last", **_QUIET)
        self.verdict.submit(
            self.offer_fields,
            [data, self.controls["data.encoding"]],
            list(self.columns.values()),
            trigger_mode="always_last",
            **_QUIET,
        )
        switches = [self.controls[name] for name in form.SWITCHES]
        gr.on([each.change for each in switches], self.hide_what_does_not_apply, switches, controls, **_QUIET)  # type: ignore[attr-defined]
        self.rehearse.click(None, js="() => trainwright.rehearsing()")
        self.rehearse.click(self.run_rehearsal, controls, [self.rehearsal, self.rehearse], **_QUIET)
        self.start.click(None, everything, js="(...values) => trainwright.start(values)")

    def _named(self, values: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self.controls, values, strict=True))

    def _runnable(self, values: Sequence[Any]) -> Document:
        return starting.runnable(self._named(values), self.workspace)

    def _config(self, values: Sequence[Any]) -> Document:
        """By dotted key."""
        named = self._named(values)
        return ({"lora.rank": KEYS["lora.rank"].default} if named[form.METHOD] == "lora" else {}) | flattened(
            form.to_config(named)
        )

    def _filled(self, config: Document, sent: Sequence[Any]) -> list[Any]:
        """A control that would get what it sent is left alone, since somebody may be typing in it."""
        values = form.to_values(config)
        return [gr.skip() if values[name] == old else values[name] for name, old in self._named(sent).items()]

    def open(self, draft: str, request: gr.Request) -> str:
        """For `draft.js`: what a link asks for; or else what the browser has kept; or else the first preset."""
        asked, fault = json.loads(draft), None
        title, config = next(iter(self.presets.items()))
        source, values = "preset", form.to_values(config)
        values[_PRESET] = title
        if kept := asked.get("kept"):
            source, values = "kept", form.taken_back(kept, self.controls)
            values[_PRESET] = next((title for title in self.presets if title == kept.get(_PRESET)), None)
            if not webhooks.is_stand_in(values[webhooks.KEY]):
                values[webhooks.KEY] = ""
        try:
            if linked := asked["followLink"] and starting.linked_config(dict(request.query_params), self.workspace):
                source, values = "link", form.to_values(linked) | {_PRESET: None}
        except InputError as error:
            fault = f"The link could not fill in the form. {error}"
        controls = {_PRESET: self.preset} | self.controls
        return json.dumps(
            {
                "source": source,
                "fault": fault,
                "secret": webhooks.KEY,
                "names": list(controls),
                "blank": [control.value for control in controls.values()],
                "values": [values[name] for name in controls],
            }
        )

    def apply_preset(self, title: str, *values: Any) -> list[Any]:
        """What a preset does not name goes back to its default, but for the model, data and name."""
        current = self._config(values)
        kept = {name: current[name] for name in ("name", "model.name", "data.train", "data.eval") if name in current}
        return self._filled(kept | self.presets[title], values)

    def take_upload(self, upload: str, sources: str) -> tuple[Any, None]:
        try:
            return source_table.with_upload(sources, str(keep_upload(Path(upload), self.workspace.runs_dir))), None
        except OSError as error:
            # A toast renders markup, so it gets the system's words and never the file's name.
            gr.Warning(f"The upload could not be saved in the workspace: {error.strerror}.")
            return gr.skip(), None

    def hide_what_does_not_apply(self, *switches: str) -> list[Any]:
        values = dict(zip(form.SWITCHES, switches, strict=True))
        return [gr.update(visible=form.applies(name, values)) for name in self.controls]

    def take_foreign(self, uploads: list[str], *values: Any) -> list[Any]:
        """A config that names no model or data, as an accelerate file does, changes only what it sets."""
        try:
            imported = self.workspace.import_config(*uploads)
            if "task" not in imported.config and imported.config.keys() & {"model", "data"}:
                raise InputError(*imported.notes)  # The form's own task must not stand in for a method that we lack.
        except InputError as error:
            problems = [Problem(Path(each.key).name, each.message) for each in error.problems]
            return [None, render("imported.html", imported=None, problems=problems), *[gr.skip()] * len(values)]
        rank = {"lora.rank": KEYS["lora.rank"].default} if imported.config.get("lora") == {} else {}
        config = flattened(imported.config) | rank
        current = {} if "task" in config else self._config(values)
        return [None, render("imported.html", imported=imported, problems=[]), *self._filled(current | config, values)]

    def apply_fix(self, click: gr.EventData, *values: Any) -> list[Any]:
        changes = (str(override).partition("=") for override in click.overrides)
        return self._filled(self._config(values) | {key: parse_value(key, text) for key, _, text in changes}, values)

    def show_sources(self, text: str, table: source_table.Table) -> Any:
        """A table that already says the same is left alone, since somebody may be typing in it."""
        is_current = source_table.from_table(table) == text and table and not any(table[-1])
        return gr.skip() if is_current else source_table.to_table(text)

    def offer_fields(self, pattern: str, encoding: str | None) -> list[Any]:
        fields = self.workspace.columns(pattern.strip(), (encoding or "").strip() or None)
        return [gr.update(choices=form.field_choices(name, fields)) for name in self.columns]

    def check(self, row: int | None, *values: Any) -> tuple[str, str, str]:
        config = form.to_config(self._named(values))
        seen = self.workspace.preview(self._runnable(values), max(1, row or 1))
        command = shlex.join(["trainwright", "train", "run.yaml", "--runs-dir", str(self.workspace.runs_dir)])
        source = render("source.html", yaml=to_yaml(config), command=command)
        task = seen.plan and seen.plan.config.task_spec
        preview = render("preview.html", data=seen.data, task=task, fault=seen.data_fault)
        return _verdict(seen.report, seen.plan, seen.data), preview, source

    async def run_rehearsal(self, *values: Any) -> AsyncIterator[tuple[str, gr.Button]]:
        """It has a thread of its own, and takes none of those that answer requests."""
        began, pool = time.monotonic(), ThreadPoolExecutor(1)
        rehearsing = asyncio.wrap_future(
            pool.submit(lambda: self.workspace.check(self._runnable(values), rehearse=True))
        )
        pool.shutdown(wait=False)
        while not rehearsing.done():
            yield render("rehearsal.html", seconds=time.monotonic() - began), gr.Button(interactive=False)
            await asyncio.wait([rehearsing], timeout=1)
        try:
            report = rehearsing.result()
        except (InputError, OSError) as error:
            report = _refused(error)
        yield render("rehearsal.html", seconds=None, report=report), gr.Button(interactive=True)


def _refused(error: InputError | OSError) -> CheckReport:
    return CheckReport(errors=error.problems if isinstance(error, InputError) else [disk_problem(error)])


def _verdict(report: CheckReport | None, plan: Plan | None, data: DataReport | None = None) -> str:
    return render("verdict.html", report=report, plan=plan, seen=data)
