"""A fused layer must equal the layer's own code, and anything that differs must be left alone."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForCausalLM

from trainwright.backend.core import kernels
from trainwright.backend.core.batches import unpadded_inputs
from trainwright.backend.core.blocks import recompute_in_backward
from trainwright.backend.core.cpu_attention import flash_rows
from trainwright.backend.core.device import Group
from trainwright.backend.core.fusion import Fusion

_CLASSES = {}
ROWS = st.lists(st.lists(st.sampled_from([0, 1, 256]), min_size=1, max_size=6), min_size=1, max_size=8)
ONE_PROCESS = SimpleNamespace(compute=SimpleNamespace(strategy="ddp", unwrapped=True, compile=False))


def clamp_the_gate(layer):
    """Only in the second layer, though both are of one class."""

    class Clamped(type(layer.mlp)):
        def forward(self, x):
            gate = self.gate_proj(x)
            return self.down_proj(self.act_fn(gate.clamp(max=self.most) if self.most else gate) * self.up_proj(x))

    layer.mlp.__class__ = _CLASSES.setdefault("clamped", Clamped)
    layer.mlp.most = layer.self_attn.layer_idx or None


def centre_the_norms(layer):
    class CentredRMSNorm(type(layer.input_layernorm)):
        def forward(self, x):
            return super().forward(x - x.mean(-1, keepdim=True))

    layer.input_layernorm.__class__ = layer.post_attention_layernorm.__class__ = CentredRMSNorm


@pytest.mark.parametrize(
    ("change", "calls"),
    [
        (lambda _: None, {"gated MLPs": 4, "RMS norms": 10}),
        (lambda layer: setattr(layer.mlp, "act_fn", nn.GELU()), {"RMS norms": 10}),
        (clamp_the_gate, {"gated MLPs": 2, "RMS norms": 10}),
        (centre_the_norms, {"gated MLPs": 4, "RMS norms": 2}),
    ],
)
def test_only_what_is_exact_is_fused(model, change, calls):
    plain = AutoModelForCausalLM.from_pretrained(model(mlp_bias=True), pad_token_id=5)
    for layer in plain.model.layers:
        change(layer)
    torch.manual_seed(0)
    for parameter in plain.parameters():
        nn.init.normal_(parameter, std=0.3)
    plain.model.layers[1].input_layernorm.weight.data[:3] = 0
    fused, batches = copy.deepcopy(plain), torch.randint(30, (2, 3, 11))
    for network in (plain, fused):
        fusion = Fusion(fused, ONE_PROCESS) if network is fused else None
        for ids in batches:
            network(ids, labels=ids).loss.backward()
    assert {kind: count for kind, count in fusion._ran.items() if kind in ("gated MLPs", "RMS norms")} == calls
    assert fusion._ran["embeddings"] == 2
    assert (batches == 5).any()
    for expected, found in zip(plain.parameters(), fused.parameters(), strict=True):
        torch.testing.assert_close(found.grad, expected.grad, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("unwrapped", [False, True])
def test_in_bf16_fused_gradients_are_as_near_the_exact_ones_and_no_weight_is_kept_twice(monkeypatch, model, unwrapped):
    monkeypatch.setitem(kernels._PRODUCT_AT_ONCE, "cpu", 500)
    exact = AutoModelForCausalLM.from_pretrained(model())
    plain, fused = copy.deepcopy(exact), copy.deepcopy(exact)
    Fusion(fused, SimpleNamespace(compute=SimpleNamespace(strategy="ddp", unwrapped=unwrapped, compile=False)))
    batches = torch.randint(30, (2, 3, 11), generator=torch.Generator().manual_seed(0))
    shape = sorted(exact.model.layers[0].mlp.up_proj.weight.shape)

    def gradients_and_copies(network):
        copies = []

        def note(tensor):
            copies.append(tensor.dtype == torch.bfloat16 and sorted(tensor.shape) == shape)
            return tensor

        for ids in batches:
            with torch.autocast("cpu", enabled=network is not exact), saved_tensors_hooks(note, lambda kept: kept):
                loss = network(ids, labels=ids).loss
            loss.backward()
        return [each.grad for each in network.parameters()], any(copies)

    (expected, _), (rounded, plain_copies), (found, fused_copies) = map(gradients_and_copies, (exact, plain, fused))
    assert (plain_copies, fused_copies) == (True, False)
    for right, of_plain, of_fused in zip(expected, rounded, found, strict=True):
        assert (of_fused - right).norm() < 2 * (of_plain - right).norm()


def test_a_router_that_jitters_its_input_in_place_gets_the_same_gradients(model):
    plain = AutoModelForCausalLM.from_pretrained(model("mixtral"), router_jitter_noise=0.3).train()
    fused, ids = copy.deepcopy(plain), torch.arange(22).view(2, 11)
    Fusion(fused, ONE_PROCESS)
    for block in fused.model.layers:
        recompute_in_backward(block)
    for network in (plain, fused):
        torch.manual_seed(0)
        network(ids, labels=ids, use_cache=False).loss.backward()
    for expected, found in zip(plain.parameters(), fused.parameters(), strict=True):
        torch.testing.assert_close(found.grad, expected.grad, atol=1e-5, rtol=1e-4)


def test_a_kept_norm_output_that_is_changed_in_a_recomputed_block_is_an_error():
    def block(x):
        return kernels.rms_norm(x, torch.ones(4), 1e-6, 0, keep_output=True).mul_(2).square()

    with pytest.raises(RuntimeError, match="in place"):
        checkpoint(block, torch.randn(3, 4, requires_grad=True), use_reentrant=False).sum().backward()


@pytest.mark.parametrize("keep_output", [False, True])
def test_a_norms_gradient_in_bf16_is_off_by_no_more_than_rounding(keep_output):
    torch.manual_seed(0)
    x, scale, pull = torch.randn(9, 64).bfloat16().requires_grad_(), torch.randn(64), torch.randn(9, 64).bfloat16()
    exact = x.detach().double().requires_grad_()
    kernels.rms_norm(x, scale, 1e-6, 0, keep_output).backward(pull)
    nn.functional.rms_norm(exact, [64], scale.double(), 1e-6).backward(pull.double())
    assert (x.grad - exact.grad).norm() < 2**-8 * exact.grad.norm()


@given(ROWS)
def test_each_distinct_beginning_is_computed_once_and_every_row_can_be_read_back(rows):
    arrays = [np.array(row, dtype=np.int32) for row in rows]
    inputs, places = unpadded_inputs(arrays, Group(torch.device("cpu"), 0, 1), eager=False, share=True)
    standing_for = {}
    for row, where in zip(rows, places, strict=True):
        assert inputs["input_ids"][0, where].tolist() == row
        assert inputs["position_ids"][0, where].tolist() == list(range(len(row)))
        for length, place in enumerate(where, 1):
            assert standing_for.setdefault(place, row[:length]) == row[:length]
    assert inputs["input_ids"].numel() == len({tuple(row[:end]) for row in rows for end in range(1, len(row) + 1)})


@given(ROWS, st.booleans(), st.sampled_from([1, 2, 4]))
def test_attention_over_rows_equals_one_masked_softmax(rows, share, key_heads):
    arrays = [np.array(row, dtype=np.int32) for row in rows]
    inputs, places = unpadded_inputs(arrays, Group(torch.device("cpu"), 0, 1), eager=False, share=share)
    tokens = inputs["input_ids"].numel()
    visible = torch.zeros(tokens, tokens, dtype=torch.bool)
    for where in places:
        for length, place in enumerate(where, 1):
            visible[place, where[:length]] = True
    torch.manual_seed(0)
    query, key, value = (torch.randn(tokens, heads, 8, requires_grad=True) for heads in (4, key_heads, key_heads))
    keys, values = (each.repeat_interleave(4 // key_heads, 1) for each in (key, value))
    weights = (0.3 * torch.einsum("qhd,khd->hqk", query, keys)).masked_fill(~visible, -torch.inf).softmax(-1)
    expected = torch.einsum("hqk,khd->qhd", weights, values)
    found, pull = flash_rows(query, key, value, inputs["row_layout"].spans, 0.3), torch.randn_like(expected)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each, (query, key, value), pull) for each in (found, expected)))
