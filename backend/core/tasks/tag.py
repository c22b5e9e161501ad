"""A tag for each word, predicted at its first token. The loss is divided by the step's words."""

from collections import Counter
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers import AutoModelForTokenClassification

from trainwright.backend.core.batching.collators import Batch
from trainwright.backend.core.batching.plan import Rows
from trainwright.backend.core.tasks.classify import (
    Labelling,
    give_pad_token,
    name_outputs,
    overall,
    row_logits,
    tallies_of,
)
from trainwright.backend.data.schemas.tags import in_iobes
from trainwright.backend.data.tokenize.tokens import TokenRows
from trainwright.backend.store.events import Validation
from trainwright.backend.store.records import RunSpec


class TagTask(Labelling):
    auto_class = AutoModelForTokenClassification
    peft_task = "TOKEN_CLS"

    @staticmethod
    def configure(config: Any, spec: RunSpec, tokenizer: Any) -> None:
        name_outputs(config, spec.data.labels, None)
        give_pad_token(config, tokenizer)

    @cached_property
    def _tags(self) -> list[str]:
        return in_iobes(self.spec.data.labels)

    @cached_property
    def _kinds(self) -> list[str]:
        return sorted({tag[2:] for tag in self._tags if tag != "O"})

    def batch(self, data: TokenRows, rows: Rows, epoch: int) -> Batch:
        examples = [data[row] for row in rows]
        inputs, places = self.inputs_of(examples)
        positions = np.concatenate([each[example.learned] for each, example in zip(places, examples, strict=True)])
        targets = [self.output_of[tag] for example in examples for tag in example.tags]
        return Batch(inputs, self.group.upload(positions), self.group.upload_indices(targets))

    def logits(self, batch: Batch) -> Tensor:
        return row_logits(self.network, batch).flatten(0, 1)[batch.positions]

    def loss(self, batch: Batch, weight: float) -> Tensor:
        return weight * cross_entropy(self.logits(batch), batch.targets, reduction="sum")

    def totals(self, batch: Batch) -> Tensor:
        """The loss, the words that are right, and the counts of entities for `tallies_of`."""
        logits = self.logits(batch)
        guesses, rows = logits.argmax(1), batch.positions // batch.inputs["input_ids"].shape[1]
        row_of, *sides = torch.stack([rows, guesses, batch.targets]).tolist()
        predicted, true = (self.entities(row_of, outputs) for outputs in sides)
        by_kind = [Counter(kind for kind, _, _ in found) for found in (predicted, true, predicted & true)]
        counts = np.array([found[kind] for found in by_kind for kind in self._kinds], dtype=np.float32)
        of_words = torch.stack([cross_entropy(logits, batch.targets, reduction="none"), guesses == batch.targets])
        return torch.cat([of_words.sum(1), self.group.upload(counts)])

    def entities(self, row_of: list[int], outputs: list[int]) -> set[tuple[str, int, int]]:
        from seqeval.metrics.sequence_labeling import get_entities

        rows = groupby(zip(row_of, outputs, strict=True), key=lambda word: word[0])
        return set(get_entities([[self._tags[output] for _, output in words] for _, words in rows]))

    def validate(self, data: TokenRows, epoch: int) -> Validation:
        loss, right, *counts = self.summed_totals(data, epoch)
        tallies, words = tallies_of(self._kinds, counts), int(data.targets.sum())
        entities = overall(tallies.values())
        scores = {"entity_f1": entities.f1, "entity_precision": entities.precision, "entity_recall": entities.recall}
        return Validation(scores={"loss": loss / words, **scores, "accuracy": right / words}, tallies=tallies)
