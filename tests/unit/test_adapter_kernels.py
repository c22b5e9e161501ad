"""QLoRA, DoRA and LoRA dropout on the fused path, against peft's and bitsandbytes' own code."""

import gc
import math
import weakref
from contextlib import contextmanager
from itertools import combinations

import peft
import pytest
import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from transformers import AutoModelForCausalLM

from trainwright.backend.core.kernels.dispatch import Dispatcher
from trainwright.backend.core.kernels.ops import linear
from trainwright.backend.core.kernels.ops.dropout import Dropout
from trainwright.backend.core.kernels.ops.mlp import MlpSite
from trainwright.backend.core.kernels.proof import Bench, Trial
from trainwright.backend.core.modeling.peft_internals import adapter_off
from trainwright.backend.core.modeling.quantization import loading_options, patch_bitsandbytes_on_cpu
from trainwright.backend.core.train.activations import _with_output_unread
from trainwright.backend.core.train.blocks import recompute_in_backward

CPU, IDS = torch.device("cpu"), torch.arange(22).view(2, 11)
METHODS = ["dropout", "dora", "dora dropout", "4bit", "4bit dora", "4bit dora dropout", "8bit dropout", "8bit dora"]


@pytest.fixture
def adapted(model):
    """With biases, and with adapters and magnitudes that are far from where they begin."""

    def make(method, dtype=torch.float32, targets="all-linear"):
        quantize = next((each for each in ("4bit", "8bit") if each in method), "none")
        if quantize != "none":
            pytest.importorskip("bitsandbytes")
        options = loading_options(quantize, dtype, CPU, []) | {"dtype": dtype}
        network = AutoModelForCausalLM.from_pretrained(model(mlp_bias=True), **options)
        patch_bitsandbytes_on_cpu(network)
        settings = {"use_dora": "dora" in method, "lora_dropout": 0.3 * ("dropout" in method)}
        peft.get_peft_model(network, peft.LoraConfig(r=4, lora_alpha=12, target_modules=targets, **settings))
        torch.manual_seed(0)
        for name, parameter in network.named_parameters():
            if parameter.requires_grad or name.endswith("bias"):
                nn.init.normal_(parameter, mean=0.3 * ("magnitude" in name), std=0.1)
        return network.train()

    return make


@contextmanager
def fused(network, dtype=torch.float32):
    """With no proof to fall back on."""
    with Dispatcher(network, [linear.LinearSite, MlpSite], True) as dispatcher:
        with torch.no_grad(), torch.autocast("cpu", dtype, dtype != torch.float32):
            dispatcher.cases = dispatcher.survey(lambda: network(IDS, use_cache=False))
        for case in dispatcher.cases:
            dispatcher.use(case, ["native"])
        yield dispatcher


def results(network):
    network.zero_grad()
    torch.manual_seed(1)
    output = network(IDS, labels=IDS, use_cache=False)
    output.loss.backward()
    return {"logits": output.logits} | {name: each.grad for name, each in network.named_parameters()}


@pytest.fixture
def masks(monkeypatch):
    """Those that the fused layers draw. peft's dropout then applies them in the same order."""
    drawn, real = {}, Dropout.mask

    def mask(dropout, like):
        return drawn.setdefault(dropout.seed, real(dropout, like))

    def apply(module, x):
        return x * drawn.pop(next(iter(drawn))).view(x.shape) / (1 - module.p) if module.training and drawn else x

    monkeypatch.setattr(Dropout, "mask", mask)
    monkeypatch.setattr(nn.Dropout, "forward", apply)
    return drawn


@pytest.mark.parametrize("method", METHODS)
def test_outputs_and_gradients_equal_pefts_in_training_in_evaluation_and_with_the_adapter_off(adapted, masks, method):
    network = adapted(method)

    def all_modes():
        trained = results(network.train())
        with torch.no_grad():
            evaluated = network.eval()(IDS).logits
            with adapter_off(network):
                return trained, evaluated, network.train()(IDS).logits

    with fused(network) as dispatcher:
        found = all_modes()
    assert dispatcher.calls == {("linear layers", "native"): 3 * 12, ("gated MLPs", "native"): 3 * 2}
    assert len(masks) == 14 * ("dropout" in method)
    assert all(not torch.equal(*pair) for pair in combinations(masks.values(), 2))
    torch.testing.assert_close(found, all_modes(), atol=1e-5, rtol=1e-4)


def test_a_quantized_mlp_with_no_adapter_is_fused_too(adapted):
    network = adapted("4bit", targets=["q_proj"])
    with fused(network) as dispatcher:
        found = results(network)
    assert dispatcher.calls["gated MLPs", "native"] == 2
    torch.testing.assert_close(found, results(network), atol=1e-5, rtol=1e-4)


def flaws(network, dtype):
    with fused(network, dtype) as dispatcher:
        trials = [Trial(case, Bench(CPU, dtype), tokens=7) for case in dispatcher.cases]
    return [trial.flaw(trial.kernels["native"]) for trial in trials]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("method", METHODS)
def test_each_method_passes_the_proof_which_leaves_the_model_as_it_was(adapted, method, dtype):
    network = adapted(method, dtype)
    before = results(network)
    assert set(flaws(network, dtype)) == {None}
    torch.testing.assert_close(results(network), before, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("method", "name", "fault", "found"),
    [
        (
            "dropout",
            "masked",
            lambda real: lambda x, mask, in_place=False: x if in_place else real(x, mask),
            "gradient",
        ),
        ("dora", "_row_norms", lambda real: lambda matrix, a, b, _: real(matrix, a, b, 0.0), "output"),
        ("4bit", "dequantized", lambda real: lambda *given: real(*given).roll(1, 0), "gradient"),
    ],
)
def test_the_proof_finds_a_planted_fault(adapted, monkeypatch, method, name, fault, found):
    monkeypatch.setattr(linear, name, fault(getattr(linear, name)))
    assert all(found in str(flaw) for flaw in flaws(adapted(method, torch.bfloat16), torch.bfloat16))


def test_recomputed_blocks_drop_the_same_values_and_the_next_pass_drops_others(adapted):
    network = adapted("dora dropout")
    with fused(network):
        kept = results(network)
        for block in network.model.layers:
            recompute_in_backward(block)
        torch.testing.assert_close(results(network), kept, atol=0, rtol=0)
        assert not torch.equal(network(IDS, use_cache=False).logits, kept["logits"])


def test_a_recomputed_block_does_not_repeat_its_last_large_matmul(adapted):
    network = adapted("plain")
    shape = list(network.model.layers[0].mlp.down_proj.weight.T.shape)

    def count():
        with torch.profiler.profile(record_shapes=True) as profile:
            results(network)
        return sum("mm" in event.name and shape in event.input_shapes for event in profile.events())

    with fused(network):
        once = count()
        for block in network.model.layers:
            recompute_in_backward(block)
        assert count() == once > 0


def test_the_input_of_a_matmul_that_was_left_out_is_freed_without_the_garbage_collector(adapted, monkeypatch):
    network, made, real = adapted("plain"), [], linear.masked

    def masked(values, *others, **keywords):
        made.extend([weakref.ref(values)] * (values.shape[-1] == network.config.intermediate_size))
        return real(values, *others, **keywords)

    monkeypatch.setattr(linear, "masked", masked)
    with fused(network):
        for block in network.model.layers:
            recompute_in_backward(block)
        gc.disable()
        try:
            results(network)
            assert made and not any(each() is not None for each in made)
            tile = _with_output_unread(network.model.layers[0].mlp, torch.ones(1, 3, network.config.hidden_size))
            assert tile.requires_grad and made[-1]() is None
        finally:
            gc.enable()


def test_dropout_and_quantization_keep_nothing_for_the_backward_pass(adapted):
    def kept_bytes(method):
        network, sizes = adapted(method), {}

        def note(tensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with fused(network), saved_tensors_hooks(note, lambda kept: kept):
            output = network(IDS, use_cache=False)
        assert output.logits.requires_grad
        weights = {each.untyped_storage().data_ptr() for each in network.parameters()}
        return sum(size for place, size in sizes.items() if place not in weights)

    assert kept_bytes("4bit dropout") == kept_bytes("plain")


@pytest.mark.parametrize("probability", [0.001, 0.05, 0.25, 0.999])
def test_a_mask_drops_each_value_independently_with_the_probability_asked_for(probability):
    like = torch.empty(1001, 999, dtype=torch.bfloat16)
    one, other = (1.0 - Dropout(probability, seed).mask(like).double() - probability for seed in (1, 2))
    variance = probability * (1 - probability)

    def deviations(values, spread):
        return abs(values.mean()) * math.sqrt(values.numel()) / spread

    assert deviations(one, variance**0.5) < 4
    for neighbour in (other, one.roll(1, 0), one.roll(1, 1), one.roll(8, 1)):
        assert deviations(one * neighbour, variance) < 5
    for axis in (0, 1):
        assert one.sum(axis).var() / one.shape[axis] == pytest.approx(variance, rel=0.25)
