"""DPO, ORPO and KTO, which learn from how likely whole replies are. Each loss is divided by the step's rows."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from trainwright.backend.core.batching.collators import Batch
from trainwright.backend.core.batching.plan import Rows
from trainwright.backend.core.tasks.base import Ranking
from trainwright.backend.core.tasks.replies import Referenced, Replies
from trainwright.backend.data.tokenize.encoding import WANTED, EncodedRow
from trainwright.backend.data.tokenize.tokens import TokenRows


class DpoTask(Ranking, Referenced):
    def batch(self, data: TokenRows, rows: Rows, epoch: int) -> Batch:
        batch = self.owned([each for row in rows for each in self.pair(data, row)])
        return replace(batch, extras=batch.extras | {"reference": self.reference(data, rows)})

    def losses_and_margins(self, batch: Batch) -> tuple[Tensor, Tensor]:
        chosen, rejected = (self.beta * (self.summed(batch).view(-1, 2) - batch.extras["reference"])).unbind(1)
        return -logsigmoid(chosen - rejected), chosen - rejected


class OrpoTask(Ranking, Replies):
    """As in TRL and the paper's code, the likelihood term covers all of the chosen chat, and is a mean over tokens."""

    def prepare(self, data: TokenRows, rows: Rows) -> None:
        self._rows_per_token = len(rows) / int((data.table["split"][rows] - 1).sum())

    def batch(self, data: TokenRows, rows: Rows, epoch: int) -> Batch:
        sequences = [each for row in rows for each in self.pair(data, row)]
        widened = [
            each if number % 2 else replace(each, learned=np.arange(len(each.ids)) > 0)
            for number, each in enumerate(sequences)
        ]
        # Each target's weight in the mean over its reply.
        shares = [each.learned[wide.learned] / each.targets for each, wide in zip(sequences, widened, strict=True)]
        batch = self.owned(widened)
        return replace(batch, extras=batch.extras | self.group.upload_all(shares=np.concatenate(shares, dtype="f4")))

    def losses_and_margins(self, batch: Batch) -> tuple[Tensor, Tensor]:
        each, add = self.log_probabilities(batch), partial(batch.extras["zeros"].index_add, 0, batch.extras["owners"])
        means = add(each * batch.extras["shares"]).view(-1, 2)
        odds = means - torch.log(-torch.expm1(means.clamp(max=-1e-7)))
        likelihood = add(each)[::2] * self._rows_per_token
        return -likelihood - self.beta * logsigmoid(odds[:, 0] - odds[:, 1]), self.beta * (means[:, 0] - means[:, 1])


class KtoTask(Referenced):
    def pair(self, data: TokenRows, row: int) -> list[EncodedRow]:
        """The row, and its prompt with the reply of the row before it, in a ring of `train.batch_size` rows."""
        first = row - row % self.spec.config.train.batch_size
        ring = min(self.spec.config.train.batch_size, len(data) - first)
        own, other = data[row], data[first + (row - first - 1) % ring]
        prompt, reply = slice(int(own.learned.argmax())), slice(int(other.learned.argmax()), None)
        ids, learned = (
            np.append(own.ids[prompt], other.ids[reply]),
            np.append(own.learned[prompt], other.learned[reply]),
        )
        return [own, EncodedRow(ids[: self.spec.recipe.max_length], learned[: self.spec.recipe.max_length])]

    def prepare(self, data: TokenRows, rows: Rows) -> None:
        """The baseline, an estimate of how far the model has moved, comes from all rows of the step."""

        def mismatched(share: Rows) -> Tensor:
            return self.summed(self.owned([self.pair(data, row)[1] for row in share]))[:, None]

        super().prepare(data, rows)
        moved = self.measure_rows(data, rows, mismatched)[:, 0] - self.reference(data, rows)[:, 1]
        self._baseline = moved.mean().clamp(min=0).float()

    def count(self, data: TokenRows, rows: Rows, epoch: int) -> int:
        return len(rows)

    def batch(self, data: TokenRows, rows: Rows, epoch: int) -> Batch:
        batch = self.owned([data[row] for row in rows])
        signs = np.array([1 if data[row].label == WANTED else -1 for row in rows], dtype=np.float32)
        extras = {"signs": self.group.upload(signs), "reference": self.reference(data, rows)[:, 0]}
        return replace(batch, extras=batch.extras | extras)

    def _losses_and_rewards(self, batch: Batch) -> tuple[Tensor, Tensor]:
        rewards = self.beta * (self.summed(batch) - batch.extras["reference"])
        return torch.sigmoid(batch.extras["signs"] * (self.beta * self._baseline - rewards)), rewards

    def loss(self, batch: Batch, weight: float) -> Tensor:
        return weight * self._losses_and_rewards(batch)[0].sum()

    def totals(self, batch: Batch) -> Tensor:
        (losses, rewards), signs = self._losses_and_rewards(batch), batch.extras["signs"]
        wanted = signs > 0
        return torch.stack([losses, rewards * signs > 0, wanted, rewards * wanted, rewards * ~wanted]).sum(1)

    def scores(self, totals: Sequence[float], count: int) -> dict[str, float]:
        loss, right, wanted, gained, lost = totals
        margin = gained / max(1, wanted) - lost / max(1, count - wanted)
        return {"loss": loss / count, "reward_accuracy": right / count, "reward_margin": margin}
