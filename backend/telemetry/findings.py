"""What slows a run, in words: its GPUs are starved or throttled, or one of them holds the others back.

The pages, the commands and the supervisor's alerts all take these from here.
"""

import bisect
import contextlib
import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median
from typing import Literal

from pydantic import ValidationError

from trainwright.backend.store.events import Pace, StepMetrics
from trainwright.backend.store.files import read_tail
from trainwright.backend.store.records import RunSpec, RunState
from trainwright.backend.store.run_folder import RunFolder
from trainwright.backend.telemetry.history import last_samples, samples_between
from trainwright.backend.telemetry.readings import GpuReading, TelemetrySample
from trainwright.backend.units import counted, first_listed, listed

Cause = Literal["data", "host", "small steps", "hardware", "slow device"]

_EVENT_BYTES = 1 << 19
_RECENT_SECONDS = 90
_WARM_UP_STEPS = 2
"""An attempt's first steps compile, and choose kernels."""
_PAUSE_SECONDS = 0.5
_AVERAGED_SECONDS = 1.5
"""The driver's load is a mean over up to a second."""
_LEAST_SAMPLES = 20
_STARVED_PERCENT = 50
_BUSY_HOST_PERCENT = 90
_BATCHING_SHARE = 0.25
_UNEVEN_PERCENT = 30
_THROTTLE_SECONDS, _THROTTLED_SAMPLES = 20, 10
_SLOW_REPORTS, _SLOW_RATIO = 3, 1.5
_MOST_NAMED = 4


@dataclass(frozen=True)
class Finding:
    run_id: str
    kind: Literal["starved", "throttled", "unbalanced"]
    cause: Cause
    devices: list[str]
    headline: str
    evidence: str
    advice: str

    @property
    def message(self) -> str:
        return f"{self.headline} {self.evidence} {self.advice}"


@dataclass(frozen=True)
class _Training:
    """The last minutes of an attempt's steps."""

    stretches: list[tuple[float, float]]
    """In which it did nothing else: no loading, evaluation or saving."""
    paces: list[Pace]

    def covers(self, time: float) -> bool:
        at = bisect.bisect(self.stretches, (time - _AVERAGED_SECONDS, math.inf)) - 1
        return at >= 0 and time <= self.stretches[at][1]


@functools.lru_cache(maxsize=16)
def _training(events: Path, _stamp: tuple[int, int], attempt: int, first_step: int) -> _Training:
    steps, paces = list[tuple[float, float]](), list[Pace]()
    for line in reversed(read_tail(events, _EVENT_BYTES).splitlines()):
        is_recent = not steps or steps[0][1] - steps[-1][0] < _RECENT_SECONDS
        if not is_recent and len(paces) >= _SLOW_REPORTS:
            break
        with contextlib.suppress(ValidationError):
            if is_recent and b'"kind":"step"' in line:
                if (step := StepMetrics.model_validate_json(line)).attempt == attempt and step.step >= first_step:
                    steps.append((step.time - step.step_seconds, step.time))
            elif b'"kind":"pace"' in line and (pace := Pace.model_validate_json(line)).attempt == attempt:
                paces += [pace] * (pace.step >= first_step)
    stretches: list[tuple[float, float]] = []
    for start, end in reversed(steps):
        goes_on = stretches and start - stretches[-1][1] < _PAUSE_SECONDS
        stretches.append((stretches.pop()[0] if goes_on else start, end))
    return _Training(stretches, paces[:_SLOW_REPORTS][::-1])


def findings_of(run: RunFolder, spec: RunSpec, state: RunState) -> list[Finding]:
    """From its last minutes of training, so they pass when their cause does. An ended run keeps those that it had."""
    try:
        found = run.events_file.stat()
        stamp, first_step = (found.st_size, found.st_mtime_ns), state.resume_step + _WARM_UP_STEPS + 1
        training = _training(run.events_file, stamp, state.attempt, first_step)
    except OSError:
        training = _Training([], [])
    end = training.stretches[-1][1] if training.stretches else 0
    loaded, hot, hosts = dict[str, list[GpuReading]](), dict[str, list[GpuReading]](), list[TelemetrySample]()
    for node in range(spec.compute.nodes):
        file, suffix = run.telemetry_file(node), f" of node {node}" * (spec.compute.nodes > 1)
        samples = samples_between(file, end - _RECENT_SECONDS, end) if end else []
        steady = [sample for sample in samples if training.covers(sample.time)]
        if state.status == "running":
            recent = [each for each in last_samples(file, _THROTTLE_SECONDS) if each.time >= (state.started_at or 0)]
        else:
            recent = [sample for sample in samples if sample.time >= end - _THROTTLE_SECONDS]
        loaded, hot, hosts = loaded | _by_gpu(steady, suffix), hot | _by_gpu(recent, suffix), hosts + steady
    loads = {name: [gpu.load_percent for gpu in each if gpu.load_percent is not None] for name, each in loaded.items()}
    means = {name: fmean(each) for name, each in loads.items() if len(each) >= _LEAST_SAMPLES}
    span = counted(min((len(loads[name]) for name in means), default=0), "second")
    findings = (
        _throttled(run.id, hot),
        _starved(run.id, means, span, hosts, training.paces),
        _slow_rank(run.id, training.paces, _places(spec, state, hot)) or _uneven(run.id, means, span),
    )
    return [finding for finding in findings if finding]


def _by_gpu(samples: Iterable[TelemetrySample], suffix: str) -> dict[str, list[GpuReading]]:
    readings: dict[str, list[GpuReading]] = {}
    for gpu in (gpu for sample in samples for gpu in sample.gpus if gpu.run_id):
        readings.setdefault(gpu.label + suffix, []).append(gpu)
    return readings


def _places(spec: RunSpec, state: RunState, gpus: dict[str, list[GpuReading]]) -> dict[int, str]:
    """Where each rank is, as far as that is known."""
    if spec.compute.nodes > 1:
        return {rank: f"node {rank // spec.compute.processes}" for rank in range(spec.compute.ranks)}
    names = {readings[0].uuid: name for name, readings in gpus.items()}
    return {rank: names[uuid] for rank, uuid in enumerate(state.gpus) if uuid in names}


def _throttled(run_id: str, gpus: dict[str, list[GpuReading]]) -> Finding | None:
    slowed = {name: [gpu for gpu in readings if gpu.slowed_by] for name, readings in gpus.items()}
    if not (names := [name for name, readings in slowed.items() if len(readings) >= _THROTTLED_SAMPLES]):
        return None
    causes = list(dict.fromkeys(cause for name in names for gpu in slowed[name] for cause in gpu.slowed_by))
    worst = max(names, key=lambda name: slowed[name][-1].temperature_celsius or 0)
    gpu = slowed[worst][-1]
    signs = [f"{gpu.temperature_celsius} °C"] * (gpu.temperature_celsius is not None)
    signs += [f"{gpu.clock_mhz:,} of {gpu.max_clock_mhz:,} MHz"] if gpu.clock_mhz and gpu.max_clock_mhz else []
    headline = f"{first_listed(names, _MOST_NAMED)} {'is' if len(names) == 1 else 'are'} throttled by {listed(causes)}."
    count = "each" if slowed[worst] == gpus[worst] else len(slowed[worst])
    evidence = f"The driver slowed {'it' if len(names) == 1 else worst} in {count} of the last "
    evidence += f"{len(gpus[worst])} samples{', at ' + ' and '.join(signs) if signs else ''}."
    parts = ["fans and airflow"] * (causes != ["power brake"]) + ["power supply"] * (causes != ["heat"])
    return Finding(run_id, "throttled", "hardware", names, headline, evidence, f"Check the {', and the '.join(parts)}.")


def _starved(
    run_id: str, loads: dict[str, float], span: str, samples: Sequence[TelemetrySample], paces: Sequence[Pace]
) -> Finding | None:
    if not loads or max(loads.values()) >= _STARVED_PERCENT:
        return None
    subject, verb = ("The GPU is", "It was") if len(loads) == 1 else ("The GPUs are", "They were")
    evidence = f"{verb} busy for {fmean(loads.values()):.0f}% of the last {span} of training"
    whole = sum(sum(pace.parts.values()) for pace in paces)
    batching = sum(pace.parts.get("batching", 0) for pace in paces) / whole if whole else 0
    host = fmean([each.host.cpu_percent for each in samples if each.host.cpu_percent is not None] or [0])
    cause: Cause
    if host >= _BUSY_HOST_PERCENT:
        cause, headline = "host", f"{subject} starved, waiting for the CPU."
        evidence += f", while the host's CPU was at {host:.0f}% of {counted(samples[-1].host.cores, 'core')}."
        advice = "End other work on this machine, or give the run more cores."
    elif batching >= _BATCHING_SHARE:
        cause, headline = "data", f"{subject} starved, waiting for data."
        evidence += f", and preparing batches took {batching:.0%} of each step."
        advice = "Keep the workspace on a local disk, and make any images smaller."
    else:
        cause, headline = "small steps", f"{subject} starved, waiting for the host to launch work."
        evidence += f", though preparing batches took only {batching:.0%} of each step." if whole else "."
        advice = "Give each launch more to do: raise `compute.micro_batch_tokens` or `train.batch_size`."
    return Finding(run_id, "starved", cause, list(loads), headline, evidence, advice)


def _slow_rank(run_id: str, paces: Sequence[Pace], places: dict[int, str]) -> Finding | None:
    slow, ratio = list[int | None](), 1.0
    for seconds in (pace.rank_seconds for pace in paces):
        *others, slowest = sorted(each for each in seconds if each) or [0.0]
        ratio = slowest / fmean(others) if others else 1
        slow.append(seconds.index(slowest) if ratio > _SLOW_RATIO else None)
    if not slow or (rank := slow[0]) is None or slow.count(rank) < _SLOW_REPORTS:
        return None
    headline = f"The run is unbalanced: rank {rank}{f', on {places[rank]},' if rank in places else ''} is the slowest."
    evidence = f"It takes {ratio:.1f} times as long for a token as the others, which wait for it."
    advice = "Look for another program on its device, or for heat."
    return Finding(run_id, "unbalanced", "slow device", [places.get(rank, f"Rank {rank}")], headline, evidence, advice)


def _uneven(run_id: str, loads: dict[str, float], span: str) -> Finding | None:
    """A GPU that waits in a collective shows as busy, so it is the idle one that the others wait for."""
    if len(loads) < 2:
        return None
    name = min(loads, key=loads.__getitem__)
    others = median(load for each, load in loads.items() if each != name)
    if others < _STARVED_PERCENT or others - loads[name] < _UNEVEN_PERCENT:
        return None
    evidence = f"It was busy for {loads[name]:.0f}% of the last {span} of training, and the others for {others:.0f}%."
    advice = "Its rank is most likely short of CPU time or data. Look for other work on this machine."
    headline = f"The run is unbalanced: {name} idles while the others wait for it."
    return Finding(run_id, "unbalanced", "host", [name], headline, evidence, advice)
