"""One label or several for each text or pair of texts. The loss is divided by the step's rows."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from statistics import fmean
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy
from transformers import AutoModelForSequenceClassification, PreTrainedModel

from trainwright.backend.core.batching.collators import Batch, Places, padded_inputs
from trainwright.backend.core.batching.plan import Rows
from trainwright.backend.core.tasks.base import Task
from trainwright.backend.data.schemas.label_forms import labels_in
from trainwright.backend.data.tokenize.encoding import EncodedRow
from trainwright.backend.data.tokenize.tokens import TokenRows
from trainwright.backend.store.events import Tally, Validation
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


def name_outputs(config: Any, names: Sequence[str], problem_type: str | None) -> None:
    config.id2label = dict(enumerate(names))
    config.label2id = {name: number for number, name in enumerate(names)}
    config.problem_type = problem_type


def tallies_of(names: Sequence[str], counts: Sequence[float]) -> dict[str, Tally]:
    """`counts` has how often each was predicted, then how often each was true, then both."""
    return {
        name: Tally(predicted=predicted, true=true, right=right)
        for name, (predicted, true, right) in zip(names, np.reshape(counts, (3, -1)).T.tolist(), strict=True)
        if predicted or true
    }


def overall(tallies: Iterable[Tally]) -> Tally:
    counts: Counter[str] = Counter(predicted=0, true=0, right=0)
    for tally in tallies:
        counts.update(tally.model_dump())
    return Tally(**counts)


class Labelling(Task):
    """A task whose head gives labels, a score or tags for a text."""

    auto_class: ClassVar[Any] = AutoModelForSequenceClassification
    peft_task = "SEQ_CLS"

    @staticmethod
    def obstacle(config: Any) -> str | None:
        return "needs an encoder or a decoder, not both. Set task to seq2seq" if config.is_encoder_decoder else None

    @cached_property
    def output_of(self) -> dict[str, int]:
        """By each label as the data spells it."""
        numbers = {name: number for number, name in enumerate(self.spec.data.labels)}
        names = self.spec.data.outputs.names if self.spec.data.outputs else {}
        return numbers | {label: numbers[name] for label, name in names.items()}

    def inputs_of(self, rows: Sequence[EncodedRow]) -> tuple[dict[str, Any], list[Places]]:
        pad_id = self.network.config.get_text_config().pad_token_id
        inputs, places = padded_inputs([row.ids for row in rows], self.group, pad_id)
        if types := [row.types for row in rows if row.types is not None]:
            padded = np.zeros(inputs["input_ids"].shape, dtype=np.int64)
            padded.flat[np.concatenate(places)] = np.concatenate(types)
            inputs["token_type_ids"] = self.group.upload(padded)
        return inputs, places

    def batch_of(self, rows: Sequence[EncodedRow], targets: NDArray[Any]) -> Batch:
        """With a target for each row."""
        return Batch(self.inputs_of(rows)[0], self.group.upload(np.arange(len(rows))), self.group.upload(targets))


class ClassifyTask(Labelling):
    @staticmethod
    def configure(config: Any, spec: RunSpec, tokenizer: Any) -> None:
        name_outputs(config, spec.data.labels, f"{'multi' if spec.data.multi_label else 'single'}_label_classification")
        give_pad_token(config, tokenizer)

    def _outputs_of(self, row: EncodedRow) -> list[int]:
        outputs = self.spec.data.outputs
        return [self.output_of[each] for each in labels_in(row.label or "", outputs.label_form if outputs else "whole")]

    def batch(self, data: TokenRows, rows: Rows, epoch: int) -> Batch:
        examples = [data[row] for row in rows]
        if not self.spec.data.multi_label:
            return self.batch_of(examples, np.array([self._outputs_of(each)[0] for each in examples], dtype=np.int64))
        flags = np.zeros((len(rows), len(self.spec.data.labels)), dtype=np.float32)
        for number, example in enumerate(examples):
            flags[number, self._outputs_of(example)] = 1
        return self.batch_of(examples, flags)

    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        if self.spec.data.multi_label:
            return binary_cross_entropy_with_logits(logits, targets, reduction="none").mean(1)
        return cross_entropy(logits, targets, reduction="none")

    def loss(self, batch: Batch, weight: float) -> Tensor:
        return weight * self.losses(row_logits(self.network, batch), batch.targets).sum()

    def validate(self, data: TokenRows, epoch: int) -> Validation:
        return self._validate_several(data, epoch) if self.spec.data.multi_label else self._validate_one(data, epoch)

    def _validate_one(self, data: TokenRows, epoch: int) -> Validation:
        """From each row's prediction, since a whole matrix would grow with the square of the labels."""

        def measure(rows: Rows) -> Tensor:
            batch = self.batch(data, rows, epoch)
            logits = row_logits(self.network, batch)
            return torch.stack([self.losses(logits, batch.targets), batch.targets, logits.argmax(1)], 1)

        table = self.measure_rows(data, list(range(len(data))), measure).cpu().numpy()
        true, predicted = table[:, 1:].T.astype(np.int64)
        labels = self.spec.data.labels
        counts = [np.bincount(each, minlength=len(labels)) for each in (predicted, true, true[true == predicted])]
        cells = Counter(zip(true.tolist(), predicted.tolist(), strict=True))
        return Validation(
            scores={
                "loss": table[:, 0].mean(),
                "accuracy": (true == predicted).mean(),
                "macro_f1": _macro_f1(tallies_of(labels, np.concatenate(counts).tolist())),
            },
            confusion=sorted((*cell, count) for cell, count in cells.items()),
        )

    def totals(self, batch: Batch) -> Tensor:
        """With several labels a row: the loss, the rows that are wholly right, and the counts for `tallies_of`."""
        logits = row_logits(self.network, batch)
        predicted, true = logits > 0, batch.targets > 0
        of_rows = torch.stack([self.losses(logits, batch.targets), (predicted == true).all(1)]).sum(1)
        return torch.cat([of_rows, predicted.sum(0), true.sum(0), (predicted & true).sum(0)])

    def _validate_several(self, data: TokenRows, epoch: int) -> Validation:
        loss, right, *counts = self.summed_totals(data, epoch)
        tallies = tallies_of(self.spec.data.labels, counts)
        f1 = {"micro_f1": overall(tallies.values()).f1, "macro_f1": _macro_f1(tallies)}
        return Validation(scores={"loss": loss / len(data), **f1, "accuracy": right / len(data)}, tallies=tallies)


def _macro_f1(tallies: dict[str, Tally]) -> float:
    """Over the labels that are true or predicted at least once."""
    return fmean([tally.f1 for tally in tallies.values()] or [0])
