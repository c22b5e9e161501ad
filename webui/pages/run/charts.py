"""The loss chart, and the Charts tab."""

from typing import Any

from trainwright.webui import curves
from trainwright.webui.pages.run.reading import Reading


def overview(run: Reading) -> dict[str, Any]:
    return {"loss_chart": curves.loss_chart(run.history, run.info.total_steps, [info.step for info in run.checkpoints])}


def tab(run: Reading) -> dict[str, Any]:
    return {"charts": curves.run_charts(run.history, run.spec.recipe.steps)}
