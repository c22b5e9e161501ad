"""The part that sets each of our readings of a GPU beside nvidia-smi's."""

import shutil
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from trainwright.backend.manager.gpu_report.sheet import Sheet
from trainwright.backend.telemetry.gpus import nvml_fault, read_cards
from trainwright.backend.telemetry.readings import GpuReading
from trainwright.backend.units import MISSING

Value = str | float | None


@dataclass(frozen=True)
class Field:
    title: str
    ours: Callable[[GpuReading], Value]
    queries: tuple[str, ...]
    """nvidia-smi's names for it. Of several flags, any makes it active."""
    slack: float = 0
    """For rounding, and for a reading that moves."""


def _mebibytes(count: int | None) -> float | None:
    return None if count is None else count / 2**20


def _throttle(cause: str, *flags: str) -> Field:
    def ours(gpu: GpuReading) -> str | None:
        return None if gpu.throttled_by is None else "Active" if cause in gpu.throttled_by else "Not Active"

    return Field(f"Throttled by {cause}", ours, tuple(f"clocks_throttle_reasons.{flag}" for flag in flags))


_FIELDS = (
    Field("Index", lambda gpu: gpu.index, ("index",)),
    Field("Name", lambda gpu: gpu.name, ("name",)),
    Field("Compute capability", lambda gpu: gpu.capability and "{}.{}".format(*gpu.capability), ("compute_cap",)),
    Field("Memory (MiB)", lambda gpu: _mebibytes(gpu.memory_total_bytes), ("memory.total",), 1),
    Field("Memory used (MiB)", lambda gpu: _mebibytes(gpu.memory_used_bytes), ("memory.used",), 64),
    Field("Load (%)", lambda gpu: gpu.load_percent, ("utilization.gpu",), 20),
    Field("Temperature (°C)", lambda gpu: gpu.temperature_celsius, ("temperature.gpu",), 3),
    Field("Power (W)", lambda gpu: gpu.power_watts, ("power.draw",), 25),
    Field("Power limit (W)", lambda gpu: gpu.power_limit_watts, ("enforced.power.limit",), 1),
    _throttle("power cap", "sw_power_cap"),
    _throttle("hardware slowdown", "hw_slowdown"),
    _throttle("heat", "sw_thermal_slowdown", "hw_thermal_slowdown"),
    _throttle("power brake", "hw_power_brake_slowdown"),
)
_PROCESSES = Field("Processes", lambda gpu: None if gpu.pids is None else _pids([str(pid) for pid in gpu.pids]), ())


def _pids(pids: list[str]) -> str:
    return " ".join(sorted(pids)) or "none"


def _ask(query: str) -> dict[str, list[str]] | None:
    """The values by GPU, without those such as [N/A]. None if the query is refused, as an old driver may do."""
    result = subprocess.run(["nvidia-smi", query, "--format=csv,noheader,nounits"], capture_output=True, text=True)
    found: dict[str, list[str]] = {}
    for uuid, *values in (line.split(", ") for line in result.stdout.splitlines() if ", " in line):
        found.setdefault(uuid, []).extend(each for each in values if not each.startswith(("[", "N/A")))
    return None if result.returncode else found


def _theirs(field: Field, answer: dict[str, list[str]] | None, uuid: str) -> str | None:
    values = (answer or {}).get(uuid, [])
    if field is _PROCESSES:
        return None if answer is None else _pids(values)
    return "Active" if "Active" in values else next(iter(values), None)


def _judged(before: Value, after: Value, theirs: str | None, slack: float) -> str:
    if theirs is None or (before is None and theirs == "none"):
        return "neither has it" if before is None else "not compared"
    if isinstance(before, int | float) and isinstance(after, int | float):
        agrees = min(before, after) - slack <= float(theirs) <= max(before, after) + slack
    else:
        agrees = theirs in (before, after)
    return "agrees" if agrees else "differs"


def compare(sheet: Sheet) -> None:
    sheet.wait_for_turn()
    if not shutil.which("nvidia-smi"):
        sheet.not_run(nvml_fault() or "nvidia-smi is not on the path.")
        return
    sheet.say("Asking nvidia-smi.")
    listed, known = _ask("--query-gpu=uuid,index") or {}, {gpu.uuid for gpu in read_cards()}
    sheet.part.problems += [f"nvidia-smi lists {uuid}, but NVML does not." for uuid in listed.keys() - known]
    sheet.part.problems += [f"NVML lists {uuid}, but nvidia-smi does not." for uuid in known - listed.keys()]
    if not listed:
        sheet.not_run(nvml_fault() or "nvidia-smi lists no GPU.")
        return
    rows = sheet.table("GPU", "Field", "NVML", "nvidia-smi", "Judgement")
    for field in (*_FIELDS, _PROCESSES):
        query = f"--query-gpu=uuid,{','.join(field.queries)}" if field.queries else "--query-compute-apps=gpu_uuid,pid"
        before, theirs, after = read_cards(), partial(_theirs, field, _ask(query)), read_cards()
        for first, last in (pair for pair in zip(before, after, strict=True) if pair[0].uuid in listed):
            ours, other = field.ours(first), theirs(first.uuid)
            shown = MISSING if ours is None else ours if isinstance(ours, str) else f"{ours:g}"
            judgement = _judged(ours, field.ours(last), other, field.slack)
            if field is _PROCESSES and first.display_bytes:  # We leave out those that draw the desktop.
                judgement = "not compared"
            rows.append([str(first.index), field.title, shown, other or MISSING, judgement])
            if judgement == "differs":
                sheet.part.problems.append(f"GPU {first.index}, {field.title}: {shown}, but nvidia-smi says {other}.")
    rows.sort(key=lambda row: row[0])
    sheet.part.notes.append("NVML is read before and after each query. A reading that moves must lie near the two.")
    sheet.say(f"{sum(row[-1] == 'agrees' for row in rows)} of {len(rows)} readings agree.")
