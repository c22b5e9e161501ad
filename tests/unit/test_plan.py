import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from trainwright.backend.checkpoints.manifest import TrainerState
from trainwright.backend.core.batching.plan import micro_batches
from trainwright.backend.core.train.schedule import adjust_loss_scale
from trainwright.backend.data.steps import step_rows


@given(st.lists(st.integers(2, 300), min_size=1, max_size=40), st.integers(1, 5), st.integers(1, 600), st.booleans())
def test_every_row_runs_once_within_the_budget_and_all_ranks_take_as_many_passes(lengths, ranks, budget, padded):
    lengths = np.array(lengths)
    plans = micro_batches(list(range(len(lengths))), lengths, ranks, budget, padded)
    batches = [batch for plan in plans for batch in plan if batch]
    assert len(plans) == ranks
    assert len({len(plan) for plan in plans}) == 1
    assert sorted(row for batch in batches for row in batch) == list(range(len(lengths)))
    for batch in batches:
        assert len(batch) == 1 or (lengths[batch].max() * len(batch) if padded else lengths[batch].sum()) <= budget
    loads = [sum(lengths[batch].sum() for batch in plan if batch) for plan in plans]
    assert max(loads) - min(loads) <= lengths.max()


@given(st.integers(1, 50), st.integers(1, 9), st.integers(0, 2**32 - 1))
def test_each_epoch_takes_every_row_once(count, batch_size, seed):
    per_epoch = -(-count // batch_size)
    steps = [step_rows(step, count, batch_size, seed) for step in range(1, 2 * per_epoch + 1)]
    orders = [[row for epoch, rows in steps if epoch == wanted for row in rows] for wanted in (0, 1)]
    assert sorted(orders[0]) == sorted(orders[1]) == list(range(count))
    assert count < 12 or orders[0] != orders[1]


def test_the_loss_scale_follows_torchs_own_scaler():
    progress, scaler = TrainerState(loss_scale=2.0**14), torch.amp.GradScaler("cpu", init_scale=2.0**14)
    parameter = torch.nn.Parameter(torch.ones(1))
    optimizer = torch.optim.SGD([parameter], lr=0)
    for overflowed in [False, True, True, *[False] * 2001, True]:
        optimizer.zero_grad()
        scaler.scale(parameter * (torch.inf if overflowed else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        adjust_loss_scale(progress, overflowed)
        assert progress.loss_scale == scaler.get_scale()
