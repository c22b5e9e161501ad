"""From timings to the speed part's figures, tables and judgements."""

import math
from collections.abc import Sequence
from typing import get_args

from trainwright.backend.manager.gpu_report.cases import TIMED_STEPS, WARM_UP_STEPS, Case, rated_flops
from trainwright.backend.manager.gpu_report.loops import Timing
from trainwright.backend.manager.gpu_report.report import Loop, Measurement, Part, Table
from trainwright.backend.preflight.check import Plan
from trainwright.backend.telemetry.readings import GpuReading
from trainwright.backend.units import MISSING, number, percent, size

_SPEED_UP_TARGET, _MFU_TARGET = 1.3, 0.45
LOSS_TOLERANCE = {"fp32": 1e-4, "bf16": 2e-2, "fp16": 2e-2}


class Figures:
    def __init__(self, part: Part, cases: Sequence[Case], gpus: Sequence[GpuReading]) -> None:
        self._part, self._names = part, {gpu.uuid: gpu.name or "" for gpu in gpus}
        self._cases = {
            case: {
                loop: Measurement(model=case.model, method=case.method, loop=loop, reason="cut: not reached")
                for loop in get_args(Loop)
            }
            for case in cases
        }
        self._on_gpu, self._rated, self._measured_peak = False, 0.0, 0.0
        self._notes: list[str] = []
        part.measurements = [each for loops in self._cases.values() for each in loops.values()]
        self._tabulate()

    def skip(self, case: Case, reason: str, loop: Loop | None = None) -> None:
        for each in self._cases[case].values():
            if loop in (None, each.loop):
                each.reason = reason
        self._tabulate()

    def add(self, case: Case, loop: Loop, plan: Plan, timing: Timing | None) -> None:
        if timing is None:
            self.skip(case, "out of memory (OOM), even a row at a time with activation checkpointing", loop)
            return
        found, ours, compute = self._cases[case][loop], self._cases[case]["trainwright"], plan.compute
        speed = case.rows * case.length / timing.step_seconds
        found.reason, found.tokens_per_second = None, speed * compute.processes
        found.flops_per_second = speed * case.flops_per_token(plan.recipe.trainable_parameters)
        found.peak_bytes, found.first_loss, found.settings = timing.peak_bytes, timing.first_loss, timing.settings
        if found is ours:
            # The peak on a GPU is what torch reserved, which leaves out CUDA's context.
            found.estimated_peak_bytes = plan.estimate.peak_bytes - plan.estimate.parts["runtime"] * bool(compute.gpus)
            self._part.may_be_cut = True
        elif not ours.reason:
            gap, limit = abs((ours.first_loss or math.nan) - (found.first_loss or math.nan)), LOSS_TOLERANCE
            if not gap <= limit[compute.precision]:
                self._part.problems.append(
                    f"{case.title}: our first loss is {gap:.1e} from that of {loop}, on the same weights and tokens."
                )
        self._on_gpu = bool(compute.gpus)
        self._rated = (rated_flops(self._names[compute.gpus[0]]) or 0) if compute.gpus else 0
        self._measured_peak = max(self._measured_peak, timing.peak_flops_per_second)
        peak = self._rated or self._measured_peak
        for each in self._part.measurements:
            each.mfu = each.flops_per_second / peak if each.flops_per_second and peak else None
        others = [note for note in self._part.notes if note not in self._notes]
        self._notes = self._method(case, compute.precision)
        self._part.notes = self._notes + others
        self._tabulate()

    def summary(self) -> str:
        measured = sum(not loops["trainwright"].reason for loops in self._cases.values())
        met, missed = self._targets_met.count(True), self._targets_met.count(False)
        targets = f"Targets: {met} met, {missed} missed." if self._on_gpu else "The targets apply only to a GPU."
        return f"{measured} of {len(self._cases)} cases were measured. {targets}"

    def _tabulate(self) -> None:
        self._targets_met: list[bool] = []
        headers = ["Case", "Speed / stock", f"Speed / stock + Liger (target {_SPEED_UP_TARGET})"]
        ours = Table(headers=[*headers, f"MFU (target {_MFU_TARGET:.0%})", "Peak / estimate"], rows=[])
        headers = ["Case", "Loop", "Tokens/s", "MFU", "Peak memory", "Estimate", "First loss", "Settings, or why not"]
        every = Table(headers=headers, rows=[])
        for case, loops in self._cases.items():
            own = loops["trainwright"]
            plain, liger = (_ratio(own.tokens_per_second, loops[loop].tokens_per_second) for loop in get_args(Loop)[1:])
            judged = [self._against(liger, _times(liger), _SPEED_UP_TARGET)]
            judged.append(self._against(own.mfu, percent(own.mfu), _MFU_TARGET))
            ours.rows.append(
                [case.title, _times(plain), *judged, _times(_ratio(own.peak_bytes, own.estimated_peak_bytes))]
            )
            for each in loops.values():
                speed = [number(each.tokens_per_second), percent(each.mfu)]
                memory = [size(each.peak_bytes), size(each.estimated_peak_bytes)]
                loss = MISSING if each.first_loss is None else f"{each.first_loss:.4f}"
                every.rows.append([case.title, each.loop, *speed, *memory, loss, each.reason or each.settings])
        self._part.tables[:2] = [ours, every]

    def _against(self, value: float | None, shown: str, target: float) -> str:
        if not (value and self._on_gpu):
            return shown
        self._targets_met.append(value >= target)
        return f"{shown}: {'met' if value >= target else 'missed'}"

    def _method(self, case: Case, precision: str) -> list[str]:
        measured = f"{number(self._measured_peak / 1e12 or None)} TFLOP/s"
        peak = (
            f"the data sheet's dense {number(self._rated / 1e12)} TFLOP/s (a large matmul reached {measured} here)"
            if self._rated
            else f"the {measured} that a large matmul reached here, which flatters it beside a data sheet's figure"
        )
        return [
            f"Llamas with random weights, in {precision}; trained weights are fp32, and LoRA has rank 16 on every "
            f"linear layer. Every loop gets the same {case.rows} rows of {case.length:,} random tokens a step for each "
            f"device, with no padding. Speed is the median of {TIMED_STEPS} steps, after {WARM_UP_STEPS} to warm up.",
            "The stock loop is transformers and peft with SDPA, autocast, clipping and fused AdamW. It takes the "
            "largest micro-batch that fits, and activation checkpointing only if none does.",
            "MFU is counted alike for all: for each token, 6 FLOPs a trained matmul weight, 4 a frozen one, and "
            f"6 × layers × width × row length for causal attention. Recomputation does not count. The peak is {peak}.",
            "Peak memory is what torch reserved, so the estimate is given without CUDA's context."
            if self._on_gpu
            else "Peak memory is the process's largest resident size.",
        ]


def _ratio(value: float | None, other: float | None) -> float | None:
    return value / other if value and other else None


def _times(ratio: float | None) -> str:
    return MISSING if ratio is None else f"{ratio:.2f}×"
