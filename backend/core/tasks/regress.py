"""A score for each text or pair of texts. The squared error is divided by the step's rows."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from trainwright.backend.core.batching.collators import Batch
from trainwright.backend.core.batching.plan import Rows
from trainwright.backend.core.tasks.classify import Labelling, give_pad_token, name_outputs, row_logits
from trainwright.backend.data.tokenize.tokens import TokenRows
from trainwright.backend.store.events import Validation
from trainwright.backend.store.records import RunSpec

Values = NDArray[np.float64]


class RegressTask(Labelling):
    @staticmethod
    def configure(config: Any, spec: RunSpec, tokenizer: Any) -> None:
        is_kept = spec.data.outputs and spec.data.outputs.kept
        name_outputs(config, [config.id2label[0] if is_kept else "score"], "regression")
        give_pad_token(config, tokenizer)

    def batch(self, data: TokenRows, rows: Rows, epoch: int) -> Batch:
        examples = [data[row] for row in rows]
        return self.batch_of(examples, np.array([example.score for example in examples], dtype=np.float32))

    def loss(self, batch: Batch, weight: float) -> Tensor:
        return weight * (row_logits(self.network, batch)[:, 0] - batch.targets).square().sum()

    def validate(self, data: TokenRows, epoch: int) -> Validation:
        def measure(rows: Rows) -> Tensor:
            return row_logits(self.network, self.batch(data, rows, epoch))

        predicted = self.measure_rows(data, list(range(len(data))), measure)[:, 0].cpu().numpy()
        true = data.scores
        assert true is not None
        return Validation(
            scores={
                "loss": np.square(predicted - true).mean(),
                "spearman": _correlation(_ranks(predicted), _ranks(true)),
                "pearson": _correlation(predicted, true),
                "mae": np.abs(predicted - true).mean(),
            }
        )


def _ranks(values: Values) -> Values:
    """Equal values share the mean of their ranks."""
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    ranks: Values = (np.cumsum(counts) - (counts - 1) / 2)[places]
    return ranks


def _correlation(first: Values, second: Values) -> float:
    return float(np.corrcoef(first, second)[0, 1]) if np.ptp(first) > 0 and np.ptp(second) > 0 else math.nan
