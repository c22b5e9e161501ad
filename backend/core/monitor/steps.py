"""Watching each step: its metrics and timing, that the weights move, and that its loss is finite."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from trainwright.backend.checkpoints.manifest import TrainerState
from trainwright.backend.core.batching.collators import Batch
from trainwright.backend.core.monitor.observation import weights_must_move
from trainwright.backend.core.monitor.reporter import Reporter
from trainwright.backend.core.monitor.throughput import Stopwatch
from trainwright.backend.core.strategies.base import Strategy
from trainwright.backend.core.tasks.base import Conclusion, Step
from trainwright.backend.errors import FixableError
from trainwright.backend.store.events import Alert, Observation, Observed, StepMetrics
from trainwright.backend.store.model_description import read_description
from trainwright.backend.store.run_folder import RunFolder
from trainwright.backend.units import finite

_MOST_BAD_STEPS = 5


class StepMonitor:
    def __init__(self, run: RunFolder, strategy: Strategy, reporter: Reporter, progress: TrainerState) -> None:
        self._strategy, self._spec, self._reporter, self._progress = strategy, strategy.spec, reporter, progress
        self.clock = Stopwatch(self._spec, read_description(run.base_model), strategy.group)
        # The end of a schedule can bring a rate too small to move anything, so a run resumed there is not judged.
        self._moved = progress.step > 0.9 * self._spec.recipe.steps
        self._bad_steps = 0

    def begin(self, number: int) -> None:
        self._number, self._began = number, time.perf_counter()
        self.clock.lap(None)
        self._reporter.enter("training", number)

    def timed(self, step: Step) -> Iterator[tuple[Batch, bool, bool]]:
        """Each micro-batch, whether it is a filler, and whether it is the last."""
        # A task may have run the model to prepare the step.
        self.clock.lap("sampling" if self._spec.config.task_spec.samples else "forward")
        for number, each in enumerate(step.micro_batches, 1):
            self._reporter.beat_if_due()
            batch = each.collate()
            if each.tokens:
                self.clock.count(each.tokens - batch.spared_tokens, len(batch.targets), batch.image_tokens)
                self.clock.discount(batch.skipped_weights)
            self.clock.lap("batching")
            yield batch, not each.tokens, number == len(step.micro_batches)
            self.clock.lap("backward")

    @contextmanager
    def watching_update(self, rate: float, grad_norm: float) -> Iterator[None]:
        if self._moved or not rate or not grad_norm:
            yield
            return
        self._moved = True
        entries: dict[str, Observation] = {}
        try:
            with weights_must_move(self._strategy, self._number, entries):
                yield
        finally:
            self._reporter.record(Observed(step=self._number, entries=entries))

    def end(
        self, step: Step, conclusion: Conclusion, loss: float, grad_norm: float, rate: float, overflowed: bool
    ) -> None:
        self.clock.lap("update")
        if conclusion.observed:
            self._reporter.record(Observed(step=self._number, entries=conclusion.observed))
        if conclusion.samples:
            self._reporter.keep(conclusion.samples)
        metrics = StepMetrics(
            step=self._number,
            loss=finite(loss),
            learning_rate=rate,
            grad_norm=finite(grad_norm),
            tokens=step.tokens,
            tokens_seen=self._progress.tokens_seen,
            step_seconds=time.perf_counter() - self._began,
            updated=math.isfinite(loss) and math.isfinite(grad_norm),
            loss_scale=self._progress.loss_scale if self._spec.compute.precision == "fp16" else None,
            reward=conclusion.sampling.reward if conclusion.sampling else None,
            sampling=conclusion.sampling,
        )
        self._reporter.record(metrics)
        if pace := self.clock.end_step(self._number, metrics.step_seconds):
            self._reporter.record(pace)
        if metrics.updated:
            self._bad_steps = 0
        elif not overflowed:
            self._alert_non_finite(step, "gradient" if math.isfinite(loss) else "loss")

    def _alert_non_finite(self, step: Step, what: str) -> None:
        message = f"The {what} was not finite, so this step made no update. Its rows: {step.source()}"
        self._reporter.record(Alert(step=self._number, message=message))
        self._bad_steps += 1
        if self._bad_steps == min(_MOST_BAD_STEPS, self._spec.recipe.steps):
            lower_rate = f"train.learning_rate={self._spec.recipe.learning_rate / 10:.3g}"
            raise FixableError(
                f"The {what} was not finite in {self._bad_steps} steps in a row. Lower train.learning_rate, use bf16 "
                "or fp32 instead of fp16, or look at the rows that the alerts name.",
                "compute.precision=fp32" if self._spec.compute.precision == "fp16" else lower_rate,
            )
