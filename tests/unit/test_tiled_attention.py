"""Attention in bf16 tiles must equal one masked softmax, as nearly as bf16 can."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from trainwright.backend.core.batching.collators import unpadded_inputs
from trainwright.backend.core.batching.packed_attention import Scores, only_kernel
from trainwright.backend.core.device import Group
from trainwright.backend.core.kernels.ops import attention, tiled_attention
from trainwright.backend.core.kernels.ops.tiled_attention import tiled_rows

SCALE = 0.3
ROWS = st.lists(
    st.tuples(st.integers(0, 19), st.lists(st.integers(1, 3), min_size=1, max_size=14)), min_size=1, max_size=5
).map(lambda rows: [[0] * shared + rest for shared, rest in rows])


def packed(rows, share):
    arrays = [np.array(row, dtype=np.int32) for row in rows]
    inputs, places = unpadded_inputs(arrays, Group(torch.device("cpu"), 0, 1), eager=False, share=share)
    visible = torch.zeros(2 * [inputs["input_ids"].numel()], dtype=torch.bool)
    for where in places:
        visible[np.ix_(where, where)] |= torch.ones(len(where), len(where), dtype=torch.bool).tril()
    return inputs["row_layout"], visible


def drawn(tokens, key_heads):
    torch.manual_seed(0)
    return [torch.randn(tokens, heads, 8) for heads in (4, key_heads, key_heads)]


def masked_softmax(query, key, value, visible):
    key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
    weights = (SCALE * torch.einsum("qhd,khd->hqk", query, key)).masked_fill(~visible, -torch.inf).softmax(-1)
    return torch.einsum("hqk,khd->qhd", weights, value)


def with_gradients(function, tensors, dtype):
    tensors = [each.bfloat16().to(dtype).requires_grad_() for each in tensors]
    output = function(*tensors)
    pull = torch.linspace(-1, 2, output.numel()).view_as(output).bfloat16().to(dtype)
    return [output.detach(), *torch.autograd.grad(output, tensors, pull)]


@given(ROWS, st.booleans(), st.sampled_from([1, 2, 4]))
def test_every_tile_and_block_of_packed_rows_is_in_its_place(rows, share, key_heads):
    """In fp32, where a single key too many or too few would show."""
    layout, visible = packed(rows, share)
    tensors = drawn(len(visible), key_heads)
    with pytest.MonkeyPatch.context() as patch:
        for name, size in {"QUERIES_IN_A_TILE": 2, "_QUERIES_OF_LONG_ROWS": 4, "_KEYS": 8, "_LONG_ROW": 16}.items():
            patch.setattr(tiled_attention, name, size)
        found = with_gradients(lambda *each: tiled_rows(*each, layout, SCALE), tensors, torch.float32)
    expected = with_gradients(lambda *each: masked_softmax(*each, visible), tensors, torch.float32)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("length", [600, 1100])
def test_scores_in_the_hundreds_are_not_blurred_as_a_bf16_matmul_blurs_them(length):
    layout, visible = packed([[0] * length, [0] * 30 + [1] * 40], share=True)
    tensors = drawn(len(visible), 2)
    tensors[0][..., 0] = tensors[1][..., 0] = 40  # As a key's bias does, it adds the same to every score.

    def errors(function):
        expected = with_gradients(lambda *each: masked_softmax(*each, visible), tensors, torch.float32)
        pairs = zip(with_gradients(function, tensors, torch.bfloat16), expected, strict=True)
        return [float((found - exact)[..., 1:].norm() / exact[..., 1:].norm()) for found, exact in pairs]

    assert min(errors(lambda *each: masked_softmax(*each, visible))) > 0.05
    assert max(errors(lambda *each: tiled_rows(*each, layout, SCALE))) < 0.02


@pytest.mark.parametrize(
    ("asked", "dtype", "has_bf16", "threads", "is_tiled"),
    [
        ("auto", torch.bfloat16, True, 2, True),
        ("auto", torch.bfloat16, True, 8, False),
        ("flash", torch.bfloat16, True, 2, False),
        ("auto", torch.bfloat16, False, 2, False),
        ("auto", torch.float16, True, 2, False),
    ],
)
def test_only_auto_takes_tiles_and_only_where_they_pay(monkeypatch, asked, dtype, has_bf16, threads, is_tiled):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    monkeypatch.setattr(attention, "cpu_has_bf16", lambda: has_bf16)
    layout, _ = packed([[0] * 5], share=False)
    (kernel,) = next(attention.AttentionSite.find(None, False)).kernels()
    with only_kernel(asked), torch.profiler.profile() as profile:
        kernel.run(*(each.to(dtype) for each in drawn(5, 2)), layout, Scores(SCALE, None, None, 0.0, False))
    names = {event.name for event in profile.events()}
    assert ("trainwright::tiled_attention" in names) == is_tiled
    assert ("aten::_scaled_dot_product_flash_attention_for_cpu" in names) != is_tiled
    assert "aten::baddbmm_" not in names
