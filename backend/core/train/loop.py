"""The one training loop, for every task and strategy. It knows nothing of rows: the task hands it each step."""

import math
import time
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from trainwright.backend.checkpoints.manifest import TrainerState
from trainwright.backend.checkpoints.side_files import pin_file
from trainwright.backend.core.batching.collators import Batch
from trainwright.backend.core.batching.plan import step_seed
from trainwright.backend.core.monitor.observation import marked_backward
from trainwright.backend.core.monitor.reporter import Reporter
from trainwright.backend.core.monitor.steps import StepMonitor
from trainwright.backend.core.save.checkpoint import PendingCheckpoint
from trainwright.backend.core.save.finalize import Finalizer
from trainwright.backend.core.tasks.base import BetweenStepsError, Task
from trainwright.backend.core.tasks.evaluation import evaluate
from trainwright.backend.core.train.schedule import SaveBudget, adjust_loss_scale, clip_factor, judge_patience
from trainwright.backend.errors import TrainwrightError, disk_full
from trainwright.backend.store.events import Alert, Saved
from trainwright.backend.store.run_folder import RunFolder
from trainwright.backend.telemetry.host import free_disk_bytes

_LAST_SAVE_SECONDS = 60
_FEWER_SAVES = (
    "Saves take longer than planned, so some that cannot be the best checkpoint are left out. "
    "checkpoint.every_minutes still holds; set checkpoint.every_steps in a new run to keep every save."
)


@dataclass(frozen=True)
class Requests:
    """What any rank's clock or view of the folder asks for. It travels with the step's totals, so all ranks agree."""

    stop: bool
    save: bool
    fewer_saves: bool


class Loop:
    def __init__(self, run: RunFolder, task: Task, reporter: Reporter, progress: TrainerState) -> None:
        self.run, self.task, self.reporter, self.progress = run, task, reporter, progress
        self.spec, self.strategy, self.group = task.spec, task.strategy, task.group
        self._monitor = StepMonitor(run, self.strategy, reporter, progress)
        self._finalizer = Finalizer()
        self._saved_at, self._saved_step = time.monotonic(), progress.step
        self._budget, self._has_skipped = SaveBudget(self.spec), False

    def train(self) -> None:
        recipe, progress = self.spec.recipe, self.progress
        try:
            if progress.step == 0 or progress.owes_evaluation:
                self.evaluate()
            while progress.step < recipe.steps and not progress.ended_early:
                self._finalizer.wait(0)
                began = time.monotonic()
                requests = self.step()
                self._budget.count_step(time.monotonic() - began)
                last = progress.step == recipe.steps
                evaluation_due = last or progress.step % recipe.eval_every_steps == 0
                # A stop does not wait for an evaluation, unless one left out could change where the run ends.
                needed = last or self.spec.config.eval.patience or not requests.stop
                scores = self.evaluate() if evaluation_due and needed else {}
                if last or requests.save or requests.stop or progress.ended_early or self._save_due(requests, scores):
                    began = time.monotonic()
                    self.save(scores)
                    self._budget.count_save(time.monotonic() - began, scores)
                if requests.stop:
                    break
        except BetweenStepsError:
            self._save_what_stands()
            raise
        except BaseException:
            self._finalizer.wait_until_published(_LAST_SAVE_SECONDS)  # A restart would go on from it.
            raise
        self._finalizer.wait()

    def _save_what_stands(self) -> None:
        step = self.progress.step
        self.strategy.drop_gradients()
        if step > self._saved_step and not pin_file(self.run.checkpoint(step)).exists():
            self.save({})
        self._finalizer.wait()
        self.group.wait_for_all()  # The first rank to leave ends the others.

    def _save_due(self, requests: Requests, scores: dict[str, float | None]) -> bool:
        step = self.progress.step
        if all(step % every for every in self.spec.recipe.save_every_steps):
            return False
        if not requests.fewer_saves or self._budget.may_be_best(scores):
            return True
        if not self._has_skipped:
            self._has_skipped = True
            self.reporter.record(Alert(step=step, message=_FEWER_SAVES))
        return False

    def step(self) -> Requests:
        config, progress = self.spec.config, self.progress
        number, loss_scale = progress.step + 1, progress.loss_scale
        self._monitor.begin(number)
        torch.manual_seed(step_seed(config.seed, number, self.group.rank))
        step = self.task.step(number)

        # Gradient accumulation, with one denominator for the global batch.
        # Strategies average gradients over ranks, which the group's size undoes.
        weight, losses = loss_scale * self.group.size / step.denominator, []
        for batch, is_filler, is_last in self._monitor.timed(step):
            losses.append(self.forward_backward(batch, 0.0 if is_filler else weight, is_last))
        loss, grad_norm, requests = self._all_reduce(losses, loss_scale)
        conclusion = step.conclude(loss_scale * self.group.size)

        rate = self.spec.recipe.rate(number, config.train.schedule)
        is_finite = math.isfinite(loss) and math.isfinite(grad_norm)
        if is_finite:
            with self._monitor.watching_update(rate, grad_norm):
                self.strategy.update(rate, clip_factor(grad_norm, config.train.max_grad_norm) / loss_scale)
        self.strategy.drop_gradients()

        progress.step, progress.tokens_seen = number, progress.tokens_seen + step.tokens
        # Under fp16 a gradient that overflows is the scale finding its level, not a fault.
        overflowed = not is_finite and math.isfinite(loss) and loss_scale > 1
        self._monitor.end(step, conclusion, loss, grad_norm, rate, overflowed)
        if self.spec.compute.precision == "fp16":
            adjust_loss_scale(progress, overflowed)
        return requests

    def forward_backward(self, batch: Batch, weight: float, is_last: bool) -> Tensor:
        with self.strategy.accumulating(is_last):
            loss = self.strategy.forward(partial(self.task.loss, batch, weight))
            self._monitor.clock.lap("forward" if weight else None)
            with marked_backward():
                self.strategy.backward(loss)
        return loss.detach()

    def _all_reduce(self, losses: list[Tensor], loss_scale: float) -> tuple[float, float, Requests]:
        """The step's one read from the device: the loss, the gradient norm, and what any rank asks for."""
        overdue = time.monotonic() - self._saved_at >= 60 * self.spec.config.checkpoint.every_minutes
        wishes = [self.run.asked_to_stop(), overdue]
        # A step whose earlier checkpoint is pinned cannot be saved, so both wait for the next.
        if any(wishes) and pin_file(self.run.checkpoint(self.progress.step + 1)).exists():
            wishes = [False, False]
        total, squared_norm, stop, save, spent, *timings = self.group.sum(
            torch.stack(losses).sum(),
            self.strategy.squared_norm_share(),
            *(*wishes, self._budget.is_spent, *self._monitor.clock.own_timings()),
        )
        self._monitor.clock.take_summed(timings)
        loss, grad_norm = total / (loss_scale * self.group.size), math.sqrt(squared_norm) / loss_scale
        return loss, grad_norm, Requests(stop > 0, save > 0, spent > 0)

    def evaluate(self) -> dict[str, float | None]:
        if self.task.validation is None:
            return {}
        step, began = self.progress.step, time.monotonic()
        self.reporter.enter("evaluating", step)
        self.progress.owes_evaluation = True
        evaluation = evaluate(self.task, self.task.validation, step)
        self.progress.owes_evaluation = False
        evaluation.seconds = time.monotonic() - began
        self.reporter.record(evaluation)
        if step < self.spec.recipe.steps and (cause := judge_patience(self.progress, evaluation.scores, self.spec)):
            self.reporter.record(Alert(step=step, message=cause))
        return evaluation.scores

    def save(self, scores: dict[str, float | None]) -> None:
        began = time.monotonic()
        self.reporter.enter("saving", self.progress.step)
        self._finalizer.wait()
        needed = self.spec.estimate.checkpoint_bytes
        if self.group.rank == 0 and (free := free_disk_bytes(self.run.path)) < needed:
            raise TrainwrightError(disk_full(needed, free))
        pending = PendingCheckpoint(self.run, self.strategy, self.task.network, self.progress, scores)
        self._saved_at, self._saved_step = time.monotonic(), self.progress.step
        saved = Saved(step=self.progress.step, seconds=self._saved_at - began)
        self._finalizer.start(pending, saved, self.reporter.record)
