"""The chart of the loss or the reward, and the Charts tab."""

from typing import Any

from trainwright.webui.charts import ChartView
from trainwright.webui.charts.curves import Curves
from trainwright.webui.pages.run.reading import Reading


def _curves(run: Reading, view: ChartView) -> Curves:
    return Curves(run.history, view, run.info.id, run.info.joins, run.info.has_rewards)


def overview(run: Reading) -> dict[str, Any]:
    view = ChartView.of(run.query, run.history)
    saved = [info.step for info in run.checkpoints]
    return {"lead_view": view, "lead_chart": _curves(run, view).lead_chart(saved)}


def tab(run: Reading) -> dict[str, Any]:
    view = ChartView.of(run.query, run.history)
    return {"charts": _curves(run, view).other_charts()}
