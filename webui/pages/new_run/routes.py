"""What the form's script asks of the console. Each request brings the whole form, so a new console can answer it."""

import contextlib
import shlex
from collections.abc import Sequence
from typing import Any

from fastapi import APIRouter
from fastapi.responses import HTMLResponse
from pydantic import BaseModel, ValidationError

from trainwright.backend.config.documents import Document, flattened, put, to_yaml
from trainwright.backend.config.keys import SECRET_KEYS
from trainwright.backend.errors import InputError, Problem, disk_problem
from trainwright.backend.manager.results import CheckReport, ConfigPreview, JobInfo, SweepPreview
from trainwright.backend.manager.workspace import Workspace
from trainwright.backend.units import counted
from trainwright.webui import form, source_table, webhooks
from trainwright.webui.form import Values
from trainwright.webui.pages.new_run import dropped, edits, links, varying
from trainwright.webui.pages.new_run.dropped import Dropped
from trainwright.webui.pages.new_run.edits import Edited, Form
from trainwright.webui.pages.new_run.varying import Varied
from trainwright.webui.pages.new_run.wording import render


class Open(BaseModel):
    kept: dict[str, Any] | None = None
    """A `Form`, perhaps from another release."""
    link: dict[str, str] = {}
    """The address's query, unless it has been followed before."""


class Opened(Edited):
    source: str


class Edit(BaseModel):
    form: Form
    fix: list[str] = []
    dropped: Dropped | None = None
    remove: str | None = None
    table: list[list[Any]] | None = None
    rates: bool = False


class Described(BaseModel):
    table: list[list[str]]
    imported: str


class Check(BaseModel):
    values: Values
    row: float | None = None


class Checked(BaseModel):
    panels: dict[str, str]
    """HTML, by the id of its place."""
    choices: dict[str, list[tuple[str, str]]]
    """For each column's control."""
    start: str
    """What its button says."""


class Start(BaseModel):
    values: Values
    replaces: str | None = None
    """The job of this form's last Start, whose failure it has shown."""


def runnable(values: Values, workspace: Workspace) -> Document:
    """The config that the values spell, with the secrets that they stand for."""
    config = form.to_config(form.taken_back(values))
    for key, value in flattened(config).items():
        if key in SECRET_KEYS:
            put(config, key, webhooks.restored(key, value, workspace))
    return config


def problems_of(error: InputError | OSError) -> list[Problem]:
    return error.problems if isinstance(error, InputError) else [disk_problem(error)]


def _opened(asked: Open, workspace: Workspace) -> Opened:
    opened = Opened(form=edits.sample(), source="sample")
    with contextlib.suppress(ValidationError):
        kept = Form.model_validate(asked.kept)
        kept.values |= {key: "" for key in SECRET_KEYS if not webhooks.is_stand_in(kept.values[key])}
        opened = Opened(form=kept if kept.settled else kept.holding({}), source="kept")
    try:
        if values := links.linked_values(asked.link, workspace):
            lines = edits.misfits(values)
            notice = edits.refused("The link's values were not all taken.", lines) if lines else None
            return Opened(form=Form(values={}).holding(values), source="link", notice=notice)
    except InputError as error:
        opened.notice = edits.refused("The link could not fill in the form.", [str(error)])
    return opened


def edited(asked: Edit, workspace: Workspace) -> Edited:
    if asked.fix:
        return edits.with_fix(asked.form, asked.fix)
    if asked.rates:
        return edits.with_rates(asked.form, workspace.rates_around_auto)
    if asked.dropped:
        return dropped.with_dropped(asked.form, asked.dropped, workspace)
    if asked.remove:
        return dropped.without_file(asked.form, asked.remove, workspace)
    if asked.table is not None:
        return Edited(form=asked.form.holding({"data.train": source_table.from_table(asked.table)}))
    return edits.settled(asked.form)


def _glanced_at(varied: Varied, workspace: Workspace) -> tuple[Document, SweepPreview | None]:
    config = runnable(varied.values, workspace)
    return config, workspace.preview_sweep(config, varied.vary, **varied.options) if varied.vary else None


def rehearsed(values: Values, workspace: Workspace) -> tuple[CheckReport, str | None]:
    """Of a sweep, the run that needs the most memory, and its name."""
    config, sweep = _glanced_at(varying.read(form.taken_back(values)), workspace)
    if sweep is None:
        return workspace.check(config, rehearse=True), None
    if not sweep.check.ok:
        raise InputError(*sweep.check.errors)
    return workspace.check(config, sweep.overrides, rehearse=True), sweep.largest


def _checked(asked: Check, workspace: Workspace) -> Checked:
    values, sweep = form.taken_back(asked.values), None
    varied = Varied(values, [], {})
    try:
        varied = varying.read(values)
        config, sweep = _glanced_at(varied, workspace)
        seen = ConfigPreview(CheckReport(), None)
        if not sweep or sweep.largest:
            seen = workspace.preview(config, max(1, int(asked.row or 1)), sweep.overrides if sweep else ())
        if sweep:
            seen.report.errors, seen.report.warnings = (
                [varied.mendable(problem, sweep.culprits.get(problem)) for problem in problems]
                for problems in (sweep.check.errors, sweep.check.warnings)
            )
        seen.report.warnings += varied.idle
        fields = workspace.columns(values["data.train"].strip(), values["data.encoding"].strip() or None)
    except (InputError, OSError) as error:
        seen, fields = ConfigPreview(CheckReport(errors=problems_of(error)), None), []
    words = ["sweep", "run.yaml", *varied.arguments] if varied.vary else ["train", "run.yaml"]
    command = shlex.join(["trainwright", *words, "--runs-dir", str(workspace.runs_dir)])
    runs = len(sweep.check.combinations) if sweep else 0
    task = seen.plan and seen.plan.config.task_spec
    panels = {
        "verdict": render(
            "verdict",
            report=seen.report,
            plan=None if seen.report.errors else seen.plan,
            seen=seen.data,
            sweep=sweep,
            varies=list(varying.in_words(varied.vary)),
            options=varied.options,
        ),
        "preview": render("preview", data=seen.data, task=task, fault=seen.data_fault),
        "source": render("source", yaml=to_yaml(form.to_config(varied.values)), command=command, sweep=sweep),
    }
    columns = [name for name in values if name.startswith(form.COLUMNS)]
    choices = {name: form.field_choices(name, fields) for name in columns}
    return Checked(panels=panels, choices=choices, start=f"Start {counted(runs, 'run')}" if runs else "Start")


def add_routes(router: APIRouter, workspace: Workspace) -> None:
    @router.post("/live/form/open")
    def open_form(asked: Open) -> Opened:
        """What a link asks for; or else what the browser has kept; or else the sample."""
        return _opened(asked, workspace)

    @router.post("/live/form/edit")
    def edit(asked: Edit) -> Edited:
        return edited(asked, workspace)

    @router.post("/live/form/describe")
    def describe(current: Form) -> Described:
        """The parts that only show the form in another way, and need not wait for a check."""
        table = source_table.to_table(current.values["data.train"])
        return Described(table=table, imported=dropped.account(current, workspace))

    @router.post("/live/form/check")
    def check(asked: Check) -> Checked:
        return _checked(asked, workspace)

    @router.post("/live/form/start")
    def start(asked: Start) -> HTMLResponse:
        try:
            varied = varying.read(form.taken_back(asked.values))
            config = runnable(varied.values, workspace)
            if not varied.vary:
                job = workspace.train_later(config)
            elif problems := workspace.check_sweep(config, varied.vary, **varied.options, quick=True).errors:
                return _shown(None, problems)  # Here, beside their fields, rather than on the sweep's page.
            else:
                job = workspace.sweep_later(config, varied.vary, **varied.options)
        except (InputError, OSError) as error:
            return _shown(None, problems_of(error))
        # The form looks a borrowed secret up in its job again at the next Start.
        if asked.replaces and not any(asked.replaces in str(asked.values.get(key)) for key in SECRET_KEYS):
            with contextlib.suppress(InputError, OSError):  # It has been dismissed.
                if workspace.job(asked.replaces).status == "failed":
                    workspace.delete_job(asked.replaces)
        return _shown(job, job.errors)

    @router.get("/live/form/start")
    def follow(job: str) -> HTMLResponse:
        try:
            found = workspace.job(job)
        except InputError:  # It has been dismissed.
            return _shown(None, [])
        return _shown(found, found.errors)


def _shown(job: JobInfo | None, errors: Sequence[Problem]) -> HTMLResponse:
    return HTMLResponse(render("starting", job=job, errors=errors), headers={"Cache-Control": "no-store"})
