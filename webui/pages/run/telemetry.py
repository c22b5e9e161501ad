"""The devices beside the loss chart, what slows the run, and the Telemetry tab."""

from typing import Any

from trainwright.webui import queries
from trainwright.webui.charts import CLOCK, ChartView
from trainwright.webui.charts.readings import grain_of, groups_of
from trainwright.webui.pages.run.reading import Reading


def overview(run: Reading) -> dict[str, Any]:
    health = run.workspace.health(run.info.id, run.spec)
    # The supervisor has recorded each finding as an alert too.
    others = [alert for alert in run.info.alerts if not any(each.headline in alert for each in health.findings)]
    return vars(health) | {"last_alert": others[-1] if others else None}


def tab(run: Reading) -> dict[str, Any]:
    view, node = ChartView.of(run.query, run.history), min(queries.whole(run.query, "node"), run.spec.compute.nodes - 1)
    start, end = view.window(CLOCK) or (None, None)
    found = run.workspace.telemetry(run.info.id, node, start=start, end=end)
    history = found.history
    groups = groups_of(history, view, (history.first or 0, history.last or 0), found.latest)
    return {"telemetry_view": view, "groups": groups, "grain": grain_of(history), "node": node}
