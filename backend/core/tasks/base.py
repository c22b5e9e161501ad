"""What the loop needs of a task."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from transformers import PreTrainedModel

from trainwright.backend.config.schema import Split
from trainwright.backend.core.batching.collators import Batch
from trainwright.backend.core.batching.plan import Rows, micro_batches
from trainwright.backend.core.strategies.base import Strategy
from trainwright.backend.data.tokenize.tokens import TokenRows
from trainwright.backend.store.events import Observation
from trainwright.backend.store.records import RunSpec
from trainwright.backend.store.run_folder import RunFolder


class Task(ABC):
    auto_class: ClassVar[Any]
    peft_task: ClassVar[str | None]

    @staticmethod
    @abstractmethod
    def obstacle(config: Any) -> str | None:
        """Why an architecture does not suit the task, as the end of a sentence that begins with the task's name."""

    @staticmethod
    def configure(config: Any, spec: RunSpec, tokenizer: Any) -> None:
        """Change the model's config before the model is built."""
        return

    def __init__(self, spec: RunSpec, network: PreTrainedModel, strategy: Strategy, tokenizer: Any) -> None:
        self.spec = spec
        self.network = network
        self.strategy = strategy
        self.tokenizer = tokenizer
        self.group = strategy.group
        self.padded = True
        self.observations: dict[str, Observation] = {}

    def begin(self, run: RunFolder, step: int, splits: Mapping[Split, TokenRows], beat: Callable[[], None]) -> None:
        """Before anything else, on the weights of `step`. `beat` shows that long work goes on."""
        self.beat = beat

    def prepare(self, data: TokenRows, rows: Rows) -> None:
        """Before the batches of a step or an evaluation, for what spans all of them."""
        return

    def trial_pass(self, data: TokenRows) -> Tensor:
        """A real row by the path of every step, which shows the calls that kernels must be proved for."""
        return self.loss(self.batch(data, [data.shortest], 0), 0.0)

    def my_share(self, data: TokenRows, rows: Rows) -> list[Rows]:
        budget = self.spec.compute.micro_batch_tokens
        return micro_batches(rows, data.lengths, self.group.size, budget, self.padded)[self.group.rank]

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

    def totals(self, batch: Batch) -> Tensor:
        """Sums from which `scores` follow. Only these leave a batch, so evaluation's memory does not grow."""
        return self.loss(batch, 1.0)[None]

    def scores(self, totals: Sequence[float], count: int) -> dict[str, float]:
        return {"loss": totals[0] / count}

    def generated_scores(self, data: TokenRows) -> dict[str, float]:
        """Those that need text to be generated."""
        return {}

    def confusion(self, totals: Sequence[float]) -> list[tuple[int, int, int]]:
        return []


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
