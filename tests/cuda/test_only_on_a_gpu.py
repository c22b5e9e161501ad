"""What no simulation shows: SDPA's own kernels, exact repeats, Inductor, offloading and DeepSpeed over NCCL."""

from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch

from support.batched import Launch
from support.on_cuda import HAS_BITSANDBYTES, assert_learned_the_same, only_real, short_config
from trainwright.backend import Workspace
from trainwright.backend.preflight.hardware.machine import this_machine

pytestmark = only_real

IS_AMPERE = all(gpu.has_bf16 for gpu in this_machine().gpus)
HALF = {"compute.precision": "bf16" if IS_AMPERE else "fp16"}
ATTENTION = ["efficient", "math", "eager", *["flash", "cudnn"] * IS_AMPERE]
RESUMED = {
    "full": {},
    "lora with dropout": {"lora.dropout": 0.3},
    "dpo": {"task": "dpo"},
    "qlora, adamw_8bit": {"lora.rank": 64, "model.quantize": "4bit", "train.optimizer": "adamw_8bit"},
}
RESUMED = {name: each for name, each in RESUMED.items() if HAS_BITSANDBYTES or "model.quantize" not in each}
STRATEGIES = ["fsdp", *["zero2", "zero3"] * bool(find_spec("deepspeed"))]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("gpu")


@pytest.fixture(scope="module")
def alone(folder, model, config):
    one, plain = Launch(Workspace(folder / "runs"), 1), short_config(folder, model)
    steady = HALF | {"compute.deterministic": True, "train.steps": 6, "checkpoint.every_steps": 3}
    bases = {"sft": config | {"model.name": plain["model.name"]}, "dpo": short_config(folder, model, "dpo")}
    bases["dpo"].pop("train")
    runs = SimpleNamespace(
        own=one.add(plain | {"compute.kernels": "none"}),
        attention={
            name: one.add(plain | HALF | {"compute.attention": name, "compute.activation_checkpointing": True})
            for name in ATTENTION
        },
        whole={name: one.add(bases[each.get("task", "sft")] | steady | each) for name, each in RESUMED.items()},
    )
    one.run()
    runs.resumed = {name: one.add_resumed(run, 3) for name, run in runs.whole.items() if run.failure is None}
    one.run()
    return runs


@pytest.mark.gpu
@pytest.mark.parametrize("name", ATTENTION)
def test_the_attention_kernel_that_was_asked_for_runs_in_every_pass(alone, name):
    assert_learned_the_same(alone.attention[name], alone.own, 0.1)
    assert alone.attention[name].history.observed["attention"].note == f"forward {name}, backward {name}"


@pytest.mark.gpu
@pytest.mark.parametrize("name", RESUMED)
def test_a_deterministic_run_resumes_bit_for_bit(alone, name):
    losses = alone.whole[name].losses
    assert [step.attempt for step in alone.resumed[name].steps] == [1, 1, 1, 2, 2, 2]
    assert alone.resumed[name].losses == losses
    torch.testing.assert_close(alone.resumed[name].weights, alone.whole[name].weights, rtol=0, atol=0)


def test_compiled_blocks_learn_the_same(folder, model):
    one, plain = Launch(Workspace(folder / "runs"), 1), short_config(folder, model)
    own = one.add(plain | {"compute.kernels": "none"})
    compiled = one.add(plain | HALF | {"compute.compile": True})
    one.run()
    assert_learned_the_same(compiled, own, 0.1)
    assert compiled.ran["compile"] is True


@pytest.fixture(scope="module")
def sharded(folder, model):
    two, plain = Launch(Workspace(folder / "runs"), 2), short_config(folder, model)
    runs = SimpleNamespace(
        own=two.add(plain | {"compute.kernels": "none"}),
        offloaded={name: two.add(plain | {"compute.strategy": name, "compute.offload": True}) for name in STRATEGIES},
        half={name: two.add(plain | HALF | {"compute.strategy": name}) for name in STRATEGIES},
    )
    two.run()
    return runs


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_an_optimizer_in_main_memory_learns_the_same(sharded, strategy):
    run = sharded.offloaded[strategy]
    assert_learned_the_same(run, sharded.own, 2e-4)
    assert (run.ran["offload"], run.history.observed["processes"].note[:18]) == (True, "on cuda, over nccl")


@pytest.mark.skipif(not IS_AMPERE, reason="in fp16, sharded gradients of whole weights may overflow at first")
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_sharded_weights_learn_the_same_in_bf16(sharded, strategy):
    assert_learned_the_same(sharded.half[strategy], sharded.own, 0.1)
    assert [sharded.half[strategy].ran[key] for key in ("strategy", "attention")] == [strategy, "flash"]
