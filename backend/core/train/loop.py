"""The one training loop, for every task and strategy."""

import math
import time
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from trainwright.backend.checkpoints.manifest import TrainerState
from trainwright.backend.config.schema import Split
from trainwright.backend.core.batching.collators import Batch
from trainwright.backend.core.batching.plan import Rows, step_rows, step_seed
from trainwright.backend.core.kernels.selection import Kernels
from trainwright.backend.core.monitor import observation
from trainwright.backend.core.monitor.reporter import Reporter, finite
from trainwright.backend.core.monitor.throughput import Stopwatch
from trainwright.backend.core.save.checkpoint import write_checkpoint
from trainwright.backend.core.save.finalize import Finalizer
from trainwright.backend.core.tasks.base import Task
from trainwright.backend.core.tasks.samples import sample_answers
from trainwright.backend.core.train.schedule import adjust_loss_scale, judge_patience, learning_rate
from trainwright.backend.data.tokenize.tokens import TokenRows
from trainwright.backend.errors import TrainwrightError, disk_full
from trainwright.backend.store.events import Alert, Evaluation, Observation, Observed, Saved, StepMetrics
from trainwright.backend.store.model_description import read_description
from trainwright.backend.store.run_folder import RunFolder
from trainwright.backend.telemetry.host import free_disk_bytes

_MOST_BAD_STEPS = 5
_LAST_SAVE_SECONDS = 60
_EVALUATION_EPOCH = 2**32 - 1
"""No training epoch has this number, and every evaluation does: they all see the same masks."""


@dataclass(frozen=True)
class Requests:
    """What any rank's clock or view of the folder asks for. It travels with the step's totals, so all ranks agree."""

    stop: bool
    save: bool


class Loop:
    def __init__(
        self, run: RunFolder, task: Task, reporter: Reporter, progress: TrainerState, kernels: Kernels
    ) -> None:
        self.run, self.task, self.reporter, self.progress = run, task, reporter, progress
        self.spec, self.strategy, self.group = task.spec, task.strategy, task.group
        self.data = TokenRows.open(run.data("train"))
        self.held_out = TokenRows.open(run.data("eval")) if self.spec.data.eval_rows else None
        # The end of a schedule can bring a rate too small to move anything, so a run resumed there is not judged.
        self._moved = progress.step > 0.9 * self.spec.recipe.steps
        self._kernels, self._finalizer = kernels, Finalizer()
        self._bad_steps = 0
        self._saved_at = time.monotonic()
        self._clock = Stopwatch(self.spec, read_description(run.base_model), self.group)

    def choose_kernels(self) -> None:
        def trial_pass() -> None:
            with self.strategy.evaluating():
                self.strategy.forward(partial(self.task.trial_pass, self.data))

        step = self.progress.step
        self.reporter.enter("choosing kernels", step)
        for message in self._kernels.choose(self.run, step > 0, trial_pass, self.reporter.beat_if_due):
            self.reporter.record(Alert(step=step, message=message))
        self.reporter.enter("preparing", step)

    def train(self) -> None:
        try:
            self._train()
        except BaseException:
            self._finalizer.wait(_LAST_SAVE_SECONDS)  # A restart would go on from it.
            raise
        self._finalizer.wait()

    def _train(self) -> None:
        recipe, progress = self.spec.recipe, self.progress
        splits: dict[Split, TokenRows] = {"train": self.data}
        if self.held_out:
            splits["eval"] = self.held_out
        self.task.begin(self.run, progress.step, splits, self.reporter.beat_if_due)
        self.observe()
        if progress.step == 0:
            self.evaluate()
        while progress.step < recipe.steps and not progress.ended_early:
            self._finalizer.wait(0)
            requests = self.step()
            last = progress.step == recipe.steps
            evaluation_due = last or progress.step % recipe.eval_every_steps == 0
            save_due = last or any(progress.step % every == 0 for every in recipe.save_every_steps)
            # A stop does not wait for an evaluation, unless one left out could change where the run ends.
            needed = last or self.spec.config.eval.patience or not requests.stop
            scores = self.evaluate() if evaluation_due and needed else {}
            if save_due or requests.save or requests.stop or progress.ended_early:
                self.save(scores)
            if requests.stop:
                break

    def step(self) -> Requests:
        config, progress, strategy, clock = self.spec.config, self.progress, self.strategy, self._clock
        step, began = progress.step + 1, time.perf_counter()
        clock.lap(None)
        self.reporter.enter("training", step)
        torch.manual_seed(step_seed(config.seed, step, self.group.rank))
        epoch, rows = step_rows(
            step, len(self.data), config.train.batch_size, config.seed if config.data.shuffle else None
        )

        self.task.prepare(self.data, rows)
        clock.lap("forward")

        # One denominator for the whole step. Strategies average gradients over ranks, which the factor undoes.
        scale = progress.loss_scale
        weight = scale * self.group.size / self.task.count(self.data, rows, epoch)
        shares = self.task.my_share(self.data, rows)
        losses = [
            self._train_on(share, epoch, weight, last=number == len(shares)) for number, share in enumerate(shares, 1)
        ]
        overdue = time.monotonic() - self._saved_at >= 60 * config.checkpoint.every_minutes
        total, squared_norm, stop, save, pace_due, *paces = self.group.sum(
            torch.stack(losses).sum(),
            strategy.squared_norm_share(),
            *(self.run.asked_to_stop(), overdue, clock.is_due, *clock.own_pace()),
        )
        clock.lap("waiting")
        loss, norm = total / (scale * self.group.size), math.sqrt(squared_norm) / scale
        rate = learning_rate(step, config.train.schedule, self.spec.recipe)
        sound = math.isfinite(loss) and math.isfinite(norm)
        if sound:
            self._update(step, rate, norm, scale)
        strategy.drop_gradients()
        clock.lap("update")

        tokens, seconds = int(self.data.lengths[rows].sum()), time.perf_counter() - began
        progress.step, progress.tokens_seen = step, progress.tokens_seen + tokens
        scaled = self.spec.compute.precision == "fp16"
        self.reporter.record(
            StepMetrics(
                step=step,
                loss=finite(loss),
                learning_rate=rate,
                grad_norm=finite(norm),
                tokens=tokens,
                tokens_seen=progress.tokens_seen,
                step_seconds=seconds,
                updated=sound,
                loss_scale=scale if scaled else None,
            )
        )
        if pace := clock.end_step(step, seconds, paces, pace_due > 0):
            self.reporter.record(pace)
        # Under fp16 a gradient that overflows is the scale finding its level, not a fault.
        overflowed = not sound and math.isfinite(loss) and scale > 1
        if scaled:
            adjust_loss_scale(progress, overflowed)
        if sound:
            self._bad_steps = 0
        elif not overflowed:
            self._alert_non_finite(rows, "gradient" if math.isfinite(loss) else "loss")
        return Requests(stop > 0, save > 0)

    def _batch(self, data: TokenRows, share: Rows, epoch: int) -> Batch:
        return self.task.batch(data, share or [data.shortest], epoch)

    def _train_on(self, share: Rows, epoch: int, weight: float, last: bool) -> Tensor:
        self.reporter.beat_if_due()
        batch = self._batch(self.data, share, epoch)
        if share:
            self._clock.count(int(self.data.lengths[share].sum()) - batch.spared_tokens, len(batch.targets))
        self._clock.lap("batching")
        loss = self._accumulate(batch, weight if share else 0.0, last)
        self._clock.lap("backward")
        return loss

    def _accumulate(self, batch: Batch, weight: float, last: bool) -> Tensor:
        with self.strategy.accumulating(last):
            loss = self.strategy.forward(partial(self.task.loss, batch, weight))
            self._clock.lap("forward" if weight else None)
            with torch.profiler.record_function(observation.BACKWARD_MARK):
                self.strategy.backward(loss)
        return loss.detach()

    def observe(self) -> None:
        """A real row, forward and backward, by the path of every step. A whole step would swell the profiler."""
        # Padding brings a mask, which can change the kernel, so a padded task gets a second row of another length.
        longer = np.flatnonzero(self.data.lengths > self.data.lengths.min())[: int(self.task.padded)]
        rows = [self.data.shortest, *longer.tolist()]
        self.task.prepare(self.data, rows)

        def rehearse() -> None:
            self._accumulate(self.task.batch(self.data, rows, 0), 0.0, last=True)
            self.strategy.drop_gradients()

        if self.spec.compute.compile:
            rehearse()  # Tracing calls operators too, and those would be taken for ones that ran.
        self._kernels.dispatcher.calls.clear()
        with observation.operators_run() as operators:
            rehearse()
        entries = observation.observe_first_pass(operators, self.strategy) | self.task.observations
        entries |= self._kernels.observations()
        self.reporter.record(Observed(step=self.progress.step, entries=entries))
        observation.require_as_asked(entries, self.strategy)
        if not self.progress.step:
            self._kernels.require_as_asked(entries["kernels"])

    def _update(self, step: int, rate: float, norm: float, scale: float) -> None:
        limit = self.spec.config.train.max_grad_norm
        factor = (min(1.0, limit / (norm + 1e-6)) if limit else 1.0) / scale
        if self._moved or not rate or not norm:
            self.strategy.update(rate, factor)
            return
        self._moved = True
        entries: dict[str, Observation] = {}
        try:
            with observation.weights_must_move(self.strategy, step, entries):
                self.strategy.update(rate, factor)
        finally:
            self.reporter.record(Observed(step=step, entries=entries))

    def _alert_non_finite(self, rows: Rows, what: str) -> None:
        places = "; ".join(self.data.place(row) for row in sorted(rows)[:16]) + ("; …" if len(rows) > 16 else "")
        message = f"The {what} was not finite, so this step made no update. Its rows: {places}"
        self.reporter.record(Alert(step=self.progress.step, message=message))
        self._bad_steps += 1
        if self._bad_steps == min(_MOST_BAD_STEPS, self.spec.recipe.steps):
            raise TrainwrightError(
                f"The {what} was not finite in {self._bad_steps} steps in a row. Lower train.learning_rate, use bf16 "
                "or fp32 in place of fp16, or look at the rows that the alerts name."
            )

    def evaluate(self) -> dict[str, float | None]:
        if self.held_out is None:
            return {}
        data, rows = self.held_out, list(range(len(self.held_out)))
        totals: Tensor | float = 0.0
        self.reporter.enter("evaluating", self.progress.step)
        self.task.prepare(data, rows)
        with self.strategy.evaluating():
            for share in self.task.my_share(data, rows):
                self.reporter.beat_if_due()
                sums = self.strategy.forward(partial(self.task.totals, self._batch(data, share, _EVALUATION_EPOCH)))
                totals = totals + sums.double() * bool(share)
        overall = self.group.sum(totals)
        scores = self.task.scores(overall, self.task.count(data, rows, _EVALUATION_EPOCH)) | self.task.generated_scores(
            data
        )
        reported = {name: finite(score) for name, score in scores.items()}
        confusion, samples = self.task.confusion(overall), sample_answers(self.task, data)
        self.reporter.record(
            Evaluation(step=self.progress.step, scores=reported, rows=len(rows), confusion=confusion, samples=samples)
        )
        if self.progress.step < self.spec.recipe.steps and (
            cause := judge_patience(self.progress, reported, self.spec)
        ):
            self.reporter.record(Alert(step=self.progress.step, message=cause))
        return reported

    def save(self, scores: dict[str, float | None]) -> None:
        began = time.monotonic()
        self.reporter.enter("saving", self.progress.step)
        self._finalizer.wait()
        needed = self.spec.estimate.checkpoint_bytes
        if self.group.rank == 0 and (free := free_disk_bytes(self.run.path)) < needed:
            raise TrainwrightError(disk_full(needed, free))
        draft = write_checkpoint(self.run, self.strategy, self.task.network, self.progress, scores)
        self._saved_at = time.monotonic()
        saved = Saved(step=self.progress.step, seconds=self._saved_at - began)
        self._finalizer.start(draft, partial(self.reporter.record, saved))
