"""The Machine page: every GPU and the host, now and over time, with their processes and what slows the runs."""

import time

from starlette.datastructures import QueryParams

from trainwright.backend.manager.results import RunNames
from trainwright.backend.manager.workspace import Workspace
from trainwright.webui import queries
from trainwright.webui.charts import CLOCK, ChartView
from trainwright.webui.charts.readings import colour_of, grain_of, groups_of
from trainwright.webui.rendering import render

_SPANS = {"10m": ("10 min", 600), "1h": ("1 h", 3600), "1d": ("24 h", 86_400), "1w": ("7 days", 7 * 86_400)}
_NARROWEST_SECONDS = 60


def view(workspace: Workspace, query: QueryParams) -> str:
    status, charts = workspace.machine(queries.INDEXING_SECONDS), ChartView.of(query)
    span, now = queries.choice(query, "span", _SPANS), time.time()
    start, end = charts.window(CLOCK) or (now - _SPANS[span][1], None)
    history = workspace.machine_history(start=start, end=end)
    last = history.last if history.last and now - history.last < _NARROWEST_SECONDS else now
    # A young history fills the chart, and is not squeezed to one side.
    whole = min(max(last - _SPANS[span][1], history.first or 0), last - _NARROWEST_SECONDS), last
    labels = [gpu.label for gpu in status.gpus]
    jobs = {process.job_id for process in status.processes if process.job_id}
    return render(
        "machine.html",
        **vars(status),
        waiting=workspace.waiting(),
        runs_dir=workspace.runs_dir,
        run_names=RunNames(workspace.runs_dir),
        jobs={job.id: job for job in workspace.jobs() if job.id in jobs} if jobs else {},
        ours={gpu.label: gpu for gpu in status.gpus if gpu.use in ("run", "work")},
        colours={label: colour_of(label, labels) for label in labels},
        view=charts,
        span=span,
        spans={name: title for name, (title, _) in _SPANS.items()},
        groups=groups_of(history, charts, whole, status),
        grain=grain_of(history),
    )
