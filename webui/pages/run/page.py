"""The Run page: whether all is well, at a glance."""

import shutil
from collections.abc import Callable
from typing import Any

import numpy as np
from starlette.datastructures import QueryParams

from trainwright.backend.config.documents import nested, to_yaml
from trainwright.backend.manager.results import RunNames
from trainwright.backend.manager.workspace import Workspace
from trainwright.backend.store.history import Numbers
from trainwright.webui import queries
from trainwright.webui.charts.curves import leading_values
from trainwright.webui.pages import relabelling
from trainwright.webui.pages.layout import View, region
from trainwright.webui.pages.run import charts, extending, log, step_rows, telemetry
from trainwright.webui.pages.run.reading import Reading
from trainwright.webui.rendering import render
from trainwright.webui.webhooks import shown_config

_MOST_TALLIES = 200


def lay_out(workspace: Workspace) -> None:
    region("heading")
    relabelling.lay_out(workspace, several=False)
    extending.lay_out(workspace)
    region()


def view(workspace: Workspace, query: QueryParams) -> str:
    details = workspace.details(query.get("id", ""))
    run, spec, history, saved = details.info, details.spec, details.history, details.checkpoints
    reading = Reading(**vars(details), workspace=workspace, query=query)
    present = {"labels": bool(spec.data.labels), "samples": any(each.samples for each in history.evaluations)}
    present["config"] = not details.spec_is_lost
    tabs = {name: title for name, (title, _) in _TABS.items() if present.get(name, True)}
    tab = queries.choice(query, "tab", ["checkpoints", *tabs] if run.status == "damaged" else tabs)
    newest = next((info for info in saved if info.model_dir == run.model_dir), None)
    can_resume = run.status not in ("queued", "running", "finished", "cancelled") and not details.spec_is_lost
    return render(
        "run/page.html",
        run=run,
        spec=spec,
        history=history,
        metrics=[metric.name for metric in spec.metrics],
        trend=_trend(leading_values(history, run.has_rewards)),
        stopping=details.stopping,
        caveats=saved[-1].warnings if saved else [],
        stalled=run.stall is not None and run.stall.time > history.column("time")[-1:].max(initial=0),
        newest=newest and newest.step,
        whole_steps=[info.step for info in reversed(saved) if info.ok is not False],
        unresumable=can_resume and newest and not newest.resumable and newest.step < run.total_steps,
        resume_step=max((info.step for info in saved if info.resumable), default=0),
        spec_is_lost=details.spec_is_lost,
        lacks_room=can_resume and shutil.disk_usage(run.dir).free < spec.estimate.checkpoint_bytes,
        editing=query.get("edit"),
        run_names=RunNames(workspace.runs_dir),
        best=next((info.step for info in saved if info.best), None) if run.ended_at else None,
        **charts.overview(reading),
        **extending.overview(reading),
        **telemetry.overview(reading),
        **step_rows.overview(reading),
        tabs=tabs,
        tab=tab,
        **_TABS[tab][1](reading),
    )


def config_view(workspace: Workspace, query: QueryParams) -> str:
    return render("run/yaml.html", found=workspace.config(query.get("id", "")))


def removal_view(workspace: Workspace, query: QueryParams) -> str:
    run = workspace.show(query.get("id", ""))
    removal = workspace.removal(run.id)
    names = RunNames(workspace.runs_dir)
    needing = {each: name for each in removal.needed_by if (name := names.of(each))}
    return render("run/removal.html", run=run, removal=removal, needing=needing)


def _trend(values: Numbers) -> tuple[int, float, float] | None:
    """A number of steps, with the mean of that many at the start and now: single steps are too noisy."""
    values = values[np.isfinite(values)]
    count = min(20, len(values) // 2)
    return (count, float(values[:count].mean()), float(values[-count:].mean())) if count > 1 else None


def _labels(run: Reading) -> dict[str, Any]:
    if not run.history.evaluations:
        return {"confusion": None, "tallies": None}
    last = run.history.evaluations[-1]
    if not last.confusion:
        shown = sorted(last.tallies.items(), key=lambda entry: -entry[1].true)[:_MOST_TALLIES]
        tallies = {"step": last.step, "shown": shown, "others": len(last.tallies) - len(shown)}
        return {"confusion": None, "tallies": tallies}
    totals = [0] * len(run.spec.data.labels)
    for true, _, count in last.confusion:
        totals[true] += count
    mistakes = sorted((cell for cell in last.confusion if cell[0] != cell[1]), key=lambda cell: -cell[2])
    confusion = {"step": last.step, "cells": last.confusion, "totals": totals, "mistakes": mistakes[:12]}
    return {"confusion": confusion, "tallies": None}


def _samples(run: Reading) -> dict[str, Any]:
    """The newest unless another is chosen, beside the first."""
    answered = {each.step: each for each in run.history.evaluations if each.samples}
    chosen = answered.get(queries.whole(run.query, "at", -1))
    return {
        "steps": list(answered),
        "first": answered[min(answered)],
        "shown": chosen or answered[max(answered)],
        "follows": chosen is None,
    }


def _checkpoints(run: Reading) -> dict[str, Any]:
    return {"checkpoints": run.checkpoints[::-1], "touched": run.workspace.recheck_touched(run.checkpoints)}


def _timeline(run: Reading) -> dict[str, Any]:
    entries = run.workspace.timeline(run.info.id)[::-1]
    start = min(queries.whole(run.query, "start"), max(0, len(entries) - 1))
    rows = queries.PAGE_ROWS
    return {"entries": entries[start : start + rows], "start": start, "found": len(entries), "rows": rows}


def _config(run: Reading) -> dict[str, Any]:
    values = {key: value for key, value in shown_config(run.spec.config).items() if value is not None}
    return {"config": to_yaml(nested(values))}


_TABS: dict[str, tuple[str, Callable[[Reading], dict[str, Any]]]] = {
    "charts": ("Charts", charts.tab),
    "telemetry": ("Telemetry", telemetry.tab),
    "labels": ("Labels", _labels),
    "samples": ("Samples", _samples),
    "observed": ("Asked / ran", lambda _run: {}),
    "checkpoints": ("Checkpoints", _checkpoints),
    "timeline": ("Timeline", _timeline),
    "config": ("Config", _config),
    "log": ("Log", log.tab),
}
PARTS: dict[str, View] = {"config": config_view, "removal": removal_view} | log.PARTS | extending.PARTS
