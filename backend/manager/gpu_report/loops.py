"""Timing one case: our real run, and the stock loop."""

import os
import statistics
import subprocess
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path

import numpy as np

from trainwright.backend.errors import TrainwrightError
from trainwright.backend.manager.gpu_report.cases import STEPS, WARM_UP_STEPS
from trainwright.backend.manager.gpu_report.processes import wait_until_gone
from trainwright.backend.manager.gpu_report.report import Loop
from trainwright.backend.manager.gpu_report.sheet import POLL_SECONDS, Sheet
from trainwright.backend.manager.run_info import read_history, read_run
from trainwright.backend.manager.scheduling.queue import begin_attempt
from trainwright.backend.manager.scheduling.submission import create_run
from trainwright.backend.manager.supervision.supervisor import run_to_its_end
from trainwright.backend.preflight.check import Plan
from trainwright.backend.store.benchmark import StockAnswer, StockJob
from trainwright.backend.telemetry.host import rank_process
from trainwright.backend.units import word
from trainwright.backend.workers import Worker, WorkerError, worker

_MOST_SECONDS = 150
"""For one loop, so that a hang does not cost every later case."""


@dataclass(frozen=True)
class Timing:
    step_ends: Sequence[float]
    first_loss: float | None
    peak_bytes: int | None
    settings: str
    peak_flops_per_second: float = 0

    @property
    def step_seconds(self) -> float:
        """From end to end by the clock, so that all that a loop does between steps counts."""
        return statistics.median(later - earlier for earlier, later in pairwise(self.step_ends[WARM_UP_STEPS - 1 :]))


def _settings(micro_batch_tokens: int, recompute: bool) -> str:
    return f"micro-batch of {micro_batch_tokens:,} tokens" + ", activation checkpointing" * recompute


def time_ours(sheet: Sheet, plan: Plan) -> Timing:
    """A run like any other, under its supervisor. It is killed after its timed steps, long before it would save."""
    run = create_run(sheet.folder / "runs", plan)
    descriptor, deadline = begin_attempt(run, plan.compute.gpus[: plan.compute.processes]), time.time() + _MOST_SECONDS
    with ThreadPoolExecutor(1) as pool:
        supervisor = pool.submit(run_to_its_end, run, descriptor)
        try:
            while not supervisor.done() and len(read_history(run).steps) < STEPS and time.time() < deadline:
                time.sleep(POLL_SECONDS)
            beats = run.heartbeats(run.state().attempt)
            ranks = [process for beat in beats if (process := rank_process(beat, run))]
        finally:
            run.kill_file.touch()
        supervisor.result()
    wait_until_gone(ranks)
    info, steps, compute = read_run(run), read_history(run).steps[:STEPS], run.spec().compute
    if len(steps) < STEPS or info.restarts:
        sheet.keep_log(run.log_file.read_text(errors="replace"))
    if len(steps) < STEPS:
        phase = beats[0].phase if beats else "starting"
        raise TrainwrightError(info.diagnosis or f"After {_MOST_SECONDS} s it was still {phase}, at step {len(steps)}.")
    # After a restart its figures are still worth having, but `auto` had chosen what did not work.
    (sheet.part.problems if info.restarts else sheet.part.notes).extend(f"{info.name}: {each}" for each in info.alerts)
    settings = [_settings(compute.micro_batch_tokens, compute.activation_checkpointing)]
    settings += ["tiled MLPs"] * compute.tiled_mlp + ["activation offloading"] * compute.activation_offloading
    settings += [f"{compute.strategy} ×{compute.processes}"] * (compute.processes > 1)
    settings += [f"{key}: {word(info.observed[key].ran)}" for key in ("attention", "kernels") if key in info.observed]
    peak = max(beat.peak_bytes for beat in run.heartbeats(run.state().attempt))
    return Timing([step.time for step in steps], steps[0].loss, peak, "; ".join(settings))


@dataclass(frozen=True)
class StockProcess:
    worker: Worker

    def time(self, sheet: Sheet, plan: Plan) -> Timing | None:
        """On the very rows of the plan. None if no setting fits in memory."""
        rows, tokens = plan.data.train, sheet.folder / "tokens.npy"
        np.save(tokens, np.reshape([rows[row].ids for row in range(len(rows))], (STEPS, len(rows) // STEPS, -1)))
        job = StockJob(
            model=Path(plan.source.name),
            tokens=tokens,
            device="cuda:0" if plan.compute.gpus else "cpu",
            precision=plan.compute.precision,
            adapter=plan.recipe.adapter,
            learning_rate=plan.recipe.learning_rate,
            always_checkpoints=plan.config.compute.activation_checkpointing is True,
        )
        try:
            result = self.worker.answer(StockAnswer, job, _MOST_SECONDS).root
        except subprocess.TimeoutExpired:
            self.worker.process.kill()
            self.worker.process.wait()
            raise TrainwrightError(f"It had not finished after {_MOST_SECONDS} s.") from None
        except WorkerError as error:
            sheet.keep_log(error.log)
            raise
        if result is None:
            return None
        settings = _settings(result.micro_batch_tokens, result.activation_checkpointing)
        return Timing(result.step_ends, result.first_loss, result.peak_bytes, settings, result.peak_flops_per_second)


def obstacle_to(loop: Loop, plan: Plan) -> str | None:
    if loop != "trainwright" and plan.compute.processes > 1:
        return "the stock loop takes one GPU, which this does not fit"
    if loop == "stock + Liger" and not plan.compute.gpus:
        return "Liger's kernels need a GPU"
    if loop == "stock + Liger" and not find_spec("liger_kernel"):
        return "liger-kernel is not installed"
    return None


@contextmanager
def stock_process(plan: Plan, liger: bool) -> Iterator[StockProcess]:
    """It imports its libraries while our run imports its own, and then waits."""
    defaults = {"OMP_NUM_THREADS": str(plan.compute.threads), "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    env = defaults | os.environ | {"CUDA_VISIBLE_DEVICES": "".join(plan.compute.gpus[:1])}
    with worker("stock-loop", *["liger"] * liger, env=env) as stock:
        yield StockProcess(stock)
