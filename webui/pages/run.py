"""The Run page: whether all is well, at a glance."""

from collections.abc import Sequence

from starlette.datastructures import QueryParams

from trainwright.backend.config.documents import to_yaml
from trainwright.backend.manager.reports import read_history
from trainwright.backend.manager.workspace import Workspace
from trainwright.backend.store.events import History, Saved
from trainwright.backend.store.files import read_tail
from trainwright.backend.telemetry.readings import Sample, spread_samples
from trainwright.webui.charts import Chart, Series, chart
from trainwright.webui.rendering import render

_TABS = {
    "charts": "Charts",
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
    spec, history, samples = folder.spec(), read_history(folder), spread_samples(folder.telemetry_file)
    tab = query["tab"] if query.get("tab") in _TABS else "charts"
    losses = [
        Series("training", ((step.step, step.loss) for step in history.steps)),
        Series("held-out", ((each.step, each.scores.get("loss")) for each in history.evaluations), dots=True),
    ]
    saves = [event.step for event in history.timeline if isinstance(event, Saved)]
    return render(
        "run.html",
        run=run,
        spec=spec,
        history=history,
        stopping=run.status == "running" and folder.stop_file.exists(),
        now=next((sample for sample in reversed(samples) if sample.ranks), None),
        checkpoints=workspace.checkpoints(run.id)[::-1],
        loss_chart=chart("Loss", losses, x_end=run.total_steps, marks=saves),
        tabs=_TABS,
        tab=tab,
        charts=[*_step_charts(history, run.total_steps), _memory_chart(samples)] if tab == "charts" else [],
        config=to_yaml(spec.config.model_dump(exclude_none=True)) if tab == "config" else "",
        log=read_tail(folder.log_file, _LOG_BYTES).decode(errors="replace") if tab == "log" else "",
    )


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


def _memory_chart(samples: Sequence[Sample]) -> Chart:
    """Of the run's GPUs if it has any, or else of its ranks."""
    on_gpu = any(gpu.run_id for sample in samples for gpu in sample.gpus)
    curves: dict[str, list[tuple[float, float | None]]] = {}
    for sample in samples:
        used = {f"GPU {gpu.index}": gpu.memory_used_bytes for gpu in sample.gpus if gpu.run_id}
        for name, amount in (
            used if on_gpu else {f"rank {rank.rank}": rank.memory_bytes for rank in sample.ranks}
        ).items():
            curves.setdefault(name, []).append(((sample.time - samples[0].time) / 60, amount and amount / _GIB))
    return chart("Memory (GiB)", [Series(*curve) for curve in curves.items()], x_unit="min", from_zero=True)
