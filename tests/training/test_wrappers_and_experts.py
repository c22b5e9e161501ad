"""Wrappers trained on text, adapters on routed experts, and the proof that training computes what is served."""

from types import SimpleNamespace

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

from support import reference, tiny
from support.batched import Launch
from support.families import family_class, make_family
from trainwright.backend import Workspace
from trainwright.backend.checkpoints.verify.verification import verify_folder

ROWS = tiny.chats(8)
RATE = 0.05
LAYOUTS = {
    "alone": (1, {}),
    "ddp": (2, {"strategy": "ddp"}),
    "fsdp": (2, {"strategy": "fsdp", "activation_checkpointing": True, "micro_batch_tokens": 60}),
    "zero3": (2, {"strategy": "zero3"}),
}
EXPERT_CASES = [*(("qwen3_vl_moe", layout) for layout in LAYOUTS), ("gpt_oss", "alone")]
OTHER_TASKS = ["dpo", "reward", "classify"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory, config):
    folder = tmp_path_factory.mktemp("wrappers")
    models = {kind: make_family(folder / kind, kind) for kind in ("qwen3_vl_moe", "gpt_oss", "gemma3")}
    launches = {count: Launch(Workspace(folder / "runs"), count) for count in (1, 2)}
    base = config | {
        "data": {"train": tiny.write_jsonl(folder / "chats.jsonl", ROWS), "shuffle": False},
        "train": {"steps": 3, "batch_size": 8, "optimizer": "sgd", "schedule": "constant", "max_grad_norm": 0},
        "eval.every_steps": 3,
    }
    base = {key: value for key, value in base.items() if key not in ("data.train", "train.batch_size")}
    base["train.learning_rate"] = RATE

    def add(kind, layout, settings):
        processes, compute = LAYOUTS[layout]
        return launches[processes].add(base | {"model.name": models[kind], "compute": compute} | settings)

    experts = {"lora": {"rank": 2, "experts": True}}
    data = {
        task: {
            "train": tiny.write_jsonl(
                folder / f"{task}.jsonl", (tiny.labelled if task == "classify" else tiny.pairs)(8)
            )
        }
        for task in OTHER_TASKS
    }
    made = SimpleNamespace(
        models=models,
        experts={case: add(*case, experts) for case in EXPERT_CASES},
        half=add("qwen3_vl_moe", "alone", experts | {"compute.precision": "bf16"}),
        one_stack=add("gpt_oss", "alone", {"lora": experts["lora"] | {"targets": r".*\.1\.mlp\.experts\.down_proj"}}),
        full={layout: add("gemma3", layout, {}) for layout in ("alone", "fsdp", "zero3")},
        tasks={
            task: add(kind, "alone", {"task": task, "data": data[task]} | settings)
            for task, kind, settings in zip(
                OTHER_TASKS, ("qwen3_vl_moe", "gemma3", "gemma3"), (experts, {"lora.rank": 2}, {}), strict=True
            )
        },
        planted={fault: launches[1].add(base, fault) for fault in (None, "needs its cache", "misreads its cache")},
    )
    for launch in launches.values():
        launch.run()
    return made


def plain_losses(model, folder):
    batch = reference.padded([reference.labelled_chat(AutoTokenizer.from_pretrained(folder), row) for row in ROWS])
    optimizer, losses = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], RATE), []
    for _ in range(3):
        loss = model(**batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize(("kind", "layout"), EXPERT_CASES)
def test_adapted_experts_learn_what_stock_peft_learns(runs, kind, layout):
    run, folder = runs.experts[kind, layout], runs.models[kind]
    targets = peft.LoraConfig.from_pretrained(run.model_dir).target_modules
    stacks = ["experts.gate_up_proj", "experts.down_proj"]
    torch.manual_seed(0)
    base = family_class(kind).from_pretrained(folder, attn_implementation="eager")
    model = peft.get_peft_model(
        base, peft.LoraConfig(r=2, lora_alpha=4, target_modules=targets, target_parameters=stacks)
    )
    assert run.losses == pytest.approx(plain_losses(model, folder), abs=1e-4)
    expected = peft.get_peft_model_state_dict(model)
    assert any(".experts.lora_B" in name and value.abs().max() > 1e-4 for name, value in expected.items())
    torch.testing.assert_close(run.weights, expected, atol=1e-5, rtol=1e-3)
    assert verify_folder(run.model_dir).ok


def test_an_adapter_may_lie_on_one_stack_of_experts_alone(runs):
    assert sorted(runs.one_stack.weights) == [
        f"base_model.model.model.layers.1.mlp.experts.lora_{side}.weight" for side in "AB"
    ]
    assert verify_folder(runs.one_stack.model_dir).ok
    base = family_class("gpt_oss").from_pretrained(runs.models["gpt_oss"])
    before = base(torch.tensor([[5, 6, 7]])).logits
    adapted = peft.PeftModel.from_pretrained(base, runs.one_stack.model_dir)
    assert not torch.equal(adapted(torch.tensor([[5, 6, 7]])).logits, before)


def test_adapted_experts_train_in_bf16(runs):
    assert runs.half.ran["precision"] == "bf16"
    assert runs.half.losses == pytest.approx(runs.experts["qwen3_vl_moe", "alone"].losses, abs=0.05)


@pytest.mark.parametrize("layout", ["alone", "fsdp", "zero3"])
def test_full_fine_tuning_of_a_wrapper_trains_its_language_model_and_keeps_its_towers(runs, layout):
    run, folder = runs.full[layout], runs.models["gemma3"]
    stock = family_class("gemma3").from_pretrained(folder, attn_implementation="eager")
    assert run.losses == pytest.approx(plain_losses(stock, folder), abs=1e-4)
    assert run.ran["trainable_parameters"] == sum(each.numel() for each in stock.model.language_model.parameters())
    before, after = load_file(folder / "model.safetensors"), run.weights
    assert after.keys() == before.keys()
    assert {name for name in before if torch.equal(before[name], after[name])} == {
        name for name in before if "language_model" not in name
    }


@pytest.mark.parametrize("task", OTHER_TASKS)
def test_other_tasks_train_a_wrapper(runs, task):
    run = runs.tasks[task]
    assert run.ran["weights_moved"]
    assert verify_folder(run.model_dir).ok
    if task == "dpo":  # The reference is the model with its adapter off, that of the experts included.
        assert run.losses[0] == pytest.approx(0.693147, abs=1e-5)
        assert run.losses[-1] < 0.69


def test_the_training_pass_is_shown_to_equal_cached_generation(runs):
    healthy = [runs.planted[None], runs.half, *runs.experts.values(), *runs.full.values()]
    assert {run.ran["cached_generation"] for run in healthy} == {"equal"}


def test_a_model_that_needs_its_cache_is_stopped_before_its_first_step(runs):
    run = runs.planted["needs its cache"]
    assert "training pass does not compute what it computes in generation" in run.failure
    assert run.history.steps == []


def test_a_fault_in_decoding_alone_raises_an_alert_and_training_goes_on(runs):
    run = runs.planted["misreads its cache"]
    assert run.ran["cached_generation"] == "differs"
    assert any("decodes from its cache differ" in getattr(event, "message", "") for event in run.history.timeline)
    assert run.losses == runs.planted[None].losses
