"""The Run page: whether all is well, at a glance."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from starlette.datastructures import QueryParams

from trainwright.backend.checkpoints.catalogue import list_checkpoints
from trainwright.backend.checkpoints.manifest import MODEL_FOLDER
from trainwright.backend.config.documents import nested, to_yaml
from trainwright.backend.manager.run_info import read_history, read_timeline
from trainwright.backend.manager.workspace import Workspace
from trainwright.backend.store.history import History
from trainwright.backend.store.records import RunSpec
from trainwright.backend.store.run_folder import RunFolder
from trainwright.backend.telemetry.readings import TelemetrySample, spread_samples
from trainwright.webui import curves, queries
from trainwright.webui.lookup import recheck_touched
from trainwright.webui.rendering import render
from trainwright.webui.webhooks import shown_config

_LOG_BYTES = 1 << 15


@dataclass(frozen=True)
class Reading:
    """What every tab starts from."""

    folder: RunFolder
    spec: RunSpec
    history: History
    nodes: list[list[TelemetrySample]]
    query: QueryParams


def view(workspace: Workspace, query: QueryParams) -> str:
    folder = workspace._folder(query.get("id", ""))
    run, spec, history = workspace._report(folder), folder.spec(), read_history(folder)
    nodes = [spread_samples(folder.telemetry_file(node)) for node in range(spec.compute.nodes)]
    present = {"labels": bool(spec.data.labels), "samples": any(each.samples for each in history.evaluations)}
    tabs = {name: title for name, (title, _) in _TABS.items() if present.get(name, True)}
    tab = queries.choice(query, "tab", tabs)
    saved = folder.checkpoint_steps()
    return render(
        "run.html",
        run=run,
        spec=spec,
        history=history,
        metrics=[metric.name for metric in spec.config.task_spec.metrics],
        trend=_trend(history),
        stopping=run.status == "running" and folder.stop_file.exists(),
        stalled=run.stall is not None and run.stall.time > history.column("time")[-1:].max(initial=0),
        latest=[_last_seen(samples, 1 if run.status == "running" else spec.compute.processes) for samples in nodes],
        newest=next((step for step in saved if str(folder.checkpoint(step) / MODEL_FOLDER) == run.model_dir), None),
        best=next((info.step for info in list_checkpoints(folder, spec) if info.best), None) if run.ended_at else None,
        loss_chart=curves.loss_chart(history, run.total_steps, saved),
        tabs=tabs,
        tab=tab,
        **_TABS[tab][1](Reading(folder, spec, history, nodes, query)),
    )


def _last_seen(samples: list[TelemetrySample], ranks: int) -> TelemetrySample | None:
    """The newest with that many ranks, or with the most: the very last may have caught them leaving."""
    with_ranks = [sample for sample in reversed(samples) if sample.ranks]
    return max(with_ranks, key=lambda sample: min(ranks, len(sample.ranks)), default=None)


def _trend(history: History) -> tuple[int, float, float] | None:
    """A number of steps, with the mean loss of that many at the start and now: single steps are too noisy."""
    losses = history.column("loss")
    losses = losses[np.isfinite(losses)]
    count = min(20, len(losses) // 2)
    return (count, float(losses[:count].mean()), float(losses[-count:].mean())) if count > 1 else None


def _charts(run: Reading) -> dict[str, Any]:
    return {"charts": [*curves.run_charts(run.history, run.spec.recipe.steps), curves.memory_chart(run.nodes)]}


def _labels(run: Reading) -> dict[str, Any]:
    if not run.history.evaluations:
        return {"confusion": None}
    last = run.history.evaluations[-1]
    totals = [0] * len(run.spec.data.labels)
    for true, _, count in last.confusion:
        totals[true] += count
    mistakes = sorted((cell for cell in last.confusion if cell[0] != cell[1]), key=lambda cell: -cell[2])
    return {"confusion": {"step": last.step, "cells": last.confusion, "totals": totals, "mistakes": mistakes[:12]}}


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
    found = list_checkpoints(run.folder, run.spec)[::-1]
    return {"checkpoints": found, "touched": recheck_touched(found)}


def _timeline(run: Reading) -> dict[str, Any]:
    entries = read_timeline(run.folder)[::-1]
    start = min(queries.whole(run.query, "start"), max(0, len(entries) - 1))
    rows = queries.PAGE_ROWS
    return {"entries": entries[start : start + rows], "start": start, "found": len(entries), "rows": rows}


def _config(run: Reading) -> dict[str, Any]:
    values = {key: value for key, value in shown_config(run.spec.config).items() if value is not None}
    return {"config": to_yaml(nested(values))}


def _log(run: Reading) -> dict[str, Any]:
    """A window of whole lines, which follows the log's end unless the address says where it stops."""
    path = run.folder.log_file
    size = path.stat().st_size if path.exists() else 0
    end = min(size, max(_LOG_BYTES, queries.whole(run.query, "until", size)))
    start, text = max(0, end - _LOG_BYTES), b""
    if size:
        with path.open("rb") as file:
            file.seek(start)
            start += len(file.readline(_LOG_BYTES // 4)) if start else 0
            text = file.read(end - start) + (file.readline(_LOG_BYTES // 4) if end < size else b"")
    return {"log": text.decode(errors="replace"), "start": start, "end": end, "size": size, "window": _LOG_BYTES}


_TABS: dict[str, tuple[str, Callable[[Reading], dict[str, Any]]]] = {
    "charts": ("Charts", _charts),
    "labels": ("Labels", _labels),
    "samples": ("Samples", _samples),
    "observed": ("Asked / ran", lambda _run: {}),
    "checkpoints": ("Checkpoints", _checkpoints),
    "timeline": ("Timeline", _timeline),
    "config": ("Config", _config),
    "log": ("Log", _log),
}
