"""The log-probabilities of whole replies, which the preference tasks learn from."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from trainwright.backend.core.batching.collators import Batch
from trainwright.backend.core.batching.plan import Rows
from trainwright.backend.core.modeling.peft_internals import adapter_off
from trainwright.backend.core.tasks.causal import CausalTask, abridged
from trainwright.backend.data.tokenize.encoding import EncodedRow
from trainwright.backend.data.tokenize.tokens import TokenRows
from trainwright.backend.errors import TrainwrightError
from trainwright.backend.store.events import Observation
from trainwright.backend.store.files import building
from trainwright.backend.store.records import RunSpec
from trainwright.backend.store.run_folder import RunFolder


class Replies(CausalTask):
    """Two sequences to a row, and the log-probability of the reply in each."""

    def pair(self, data: TokenRows, row: int) -> list[EncodedRow]:
        return data[row].sequences()

    def owned(self, sequences: Sequence[EncodedRow]) -> Batch:
        owners = np.repeat(np.arange(len(sequences)), [each.targets for each in sequences])
        zeros = np.zeros(len(sequences), dtype=np.float32)
        return replace(self.batch_of(sequences), extras=self.group.upload_all(owners=owners, zeros=zeros))

    def summed(self, batch: Batch) -> Tensor:
        return batch.extras["zeros"].index_add(0, batch.extras["owners"], self.log_probabilities(batch))

    def both_sums(self, data: TokenRows, rows: Rows) -> Tensor:
        return self.summed(self.owned([each for row in rows for each in self.pair(data, row)])).view(-1, 2)

    def trial_pass(self) -> Tensor:
        return self.summed(self.owned([abridged(each) for each in self.pair(self.data, self.example)]))

    def brief_batch(self, rows: Rows) -> Batch:
        """Whole, since these losses compare whole replies."""
        return self.batch(self.data, rows, 0)

    @property
    def beta(self) -> float:
        return self.spec.config.preference.beta


class Referenced(Replies):
    """Also knows them under the model that the run began with, though no second model is in memory."""

    @classmethod
    def needs_first_weights(cls, run: RunFolder, spec: RunSpec) -> bool:
        return not (spec.recipe.has_base_within or run.reference.exists())

    def reference(self, data: TokenRows, rows: Rows) -> Tensor:
        """Of both sequences of each row."""
        return self._table(data).index_select(0, self.group.upload_indices(rows))

    def _table(self, data: TokenRows) -> Tensor:
        """On the device, so that a step need not wait for it."""
        return self._tables["train" if data is self.data else "eval"]

    def begin(self, run: RunFolder, step: int) -> None:
        super().begin(run, step)
        splits = {"train": self.data} | ({"eval": self.validation} if self.validation else {})
        self._recoverable = self.spec.recipe.has_base_within
        self._tables = {split: torch.zeros(len(data), 2, device=self.group.device) for split, data in splits.items()}
        note = "the same weights, asked at each step" if self._recoverable else "computed once, before the first step"
        ran = "adapter off" if self._recoverable else "cached"
        self.observations["reference"] = Observation(asked="auto", ran=ran, note=note)
        if self._recoverable:
            self._fill_validation()
        elif run.reference.exists():
            self._tables = {split: self.group.upload(np.load(run.reference / f"{split}.npy")) for split in splits}
        elif step:
            raise TrainwrightError(f"{run.reference} is missing, and trained weights cannot give it again. Restore it.")
        else:
            self._fill_and_keep(run)

    def prepare(self, data: TokenRows, rows: Rows) -> None:
        # Anew in each epoch: a kept value would differ in its last bits from one that a resumed run computes.
        if self._recoverable and data is self.data:
            self._fill(data, rows)

    def _fill_validation(self) -> None:
        if self.validation:
            self._fill(self.validation, list(range(len(self.validation))))

    def _fill_and_keep(self, run: RunFolder) -> None:
        self.group.wait_for_all()  # Every rank has seen that there is none.
        for step in range(1, min(self.spec.recipe.steps, self.spec.recipe.steps_per_epoch) + 1):
            self._fill(self.data, self.rows_of_step(step)[1])
        self._fill_validation()
        if self.group.rank == 0:
            with building(run.reference) as draft:
                for split, table in self._tables.items():
                    np.save(draft / f"{split}.npy", table.cpu().numpy())

    def _fill(self, data: TokenRows, rows: Rows) -> None:
        with adapter_off(self.network) if self._recoverable else nullcontext():
            sums = self.measure_rows(data, rows, partial(self.both_sums, data))
        self._table(data).index_copy_(0, self.group.upload_indices(rows), sums.float())
