"""The memory for each further token of one long row: each loop at two lengths, with LoRA and checkpointing."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from trainwright.backend.errors import TrainwrightError
from trainwright.backend.manager.gpu_report.cases import Case
from trainwright.backend.manager.gpu_report.figures import LOSS_TOLERANCE
from trainwright.backend.manager.gpu_report.loops import Timing, obstacle_to, stock_process, time_ours
from trainwright.backend.manager.gpu_report.report import LongRow, LongRowLoop
from trainwright.backend.manager.gpu_report.sheet import Sheet
from trainwright.backend.preflight.check import Plan
from trainwright.backend.units import MISSING, number, size

_SHORTER = 3
"""The first length is this many times shorter than the case's."""
_LEAN: LongRowLoop = "trainwright, tiles and offloading"
_LOOPS: tuple[LongRowLoop, ...] = (_LEAN, "stock", "stock + Liger", "trainwright")
"""The most telling first, since time may run out."""

Planner = Callable[[Case, dict[str, bool]], Plan]
Timer = Callable[[], Timing | None]


class LongRows:
    def __init__(self, sheet: Sheet, case: Case, on_gpu: bool) -> None:
        self._on_gpu = on_gpu
        self._sheet, self._case, self._lengths = sheet, case, [case.length // _SHORTER, case.length]
        self._found = [LongRow(loop=loop, lengths=self._lengths, reason="cut: not reached") for loop in _LOOPS]
        sheet.part.long_rows, self._tolerance = self._found, 0.0
        peaks = (f"Peak at {length:,} tokens" for length in self._lengths)
        headers = ["Each further token", *peaks, f"Tokens/s at {case.length:,}", "First loss", "Settings, or why not"]
        self._rows = sheet.table(f"One long row: {case.title}", *headers)
        self._tabulate()

    def skip(self, reason: str) -> None:
        for each in self._found:
            each.reason = reason
        self._tabulate()

    def measure(self, plan_for: Planner) -> None:
        with ExitStack() as processes:
            timers = [self._timers(found, plan_for, processes) for found in self._found]
            for found, both in zip(self._found, timers, strict=True):
                if both:
                    self._sheet.say(f"One long row: {found.loop}.")
                    self._measure(found, both)
                self._tabulate()

    def _timers(self, found: LongRow, plan_for: Planner, processes: ExitStack) -> list[Timer]:
        """One for each length, since a process keeps only its highest peak; or none, and the reason in `found`."""
        is_lean = found.loop == _LEAN
        if found.loop == "trainwright" and not self._on_gpu:
            found.reason = "on a CPU nothing is offloaded, so only the run with tiles is measured"
            return []
        offloads = is_lean and self._on_gpu
        compute = {"activation_checkpointing": True, "tiled_mlp": is_lean, "activation_offloading": offloads}
        plans = [plan_for(replace(self._case, length=length), compute) for length in self._lengths]
        self._tolerance = LOSS_TOLERANCE[plans[0].compute.precision]
        if found.loop == "stock" or found.loop == "stock + Liger":
            if reason := obstacle_to(found.loop, plans[0]):
                found.reason = reason
                return []
            stock = [processes.enter_context(stock_process(plan, liger=found.loop != "stock")) for plan in plans]
            return [partial(each.time, self._sheet, plan) for each, plan in zip(stock, plans, strict=True)]
        return [partial(time_ours, self._sheet, plan) for plan in plans]

    def _measure(self, found: LongRow, timers: list[Timer]) -> None:
        try:
            short, long = (timer() for timer in timers)
        except TrainwrightError as error:
            found.reason = f"failed: {error}"
            self._sheet.part.problems.append(f"One long row, {found.loop}: {error}")
            return
        if not (short and long and short.peak_bytes and long.peak_bytes):
            found.reason = f"out of memory (OOM) at {self._lengths[bool(short)]:,} tokens"
            return
        found.reason, found.peak_bytes = None, [short.peak_bytes, long.peak_bytes]
        found.bytes_per_token = max(0, long.peak_bytes - short.peak_bytes) / (self._lengths[1] - self._lengths[0])
        found.tokens_per_second = self._case.length / long.step_seconds
        found.first_loss, found.settings = long.first_loss, long.settings
        first = next(each for each in self._found if not each.reason)
        gap = abs((first.first_loss or math.nan) - (found.first_loss or math.nan))
        if not gap <= self._tolerance:
            message = f"One long row: the first losses of {first.loop} and of {found.loop} are {gap:.1e} apart."
            self._sheet.part.problems.append(message)

    def _tabulate(self) -> None:
        self._rows[:] = [
            [
                each.loop,
                size(each.bytes_per_token),
                *(map(size, each.peak_bytes) if each.peak_bytes else [MISSING, MISSING]),
                number(each.tokens_per_second),
                MISSING if each.first_loss is None else f"{each.first_loss:.4f}",
                each.reason or each.settings,
            ]
            for each in self._found
        ]
