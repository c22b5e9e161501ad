"""The charts of a machine's or a run's telemetry: one for each quantity, with a line for each device."""

from dataclasses import dataclass, replace

import numpy as np

from trainwright.backend.manager.results import MachineStatus, Quantity, TelemetryHistory, TelemetrySample
from trainwright.backend.store.history import Numbers
from trainwright.backend.units import duration, listed
from trainwright.webui.charts.figure import Chart, Series, chart
from trainwright.webui.charts.points import Span
from trainwright.webui.charts.view import CLOCK, ChartView

_GIB = 1 << 30
_DIP_PERCENT = 25


@dataclass(frozen=True)
class _Plan:
    title: str
    quantity: Quantity
    unit: str
    y_range: tuple[float, float | None] = (0, None)
    divisor: int = 1

    @property
    def shows_peaks(self) -> bool:
        return self.quantity in ("memory_bytes", "temperature_celsius")


_PLANS = {
    "gpu": [
        _Plan("GPU utilization", "load_percent", "%", (0, 100)),
        _Plan("GPU memory", "memory_bytes", "GiB", divisor=_GIB),
        _Plan("GPU temperature", "temperature_celsius", "°C", (30, 90)),
        _Plan("GPU power", "power_watts", "W"),
    ],
    "host": [
        _Plan("CPU utilization", "load_percent", "%", (0, 100)),
        _Plan("Host memory", "memory_bytes", "GiB", divisor=_GIB),
        _Plan("CPU temperature", "temperature_celsius", "°C", (30, 90)),
        _Plan("CPU power", "power_watts", "W"),
    ],
    "rank": [
        _Plan("CPU of each rank", "load_percent", "cores", (0, 1), 100),
        _Plan("RAM of each rank", "memory_bytes", "GiB", divisor=_GIB),
    ],
}


@dataclass(frozen=True)
class Group:
    charts: list[Chart]
    lacks: str | None
    """In words, the readings that this machine does not give."""

    @property
    def fullest(self) -> Chart:
        """The chart whose legend serves them all."""
        return max(self.charts, key=lambda each: len(each.keys))


def colour_of(device: str, devices: list[str]) -> int:
    """A whole card keeps its colour on every page, whichever others are shown."""
    number = device.removeprefix("GPU ")
    return (int(number) if all(each.removeprefix("GPU ").isdigit() for each in devices) else devices.index(device)) % 8


def _to_capacity(plan: _Plan, kind: str, now: MachineStatus | TelemetrySample | None) -> _Plan:
    """So that a chart shows how much room is left."""
    if now is None:
        return plan
    capacities: dict[tuple[str, Quantity], list[float | None]] = {
        ("gpu", "memory_bytes"): [gpu.memory_total_bytes for gpu in now.gpus],
        ("gpu", "power_watts"): [gpu.power_limit_watts for gpu in now.gpus],
        ("host", "memory_bytes"): [now.host.memory_total_bytes],
    }
    most = max(filter(None, capacities.get((kind, plan.quantity), ())), default=None)
    return replace(plan, y_range=(0, most / plan.divisor)) if most else plan


def groups_of(
    history: TelemetryHistory, view: ChartView, whole: Span, now: MachineStatus | TelemetrySample | None = None
) -> dict[str, Group]:
    """For the GPUs, the host and the ranks, where any of their readings is recorded."""
    groups = {}
    for kind, plans in _PLANS.items():
        devices = list(dict.fromkeys(curve.device for curve in history.curves if curve.kind == kind))
        charts = [_chart(history, _to_capacity(plan, kind, now), devices, view, whole) for plan in plans if devices]
        lacking = [each.title for each in charts if not each.figure and kind != "rank"]
        # The first sample has no load yet.
        lacks = f"{listed(lacking)}: unavailable on this machine" if lacking and len(history.times) > 1 else None
        if charts:
            groups[kind] = Group([each for each in charts if each.figure], lacks)
    return groups


def _chart(history: TelemetryHistory, plan: _Plan, devices: list[str], view: ChartView, whole: Span) -> Chart:
    series = []
    for curve in history.curves:
        if curve.device in devices and curve.quantity == plan.quantity:
            values = np.array(curve.high if plan.shows_peaks else curve.mean, np.float64)
            if plan.quantity == "load_percent" and curve.kind == "gpu":
                values = _with_dips(values, np.array(curve.low, np.float64))
            series.append(Series(curve.device, history.times, values / plan.divisor, colour_of(curve.device, devices)))
    return chart(plan.title, series, view, axis=CLOCK, unit=plan.unit, x_range=whole, y_range=plan.y_range)


def _with_dips(means: Numbers, lows: Numbers) -> Numbers:
    """A point's lowest sample where that is out of the ordinary. Dips that come in every span would make a block."""
    if not np.isfinite(depths := means - lows).any():
        return means
    return np.where(depths > np.nanquantile(depths, 0.8, method="lower") + _DIP_PERCENT, lows, means)


def grain_of(history: TelemetryHistory) -> str:
    if history.seconds_per_point == 1:
        return "Each point is one sample."
    if not history.complete:
        return "Some samples are left out. Zoom in to see them all."
    return f"Each point stands for {duration(history.seconds_per_point)}. Zoom in for single samples."
