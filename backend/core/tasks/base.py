"""What the loop needs of a task."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from torch import Tensor
from transformers import PreTrainedModel

from trainwright.backend.core.batches import Batch
from trainwright.backend.core.plan import Rows
from trainwright.backend.core.strategies.base import Strategy
from trainwright.backend.data.tokens import TokenRows
from trainwright.backend.store.events import Observation
from trainwright.backend.store.records import RunSpec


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
        self.group = strategy.group
        self.padded = True
        self.observations: dict[str, Observation] = {}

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

    def confusion(self, totals: Sequence[float]) -> list[tuple[int, int, int]]:
        return []
