"""The loss chart, and the Charts tab."""

from typing import Any

from trainwright.webui.charts import ChartView
from trainwright.webui.charts.curves import Curves
from trainwright.webui.pages.run.reading import Reading


def overview(run: Reading) -> dict[str, Any]:
    view = ChartView.of(run.query, run.history)
    saved = [info.step for info in run.checkpoints]
    return {"loss_view": view, "loss_chart": Curves(run.history, view, run.info.id, run.info.joins).loss_chart(saved)}


def tab(run: Reading) -> dict[str, Any]:
    view = ChartView.of(run.query, run.history)
    return {"charts": Curves(run.history, view, run.info.id, run.info.joins).other_charts()}
