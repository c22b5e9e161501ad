"""Several ranks, an older card, and each wait for the device."""

import json
from types import SimpleNamespace

import pytest

from support.batched import Launch
from support.on_cuda import (
    assert_learned_the_same,
    needs_bitsandbytes,
    needs_liger,
    only_simulated,
    short_config,
)
from support.sweep import SWEEP
from trainwright.backend import Workspace

pytestmark = [needs_liger, needs_bitsandbytes]

# In fp16, FSDP's gradients of whole weights would overflow at first, and the step be skipped.
METHODS = {
    "full": {"compute.precision": "fp32"},
    "lora": {"lora.rank": 4},
    "qlora": {"lora.rank": 4, "model.quantize": "4bit"},
}
BF16 = {"compute.precision": "bf16"}
SPREAD = [("ddp", "full"), ("ddp", "qlora"), ("fsdp", "full"), ("fsdp", "lora"), ("fsdp", "qlora")]
STEPS = {
    "liger": {},
    "native": {"compute.kernels": "native"},
    "bf16": BF16,
    "lora": METHODS["lora"],
    "qlora, dropout": METHODS["qlora"] | {"lora.dropout": 0.2},
    "dora, dropout": METHODS["lora"] | {"lora.dropout": 0.2, "lora.dora": True},
    "dpo": METHODS["lora"],
    "adamw": {"train": {"steps": 2, "batch_size": 2, "optimizer": "adamw"}},
    "adamw_8bit": {"train": {"steps": 2, "batch_size": 2, "optimizer": "adamw_8bit"}},
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory, model):
    folder = tmp_path_factory.mktemp("simulated")
    # fp16 rounds eight times as finely as bf16, so layouts can be compared more closely.
    workspace, settings = Workspace(folder / "runs"), {"compute.kernels": "liger", "compute.precision": "fp16"}
    one, several, eight = (Launch(workspace, count, simulate="9.0") for count in (1, 4 if SWEEP else 2, 8))
    turing, config = Launch(workspace, 1, simulate="7.5"), short_config(folder, model) | settings
    configs = dict.fromkeys(STEPS, config) | {"dpo": short_config(folder, model, "dpo") | settings}
    runs = SimpleNamespace(
        counted={name: one.add(configs[name] | changes, "waits") for name, changes in STEPS.items()},
        spread={(name, way): several.add(config | METHODS[way] | {"compute.strategy": name}) for name, way in SPREAD},
        eight={
            way: eight.add(config | METHODS[way] | BF16 | {"compute.strategy": "fsdp"}, "first of eight")
            for way in ("full", "lora")
        },
        turing=turing.add(config | {"compute.precision": "auto"}),
    )
    runs.alone = {"lora": runs.counted["lora"]} | {way: one.add(config | METHODS[way]) for way in ("full", "qlora")}
    deep = short_config(folder, model, num_hidden_layers=4) | {"compute.kernels": "native", "lora.rank": 4}
    lean = deep | {"compute.activation_offloading": True, "compute.tiled_mlp": True}
    runs.kept = one.add(deep)
    runs.offloaded = {
        "waits": one.add(lean, "waits"),
        "late copies": one.add(lean, "late copies" if one.simulated else None),
        "fsdp": several.add(lean | {"compute.strategy": "fsdp"}),
    }
    one.run()
    several.run()
    if one.simulated:
        turing.run()
        eight.run(processes=1)
    return runs


@pytest.mark.parametrize("name", STEPS)
def test_a_step_waits_for_the_device_once(runs, name):
    assert len(runs.counted[name].steps) == 2
    assert json.loads((runs.counted[name].folder.path / "waits.json").read_text()) == 1


@pytest.mark.parametrize("name", ["qlora, dropout", "dora, dropout"])
def test_every_kind_of_adapter_passes_the_proof_of_the_fused_layers(runs, name):
    observed = runs.counted[name].history.observed
    assert "off:" not in observed["kernels"].note
    assert all(title in observed["fused_layers"].note for title in ("linear layers", "gated MLPs"))


@pytest.mark.parametrize(("strategy", "method"), SPREAD)
def test_several_ranks_learn_what_one_does(runs, strategy, method):
    run = runs.spread[strategy, method]
    assert_learned_the_same(run, runs.alone[method], 2e-4 if method == "full" else 0.01)
    assert (run.ran["strategy"], run.ran["kernels"]) == (strategy, "liger")
    assert (run.ran["attention"] == "flash") == (method != "full")
    assert "off:" not in run.history.observed["kernels"].note


@pytest.mark.parametrize("name", ["waits", "late copies", "fsdp"])
def test_offloaded_activations_come_back_as_they_were(runs, name):
    run = runs.offloaded[name]
    assert_learned_the_same(run, runs.kept, 2e-4)
    assert [run.ran[key] for key in ("activation_checkpointing", "activation_offloading", "tiled_mlp")] == [True] * 3
    note = run.history.observed["activation_offloading"].note
    assert note == "4 block inputs went to pinned main memory, and 3 had to come back"


def test_offloading_adds_no_wait_for_the_device(runs):
    assert json.loads((runs.offloaded["waits"].folder.path / "waits.json").read_text()) == 1


@only_simulated
def test_the_device_holds_two_offloaded_inputs_at_most_and_pinned_memory_is_used_again(runs):
    seen = json.loads((runs.offloaded["late copies"].folder.path / "copies.json").read_text())
    assert seen == {"most on the device": 2, "pages": 4 * 2}


@only_simulated
@pytest.mark.parametrize("method", ["full", "lora"])
def test_the_first_of_eight_fsdp_ranks_takes_its_steps_on_an_eighth_of_each_weight(runs, method):
    run = runs.eight[method]
    assert [step.step for step in run.steps] == [1, 2]
    assert [run.ran[key] for key in ("processes", "strategy", "kernels", "precision")] == [8, "fsdp", "liger", "bf16"]
    shards = json.loads((run.folder.path / "shards.json").read_text())
    assert len(shards) >= 11
    for whole, mine, device in shards.values():
        assert (mine, device) == ([-(-whole[0] // 8), *whole[1:]], "cuda")


@only_simulated
def test_a_card_without_bf16_or_flash_attention_trains_in_fp16_with_liger(runs):
    assert (runs.turing.ran["precision"], runs.turing.ran["kernels"]) == ("fp16", "liger")
    assert runs.turing.ran["attention"] != "flash"
    assert_learned_the_same(runs.turing, runs.counted["liger"], 0.01)
