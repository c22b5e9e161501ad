import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from trainwright.backend.checkpoints.manifest import Progress
from trainwright.backend.core import kernels, loss
from trainwright.backend.core.plan import micro_batches, step_rows
from trainwright.backend.core.schedule import adjust_loss_scale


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


@pytest.mark.parametrize("transform", [loss.LogitTransform(), loss.LogitTransform(scale=0.5, cap=2.0)])
@pytest.mark.parametrize("in_place", [False, True])
def test_the_chunked_loss_and_its_gradients_equal_autograd_on_full_logits(monkeypatch, transform, in_place):
    monkeypatch.setitem(loss.LOGITS_AT_ONCE, "cpu", 4 * 50)
    torch.manual_seed(0)
    head, hidden, targets = torch.nn.Linear(8, 50), (5 * torch.randn(11, 8)).requires_grad_(), torch.randint(50, (11,))
    logits = head(hidden) * transform.scale
    logits = transform.cap * torch.tanh(logits / transform.cap) if transform.cap else logits
    expected = 0.3 * torch.nn.functional.cross_entropy(logits, targets, reduction="sum")
    with torch.profiler.profile(record_shapes=True) as profile:
        found = loss.head_cross_entropy(hidden, head, targets, transform, 0.3, torch.float32, in_place)
    assert not any([11, 50] in event.input_shapes for event in profile.events())
    torch.testing.assert_close(found, expected)
    inputs = [hidden, head.weight, head.bias]
    factor = 1 if in_place else 2
    (factor * found).backward()
    torch.testing.assert_close([each.grad for each in inputs], torch.autograd.grad(factor * expected, inputs))


def test_in_bf16_the_heads_gradient_is_added_in_pieces_to_its_fp32_total(monkeypatch):
    monkeypatch.setitem(kernels._PRODUCT_AT_ONCE, "cpu", 7 * 8)
    torch.manual_seed(0)
    head, hidden, targets = torch.nn.Linear(8, 50), torch.randn(11, 8), torch.randint(50, (11,))
    (expected,) = torch.autograd.grad(torch.nn.functional.cross_entropy(head(hidden), targets), head.weight)
    for _ in range(2):
        loss.head_cross_entropy(hidden, head, targets, loss.LogitTransform(), 0.5 / 11, torch.bfloat16, True).backward()
    assert (head.weight.grad - expected).norm() < 2**-7 * expected.norm()


def test_under_fp16_the_gradient_of_a_nearly_certain_token_is_not_lost():
    head = torch.nn.Linear(2, 2, bias=False).requires_grad_(False)
    head.weight.copy_(torch.eye(2))
    hidden, transform = torch.tensor([[18.0, 0.0]], requires_grad=True), loss.LogitTransform()
    found = loss.head_log_probabilities(hidden, head, torch.tensor([0]), transform, torch.float16, False)
    (-(2.0**16) * found.sum()).backward()
    assert hidden.grad[0, 1] == pytest.approx(2.0**16 * math.exp(-18), rel=0.01)


def test_the_loss_scale_follows_torchs_own_scaler():
    progress, scaler = Progress(loss_scale=2.0**14), torch.amp.GradScaler("cpu", init_scale=2.0**14)
    parameter = torch.nn.Parameter(torch.ones(1))
    optimizer = torch.optim.SGD([parameter], lr=0)
    for overflowed in [False, True, True, *[False] * 2001, True]:
        optimizer.zero_grad()
        scaler.scale(parameter * (torch.inf if overflowed else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        adjust_loss_scale(progress, overflowed)
        assert progress.loss_scale == scaler.get_scale()
