"""The Run page: whether all is well, at a glance."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from starlette.datastructures import QueryParams

from trainwright.backend.config.documents import to_yaml
from trainwright.backend.config.schema import TASK_METRICS
from trainwright.backend.manager.reports import read_history
from trainwright.backend.manager.workspace import Workspace
from trainwright.backend.store.files import read_tail
from trainwright.backend.store.history import History
from trainwright.backend.telemetry.readings import Sample, spread_samples
from trainwright.webui.charts import Chart, Series, chart
from trainwright.webui.rendering import render

_TABS = {
    "charts": "Charts",
    "labels": "Labels",
    "observed": "Asked / ran",
    "checkpoints": "Checkpoints",
    "timeline": "Timeline",
    "config": "Config",
    "log": "Log",
}
_LOG_BYTES = 1 << 15
_GIB = 1 << 30


def view(workspace: Workspace, query: QueryParams) -> str:
    run = workspace.show(query.get("id", ""))
    folder = workspace._folder(run.id)
    spec, history = folder.spec(), read_history(folder)
    nodes = [spread_samples(folder.telemetry_file(node)) for node in range(spec.compute.nodes)]
    tabs = {name: title for name, title in _TABS.items() if name != "labels" or spec.data.labels}
    tab = query["tab"] if query.get("tab") in tabs else "charts"
    losses = [
        Series("training", ((step.step, step.loss) for step in history.steps)),
        Series("held-out", ((each.step, each.scores.get("loss")) for each in history.evaluations), dots=True),
    ]
    return render(
        "run.html",
        run=run,
        spec=spec,
        history=history,
        metrics=TASK_METRICS.get(spec.config.task, ()),
        trend=_trend(history),
        stopping=run.status == "running" and folder.stop_file.exists(),
        latest=[next((sample for sample in reversed(samples) if sample.ranks), None) for samples in nodes],
        confusion=_confusion(history, spec.data.labels) if tab == "labels" else None,
        checkpoints=workspace.checkpoints(run.id)[::-1],
        loss_chart=chart("Loss", losses, x_end=run.total_steps, marks=folder.checkpoint_steps()),
        tabs=tabs,
        tab=tab,
        charts=[*_step_charts(history, run.total_steps), _memory_chart(nodes)] if tab == "charts" else [],
        config=to_yaml(spec.config.model_dump(exclude_none=True)) if tab == "config" else "",
        log=read_tail(folder.log_file, _LOG_BYTES).decode(errors="replace") if tab == "log" else "",
    )


def _trend(history: History) -> tuple[int, float, float] | None:
    """A number of steps, with the mean loss of that many at the start and now: single steps are too noisy."""
    losses = [step.loss for step in history.steps if step.loss is not None]
    count = min(20, len(losses) // 2)
    return (count, fmean(losses[:count]), fmean(losses[-count:])) if count else None


def _step_charts(history: History, total_steps: int) -> list[Chart]:
    steps = history.steps
    curves: dict[str, Sequence[float | None]] = {
        "Learning rate": [step.learning_rate for step in steps],
        "Gradient norm": [step.grad_norm for step in steps],
        "Tokens a second": [step.tokens / step.step_seconds for step in steps],
    }
    numbers = [step.step for step in steps]
    return [
        chart(title, [Series(title, zip(numbers, values, strict=True))], x_end=total_steps, from_zero=True)
        for title, values in curves.items()
    ]


def _memory_chart(nodes: Sequence[Sequence[Sample]]) -> Chart:
    """Of the run's GPUs if it has any, or else of its ranks."""
    samples = [
        (f"node {node} " if len(nodes) > 1 else "", sample) for node, each in enumerate(nodes) for sample in each
    ]
    on_gpu = any(gpu.run_id for _, sample in samples for gpu in sample.gpus)
    began = min((sample.time for _, sample in samples), default=0)
    curves: dict[str, list[tuple[float, float | None]]] = {}
    for node, sample in samples:
        gpus = {f"{node}GPU {gpu.index}": gpu.memory_used_bytes for gpu in sample.gpus if gpu.run_id}
        ranks = {f"rank {rank.rank}": rank.memory_bytes for rank in sample.ranks}
        for name, amount in (gpus if on_gpu else ranks).items():
            curves.setdefault(name, []).append(((sample.time - began) / 60, amount and amount / _GIB))
    return chart("Memory (GiB)", [Series(*curve) for curve in curves.items()], x_unit="min", from_zero=True)


def _confusion(history: History, labels: Sequence[str]) -> dict[str, Any] | None:
    if not history.evaluations:
        return None
    last = history.evaluations[-1]
    totals = [0] * len(labels)
    for true, _, count in last.confusion:
        totals[true] += count
    mistakes = sorted((cell for cell in last.confusion if cell[0] != cell[1]), key=lambda cell: -cell[2])
    return {"step": last.step, "cells": last.confusion, "totals": totals, "mistakes": mistakes[:12]}
