"""An encoder reads the source, and a decoder learns to write the target."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoModelForSeq2SeqLM, PreTrainedModel

from trainwright.backend.core.batching.collators import Batch, padded_inputs
from trainwright.backend.core.batching.plan import Rows
from trainwright.backend.core.strategies.base import Strategy
from trainwright.backend.core.tasks.base import Task
from trainwright.backend.data.tokenize.tokens import TokenRows
from trainwright.backend.store.model_description import read_description
from trainwright.backend.store.records import RunSpec
from trainwright.backend.store.run_folder import RunFolder


class Seq2SeqTask(Task):
    auto_class = AutoModelForSeq2SeqLM
    peft_task = "SEQ_2_SEQ_LM"

    @staticmethod
    def obstacle(config: Any) -> str | None:
        return None if config.is_encoder_decoder else "needs an encoder and a decoder. Set task to sft for a decoder"

    def __init__(self, spec: RunSpec, network: PreTrainedModel, strategy: Strategy, tokenizer: Any) -> None:
        super().__init__(spec, network, strategy, tokenizer)
        self._pad = tokenizer.pad_token_id or 0
        # Each architecture has its own way to begin the decoder's input, and makes it from the labels.
        self._shift: Callable[..., Tensor] | None = getattr(network, "prepare_decoder_input_ids_from_labels", None)

    def open(self, run: RunFolder, beat: Callable[[], None]) -> None:
        """Generation, here and from the saved model, must begin a target as training does: with its language."""
        super().open(run, beat)
        if (frame := read_description(run.base_model).target_frame) is None:
            return
        settings: Any = self.network.generation_config
        if opening := frame[0]:
            settings.forced_bos_token_id = opening[0]
        if self._shift:
            target = torch.tensor([self.data[0].sequences()[1].ids.tolist()])
            settings.decoder_start_token_id = int(self._shift(labels=target)[0, 0])

    def batch(self, data: TokenRows, rows: Rows, epoch: int) -> Batch:
        sources, targets = zip(*([each.ids for each in data[row].sequences()] for row in rows), strict=True)
        inputs, _ = padded_inputs(sources, self.group, self._pad)
        labels, places = padded_inputs(targets, self.group, -100)
        shift = self._shift
        inputs |= {"decoder_input_ids": shift(labels=labels["input_ids"])} if shift else {"labels": labels["input_ids"]}
        positions = np.concatenate(places)
        return Batch(inputs, self.group.upload(positions), self.group.upload(np.concatenate(targets, dtype=np.int64)))

    def loss(self, batch: Batch, weight: float) -> Tensor:
        logits = self.network(**batch.inputs, use_cache=False).logits.flatten(0, 1)[batch.positions].float()
        return weight * nn.functional.cross_entropy(logits, batch.targets, reduction="sum")
