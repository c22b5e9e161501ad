"""A reward model: one number for a whole chat, which should be higher for the chosen one of a pair."""

from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.functional import logsigmoid
from transformers import AutoModelForSequenceClassification

from trainwright.backend.core.batching.collators import Batch, padded_inputs
from trainwright.backend.core.batching.plan import Rows
from trainwright.backend.core.tasks.base import Ranking
from trainwright.backend.core.tasks.classify import Labelling, give_pad_token, name_outputs, row_logits
from trainwright.backend.data.tokenize.tokens import TokenRows
from trainwright.backend.store.records import RunSpec


class RewardTask(Ranking):
    auto_class = AutoModelForSequenceClassification
    peft_task = "SEQ_CLS"

    @staticmethod
    def obstacle(config: Any) -> str | None:
        return Labelling.obstacle(config)

    @staticmethod
    def configure(config: Any, spec: RunSpec, tokenizer: Any) -> None:
        name_outputs(config, ["reward"], "regression")
        give_pad_token(config, tokenizer)

    def batch(self, data: TokenRows, rows: Rows, epoch: int) -> Batch:
        ids = [each.ids for row in rows for each in data[row].sequences()]
        inputs, _ = padded_inputs(ids, self.group, self.network.config.get_text_config().pad_token_id)
        places = self.group.upload(np.arange(len(ids)))
        return Batch(inputs, places, places)

    def losses_and_margins(self, batch: Batch) -> tuple[Tensor, Tensor]:
        chosen, rejected = row_logits(self.network, batch).view(-1, 2).unbind(1)
        return -logsigmoid(chosen - rejected), chosen - rejected
