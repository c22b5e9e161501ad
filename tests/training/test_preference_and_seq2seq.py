"""DPO, ORPO, KTO, reward models and sequence-to-sequence; and LoRA's variants, with quantised weights."""

import json
import math
import shutil
from types import SimpleNamespace

import peft
import pytest
import torch
from rouge_score.rouge_scorer import RougeScorer
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    BitsAndBytesConfig,
)

from support import peer, reference, tiny
from support.batched import Launch
from trainwright.backend import Workspace

ROWS, HELD_OUT, CHATS = tiny.pairs(12), tiny.pairs(5, seed=1), tiny.chats(9)
RECIPE = {"steps": 4, "batch_size": 4, "rate": 0.2, "beta": 0.3}
RANKED = [
    ("dpo", False),
    ("dpo", True),
    ("orpo", False),
    ("orpo", True),
    ("kto", False),
    ("kto", True),
    ("reward", False),
]
CASES = [*RANKED, ("reward", True), ("t5", False), ("t5", True), ("bart", False)]
SAMPLED = [("dpo", True), ("t5", False)]
VARIANTS = {
    "4bit": {"model.quantize": "4bit"},
    "8bit": {"model.quantize": "8bit"},
    "dora": {"lora.dora": True},
    "rslora": {"lora.rslora": True},
    "embeddings": {"lora.train_embeddings": True},
    "8-bit optimizer": {"train.optimizer": "adamw_8bit", "lora.train_embeddings": True},
}


def with_a_reward_head(folder):
    AutoModelForSequenceClassification.from_pretrained(folder, num_labels=1).save_pretrained(folder)
    AutoTokenizer.from_pretrained(folder, pad_token="<|end|>").save_pretrained(folder)


def base_of(model, name):
    if name in tiny.SEQ2SEQ:
        return model(name, "seq2seq")
    # With a pad token of its own, since a reward is read at the last token that is not padding.
    changes = {"prepare": with_a_reward_head, "task": "reward", "pad_token_id": 3} if name == "reward" else {}
    return model(template=peer.TEMPLATE, **changes)


@pytest.fixture(scope="module")
def runs(tmp_path_factory, model):
    folder = tmp_path_factory.mktemp("preference")
    workspace = Workspace(folder / "runs")
    one, two = (Launch(workspace, count) for count in (1, 2))
    base = {
        "data.train": tiny.write_jsonl(folder / "train.jsonl", ROWS),
        "data.eval": tiny.write_jsonl(folder / "held-out.jsonl", HELD_OUT),
        "data.shuffle": False,
        "train": {"steps": 4, "batch_size": 4, "learning_rate": 0.2, "optimizer": "sgd", "schedule": "constant"},
        "eval.every_steps": 2,
        "compute.precision": "fp32",
    }
    configs = {}
    for name, lora in CASES:
        configs[name, lora] = (
            base | {"task": name, "model.name": base_of(model, name)} | ({"lora.rank": 4} if lora else {})
        )
        if name in tiny.SEQ2SEQ:
            configs[name, lora] |= {"task": "seq2seq"}
        elif name != "reward":
            configs[name, lora] |= {"preference.beta": 0.3}
    small = {"compute": {"micro_batch_tokens": 60, "activation_checkpointing": True}}
    chats = tiny.write_jsonl(folder / "chats.jsonl", CHATS)
    variant = {
        "task": "sft",
        "model.name": model(hidden_size=64, intermediate_size=128),
        "data.train": chats,
        "lora.rank": 4,
    }
    variant |= {"data.eval": tiny.write_jsonl(folder / "other.jsonl", tiny.chats(4, seed=1)), "eval.every_steps": 2}
    variant |= {"train": {"steps": 4, "batch_size": 4, "learning_rate": 5e-3}, "compute.precision": "fp32"}
    runs = SimpleNamespace(
        plain={case: one.add(config | {"eval.samples": int(case in SAMPLED)}) for case, config in configs.items()},
        fsdp={case: two.add(config | small | {"compute.strategy": "fsdp"}) for case, config in configs.items()},
        ddp={case: two.add(config | small) for case, config in configs.items() if case[1]},
        counted={task: one.add(configs[task, True], "counting") for task in ("dpo", "kto")},
        variants={name: one.add(variant | changes) for name, changes in VARIANTS.items()},
        spread={
            name: two.add(variant | small | VARIANTS[name] | {"compute.strategy": "ddp" if "bit" in name else "fsdp"})
            for name in ("4bit", "dora", "embeddings")
        },
    )
    one.run()
    runs.resumed = {key: one.add_resumed(run, 2) for key, run in (runs.plain | runs.variants).items()}
    runs.lost = one.add_resumed(runs.plain["dpo", False], 2)
    shutil.rmtree(runs.lost.folder.reference)
    one.run()
    two.run()
    return runs


@pytest.mark.parametrize("case", RANKED, ids=str)
def test_losses_and_gradients_are_those_of_trl(runs, model, case):
    """Under plain gradient descent, equal weights after each step mean equal gradients."""
    run = runs.plain[case]
    losses, norms, weights = peer.train(case[0], base_of(model, case[0]), ROWS, lora=case[1], **RECIPE)
    assert run.losses == pytest.approx(losses, abs=1e-4)
    assert [step.grad_norm for step in run.steps] == pytest.approx(norms, rel=1e-4)
    assert len(set(run.losses)) == 4
    for name, value in run.weights.items():
        torch.testing.assert_close(value, weights[name], atol=1e-5, rtol=0)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_compute_does_not_change_what_is_learned(runs, case):
    for run in filter(None, (runs.fsdp[case], runs.ddp.get(case))):
        assert run.losses == pytest.approx(runs.plain[case].losses, abs=1e-4)
        assert run.history.evaluations[-1].scores == pytest.approx(
            runs.plain[case].history.evaluations[-1].scores, abs=1e-4
        )


@pytest.mark.parametrize("key", [*CASES, *VARIANTS], ids=str)
def test_a_resume_is_exact(runs, key):
    whole, resumed = (runs.plain | runs.variants)[key], runs.resumed[key]
    assert resumed.losses == whole.losses
    assert all(torch.equal(value, resumed.weights[name]) for name, value in whole.weights.items())


@pytest.mark.parametrize("case", SAMPLED, ids=str)
def test_a_sample_is_a_held_out_prompt_with_its_own_reply(runs, case):
    (sample,) = runs.plain[case].history.evaluations[-1].samples
    assert any(row["prompt"] in sample.prompt and row["chosen"] == sample.wanted for row in HELD_OUT)


def test_the_reference_is_the_adapter_off_or_a_cache_that_must_not_be_lost(runs):
    assert [runs.plain["dpo", lora].ran["reference"] for lora in (True, False)] == ["adapter off", "cached"]
    assert runs.plain["dpo", False].losses[0] == pytest.approx(math.log(2), abs=1e-6)
    assert "reference is missing" in runs.lost.failure


def test_reward_margin_and_accuracy_are_those_of_the_saved_model(runs, model):
    run, folder = runs.plain["dpo", True], base_of(model, "dpo")
    tokenizer, trained, base = (
        AutoTokenizer.from_pretrained(folder),
        *map(reference.load_stock, (run.model_dir, folder)),
    )

    def reward(row, side):
        chat = [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row[side]}]
        ids = torch.tensor([tokenizer.apply_chat_template(chat)["input_ids"]])
        start = len(tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True)["input_ids"])
        new, old = (
            each(ids).logits[0, start - 1 : -1].log_softmax(-1).gather(1, ids[0, start:, None]).sum()
            for each in (trained, base)
        )
        return 0.3 * (new - old).item()

    margins = [reward(row, "chosen") - reward(row, "rejected") for row in HELD_OUT]
    scores = run.history.evaluations[-1].scores
    assert scores["reward_margin"] == pytest.approx(sum(margins) / 5, abs=1e-4)
    assert scores["reward_accuracy"] == sum(margin > 0 for margin in margins) / 5


@pytest.mark.parametrize("name", tiny.SEQ2SEQ)
def test_seq2seq_has_the_stock_models_loss_and_the_librarys_rouge(runs, model, name):
    run = runs.plain[name, False]
    tokenizer = AutoTokenizer.from_pretrained(run.model_dir)

    def loss(folder, rows):
        batch = tokenizer(
            [row["prompt"] for row in rows],
            text_target=[row["completion"] for row in rows],
            padding=True,
            return_tensors="pt",
        )
        batch["labels"][batch["labels"] == tokenizer.pad_token_id] = -100
        return AutoModelForSeq2SeqLM.from_pretrained(folder)(**batch).loss.item()

    scores = run.history.evaluations[-1].scores
    assert run.losses[0] == pytest.approx(loss(base_of(model, name), ROWS[:4]), abs=1e-5)
    assert scores["loss"] == pytest.approx(loss(run.model_dir, HELD_OUT), abs=1e-5)
    trained, longest = (
        AutoModelForSeq2SeqLM.from_pretrained(run.model_dir),
        max(len(tokenizer.encode(row["completion"])) for row in HELD_OUT),
    )
    written = [
        trained.generate(**tokenizer(row["prompt"], return_tensors="pt"), max_new_tokens=longest)[0] for row in HELD_OUT
    ]
    found = [
        RougeScorer(["rougeL"])
        .score(row["completion"], tokenizer.decode(ids, skip_special_tokens=True))["rougeL"]
        .fmeasure
        for row, ids in zip(HELD_OUT, written, strict=True)
    ]
    assert scores["rouge_l"] == pytest.approx(sum(found) / 5, abs=1e-6)


@pytest.mark.parametrize("name", VARIANTS)
def test_stock_libraries_reproduce_each_variant_of_lora(runs, name):
    run = runs.variants[name]
    bits = VARIANTS[name].get("model.quantize")
    packing = BitsAndBytesConfig(
        load_in_4bit=bits == "4bit",
        load_in_8bit=bits == "8bit",
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        llm_int8_threshold=0.0,
    )
    base = AutoModelForCausalLM.from_pretrained(
        run.folder.spec().model.name, **({"quantization_config": packing, "device_map": "cpu"} if bits else {})
    )
    loaded = peft.PeftModel.from_pretrained(base, run.model_dir).train()
    first, *_, last = (each.scores["loss"] for each in run.history.evaluations)
    assert last == pytest.approx(
        reference.chat_loss(loaded, run.model_dir, tiny.chats(4, seed=1)), abs=1e-3 if bits else 1e-5
    )
    assert last < first
    assert run.ran.get("quantize") == bits
    if name in runs.spread:
        assert runs.spread[name].losses == pytest.approx(run.losses, abs=1e-4)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"task": "dpo"}, "Set task to sft"),
        ({"task": "seq2seq", "data.train": "pairs"}, "Set task to sft"),
        ({"model.quantize": "4bit"}, "Add a lora section"),
        ({"model.quantize": "8bit", "lora": {}, "compute.strategy": "fsdp"}, "Use ddp"),
        ({"preference.beta": 0.5}, "would be ignored by sft"),
    ],
)
def test_a_task_that_does_not_suit_is_refused_with_one_that_does(workspace, config, tmp_path, changes, cause):
    if "data.train" in changes:
        changes = changes | {"data.train": tiny.write_jsonl(tmp_path / "pairs.jsonl", ROWS)}
    (error,) = workspace.check(config | changes).errors
    assert cause in error.message


@pytest.mark.parametrize("task", ["dpo", "kto"])
def test_asking_the_reference_at_each_step_adds_no_wait_for_the_device(runs, task):
    assert json.loads((runs.counted[task].folder.path / "counts-0.json").read_text())["reads"] == ["tolist"]
