"""Readings over time: a file of samples, and beside it summaries of ever longer spans, each in a file of its own.

A reader takes the file that gives a few hundred lines for the time asked for, and finds them by bisection. So a week
costs no more than ten minutes, and since a summary keeps each lowest and highest reading, no dip is lost.
"""

import contextlib
import functools
import math
import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ValidationError

from trainwright.backend.store.drafts import replace_file
from trainwright.backend.store.files import LineWriter, read_tail
from trainwright.backend.telemetry.readings import TelemetrySample

Quantity = Literal["load_percent", "memory_bytes", "temperature_celsius", "power_watts"]
Kind = Literal["gpu", "host", "rank"]
Values = dict[str, dict[Quantity, tuple[float, float, float]]]
"""The lowest, mean and highest, by device."""

HOST_NAME = "Host"

_SECONDS = (1, 5, 30, 180, 1200, 7200)
"""What a line stands for in each file. The first is that of the samples."""
_MOST_POINTS = 600
_GAP_SECONDS = 10
_TIME = re.compile(rb'\{"time": ?([0-9]+(?:\.[0-9]+)?),.*\}\n')


class Summary(BaseModel):
    """One line of a file such as `telemetry.30s.jsonl`. It never spans a gap."""

    time: float
    end: float
    count: int
    values: Values


@dataclass(frozen=True)
class Curve:
    """One quantity of one device, with a value for each of the history's `times`. None is a gap."""

    device: str
    """Such as "GPU 0", "Host" or "Rank 0"."""
    kind: Kind
    quantity: Quantity
    """The load of a rank is 100 for each whole core."""
    low: list[float | None]
    mean: list[float | None]
    high: list[float | None]


@dataclass(frozen=True)
class TelemetryHistory:
    first: float | None
    last: float | None
    """The ends of all that is recorded, whatever part was asked for."""
    seconds_per_point: int
    """1 where each point is a single sample."""
    complete: bool
    """False if samples were passed over, as for a long run of an earlier release, so that a short dip may be missed."""
    times: list[float]
    curves: list[Curve]


def summary_file(samples: Path, seconds: int) -> Path:
    return samples if seconds == 1 else samples.with_suffix(f".{seconds}s.jsonl")


def _values(sample: TelemetrySample, of_run: bool) -> Values:
    host = sample.host
    readings: dict[str, dict[Quantity, float | None]] = {
        gpu.label: {
            "load_percent": gpu.load_percent,
            "memory_bytes": gpu.memory_used_bytes,
            "temperature_celsius": gpu.temperature_celsius,
            "power_watts": gpu.power_watts,
        }
        for gpu in sample.gpus
        if gpu.run_id or not of_run
    }
    readings[HOST_NAME] = {
        "load_percent": host.cpu_percent,
        "memory_bytes": host.memory_used_bytes,
        "temperature_celsius": host.temperature_celsius,
        "power_watts": host.power_watts,
    }
    for rank in sample.ranks:
        readings[f"Rank {rank.rank}"] = {"load_percent": rank.cpu_percent, "memory_bytes": rank.memory_bytes}
    return {
        device: {quantity: (value, value, value) for quantity, value in each.items() if value is not None}
        for device, each in readings.items()
    }


class _OpenSummary:
    def __init__(self, time: float) -> None:
        self.time, self.end, self._count = time, time, 0
        self._totals: dict[tuple[str, Quantity], tuple[float, float, float, int]] = {}

    def add(self, time: float, values: Values) -> None:
        self.end, self._count = time, self._count + 1
        for device, each in values.items():
            for quantity, (value, _, _) in each.items():
                low, total, high, count = self._totals.get((device, quantity), (value, 0, value, 0))
                self._totals[device, quantity] = min(low, value), total + value, max(high, value), count + 1

    def closed(self) -> Summary:
        values: Values = {}
        for (device, quantity), (low, total, high, count) in self._totals.items():
            values.setdefault(device, {})[quantity] = low, round(total / count, 1), high
        return Summary(time=self.time, end=self.end, count=self._count, values=values)


class HistoryWriter:
    """`of_run` leaves out the GPUs that no run holds. A file that outgrows `most_bytes` loses its older half.

    It needs no closing: a reader makes up for a summary that was never written from the finer files.
    """

    def __init__(self, samples: Path, of_run: bool, most_bytes: float = math.inf) -> None:
        self._samples, self._of_run, self._most_bytes = samples, of_run, most_bytes
        self._writers = {seconds: LineWriter(summary_file(samples, seconds)) for seconds in _SECONDS}
        self._open: dict[int, _OpenSummary] = {}
        self._last = _last_time(samples)

    def append(self, sample: TelemetrySample) -> None:
        if sample.time < self._last < math.inf:
            self._rewind(sample.time)
        self._last = sample.time
        self._write(1, sample)
        values = _values(sample, self._of_run)
        for seconds in _SECONDS[1:]:
            each = self._open.get(seconds)
            if each and (each.time // seconds != sample.time // seconds or sample.time - each.end > _GAP_SECONDS):
                self._write(seconds, self._open.pop(seconds).closed())
            self._open.setdefault(seconds, _OpenSummary(sample.time)).add(sample.time, values)

    def _rewind(self, time: float) -> None:
        """The clock was set back, and readers need each file in order. A run's displaced samples are kept aside."""
        self._open.clear()
        for seconds in _SECONDS:
            with contextlib.suppress(FileNotFoundError), summary_file(self._samples, seconds).open("r+b") as file:
                offset = _Lines(file).start_of(time if seconds == 1 else time // seconds * seconds)
                if seconds == 1 and self._of_run:
                    file.seek(offset)
                    with self._samples.with_suffix(".set-back.jsonl").open("ab") as aside:
                        shutil.copyfileobj(file, aside)
                file.truncate(offset)

    def _write(self, seconds: int, record: BaseModel) -> None:
        self._writers[seconds].append(record)
        if (file := summary_file(self._samples, seconds)).stat().st_size > self._most_bytes:
            replace_file(file, read_tail(file, int(self._most_bytes) // 2).partition(b"\n")[2], durable=False)


class _Lines:
    """A file whose lines are in the order of their times. Damaged ones are passed over."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self.size = file, os.fstat(file.fileno()).st_size

    def onward(self, offset: int) -> Iterator[tuple[float, bytes]]:
        """Those that begin at or after `offset`."""
        self._file.seek(max(0, offset - 1))
        if offset:
            self._file.readline()
        while line := self._file.readline():
            if found := _TIME.fullmatch(line):
                yield float(found[1]), line

    def offset_of(self, time: float) -> int:
        """From which the first line is that of `time`, or the next after it."""
        low, high = 0, self.size
        while low < high:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if self.time_at(middle) < time else (low, middle)
        return low

    def start_of(self, time: float) -> int:
        """Where that line begins."""
        if not (offset := self.offset_of(time)):
            return 0
        return self._file.seek(offset - 1) + len(self._file.readline())

    def time_at(self, offset: int) -> float:
        return next(self.onward(offset), (math.inf,))[0]

    def last_time(self) -> float:
        return self.time_at(max(0, self.offset_of(math.inf) - 1))

    def between(self, start: float, end: float) -> Iterator[bytes]:
        for time, line in self.onward(self.offset_of(start)):
            if time > end:
                return
            yield line


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[_Lines | None]:
    try:
        file = path.open("rb")
    except OSError:
        yield None
        return
    with file:
        yield _Lines(file)


def samples_between(path: Path, start: float, end: float) -> list[TelemetrySample]:
    samples = []
    with _opened(path) as lines:
        for line in lines.between(start, end) if lines else ():
            with contextlib.suppress(ValidationError):
                samples.append(TelemetrySample.model_validate_json(line))
    return samples


def _last_time(path: Path) -> float:
    """Infinite if there is none."""
    with _opened(path) as lines:
        return lines.last_time() if lines else math.inf


def last_samples(path: Path, seconds: float) -> list[TelemetrySample]:
    last = _last_time(path)
    return samples_between(path, last - seconds, last)


@dataclass(frozen=True)
class _Point:
    time: float
    end: float
    count: int
    keys: tuple[tuple[str, Quantity], ...]
    values: NDArray[np.float64]
    """A row of the lowest, mean and highest for each key."""
    reach: float = _GAP_SECONDS
    """A next point that is further off than this comes after a gap."""


@functools.lru_cache(maxsize=64)
def _shared(keys: tuple[tuple[str, Quantity], ...]) -> tuple[tuple[str, Quantity], ...]:
    return keys


@functools.lru_cache(maxsize=2 * _MOST_POINTS + 200)
def _point(line: bytes, is_sample: bool, of_run: bool) -> _Point | None:
    """Cached, since a live page asks for nearly the same lines each second."""
    try:
        if is_sample:
            sample = TelemetrySample.model_validate_json(line)
            time, end, count, values = sample.time, sample.time, 1, _values(sample, of_run)
        else:
            summary = Summary.model_validate_json(line)
            time, end, count, values = summary.time, summary.end, summary.count, summary.values
    except ValidationError:
        return None
    keys = tuple((device, quantity) for device, each in values.items() for quantity in each)
    rows = [row for each in values.values() for row in each.values()]
    return _Point(time, end, count, _shared(keys), np.array(rows, np.float64).reshape(-1, 3))


@dataclass
class _Reader:
    files: dict[int, _Lines]
    of_run: bool
    width: float
    is_complete: bool = True

    def points(self, seconds: int, start: float, end: float) -> list[_Point]:
        """Whatever that file lacks comes from the finer ones: the newest, and the last before each kill."""
        if seconds == 1:
            return self._samples(start, end)
        finer, points = _SECONDS[_SECONDS.index(seconds) - 1], list[_Point]()
        for line in self.files[seconds].between(start, end) if seconds in self.files else ():
            if point := _point(line, False, self.of_run):
                if not points or point.time - start > _GAP_SECONDS:
                    points += self.points(finer, start, math.nextafter(point.time, 0))
                points.append(point)
                start = math.nextafter(point.end, math.inf)
        return points + self.points(finer, start, end)

    def _samples(self, start: float, end: float) -> list[_Point]:
        if not (lines := self.files.get(1)) or start > end:
            return []
        first, last = lines.offset_of(start), lines.offset_of(math.nextafter(end, math.inf))
        length = len(next(lines.onward(first), (0, b"\n"))[1])
        most = max(2 * _GAP_SECONDS, math.ceil(1.2 * _MOST_POINTS * (end - start) / self.width))
        if (last - first) // length <= most:
            return [point for line in lines.between(start, end) if (point := _point(line, True, self.of_run))]
        self.is_complete = False
        # A stride that changes only when the file doubles keeps a chart from flickering as it grows.
        stride = 1 << ((last - first) // most).bit_length()
        offsets = [first, *range(first + -first % stride, last, stride), last - 1]
        chosen = dict(found for offset in offsets if (found := next(lines.onward(offset), None)))
        points = (_point(line, True, self.of_run) for line in chosen.values())
        return [replace(point, reach=_GAP_SECONDS + 3 * stride / length) for point in points if point]


def read_history(samples: Path, of_run: bool, start: float | None = None, end: float | None = None) -> TelemetryHistory:
    with contextlib.ExitStack() as stack:
        opened = {seconds: stack.enter_context(_opened(summary_file(samples, seconds))) for seconds in _SECONDS}
        files = {seconds: lines for seconds, lines in opened.items() if lines and lines.time_at(0) < math.inf}
        if not files:
            return TelemetryHistory(None, None, 1, True, [], [])
        begins = {seconds: lines.time_at(0) for seconds, lines in files.items()}
        first, last = min(begins.values()), max(lines.last_time() for lines in files.values())
        start, end = first if start is None else max(first, start), last if end is None else min(last, end)
        # A bounded history has lost the finer files' older lines.
        least = min(seconds for seconds, time in begins.items() if time <= start)
        seconds = next((each for each in _SECONDS if each >= max(least, (end - start) / _MOST_POINTS)), _SECONDS[-1])
        # With a point beyond each end, so that a line reaches both edges of its chart.
        lower, upper = start // seconds * seconds - seconds, end // seconds * seconds + 2 * seconds
        reader = _Reader(files, of_run, max(1, upper - lower))
        points = reader.points(seconds, lower, math.nextafter(upper, 0)) if start <= end else []
    return TelemetryHistory(first, last, seconds, reader.is_complete, *_curves(points, seconds))


def _curves(points: list[_Point], seconds: int) -> tuple[list[float], list[Curve]]:
    """Points that share a span of `seconds` are joined, and an empty one is put in each gap."""
    if not points:
        return [], []
    layouts = {id(point.keys): point.keys for point in points}
    keys = sorted({key for each in layouts.values() for key in each}, key=_in_natural_order)
    columns = {name: [keys.index(key) for key in each] for name, each in layouts.items()}
    table = np.full((len(points), len(keys), 3), np.nan)
    for row, point in zip(table, points, strict=True):
        row[columns[id(point.keys)]] = point.values
    starts, ends, counts, reaches = np.array([(each.time, each.end, each.count, each.reach) for each in points]).T
    after_gap = np.append(False, starts[1:] - ends[:-1] > reaches[:-1])
    firsts = np.flatnonzero(after_gap | (np.diff(starts // seconds, prepend=-1) != 0) | (seconds == 1))
    weights = counts[:, None] * np.isfinite(table[..., 1])
    with np.errstate(invalid="ignore"):
        means = np.add.reduceat(weights * np.nan_to_num(table[..., 1]), firsts) / np.add.reduceat(weights, firsts)
    joined = np.array(
        [np.fmin.reduceat(table[..., 0], firsts), means.round(1), np.fmax.reduceat(table[..., 2], firsts)]
    )
    times = (starts[firsts] + np.maximum.reduceat(ends, firsts)) / 2
    gaps = np.flatnonzero(after_gap[firsts])
    times, joined = np.insert(times, gaps, (times[gaps - 1] + times[gaps]) / 2), np.insert(joined, gaps, np.nan, 1)
    values = np.where(np.isnan(joined), np.array(None), joined).transpose(2, 0, 1).tolist()
    curves = [
        Curve(device, _kind(device), quantity, *rows) for (device, quantity), rows in zip(keys, values, strict=True)
    ]
    return times.tolist(), curves


def _kind(device: str) -> Kind:
    return "host" if device == HOST_NAME else "rank" if device.startswith("Rank") else "gpu"


def _in_natural_order(key: tuple[str, Quantity]) -> tuple[Kind, list[int], tuple[str, Quantity]]:
    return _kind(key[0]), [int(number) for number in re.findall("[0-9]+", key[0])], key
