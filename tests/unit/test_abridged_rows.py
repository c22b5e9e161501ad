"""The short rows that stand for long ones in the passes before the first step."""

from types import SimpleNamespace

import numpy as np
import pytest
from transformers import MistralConfig

from trainwright.backend.core.tasks.causal import CausalTask, abridged
from trainwright.backend.data.tokenize.encoding import EncodedRow


def row_of(length, first_target=1):
    return EncodedRow(np.arange(length, dtype=np.int32), np.arange(length) >= first_target)


@pytest.mark.parametrize("tokens", [2, 7, 32])
def test_an_abridged_row_is_a_full_stretch_of_the_row_that_can_predict_its_first_target(tokens):
    for length in range(2, 70):
        for first in range(1, length):
            row = abridged(row_of(length, first), tokens)
            assert row.ids.tolist() == list(range(row.ids[0], row.ids[0] + min(length, tokens)))
            assert row.ids[0] < first <= row.ids[-1]
            assert row.learned.tolist() == (row.ids >= first).tolist()


class Rows(list):
    @property
    def lengths(self):
        return np.array([len(row.ids) for row in self])


@pytest.mark.parametrize(
    ("lengths", "window", "observed"),
    [
        ([50], None, [50]),
        ([9000], None, [128]),
        ([9000], 4096, [4097]),
        ([4096], 4096, [128]),
        ([9000, 9001], None, [128, 129]),
        ([200, 9000], 512, [200, 514]),
    ],
)
def test_the_observed_rows_are_short_but_still_pass_a_window_and_still_need_padding(lengths, window, observed):
    network = SimpleNamespace(config=MistralConfig(sliding_window=window))
    task = SimpleNamespace(data=Rows(map(row_of, lengths)), network=network, batch_of=Rows)
    assert CausalTask.brief_batch(task, list(range(len(lengths)))).lengths.tolist() == observed
