"""Noticing that a run has stopped making progress, and finding out who holds it up."""

import contextlib
import signal
import time
from collections import deque
from collections.abc import Callable, Sequence

import psutil

from trainwright.backend.config.schema import Auto
from trainwright.backend.errors import InputError
from trainwright.backend.store.files import read_record, read_tail
from trainwright.backend.store.records import Heartbeat, RankReport, Stall
from trainwright.backend.store.run_folder import RunFolder
from trainwright.backend.telemetry.host import rank_process
from trainwright.backend.units import duration

_LEAST_AUTO_SECONDS = 120
_SLOW_WORK_SECONDS = 900
"""Loading and saving may block this long in the disk or network with no sign of work at all."""
_SLOW_PHASES = ("starting", "loading the model", "choosing kernels", "preparing", "saving", "done")
_ANSWER_SECONDS = 5


class StallClock:
    """By the supervisor's own clock, which neither another node's time nor a laptop's sleep can move."""

    def __init__(self, asked: Auto | float, now: Callable[[], float] = time.monotonic) -> None:
        self._asked, self._now = asked, now
        self._moved_at = now()
        self._seen: list[float] = []
        self._steps: set[int] = set()
        self._pauses: deque[float] = deque([0.0], maxlen=1000)
        self._slow = True

    def stalled_for(self, beats: Sequence[Heartbeat], any_stopped: Callable[[], bool]) -> float | None:
        quiet = self._now() - self._moved_at
        if (seen := [beat.time for beat in beats]) != self._seen:
            if not self._slow:
                self._pauses.append(quiet)
            self._seen, self._moved_at = seen, self._now()
            self._slow = all(beat.phase in _SLOW_PHASES for beat in beats)
            if len(self._steps) < 2:
                self._steps.update(beat.step for beat in beats if beat.phase == "training")
            return None
        limit = max(_LEAST_AUTO_SECONDS, 10 * max(self._pauses)) if self._asked == "auto" else self._asked
        patient = self._slow or (self._asked == "auto" and len(self._steps) < 2)
        if quiet <= limit or (patient and quiet <= _SLOW_WORK_SECONDS and not any_stopped()):
            return None
        return quiet


def investigate(run: RunFolder, attempt: int, ranks: int, quiet: float) -> Stall:
    beats = run.heartbeats(attempt)
    run.roll_call_file(attempt).touch()
    for beat in beats:
        if process := rank_process(beat, run):
            with contextlib.suppress(psutil.Error):
                process.send_signal(signal.SIGUSR2)
    deadline = time.monotonic() + _ANSWER_SECONDS
    while time.monotonic() < deadline and not all(run.answer_file(attempt, beat.rank).exists() for beat in beats):
        time.sleep(0.1)
    reports = [_answer(run, beat) for beat in beats]
    absent = sorted(set(range(ranks)) - {beat.rank for beat in beats})
    findings = [f"{_ranks(absent)} never began."] if absent else []
    summary = " ".join([f"No progress for {duration(quiet)}.", *findings, *_findings(reports)])
    return Stall(time=time.time(), summary=summary, ranks=reports)


def _answer(run: RunFolder, beat: Heartbeat) -> RankReport:
    try:
        return read_record(run.answer_file(beat.attempt, beat.rank), RankReport)
    except InputError:
        stack = read_tail(run.stack_file(beat.rank), 1 << 14).decode(errors="replace")
        place = beat.model_dump(include={"rank", "host", "step", "phase"})
        return RankReport(**place, frozen=True, collective=None, line=None, stack=stack)


def _ranks(numbers: Sequence[int]) -> str:
    shown = ", ".join(map(str, numbers[:8])) + (f" and {len(numbers) - 8} more" if len(numbers) > 8 else "")
    return f"Rank{'s' * (len(numbers) > 1)} {shown}"


def _findings(reports: Sequence[RankReport]) -> list[str]:
    """Those that hold the others up come first. Ranks in the same plight are named together."""
    some_wait = any(report.collective for report in reports)
    groups: dict[tuple[int, str, str], list[int]] = {}
    for report in reports:
        where = f"while {report.phase} at step {report.step}"
        if report.frozen:
            finding = (0, "frozen", f"{where}, on {report.host}, with no answer")
        elif report.in_kernel:
            finding = (0, "stuck in a GPU kernel", f"{where}, on {report.host}, launched before {report.line}")
        elif report.collective:
            finding = (2, f"waiting in {report.collective}", f"{where}, at {report.line}")
        else:
            finding = (1, "behind" if some_wait else "stuck", f"{where}, on {report.host}, at {report.line}")
        groups.setdefault(finding, []).append(report.rank)
    return [
        f"{_ranks(ranks)} {'is' if len(ranks) == 1 else 'are'} {state} {where}."
        for (_, state, where), ranks in sorted(groups.items())
    ]
