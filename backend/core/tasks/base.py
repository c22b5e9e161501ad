"""What the loop needs of a task."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
import transformers
from torch import Tensor
from transformers import PreTrainedModel

from trainwright.backend.config.tasks import TEXT_METRICS, is_text_score
from trainwright.backend.core.batching.collators import Batch
from trainwright.backend.core.batching.plan import Rows, micro_batches
from trainwright.backend.core.modeling.rope import keep_rope_apart
from trainwright.backend.core.strategies.base import Strategy
from trainwright.backend.core.tasks.images import ImageBatches
from trainwright.backend.data.steps import StepOrder
from trainwright.backend.data.tokenize.tokens import TokenRows
from trainwright.backend.errors import FixableError, TrainwrightError
from trainwright.backend.scoring.custom import kept_metric
from trainwright.backend.scoring.text import text_metric
from trainwright.backend.store.events import Observation, Sampling, StepSamples, Validation
from trainwright.backend.store.records import RunSpec
from trainwright.backend.store.run_folder import RunFolder
from trainwright.backend.store.seals import damaged_tokens


@dataclass(frozen=True)
class MicroBatch:
    collate: Callable[[], Batch]
    """Called in its turn, so that the host builds one while the device works on the one before."""
    tokens: int
    """0 for a filler of no weight, which keeps this rank in step with those that have more to do."""


class BetweenStepsError(FixableError):
    """All ranks raise it together, with the weights as the last step left them, so that those can still be saved."""


@dataclass(frozen=True)
class Conclusion:
    """What a task has to record of a step."""

    sampling: Sampling | None = None
    observed: dict[str, Observation] = field(default_factory=dict)
    samples: StepSamples | None = None


@dataclass(frozen=True)
class Step:
    """All that the loop knows of an optimizer step's data."""

    micro_batches: list[MicroBatch]
    """This rank's. Every rank must have the same number."""
    denominator: int
    """What the loss, summed over all ranks, is divided by."""
    tokens: int
    """Of all ranks."""
    source: Callable[[], str]
    """Where the data came from, for an alert."""
    conclude: Callable[[float], Conclusion] = lambda _scale: Conclusion()
    """Called on every rank before the update, with the `weight` that a denominator of 1 would have given `loss`."""


class Task(ABC):
    """By default its steps are the run's tokenised rows. A task that makes its own data overrides `step`."""

    auto_class: ClassVar[Any]
    peft_task: ClassVar[str | None]

    @staticmethod
    @abstractmethod
    def obstacle(config: Any) -> str | None:
        """Why an architecture does not suit the task, as the end of a sentence that begins with the task's name.

        Tasks with the same head share a model's cached description, so they must share this and `auto_class`.
        """

    @classmethod
    def auto_class_in(cls, spec: RunSpec) -> Any:
        return getattr(transformers, spec.recipe.auto_class) if spec.recipe.auto_class else cls.auto_class

    @staticmethod
    def configure(config: Any, spec: RunSpec, tokenizer: Any) -> None:
        """Change the model's config before the model is built."""
        return

    @classmethod
    def needs_first_weights(cls, run: RunFolder, spec: RunSpec) -> bool:
        """Whether `begin` has yet to keep something that only the weights of step 0 can give."""
        return False

    def __init__(self, spec: RunSpec, network: PreTrainedModel, strategy: Strategy, tokenizer: Any) -> None:
        self.spec = spec
        self.network = network
        self.strategy = strategy
        self.tokenizer = tokenizer
        self.group = strategy.group
        self.padded = True
        self.images: ImageBatches | None = None
        self.validation: TokenRows | None = None
        self.observations: dict[str, Observation] = {}
        self.resources = ExitStack()
        """Whoever opens the task closes this."""
        # KTO joins one row's prompt to another's reply.
        longest = min(spec.longest_sequence + spec.data.most_image_tokens, 2 * spec.data.longest_row)
        self.rope_limit = keep_rope_apart(network, self.group, longest)
        if self.rope_limit:
            note = f"only sequences of over {self.rope_limit:,} tokens take LongRoPE's long factors, in any batch"
            self.observations["rope"] = Observation(asked="auto", ran="by row", note=note)

    def open(self, run: RunFolder, beat: Callable[[], None]) -> None:
        """Before anything else. `beat` shows that long work goes on."""
        if problems := damaged_tokens(run, hashes=False):
            raise TrainwrightError(str(problems[0]))
        self.data, self.beat = TokenRows.open(run.data("train")), beat
        self.example = self.data.shortest
        """The row that shows what a step runs."""
        self.validation = TokenRows.open(run.data("eval")) if self.spec.data.eval_rows else None
        self._order = StepOrder.of(self.spec, self.data.lengths)
        self.text_metrics = {
            name: text_metric(name if name in TEXT_METRICS else kept_metric(run, self.spec), "eval.metric")
            for name in (metric.name for metric in self.spec.metrics)
            if is_text_score(name)
        }

    def begin(self, run: RunFolder, step: int) -> None:
        """Once the kernels are chosen, on the weights of `step`."""
        return

    def step(self, number: int) -> Step:
        epoch, rows = self.rows_of_step(number)
        self.prepare(self.data, rows)
        lengths, filler = self.data.lengths, [self.data.shortest]
        shares = [
            MicroBatch(partial(self.batch, self.data, share or filler, epoch), int(lengths[share].sum()))
            for share in self.my_share(self.data, rows)
        ]
        return Step(shares, self.count(self.data, rows, epoch), int(lengths[rows].sum()), partial(self.places, rows))

    def rows_of_step(self, number: int) -> tuple[int, Rows]:
        return self._order.rows(number)

    def places(self, rows: Rows) -> str:
        return "; ".join(self.data.place(row) for row in sorted(rows)[:16]) + ("; …" if len(rows) > 16 else "")

    def prepare(self, data: TokenRows, rows: Rows) -> None:
        """Before the batches of a step or an evaluation, for what spans all of them."""
        return

    def trial_pass(self) -> Tensor:
        """A real row by the path of every step, which shows the calls that kernels must be proved for."""
        return self.loss(self.batch(self.data, [self.example], 0), 0.0)

    def observed_batch(self) -> Batch:
        """The least that shows what a step runs. A whole step would swell the profiler."""
        # Padding brings a mask, which can change the kernel, so a padded task gets a second row of another length.
        longer = np.flatnonzero(self.data.lengths > self.data.lengths.min())[: int(self.padded)]
        rows = [self.data.shortest, *longer.tolist()]
        if self.images:  # One has an image, and the other comes only if a micro-batch would hold both.
            rows = self._micro_batches(self.data, list(dict.fromkeys([self.example, self.data.shortest])), 1)[0][0]
        self.prepare(self.data, rows)
        return self.brief_batch(rows)

    def brief_batch(self, rows: Rows) -> Batch:
        """Of training rows, which a task may cut short if the same kernels then run."""
        return self.batch(self.data, rows, 0)

    def my_share(self, data: TokenRows, rows: Rows) -> list[Rows]:
        return self._micro_batches(data, rows, self.group.size)[self.group.rank]

    def _micro_batches(self, data: TokenRows, rows: Rows, ranks: int) -> list[list[Rows]]:
        budget = self.spec.compute.micro_batch_tokens
        if self.spec.data.packs and self.padded:  # Padding would swell the packs past the memory estimate.
            budget = self.spec.micro_batch_in_effect
        lengths = self.images.costs(data, budget) if self.images else data.lengths
        return micro_batches(rows, lengths, ranks, budget, self.padded)

    def measure_rows(self, data: TokenRows, rows: Rows, measure: Callable[[Rows], Tensor]) -> Tensor:
        """A line of values for each row, on every rank's device. The ranks share the work, and no gradient is kept."""
        places, parts = {row: at for at, row in enumerate(rows)}, []
        with self.strategy.evaluating():
            for share in self.my_share(data, rows):
                self.beat()
                values = self.strategy.forward(partial(measure, share or [data.shortest]))
                parts.append((share, values.double()[: len(share)]))
        table = parts[0][1].new_zeros(len(rows), parts[0][1].shape[1])
        order = self.group.upload_indices([places[row] for share, _ in parts for row in share])
        table[order] = torch.cat([values for _, values in parts])
        return self.group.sum_in_place(table)

    def count(self, data: TokenRows, rows: Rows, epoch: int) -> int:
        """What the summed loss of these rows is divided by."""
        return int(data.targets[rows].sum())

    @abstractmethod
    def batch(self, data: TokenRows, rows: Rows, epoch: int) -> Batch: ...

    @abstractmethod
    def loss(self, batch: Batch, weight: float) -> Tensor:
        """`weight` times the batch's summed loss."""

    def validate(self, data: TokenRows, epoch: int) -> Validation:
        """Override it where the scores do not follow from sums."""
        scores = self.scores(self.summed_totals(data, epoch), self.count(data, list(range(len(data))), epoch))
        return Validation(scores={**scores})

    def summed_totals(self, data: TokenRows, epoch: int) -> list[float]:
        """Over all rows and ranks."""
        rows = list(range(len(data)))
        totals: Tensor | float = 0.0
        self.prepare(data, rows)
        with self.strategy.evaluating():
            for share in self.my_share(data, rows):
                self.beat()
                sums = self.strategy.forward(partial(self.totals, self.batch(data, share or [data.shortest], epoch)))
                totals = totals + sums.double() * bool(share)
        return self.group.sum(totals)

    def totals(self, batch: Batch) -> Tensor:
        """Sums from which `scores` follow. Only these leave a batch, so evaluation's memory does not grow."""
        return self.loss(batch, 1.0)[None]

    def scores(self, totals: Sequence[float], count: int) -> dict[str, float]:
        return {"loss": totals[0] / count}


class Ranking(Task):
    """A task whose rows are pairs, of which the first should come out ahead."""

    @abstractmethod
    def losses_and_margins(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Of each pair."""

    def count(self, data: TokenRows, rows: Rows, epoch: int) -> int:
        return len(rows)

    def loss(self, batch: Batch, weight: float) -> Tensor:
        return weight * self.losses_and_margins(batch)[0].sum()

    def totals(self, batch: Batch) -> Tensor:
        losses, margins = self.losses_and_margins(batch)
        return torch.stack([losses, margins > 0, margins]).sum(1)

    def scores(self, totals: Sequence[float], count: int) -> dict[str, float]:
        names = ("loss", "reward_accuracy", "reward_margin")
        return {name: total / count for name, total in zip(names, totals, strict=True)}
