"""One label for each text. The loss is divided by the step's rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification, PreTrainedModel

from trainwright.backend.core.batching.collators import Batch, padded_inputs
from trainwright.backend.core.batching.plan import Rows
from trainwright.backend.core.tasks.base import Task
from trainwright.backend.data.tokenize.tokens import TokenRows
from trainwright.backend.store.records import RunSpec


def give_pad_token(config: Any, tokenizer: Any) -> None:
    """A decoder finds the end of a row by this id, so it must be one that the config knows."""
    text = config.get_text_config()
    if getattr(text, "pad_token_id", None) is None:
        text.pad_token_id = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id


def row_logits(network: PreTrainedModel, batch: Batch) -> Tensor:
    caching = {"use_cache": False} if getattr(network.config, "use_cache", False) else {}
    logits: Tensor = network(**batch.inputs, **caching).logits
    return logits.float()


class ClassifyTask(Task):
    auto_class = AutoModelForSequenceClassification
    peft_task = "SEQ_CLS"

    @staticmethod
    def obstacle(config: Any) -> str | None:
        return "needs an encoder or a decoder, not both. Set task to seq2seq" if config.is_encoder_decoder else None

    @staticmethod
    def configure(config: Any, spec: RunSpec, tokenizer: Any) -> None:
        config.id2label = dict(enumerate(spec.data.labels))
        config.label2id = {label: number for number, label in config.id2label.items()}
        config.problem_type = "single_label_classification"
        give_pad_token(config, tokenizer)

    def batch(self, data: TokenRows, rows: Rows, epoch: int) -> Batch:
        examples, config = [data[row] for row in rows], self.network.config
        inputs, _ = padded_inputs(
            [example.ids for example in examples], self.group, config.get_text_config().pad_token_id
        )
        numbers: Any = config.label2id
        labels = np.array([numbers[example.label] for example in examples], dtype=np.int64)
        return Batch(inputs, self.group.upload(np.arange(len(rows))), self.group.upload(labels))

    def loss(self, batch: Batch, weight: float) -> Tensor:
        return weight * nn.functional.cross_entropy(row_logits(self.network, batch), batch.targets, reduction="sum")

    def totals(self, batch: Batch) -> Tensor:
        """The summed loss, then the confusion matrix."""
        logits = row_logits(self.network, batch)
        cells = batch.targets * logits.shape[1] + logits.argmax(1)
        counts = logits.new_zeros(logits.shape[1] ** 2).index_add_(0, cells, logits.new_ones(len(cells)))
        return torch.cat([nn.functional.cross_entropy(logits, batch.targets, reduction="sum")[None], counts])

    def _matrix(self, totals: Sequence[float]) -> NDArray[np.int64]:
        return np.array(totals[1:], dtype=np.int64).reshape(len(self.spec.data.labels), -1)

    def scores(self, totals: Sequence[float], count: int) -> dict[str, float]:
        matrix = self._matrix(totals)
        right, involved = matrix.diagonal(), matrix.sum(0) + matrix.sum(1)
        # As scikit-learn does, over the labels that are true or predicted at least once.
        macro_f1 = (2 * right[involved > 0] / involved[involved > 0]).mean()
        return {"loss": totals[0] / count, "accuracy": float(right.sum() / count), "macro_f1": float(macro_f1)}

    def confusion(self, totals: Sequence[float]) -> list[tuple[int, int, int]]:
        matrix = self._matrix(totals)
        return [(int(true), int(guess), int(matrix[true, guess])) for true, guess in np.argwhere(matrix)]
