"""The commands that read the machine, and a run's telemetry."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from statistics import fmean
from typing import Annotated

import typer

from trainwright.backend.cli.arguments import Run, command
from trainwright.backend.cli.output import print_table, say
from trainwright.backend.errors import refusal
from trainwright.backend.manager.results import LlamaCppStatus, MachineStatus, Quantity, RunTelemetry, TelemetryHistory
from trainwright.backend.manager.workspace import Workspace
from trainwright.backend.telemetry.findings import Finding
from trainwright.backend.telemetry.processes import ProcessInfo
from trainwright.backend.units import MISSING, counted, duration, size, word

app = typer.Typer()

Minutes = Annotated[float | None, typer.Option(help="Only the last so many minutes of what is recorded.")]

_UNAVAILABLE = "unavailable"
_QUANTITIES: dict[Quantity, tuple[str, Callable[[float], str]]] = {
    "load_percent": ("Utilization", "{:.0f}%".format),
    "memory_bytes": ("Memory", size),
    "temperature_celsius": ("Temperature", "{:.0f} °C".format),
    "power_watts": ("Power", "{:.0f} W".format),
}
_TITLES = [title for title, _ in _QUANTITIES.values()]


def _readings(*pairs: tuple[float | None, float | None]) -> list[str]:
    """A value and its limit for each quantity."""
    return [
        _UNAVAILABLE if value is None else worded(value) + (f" of {worded(most)}" if most else "")
        for (_, worded), (value, most) in zip(_QUANTITIES.values(), pairs, strict=True)
    ]


def _print_findings(findings: Sequence[Finding]) -> None:
    for finding in findings:
        say(f"Run {finding.run_id}: {finding.message}", "yellow")


def _process_row(process: ProcessInfo) -> list[str]:
    owner = (
        f"run {process.run_id}, rank {process.rank}" if process.run_id else process.job_id and f"job {process.job_id}"
    )
    return [
        process.gpu or "CPU",
        str(process.pid or MISSING),
        word(process.user),
        word(process.command) if process.visible else "cannot be seen from here",
        size(process.gpu_memory_bytes),
        MISSING if process.cpu_percent is None else f"{process.cpu_percent / 100:.1f} cores",
        size(process.memory_bytes),
        owner or "",
    ]


def print_machine(found: MachineStatus | TelemetryHistory) -> None:
    if isinstance(found, TelemetryHistory):
        _print_history(found, "Nothing is recorded. A console records the machine while it runs.")
        return
    rows, host = [], found.host
    for gpu in found.gpus:
        memory, power = (gpu.memory_used_bytes, gpu.memory_total_bytes), (gpu.power_watts, gpu.power_limit_watts)
        readings = _readings((gpu.load_percent, None), memory, (gpu.temperature_celsius, None), power)
        throttled = f"; throttled by {', '.join(gpu.slowed_by)}" if gpu.slowed_by else ""
        rows.append([gpu.label, gpu.name or "", *readings, gpu.state + throttled])
    memory = (host.memory_used_bytes, host.memory_total_bytes)
    readings = _readings((host.cpu_percent, None), memory, (host.temperature_celsius, None), (host.power_watts, None))
    rows.append(["Host", counted(host.cores, "core"), *readings, f"{size(host.disk_free_bytes)} of disk free"])
    print_table((found.name, "", *_TITLES, "Status"), rows)
    if not found.gpus:
        say(found.gpu_fault or "The NVIDIA driver lists no GPU.", "dim")
    if found.processes:
        say("")
        headers = ("Device", "PID", "User", "Command", "GPU memory", "CPU", "RAM", "Belongs to")
        print_table(headers, map(_process_row, found.processes))
    for run in found.runs.values():
        if run.status == "queued":
            say(f"Run {run.id} is waiting for {run.waiting_for or 'its devices'}.")
    _print_findings(found.findings)


def _print_history(history: TelemetryHistory, if_empty: str) -> None:
    if not history.times:
        say(if_empty)
        return
    cells: dict[str, dict[Quantity, str]] = {}
    for curve in history.curves:
        lows, means, highs = (
            [value for value in each if value is not None] for each in (curve.low, curve.mean, curve.high)
        )
        worded = _QUANTITIES[curve.quantity][1]
        text = f"{worded(fmean(means))} ({worded(min(lows))} to {worded(max(highs))})"
        cells.setdefault(curve.device, {})[curve.quantity] = text
    say(f"Mean (lowest to highest) over {duration(history.times[-1] - history.times[0])}:")
    rows = [
        [device, *(each.get(name, "" if device.startswith("Rank") else _UNAVAILABLE) for name in _QUANTITIES)]
        for device, each in cells.items()
    ]
    print_table(("Device", *_TITLES), rows)


def print_telemetry(found: RunTelemetry) -> None:
    _print_history(found.history, "Nothing is recorded. Readings begin when the run starts.")
    _print_findings(found.findings)


def _seconds(minutes: float) -> float:
    if not 0 < minutes < 1e9:
        raise refusal("--minutes", "must be a number above 0.")
    return 60 * minutes


@command(app, print_machine)
def machine(
    workspace: Workspace,
    minutes: Annotated[float | None, typer.Option(help="Show the history of the last so many minutes instead.")] = None,
) -> MachineStatus | TelemetryHistory:
    """Show each GPU and who uses it, the host, the processes, and what slows the active runs."""
    return workspace.machine() if minutes is None else workspace.machine_history(start=time.time() - _seconds(minutes))


@command(app, print_telemetry)
def telemetry(
    workspace: Workspace,
    run: Run,
    node: Annotated[int, typer.Option(help="Of a run on several nodes, from 0.")] = 0,
    minutes: Minutes = None,
) -> RunTelemetry:
    """Show a run's load, memory, heat and power, and say if it is starved, throttled or unbalanced."""
    seconds, whole = minutes is not None and _seconds(minutes), workspace.telemetry(run, node)
    if not seconds or whole.history.last is None:
        return whole
    return workspace.telemetry(run, node, start=whole.history.last - seconds)


def print_llama_cpp(found: LlamaCppStatus) -> None:
    name = f"llama.cpp {found.version}" if found.version else "llama.cpp"
    say(f"{name} is ready in {found.folder}{', which TRAINWRIGHT_LLAMA_CPP names' * found.named}.")


@command(app, print_llama_cpp, name="llama-cpp")
def llama_cpp(workspace: Workspace) -> LlamaCppStatus:
    """Set up the pinned llama.cpp for GGUF export, unless it is there or TRAINWRIGHT_LLAMA_CPP names a copy."""
    return workspace.set_up_llama_cpp(say=partial(say, stderr=True))
