"""Into and out of the New run form: the links that fill it in, and the job that Start makes of it."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fastapi import APIRouter
from fastapi.responses import HTMLResponse
from pydantic import BaseModel

from trainwright.backend.config.documents import Document
from trainwright.backend.errors import InputError, Problem, disk_problem, refusal
from trainwright.backend.manager.results import JobInfo
from trainwright.backend.manager.workspace import Workspace
from trainwright.webui import form, webhooks
from trainwright.webui.rendering import render


class Start(BaseModel):
    values: dict[str, Any]
    """Of the form's controls, by name."""
    replaces: str | None = None
    """The job of this form's last Start, whose failure it has shown."""


def runnable(values: Mapping[str, Any], workspace: Workspace) -> Document:
    return form.to_config({**values, webhooks.KEY: webhooks.restored(values[webhooks.KEY] or "", workspace)})


def linked_config(query: Mapping[str, str], workspace: Workspace) -> Document | None:
    """By dotted key: a start that failed; or the run to clone, perhaps with one of its checkpoints as the model."""
    if "job" in query:
        return webhooks.job_config(query["job"], workspace)
    if "clone" not in query:
        return None
    details, model = workspace.details(query["clone"]), Path(os.path.normpath(query.get("model", "")))
    run = details.info
    # Only a folder of our own, since a link must not choose whose code a cloned `trust_remote_code` runs.
    onward = model.is_relative_to(workspace.runs_dir)
    if details.spec_is_lost and not onward:
        raise refusal(run.id, "has lost its config, so it cannot be cloned. Start a new run from a checkpoint of it.")
    config: Document = {"task": run.task}
    if not details.spec_is_lost:
        config = webhooks.cloned_config(details.spec.config, run.id)
    if onward:
        config |= {"model.name": str(model), "model.revision": None, "model.from_scratch": False}
    elif run.parent and not Path(run.model).exists():  # It has moved with the workspace.
        config["model.name"] = workspace.base_folder(run.id) or config["model.name"]
    for key in filter(config.get, ("data.train", "data.eval")):
        config[key] = [_with_own_upload(source, workspace) for source in config[key]]
    is_named = config.get("name")  # Or the new run is named after its model and data.
    return config | {"name": f"{run.name:.180} ({'continued' if onward else 'clone'})" if is_named else None}


def _with_own_upload(source: str | Document, workspace: Workspace) -> str | Document:
    if isinstance(source, str):
        return workspace.own_upload(source)
    return source | {"path": workspace.own_upload(source["path"])}


def add_routes(router: APIRouter, workspace: Workspace) -> None:
    @router.post("/live/form/start")
    def start(asked: Start) -> HTMLResponse:
        try:
            job = workspace.train_later(runnable(form.to_values({}) | form.FIRST_SWITCHES | asked.values, workspace))
        except (InputError, OSError) as error:
            return _shown(None, error.problems if isinstance(error, InputError) else [disk_problem(error)])
        # The form looks a borrowed webhook up in its job again at the next Start.
        if asked.replaces and asked.replaces not in str(asked.values.get(webhooks.KEY)):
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
    return HTMLResponse(render("starting.html", job=job, errors=errors).strip(), headers={"Cache-Control": "no-store"})
