"""The New run page: pick a model, drop a file, see what will be learned, press Start."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gradio as gr
from gradio.components import Component

from trainwright.backend.config.documents import Document, flattened, to_yaml
from trainwright.backend.config.keys import KEYS
from trainwright.backend.config.presets import load_presets
from trainwright.backend.data.rows import SUFFIXES
from trainwright.backend.errors import InputError, disk_problem
from trainwright.backend.manager.workspace import Workspace
from trainwright.backend.preflight.check import CheckReport, Plan
from trainwright.webui import form
from trainwright.webui.rendering import render
from trainwright.webui.uploads import keep_upload

# The folded groups, and the keys that each takes from those not already in view.
_GROUPS = {
    "Training": ("train.", "lora.", "seed"),
    "Data and model": ("data.", "model."),
    "Evaluation and checkpoints": ("eval.", "checkpoint."),
    "Compute": ("compute.",),
}
_QUIET: dict[str, Any] = {"show_progress": "hidden", "api_visibility": "private"}
_PREVIEW_CHARACTERS = 4000


def build(workspace: Workspace, blocks: gr.Blocks) -> None:
    NewRunPage(workspace).wire(blocks)


def _panel(value: str = "", js_on_load: str | None = None, elem_id: str | None = None) -> gr.HTML:
    return gr.HTML(value, apply_default_css=False, js_on_load=js_on_load, elem_id=elem_id)


class NewRunPage:
    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.presets = {preset.title: preset.values for preset in load_presets()}
        self.controls: dict[str, Component] = {}
        with gr.Row(elem_id="new-run"):
            with gr.Column(scale=6, min_width=320, elem_classes="tw-card"):
                self._lay_out_essentials()
                self._lay_out_groups()
                with gr.Accordion("As YAML and as a command", open=False):
                    self.source = _panel()
            with gr.Column(scale=5, min_width=320, elem_id="answer"):
                with gr.Column(elem_classes="tw-card"):
                    waiting = render("verdict.html", report=None, plan=None)
                    self.verdict = _panel(
                        value=waiting, js_on_load="trainwright.form(element, () => trigger('submit'))"
                    )
                    self.start = gr.Button("Start", variant="primary", elem_id="start")
                with gr.Column(elem_classes="tw-card"):
                    self.preview = _panel(value=render("preview.html", row=None))
                    self.row = gr.Number(1, label="Row", minimum=1, precision=0, elem_id="preview-row")
        self.started = gr.Textbox(visible=False)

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
        self._add("data.train", info="A file, folder or glob on this machine.")
        self.upload = gr.File(label=f"Upload {', '.join(SUFFIXES)}", show_label=False, height=52, elem_id="upload")
        with gr.Row():
            self._add(form.METHOD, min_width=230)
            self._add("name", info=None, min_width=200)
        with gr.Row():
            self._add("train.epochs", "train.batch_size", "train.learning_rate", min_width=150)

    def _lay_out_groups(self) -> None:
        for title, prefixes in _GROUPS.items():
            names = [name for name in KEYS if name.startswith(prefixes) and name not in self.controls]
            with gr.Accordion(title, open=False), gr.Row(elem_classes="tw-fields"):
                self._add(*names)

    def wire(self, blocks: gr.Blocks) -> None:
        controls = list(self.controls.values())
        answers = [self.verdict, self.preview, self.source]
        changes = [control.change for control in (*controls, self.row)]  # type: ignore[attr-defined]
        # The browser waits for a pause in the changes, then asks for one check at a time, so answers come in order.
        gr.on(changes, None, js="() => trainwright.changed()")
        self.verdict.submit(
            self.check, [self.row, *controls], answers, trigger_mode="always_last", concurrency_limit=4, **_QUIET
        ).then(None, js="() => trainwright.checked()")
        blocks.load(self.open, None, [self.preset, *controls], **_QUIET)
        self.preset.input(self.apply_preset, [self.preset, *controls], controls, **_QUIET)
        self.upload.upload(self.take_upload, self.upload, [self.controls["data.train"], self.upload], **_QUIET)
        switches = [self.controls[name] for name in form.SWITCHES]
        gr.on([each.change for each in switches], self.hide_what_does_not_apply, switches, controls, **_QUIET)  # type: ignore[attr-defined]
        (
            self.start.click(lambda: gr.Button("Starting…", interactive=False), None, self.start, **_QUIET)
            .then(self.submit, controls, [self.started, self.verdict], concurrency_limit=4, **_QUIET)
            .then(lambda: gr.Button("Start", interactive=True), None, self.start, **_QUIET)
            .then(None, self.started, js="id => { if (id) location.href = 'run?id=' + encodeURIComponent(id) }")
        )

    def _named(self, values: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self.controls, values, strict=True))

    def _filled(self, config: Document) -> list[Any]:
        values = form.to_values(config)
        return [values[name] for name in self.controls]

    def open(self, request: gr.Request) -> list[Any]:
        """The run to clone, or else the first preset."""
        try:
            spec = self.workspace._folder(dict(request.query_params).get("clone", "")).spec()
        except InputError:
            title, config = next(iter(self.presets.items()))
            return [title, *self._filled(config)]
        name = f"{spec.config.name:.190} (clone)" if spec.config.name else None
        return [None, *self._filled(flattened(spec.config.model_dump()) | {"name": name})]

    def apply_preset(self, title: str, *values: Any) -> list[Any]:
        """What a preset does not name goes back to its default, but for the model, data and name."""
        current = flattened(form.to_config(self._named(values)))
        kept = {name: current[name] for name in ("name", "model.name", "data.train", "data.eval") if name in current}
        return self._filled(kept | self.presets[title])

    def take_upload(self, upload: str) -> tuple[Any, None]:
        try:
            return str(keep_upload(Path(upload), self.workspace.runs_dir)), None
        except OSError as error:
            # A toast renders markup, so it gets the system's words and never the file's name.
            gr.Warning(f"The upload could not be kept in the workspace: {error.strerror}.")
            return gr.skip(), None

    def hide_what_does_not_apply(self, *switches: str) -> list[Any]:
        values = dict(zip(form.SWITCHES, switches, strict=True))
        return [gr.update(visible=form.applies(name, values)) for name in self.controls]

    def check(self, row: int | None, *values: Any) -> tuple[str, str, str]:
        config = form.to_config(self._named(values))
        report, plan = self.workspace._preflight(config, glance=True)
        command = shlex.join(["trainwright", "train", "run.yaml", "--runs-dir", str(self.workspace.runs_dir)])
        source = render("source.html", yaml=to_yaml(config), command=command)
        return _verdict(report, plan), _preview(plan, row or 1), source

    def submit(self, *values: Any) -> tuple[str, str]:
        report, plan = self.workspace._preflight(form.to_config(self._named(values)))
        try:
            return self.workspace._submit(plan, foreground=False).id if plan else "", _verdict(report, plan)
        except OSError as error:
            return "", _verdict(CheckReport(errors=[disk_problem(error)]), None)


def _verdict(report: CheckReport, plan: Plan | None) -> str:
    return render("verdict.html", report=report, plan=plan)


def _preview(plan: Plan | None, number: int) -> str:
    if plan is None:
        return render("preview.html", row=None)
    rows = plan.data.train
    index = (number - 1) % len(rows)
    pieces = [
        (text[:_PREVIEW_CHARACTERS] + "…" * (len(text) > _PREVIEW_CHARACTERS), learned)
        for text, learned in plan.encoder.pieces(rows[index])
    ]
    return render(
        "preview.html",
        row=rows[index],
        place=rows.place(index),
        learned=int(rows.targets[index]),
        verb="may be masked" if plan.config.task == "mlm" else "learned",
        pieces=pieces,
    )
