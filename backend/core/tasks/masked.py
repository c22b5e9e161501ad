"""Masked language modelling, by BERT's recipe."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import MODEL_FOR_MASKED_LM_MAPPING, AutoModelForMaskedLM, PreTrainedModel

from trainwright.backend.core.batching.collators import Batch, padded_inputs
from trainwright.backend.core.batching.plan import Rows
from trainwright.backend.core.strategies.base import Strategy
from trainwright.backend.core.tasks.base import Task
from trainwright.backend.data.tokenize.tokens import TokenRows
from trainwright.backend.store.records import RunSpec


def _chosen_counts(maskable: NDArray[np.int32]) -> NDArray[np.int64]:
    """15% of each row and at least one. Fixed, so that a step's count is known without drawing its masks."""
    return np.maximum(1, (maskable.astype(np.int64) * 15 + 50) // 100)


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
        self._mask, self._pad, self._tokens = tokenizer.mask_token_id, tokenizer.pad_token_id or 0, len(tokenizer)

    def count(self, data: TokenRows, rows: Rows, epoch: int) -> int:
        return int(_chosen_counts(data.targets[rows]).sum())

    def batch(self, data: TokenRows, rows: Rows, epoch: int) -> Batch:
        shown, chosen, targets = [], [], []
        for row, count in zip(rows, _chosen_counts(data.targets[rows]), strict=True):
            # From the seed, epoch and row alone, so that a row is masked alike on any rank and in any batch.
            random = np.random.RandomState([self.spec.config.seed, epoch, row])
            example = data[row]
            places = random.choice(np.flatnonzero(example.learned), count, replace=False)
            fates, ids = random.random_sample(count), example.ids.copy()
            others = np.where(fates < 0.9, random.randint(self._tokens, size=count), ids[places])
            ids[places] = np.where(fates < 0.8, self._mask, others)
            shown.append(ids)
            chosen.append(places)
            targets.append(example.ids[places])
        inputs, flat = padded_inputs(shown, self.group, self._pad)
        positions = np.concatenate([row[places] for row, places in zip(flat, chosen, strict=True)])
        return Batch(inputs, self.group.upload(positions), self.group.upload(np.concatenate(targets, dtype=np.int64)))

    def loss(self, batch: Batch, weight: float) -> Tensor:
        logits = self.network(**batch.inputs).logits.flatten(0, 1)[batch.positions].float()
        return weight * nn.functional.cross_entropy(logits, batch.targets, reduction="sum")
