"""The devices beside the loss chart, and the Telemetry tab."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from trainwright.backend.manager.results import TelemetrySample
from trainwright.webui.charts import CLOCK, Chart, ChartView, Series, chart
from trainwright.webui.pages.run.reading import Reading

_GIB = 1 << 30


def _nodes(run: Reading) -> list[list[TelemetrySample]]:
    return [run.workspace.telemetry(run.info.id, node) for node in range(run.spec.compute.nodes)]


def overview(run: Reading) -> dict[str, Any]:
    ranks = 1 if run.info.status == "running" else run.spec.compute.processes
    return {"latest": [_last_seen(samples, ranks) for samples in _nodes(run)]}


def tab(run: Reading) -> dict[str, Any]:
    return {"charts": [memory_chart(_nodes(run), ChartView.of(run.query, run.history))]}


def _last_seen(samples: list[TelemetrySample], ranks: int) -> TelemetrySample | None:
    """The newest with that many ranks, or with the most: the very last may have caught them leaving."""
    with_ranks = [sample for sample in reversed(samples) if sample.ranks]
    return max(with_ranks, key=lambda sample: min(ranks, len(sample.ranks)), default=None)


def memory_chart(nodes: Sequence[Sequence[TelemetrySample]], view: ChartView) -> Chart:
    """Of the run's GPUs if it has any, or else of its ranks."""
    samples = [
        (f"node {node} " if len(nodes) > 1 else "", sample) for node, each in enumerate(nodes) for sample in each
    ]
    on_gpu = any(gpu.run_id for _, sample in samples for gpu in sample.gpus)
    curves: dict[str, list[tuple[float, int]]] = {}
    for node, sample in samples:
        gpus = {f"{node}{gpu.label}": gpu.memory_used_bytes for gpu in sample.gpus if gpu.run_id}
        ranks = {f"rank {rank.rank}": rank.memory_bytes for rank in sample.ranks}
        for name, amount in (gpus if on_gpu else ranks).items():
            if amount is not None:
                curves.setdefault(name, []).append((sample.time, amount))
    series = [Series(name, *(np.array(points) / (1, _GIB)).T) for name, points in curves.items()]
    return chart("Memory", series, view, axis=CLOCK, unit="GiB", y_range=(0, None))
