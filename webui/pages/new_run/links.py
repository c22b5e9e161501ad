"""The links that fill in the form."""

import os
from collections.abc import Mapping
from pathlib import Path

from trainwright.backend.config.documents import Document, parse_value
from trainwright.backend.errors import refusal
from trainwright.backend.manager.workspace import Workspace
from trainwright.webui import form, webhooks
from trainwright.webui.form import Values
from trainwright.webui.pages.new_run import varying


def linked_values(query: Mapping[str, str], workspace: Workspace) -> Values | None:
    """Those of a config, or of a sweep: as it was asked, or widened at the edge of one key."""
    if "sweep" in query:
        report, request = workspace.show_sweep(query["sweep"]), workspace.sweep_request(query["sweep"])
        whole = [entry.run.id for entry in report.ranking if "run.json" not in entry.run.damaged_files]
        if not whole:
            raise refusal(report.name, "has no run whose config can be read, so it cannot be cloned.")
        config = linked_config({"clone": whole[0]}, workspace) or {}
        config["name"] = request.config.get("name")
        for edge in report.edges:
            if edge.key == query.get("widen"):
                request.vary[edge.key] = varying.widened(edge.key, request.vary[edge.key], edge.values)
        return form.to_values(config) | varying.spelled(request)
    if (linked := linked_config(query, workspace)) is None:
        return None
    is_sweep = "job" in query and workspace.job(query["job"]).kind == "sweep"
    return form.to_values(linked) | (varying.spelled(workspace.sweep_request(query["job"])) if is_sweep else {})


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
    if "fix" in query:  # The run's own, so that a link cannot choose what is trained.
        config |= {key: parse_value(key, text) for key, _, text in (each.partition("=") for each in run.fix)}
    if onward:
        config |= {"model.name": str(model), "model.revision": None, "model.base": None, "model.from_scratch": False}
        if (model / "adapter_config.json").exists() and Path(run.model).is_absolute() and not details.spec_is_lost:
            config["model.base"] = workspace.base_folder(run.id)
    elif details.spec.recipe.adapter and details.spec.recipe.adapter.start:
        if Path(name := config["model.name"]).is_absolute() and not Path(name).exists():  # The run has a copy.
            found = workspace.config(run.id).config["model"]
            config |= {"model.name": found["name"], "model.base": found["base"]}
    elif run.parent and Path(run.model).is_absolute() and not Path(run.model).exists():  # The workspace has moved.
        config["model.name"] = workspace.base_folder(run.id) or config["model.name"]
    for key in filter(config.get, ("data.train", "data.eval")):
        config[key] = [_with_own_upload(source, workspace) for source in config[key]]
    is_named = config.get("name")  # Or the new run is named after its model and data.
    return config | {"name": f"{run.name:.180} ({'continued' if onward else 'clone'})" if is_named else None}


def _with_own_upload(source: str | Document, workspace: Workspace) -> str | Document:
    if isinstance(source, str):
        return workspace.own_upload(source)
    return source | {"path": workspace.own_upload(source["path"])}
