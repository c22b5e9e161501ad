"""16-bit training really runs, and learns what fp32 does. On GPUs, where there are enough of them."""

from types import SimpleNamespace

import pytest
import torch

from support.batched import Launch
from trainwright.backend import Workspace
from trainwright.backend.preflight.hardware.machine import this_machine

HALVES = ["bf16", "fp16"] if all(gpu.has_bf16 for gpu in this_machine().gpus) else ["fp16"]
SHARDED = ["fsdp", "zero2", "zero3"]
METHODS = {"full": {}, "lora": {"lora.rank": 4}}
SHORT = {"train.steps": 4, "eval.every_steps": 4}


@pytest.fixture(scope="module")
def alone(tmp_path_factory, config, model):
    one = Launch(Workspace(tmp_path_factory.mktemp("precision")), 1)
    # Which kernels ran must not hang on a stopwatch. The norms of Qwen3's heads change the type that rotary gets.
    native = config | SHORT | {"compute.kernels": "native", "model.name": model("qwen3")}
    steady = {"steps": 100, "optimizer": "sgd", "learning_rate": 1e-5, "schedule": "constant", "warmup_steps": 0}
    runs = SimpleNamespace(
        by_precision={
            (precision, method): one.add(config | SHORT | settings | {"compute.precision": precision})
            for precision in ("fp32", *HALVES)
            for method, settings in METHODS.items()
        },
        native={precision: one.add(native | {"compute.precision": precision}) for precision in ("fp32", *HALVES)},
        small_updates=one.add(
            config | {"train": steady, "compute.precision": HALVES[0], "eval.every_steps": 100}, "steady gradient"
        ),
    )
    one.run()
    return runs


@pytest.fixture(scope="module")
def sharded(tmp_path_factory, config):
    two = Launch(Workspace(tmp_path_factory.mktemp("sharded-precision")), 2)
    runs = {
        (precision, method, strategy): two.add(
            config | SHORT | settings | {"compute.precision": precision, "compute.strategy": strategy}
        )
        for precision in HALVES
        for method, settings in METHODS.items()
        for strategy in SHARDED
    }
    two.run()
    return runs


def assert_near(run, exact, precision):
    assert (run.ran["precision"], run.ran["batches"], run.ran["logits"]) == (precision, "unpadded", "chunked")
    assert run.losses != exact.losses
    assert run.losses == pytest.approx(exact.losses, abs=0.03)
    assert run.steps[0].grad_norm == pytest.approx(exact.steps[0].grad_norm, rel=0.03)
    assert {weight.dtype for weight in run.weights.values()} == {torch.float32}
    assert run.steps[0].loss_scale == (2**14 if precision == "fp16" else None)


@pytest.mark.gpu
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("precision", HALVES)
def test_half_precision_really_runs_and_stays_near_fp32(alone, precision, method):
    assert_near(alone.by_precision[precision, method], alone.by_precision["fp32", method], precision)


@pytest.mark.parametrize("strategy", SHARDED)
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("precision", HALVES)
def test_it_does_so_with_sharded_weights_too(alone, sharded, precision, method, strategy):
    assert_near(sharded[precision, method, strategy], alone.by_precision["fp32", method], precision)


@pytest.mark.gpu
def test_updates_too_small_for_16_bits_add_up_in_the_masters(alone):
    assert torch.tensor(1.0, dtype=torch.bfloat16) - 1e-5 == 1
    assert alone.small_updates.weights["model.norm.weight"].tolist() == pytest.approx([0.999] * 32, abs=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", HALVES)
def test_no_layer_loses_its_kernel_because_the_kernel_before_it_gives_another_type(alone, precision):
    calls = [alone.native[each].history.observed["fused_layers"].note for each in ("fp32", precision)]
    assert calls[0] == calls[1]
    assert all(name in calls[0] for name in ("linear layers", "gated MLPs", "rotary embeddings"))
