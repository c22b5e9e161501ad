"""A fused layer must equal the layer's own code, and anything that differs must be left alone."""

import copy
import math
from contextlib import contextmanager

import numpy as np
import peft
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForCausalLM

from trainwright.backend.core.batching.collators import unpadded_inputs
from trainwright.backend.core.device import Group
from trainwright.backend.core.kernels.dispatch import Dispatcher
from trainwright.backend.core.kernels.ops import cross_entropy, gradients
from trainwright.backend.core.kernels.ops.cpu_attention import flash_rows
from trainwright.backend.core.kernels.ops.cross_entropy import CrossEntropySite, LogitTransform
from trainwright.backend.core.kernels.ops.linear import LinearSite
from trainwright.backend.core.kernels.ops.norm import rms_norm
from trainwright.backend.core.kernels.proof import Bench, Trial
from trainwright.backend.core.kernels.registry import OPERATIONS
from trainwright.backend.core.train.blocks import recompute_in_backward

_CLASSES = {}
ROWS = st.lists(st.lists(st.sampled_from([0, 1, 256]), min_size=1, max_size=6), min_size=1, max_size=8)


@contextmanager
def native_kernels(network, in_place=True, bf16=False):
    """Wherever a layer matches, with no proof to fall back on."""
    with Dispatcher(network, [each for each in OPERATIONS if each.in_blocks], in_place) as dispatcher:
        with torch.no_grad(), torch.autocast("cpu", enabled=bf16):
            while cases := dispatcher.survey(lambda: network(torch.arange(4)[None], use_cache=False)):
                for case in cases:
                    dispatcher.use(case, ["native"])
        dispatcher.calls.clear()
        yield dispatcher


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
    for ids in batches:
        plain(ids, labels=ids).loss.backward()
    with native_kernels(fused) as dispatcher:
        for ids in batches:
            fused(ids, labels=ids).loss.backward()
    ran = {title: count for (title, _), count in dispatcher.calls.items()}
    assert {title: count for title, count in ran.items() if title in ("gated MLPs", "RMS norms")} == calls
    assert ran["embeddings"] == 2
    assert (batches == 5).any()
    for expected, found in zip(plain.parameters(), fused.parameters(), strict=True):
        torch.testing.assert_close(found.grad, expected.grad, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("unwrapped", [False, True])
def test_in_bf16_fused_gradients_are_as_near_the_exact_ones_and_no_weight_is_kept_twice(monkeypatch, model, unwrapped):
    monkeypatch.setitem(gradients._PRODUCT_AT_ONCE, "cpu", 500)
    exact = AutoModelForCausalLM.from_pretrained(model())
    plain, fused = copy.deepcopy(exact), copy.deepcopy(exact)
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

    (expected, _), (rounded, plain_copies) = map(gradients_and_copies, (exact, plain))
    with native_kernels(fused, unwrapped, bf16=True):
        found, fused_copies = gradients_and_copies(fused)
    assert (plain_copies, fused_copies) == (True, False)
    for right, of_plain, of_fused in zip(expected, rounded, found, strict=True):
        assert (of_fused - right).norm() < 2 * (of_plain - right).norm()


def test_a_router_that_jitters_its_input_in_place_gets_the_same_gradients(model):
    plain = AutoModelForCausalLM.from_pretrained(model("mixtral"), router_jitter_noise=0.3).train()
    fused, ids = copy.deepcopy(plain), torch.arange(22).view(2, 11)
    torch.manual_seed(0)
    plain(ids, labels=ids, use_cache=False).loss.backward()
    with native_kernels(fused) as dispatcher:
        for block in fused.model.layers:
            recompute_in_backward(block)
        torch.manual_seed(0)
        fused(ids, labels=ids, use_cache=False).loss.backward()
    assert dispatcher.calls["RMS norms", "native"]
    for expected, found in zip(plain.parameters(), fused.parameters(), strict=True):
        torch.testing.assert_close(found.grad, expected.grad, atol=1e-5, rtol=1e-4)


def test_a_kept_norm_output_that_is_changed_in_a_recomputed_block_is_an_error():
    def block(x):
        return rms_norm(x, torch.ones(4), 1e-6, 0, keep_output=True).mul_(2).square()

    with pytest.raises(RuntimeError, match="in place"):
        checkpoint(block, torch.randn(3, 4, requires_grad=True), use_reentrant=False).sum().backward()


@pytest.mark.parametrize("keep_output", [False, True])
def test_a_norms_gradient_in_bf16_is_off_by_no_more_than_rounding(keep_output):
    torch.manual_seed(0)
    x, scale, pull = torch.randn(9, 64).bfloat16().requires_grad_(), torch.randn(64), torch.randn(9, 64).bfloat16()
    exact = x.detach().double().requires_grad_()
    rms_norm(x, scale, 1e-6, 0, keep_output).backward(pull)
    nn.functional.rms_norm(exact, [64], scale.double(), 1e-6).backward(pull.double())
    assert (x.grad - exact.grad).norm() < 2**-8 * exact.grad.norm()


def chunked_loss(hidden, head, targets, transform, weight, in_place):
    (kernel,) = [each for each in CrossEntropySite(in_place).kernels() if each.provider == "native"]
    return kernel.run(hidden, head, targets, transform, weight)


@pytest.mark.parametrize("transform", [LogitTransform(), LogitTransform(scale=0.5, cap=2.0)])
@pytest.mark.parametrize("in_place", [False, True])
def test_the_chunked_loss_and_its_gradients_equal_autograd_on_full_logits(monkeypatch, transform, in_place):
    monkeypatch.setattr(cross_entropy, "logits_at_once", lambda *_: 4 * 50)
    monkeypatch.setattr(cross_entropy, "_CACHED_LOGITS", 3 * 50)
    torch.manual_seed(0)
    head, hidden, targets = torch.nn.Linear(8, 50), (5 * torch.randn(11, 8)).requires_grad_(), torch.randint(50, (11,))
    logits = head(hidden) * transform.scale
    logits = transform.cap * torch.tanh(logits / transform.cap) if transform.cap else logits
    expected = 0.3 * torch.nn.functional.cross_entropy(logits, targets, reduction="sum")
    with torch.profiler.profile(record_shapes=True) as profile:
        found = chunked_loss(hidden, head, targets, transform, 0.3, in_place)
    assert not any([11, 50] in event.input_shapes for event in profile.events())
    torch.testing.assert_close(found, expected)
    inputs = [hidden, head.weight, head.bias]
    factor = 1 if in_place else 2
    (factor * found).backward()
    torch.testing.assert_close([each.grad for each in inputs], torch.autograd.grad(factor * expected, inputs))


def test_in_bf16_the_heads_gradient_is_added_in_pieces_to_its_fp32_total(monkeypatch):
    monkeypatch.setitem(gradients._PRODUCT_AT_ONCE, "cpu", 7 * 8)
    torch.manual_seed(0)
    head, hidden, targets = torch.nn.Linear(8, 50), torch.randn(11, 8), torch.randint(50, (11,))
    (expected,) = torch.autograd.grad(torch.nn.functional.cross_entropy(head(hidden), targets), head.weight)
    for _ in range(2):
        with torch.autocast("cpu", torch.bfloat16):
            loss = chunked_loss(hidden, head, targets, LogitTransform(), 0.5 / 11, True)
        loss.backward()
    assert (head.weight.grad - expected).norm() < 2**-7 * expected.norm()


def test_under_fp16_the_gradient_of_a_nearly_certain_token_is_not_lost():
    head = torch.nn.Linear(2, 2, bias=False).requires_grad_(False)
    head.weight.copy_(torch.eye(2))
    hidden, transform = torch.tensor([[18.0, 0.0]], requires_grad=True), LogitTransform()
    with torch.autocast("cpu", torch.float16):
        found = chunked_loss(hidden, head, torch.tensor([0]), transform, None, False)
    (2.0**16 * found.sum()).backward()
    assert hidden.grad[0, 1] == pytest.approx(2.0**16 * math.exp(-18), rel=0.01)


def test_in_fp16_a_large_lora_scale_does_not_overflow_the_proof_into_passing_anything():
    network = peft.inject_adapter_in_model(
        peft.LoraConfig(r=1, lora_alpha=1000, target_modules=["0"]), nn.Sequential(nn.Linear(8, 64, bias=False))
    )
    network.get_output_embeddings = lambda: None
    with Dispatcher(network, [LinearSite], False) as dispatcher:
        (case,) = dispatcher.survey(lambda: network(torch.ones(1, 1, 8)))
    trial = Trial(case, Bench(torch.device("cpu"), torch.float16), tokens=512)
    assert trial.flaw(trial.kernels["native"]) is None
    assert max(trial._limits) < 0.01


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
