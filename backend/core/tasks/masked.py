"""Masked language modelling, by BERT's recipe."""

from typing import Any

import numpy as np
from torch import Tensor, nn
from transformers import MODEL_FOR_MASKED_LM_MAPPING, AutoModelForMaskedLM, PreTrainedModel

from trainwright.backend.core.batching.collators import Batch, padded_inputs
from trainwright.backend.core.batching.plan import Rows
from trainwright.backend.core.strategies.base import Strategy
from trainwright.backend.core.tasks.base import Task
from trainwright.backend.data.steps import Masking, masked_counts
from trainwright.backend.data.tokenize.tokens import TokenRows
from trainwright.backend.store.records import RunSpec


class MaskedTask(Task):
    auto_class = AutoModelForMaskedLM
    peft_task = None

    @staticmethod
    def obstacle(config: Any) -> str | None:
        suits = type(config) in MODEL_FOR_MASKED_LM_MAPPING or "AutoModelForMaskedLM" in getattr(config, "auto_map", ())
        other = "seq2seq" if config.is_encoder_decoder else "pretrain"
        return None if suits and not config.is_encoder_decoder else f"needs an encoder alone. Set task to {other}"

    def __init__(self, spec: RunSpec, network: PreTrainedModel, strategy: Strategy, tokenizer: Any) -> None:
        super().__init__(spec, network, strategy, tokenizer)
        self._masking = Masking(spec.config.seed, tokenizer.mask_token_id, len(tokenizer))
        self._validation_masking = Masking(spec.config.split_seed, tokenizer.mask_token_id, len(tokenizer))
        self._pad = tokenizer.pad_token_id or 0

    def count(self, data: TokenRows, rows: Rows, epoch: int) -> int:
        return int(masked_counts(data.targets[rows]).sum())

    def batch(self, data: TokenRows, rows: Rows, epoch: int) -> Batch:
        shown, chosen, targets = [], [], []
        masking = self._validation_masking if data is self.validation else self._masking
        for row in rows:
            ids, places = masking.draw(example := data[row], epoch, row)
            shown.append(ids)
            chosen.append(places)
            targets.append(example.ids[places])
        inputs, flat = padded_inputs(shown, self.group, self._pad)
        positions = np.concatenate([row[places] for row, places in zip(flat, chosen, strict=True)])
        return Batch(inputs, self.group.upload(positions), self.group.upload(np.concatenate(targets, dtype=np.int64)))

    def loss(self, batch: Batch, weight: float) -> Tensor:
        logits = self.network(**batch.inputs).logits.flatten(0, 1)[batch.positions].float()
        return weight * nn.functional.cross_entropy(logits, batch.targets, reduction="sum")
