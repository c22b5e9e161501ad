import pytest
import torch
from torch.nn import functional

from support.traffic import ATTENTION, ELEMENT_WISE, MATMUL, Traffic
from support.traffic_step import count
from trainwright.backend.manager.gpu_report.cases import ON_GPU

# 128 bytes, 64 bytes, 32 bytes, 24 bytes.
WIDE, NARROW, ROW, IDS = torch.ones(4, 8), torch.ones(4, 8).bfloat16(), torch.ones(8), torch.tensor([0, 2, 2])
SQUARE, TOTAL = torch.ones(8, 8), torch.ones(4, 8)


def totals(traffic):
    return {kind: (each.total(), traffic.launches[kind].total()) for kind, each in traffic.bytes.items()}


@pytest.mark.parametrize(
    ("work", "expected"),
    [
        pytest.param(lambda: WIDE + NARROW, {ELEMENT_WISE: (128 + 64 + 128, 1)}, id="two types"),
        pytest.param(lambda: WIDE * ROW.expand(4, 8), {ELEMENT_WISE: (128 + 32 + 128, 1)}, id="broadcast"),
        pytest.param(lambda: WIDE * WIDE, {ELEMENT_WISE: (128 + 128, 1)}, id="one input twice"),
        pytest.param(lambda: TOTAL.mul_(1), {ELEMENT_WISE: (128 + 128, 1)}, id="in place"),
        pytest.param(lambda: TOTAL[:2].copy_(NARROW[2:]), {ELEMENT_WISE: (32 + 64, 1)}, id="overwritten"),
        pytest.param(lambda: torch.exp(WIDE, out=TOTAL), {ELEMENT_WISE: (128 + 128, 1)}, id="out"),
        pytest.param(lambda: NARROW.float().sum(0), {ELEMENT_WISE: (64 + 128 + 128 + 32, 2)}, id="cast and sum"),
        pytest.param(lambda: SQUARE.index_select(0, IDS), {ELEMENT_WISE: (24 + 96 + 96, 1)}, id="gather"),
        pytest.param(lambda: TOTAL.index_add_(0, IDS, WIDE[:3]), {ELEMENT_WISE: (24 + 3 * 96, 1)}, id="scatter"),
        pytest.param(lambda: torch.empty_like(WIDE.view(2, 16).T[1:].detach()), {}, id="views"),
        pytest.param(lambda: WIDE @ SQUARE, {MATMUL: (128 + 256 + 128, 1)}, id="matmul"),
        pytest.param(lambda: TOTAL.addmm_(WIDE, SQUARE), {MATMUL: (2 * 128 + 128 + 256, 1)}, id="accumulator"),
    ],
)
def test_an_operator_is_counted_as_by_hand(work, expected):
    with Traffic() as traffic:
        work()
    assert totals(traffic) == expected


def test_the_sum_over_grouped_heads_is_not_hidden_in_attention():
    query, key, value = (torch.ones(1, heads, 4, 8, requires_grad=True) for heads in (4, 1, 1))
    output = functional.scaled_dot_product_attention(query, key, value, enable_gqa=True)
    pull = torch.ones_like(output)
    with Traffic() as traffic:
        torch.autograd.grad(output, (query, key, value), pull)
    assert traffic.bytes[ELEMENT_WISE]["sum of grouped heads"] == 2 * (512 + 128)
    assert traffic.launches[ATTENTION].total() == 1


def test_a_triton_kernel_is_counted_from_its_tensors_and_an_unknown_one_is_an_error():
    def liger_cross_entropy_kernel(X_ptr, X_stride, Y_ptr, loss_ptr, weight_ptr): ...

    def new_kernel(X_ptr): ...

    traffic = Traffic()
    traffic.launch(liger_cross_entropy_kernel, NARROW, 8, IDS, loss_ptr=ROW, weight_ptr=None)
    assert totals(traffic) == {ELEMENT_WISE: (3 * 64 + 24 + 32, 1)}
    with pytest.raises(LookupError, match="weight_ptr"):
        traffic.launch(liger_cross_entropy_kernel, NARROW, 8, IDS, ROW, weight_ptr=ROW)
    with pytest.raises(LookupError, match="new_kernel"):
        traffic.launch(new_kernel, NARROW)


def test_ligers_path_keeps_its_lead_in_element_wise_traffic():
    shape = next(case.shape for case in ON_GPU if case.model == "8B")
    # The vocabulary shrinks with the depth, so that the loss keeps its share.
    shape = shape.model_copy(update={"num_hidden_layers": 2, "vocab_size": shape.vocab_size // 16})
    counts = count(shape, ["none", "native", "liger"], [False])
    none, native, liger = (
        {kind: sum(part.values()) for kind, part in each["bytes"].items()} for each in counts.values()
    )
    assert liger[ELEMENT_WISE] <= 0.42 * native[ELEMENT_WISE]
    assert liger[ELEMENT_WISE] <= 0.18 * none[ELEMENT_WISE]
    assert liger[MATMUL] <= 1.3 * none[MATMUL]  # So that work is not merely moved there.
