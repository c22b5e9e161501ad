"""GRPO against TRL on the same samples, under every layout, and with each of its silent failures planted."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import peft
import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from support import peer, reference, rewarded, tiny
from support.batched import Launch
from support.damage import set_values
from support.jobs import without_processes
from support.rewarded import samples_of, stopping_often
from trainwright.backend import InputError, Workspace
from trainwright.backend.cli.output import print_check
from trainwright.backend.config.loading import load_config
from trainwright.backend.data.tokenize.tokens import TokenRows
from trainwright.backend.store.run_folder.samples import read_samples

ROWS, HELD_OUT = rewarded.prompts(12), rewarded.prompts(5, seed=1)
LORA = {"lora.rank": 4}
# Ours, then the same for TRL.
OPTIONS = {
    "plain": ({}, {}),
    "kl": (
        {"grpo.beta": 0.2, "grpo.temperature": 0.7, "grpo.mask_truncated": True, "grpo.scale_rewards": "batch"},
        {"beta": 0.2, "temperature": 0.7, "mask_truncated_completions": True, "scale_rewards": "batch"},
    ),
    "two rewards": (
        {"grpo.reward_weights": [1, 3], "grpo.allow_none": True, "grpo.scale_rewards": "none", "grpo.top_p": 0.8},
        {"weights": (1.0, 3.0), "scale_rewards": "none"},
    ),
}
CASES = [("plain", False), ("plain", True), ("kl", False), ("kl", True), ("two rewards", False)]
LAYOUTS = [
    *((case, strategy) for case in (("kl", False), ("kl", True)) for strategy in ("ddp", "fsdp")),
    (("plain", True), "zero3"),
]
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 100.0, "short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
LIMIT = 19
# Falcon reads its dropout from the config, and PhiMoE routes by its jitter in evaluation too.
ARCHITECTURES = {
    "gemma2": {},
    "bloom": {},
    "gpt2": {"resid_pdrop": 0.3, "attn_pdrop": 0.3},
    "falcon": {"hidden_dropout": 0.3, "attention_dropout": 0.3},
    "phimoe": {"num_local_experts": 4, "router_jitter_noise": 0.3},
}
FAULTS = ("stale sampler", "leaking defaults", "greedy draws", "sampler without numbers")
WRONG_DIVISORS = ("divided by the accumulation count", "masked tokens in the divisor")
ADAMW = {"train.optimizer": "adamw", "train.learning_rate": 0.01, "checkpoint.every_steps": 1, "checkpoint.keep": 3}


def nearly_greedy_by_default(folder):
    stopping_often(folder)
    set_values(folder / "generation_config.json", do_sample=True, temperature=0.01, top_k=1, repetition_penalty=2.0)


def with_long_rope(folder):
    limit = {"original_max_position_embeddings": LIMIT}
    set_values(folder / "config.json", rope_parameters=LONG_ROPE | limit | {"factor": 4.0}, **limit)


@pytest.fixture(scope="module")
def runs(tmp_path_factory, model):
    folder = tmp_path_factory.mktemp("grpo")
    workspace, code = Workspace(folder / "runs"), folder / "rewards.py"
    code.write_text(rewarded.REWARDS)
    one, two = (Launch(workspace, count) for count in (1, 2))
    base = {
        "task": "grpo",
        "model.name": model("llama", "sft", stopping_often, template=peer.TEMPLATE),
        "data.train": tiny.write_jsonl(folder / "train.jsonl", ROWS),
        "data.eval": tiny.write_jsonl(folder / "held-out.jsonl", HELD_OUT),
        "data.shuffle": False,
        "grpo": rewarded.SETTINGS | {"rewards": f"{code}:letters"},
        "train": rewarded.TRAIN,
        "eval.every_steps": 3,
        "compute.precision": "fp32",
    }
    configs = {(name, lora): base | OPTIONS[name][0] | (LORA if lora else {}) for name, lora in CASES}
    configs["two rewards", False] |= {"grpo.rewards": [f"{code}:letters", f"{code}:brevity"], "eval.samples": 1}
    small = {"compute.micro_batch_tokens": 70}
    runs = SimpleNamespace(workspace=workspace, base=base, code=code)
    runs.alone = {case: one.add(config) for case, config in configs.items()}
    runs.spread = {each: two.add(configs[each[0]] | small | {"compute.strategy": each[1]}) for each in LAYOUTS}
    lean = {"compute.kernels": "none", "compute.activation_checkpointing": True}
    runs.lean = one.add(configs["kl", False] | small | lean)
    runs.architectures = {
        name: one.add(configs["kl", True] | {"model.name": model(name, "sft", stopping_often, **changes)})
        for name, changes in ARCHITECTURES.items()
    }
    runs.long_rope = one.add(base | {"model.name": model("phi3", "sft", with_long_rope)})
    runs.divisors = {name: one.add(configs["kl", False] | small, name) for name in WRONG_DIVISORS}
    defaults = model("llama", "sft", nearly_greedy_by_default, template=peer.TEMPLATE)
    runs.defaults = one.add(base | {"model.name": defaults})
    runs.faults = {name: one.add(base | {"model.name": defaults}, name) for name in FAULTS}
    runs.unscored = one.add(base | {"grpo.rewards": f"{code}:fails_once_at_the_end"})
    runs.flat = one.add(base | {"grpo.rewards": f"{code}:constant"})
    runs.failing = two.add(base | {"grpo.rewards": f"{code}:fails_late", "checkpoint.every_steps": 3})
    runs.whole = {
        "full": one.add(configs["kl", False] | ADAMW | {"compute.precision": "bf16"}),
        "fsdp": two.add(configs["kl", True] | ADAMW | {"compute.strategy": "fsdp"}),
    }
    pairs = {"data.train": tiny.write_jsonl(folder / "pairs.jsonl", tiny.pairs(8)), "train": rewarded.TRAIN}
    scorer = {"task": "reward", "model.name": model("llama", "reward"), "compute.precision": "fp32"}
    runs.scorer = one.add(scorer | pairs | LORA)
    one.run()
    two.run()
    runs.resumed = {name: (two if name == "fsdp" else one).add_resumed(run, 1) for name, run in runs.whole.items()}
    runs.scored_later = one.add_resumed(runs.unscored, 3)
    runs.extended = one.add_extension(runs.alone["plain", True], "train.steps=4")
    by_model = {"grpo.rewards": ["reward_model", f"{code}:letters"], "grpo.reward_model": runs.scorer.folder.path}
    runs.modelled = two.add(base | by_model)
    runs.scorer_dir = shutil.copytree(runs.scorer.model_dir, folder / "scorer")
    workspace.remove(runs.scorer.folder.id)
    one.run()
    two.run()
    return runs


def rewards(run):
    return [step.reward for step in run.steps]


def norms(run):
    return [step.grad_norm for step in run.steps]


def assert_same_weights(found, expected):
    for name, weight in found.items():
        assert torch.allclose(weight, expected[name], atol=1e-6), name


def by_trl(runs, run, case):
    return rewarded.trained_by_trl(runs.base["model.name"], ROWS, samples_of(run), case[1], **OPTIONS[case[0]][1])


@pytest.mark.parametrize("case", CASES, ids=str)
def test_on_the_same_samples_the_loss_and_the_gradient_are_trls(runs, case):
    run = runs.alone[case]
    history, first, weights = by_trl(runs, run, case)
    assert run.losses == pytest.approx([each["loss"] for each in history], rel=1e-4, abs=1e-6)
    assert norms(run) == pytest.approx([each["grad_norm"] for each in history], rel=1e-4) and min(norms(run)) > 0.01
    assert rewarded.update_error(run.weights, first, weights) < 1e-4
    theirs = {
        "reward": "reward",
        "cut_off_share": "completions/clipped_ratio",
        "answer_tokens": "completions/mean_length",
    }
    # Scaled by the batch, TRL's share of flat groups is that of flat batches.
    theirs |= {"kl": "kl"} if case[0] == "kl" else {"flat_share": "frac_reward_zero_std"}
    for ours, name in theirs.items():
        found = [getattr(step.sampling, ours) for step in run.steps]
        assert found == pytest.approx([each[name] for each in history], rel=1e-3, abs=1e-6), name
    assert any(0 < step.sampling.cut_off_share < 1 for step in run.steps)


def test_each_reward_has_its_own_curve_and_validation_score(runs):
    case = "two rewards", False
    run, (history, *_) = runs.alone[case], by_trl(runs, runs.alone[case], case)
    for name in ("letters", "brevity"):
        found = [step.sampling.rewards[f"rewards.py:{name}"] for step in run.steps]
        assert found == pytest.approx([each[f"rewards/{name}/mean"] for each in history], rel=1e-5)
    last = run.history.evaluations[-1]
    assert list(last.scores) == ["reward", "reward/rewards.py:letters", "reward/rewards.py:brevity"]
    assert last.generated.rows == len(HELD_OUT) and len(last.samples) == 1


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_two_processes_draw_the_same_samples_and_learn_the_same(runs, layout):
    alone, spread = runs.alone[layout[0]], runs.spread[layout]
    assert spread.ran["strategy"] == layout[1] and spread.ran["processes"] == 2
    assert samples_of(spread) == samples_of(alone) and rewards(spread) == rewards(alone)
    assert spread.losses == pytest.approx(alone.losses, abs=1e-5) and norms(spread) == pytest.approx(norms(alone), 1e-4)
    assert_same_weights(spread.weights, alone.weights)
    assert spread.history.evaluations[-1].scores == alone.history.evaluations[-1].scores


def test_the_models_own_code_with_recomputation_learns_the_same(runs):
    assert (runs.lean.ran["logits"], runs.alone["kl", False].ran["logits"]) == ("full", "chunked")
    assert samples_of(runs.lean) == samples_of(runs.alone["kl", False])
    assert_same_weights(runs.lean.weights, runs.alone["kl", False].weights)


@pytest.mark.parametrize("name", ["full", "fsdp"])
def test_a_resume_is_bit_exact(runs, name):
    whole, resumed = runs.whole[name], runs.resumed[name]
    assert [step.attempt for step in resumed.steps] == [1, 2, 2]
    assert [step.sampling for step in resumed.steps] == [step.sampling for step in whole.steps]
    assert all(torch.equal(weight, whole.weights[key]) for key, weight in resumed.weights.items())
    assert read_samples(resumed.folder, 3).attempt == 2


def test_an_extension_keeps_the_rewards_and_the_curve(runs):
    assert rewards(runs.extended)[:3] == rewards(runs.alone["plain", True]) and len(rewards(runs.extended)) == 4
    assert read_samples(runs.extended.folder, 2) == read_samples(runs.alone["plain", True].folder, 2)


@pytest.mark.parametrize("override", ["grpo.temperature=0.5", "distill.kl=reverse", "eval.max_generated_rows=2"])
def test_an_extension_refuses_what_would_break_the_curves(runs, override):
    with pytest.raises(InputError, match="cannot change in an extension"):
        runs.workspace.preview_extension(runs.alone["plain", True].folder.id, ["train.steps=4", override])


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_the_sampler_is_the_model_that_trains_with_caps_padding_or_dropout(runs, name):
    run = runs.architectures[name]
    assert max(step.sampling.logprob_gap for step in run.steps) < 1e-5
    base = Path(run.folder.spec().model.name)
    assert run.history.evaluations[0].scores["reward"] == greedy_reward(base, AutoTokenizer.from_pretrained(base))


def test_with_long_rope_no_sample_crosses_the_limit(runs):
    lengths = np.repeat(TokenRows.open(runs.long_rope.folder.data("train")).lengths, 4)
    ends = lengths + [len(ids) for step in samples_of(runs.long_rope) for ids in step]
    assert (ends[lengths < LIMIT] <= LIMIT).all() and (ends == LIMIT).any() and (lengths > LIMIT).any()
    assert max(step.sampling.logprob_gap for step in runs.long_rope.steps) < 1e-5


def test_a_steps_best_and_worst_samples_are_kept(runs):
    run, tokenizer = runs.alone["plain", False], AutoTokenizer.from_pretrained(runs.base["model.name"])
    answers, rows = samples_of(run)[1], np.repeat(ROWS[4:8], 4)
    scores = [sum(each % 7 == ord(row["letter"]) % 7 for each in ids) for ids, row in zip(answers, rows, strict=True)]
    kept = read_samples(run.folder, 2)
    assert (kept.best.reward, kept.worst.reward) == (max(scores), min(scores))
    shown = [
        (f"train.jsonl, line {row['number'] + 1}", row["prompt"][0]["content"], tokenizer.decode(ids, True), score)
        for ids, row, score in zip(answers, rows, scores, strict=True)
    ]
    assert (kept.best.place, kept.best.prompt, kept.best.answer, kept.best.reward) in shown


def test_samples_from_stale_weights_stop_the_run_before_they_are_learned_from(runs):
    run = runs.faults["stale sampler"]
    assert "The samples do not come from the model that is being trained" in run.failure
    assert len(run.history.steps) == 1 and run.folder.checkpoint_steps() == [1]


def test_the_models_own_generation_defaults_change_no_sample_and_are_named(runs):
    assert samples_of(runs.defaults) == samples_of(runs.alone["plain", False])
    seen = runs.defaults.history.observed["sampling"]
    assert seen.ran == "temperature 1, top-p 1, top-k off, 4 a prompt, up to 7 tokens"
    assert "the model's own temperature 0.01, top_k 1 and repetition_penalty 2.0 did not apply" in seen.note


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("leaking defaults", "Sampling applied RepetitionPenaltyLogitsProcessor, TemperatureLogitsWarper and TopK"),
        ("greedy draws", "greedier than was asked"),
        ("sampler without numbers", "log-probabilities differ"),
    ],
)
def test_sampling_that_is_not_as_asked_stops_the_run_at_its_first_step(runs, fault, words):
    assert words in runs.faults[fault].failure and not runs.faults[fault].history.steps


def test_flat_groups_are_counted_and_raise_an_alert(runs):
    assert [(step.sampling.flat_share, step.grad_norm) for step in runs.flat.steps] == [(1, 0)] * 3
    alerts = [each.message for each in runs.flat.history.timeline if each.kind == "alert"]
    assert sum("100.0% of the groups were flat" in each for each in alerts) == 1
    assert not any("were flat" in getattr(each, "message", "") for each in runs.alone["plain", False].history.timeline)


def test_a_dry_run_shows_real_rewards_and_finds_flat_groups(runs, capsys):
    report = runs.workspace.check(runs.base | {"grpo.rewards": f"{runs.code}:constant"}, rehearse=True)
    found = report.rehearsal
    print_check(report)
    assert "Sample 6 of 6" in capsys.readouterr().out
    assert not report.ok and "Every group was flat" in found.diagnosis
    assert (found.sampling.samples, found.sampling.rewards) == (48, {"rewards.py:constant": pytest.approx(0.1)})
    assert len(found.samples) == 6 and {each.prompt for each in found.samples} <= {
        row["prompt"][0]["content"] for row in ROWS
    }


@pytest.mark.parametrize("fault", WRONG_DIVISORS)
def test_a_wrong_denominator_stops_the_run_at_its_first_step(runs, fault):
    planted, right = runs.divisors[fault], runs.lean
    counted = sum(len(ids) for ids in samples_of(right)[0] if ids[-1] == 1)
    assert right.ran["loss_denominator"] == counted
    assert f"but the step has {counted} answer tokens that count" in planted.failure and not planted.history.steps


def test_a_reward_that_raises_stops_all_ranks_names_its_row_and_loses_no_step(runs):
    assert runs.failing.failure.startswith(
        "The reward rewards.py:fails_late raised ZeroDivisionError: division by zero at rewards.py line"
    )
    assert "for train.jsonl, line 10." in runs.failing.failure
    assert runs.failing.folder.checkpoint_steps() == [2]
    (fix,) = next(beat.fix for beat in runs.failing.folder.heartbeats(1) if beat.failure)
    assert load_config({}, [fix]).config.grpo.rewards == [f"{runs.code}:fails_late"], "the user's file, not the copy"


def test_an_evaluation_that_a_reward_failed_in_is_made_by_the_resume(runs):
    assert "raised OSError" in runs.unscored.failure and [each.step for each in runs.unscored.history.evaluations] == [
        0
    ]
    assert [each.step for each in runs.scored_later.history.evaluations] == [0, 3] and not runs.scored_later.failure


def test_a_reward_model_scores_as_stock_transformers_does_after_its_run_is_gone(runs):
    base = json.loads((runs.scorer_dir / "adapter_config.json").read_text())["base_model_name_or_path"]
    scorer = AutoModelForSequenceClassification.from_pretrained(base, num_labels=1)
    scorer = peft.PeftModel.from_pretrained(scorer, runs.scorer_dir).eval()
    tokenizer, scores = AutoTokenizer.from_pretrained(runs.scorer_dir), []
    for ids, row in zip(samples_of(runs.modelled)[0], np.repeat(ROWS[:4], 4), strict=True):
        chat = [*row["prompt"], {"role": "assistant", "content": tokenizer.decode(ids, skip_special_tokens=True)}]
        scores.append(scorer(**tokenizer.apply_chat_template(chat, return_tensors="pt")).logits.item())
    assert runs.modelled.steps[0].sampling.rewards["reward_model"] == pytest.approx(np.mean(scores), abs=1e-5)


def greedy_reward(model_dir, tokenizer):
    model, total = reference.load_stock(model_dir), 0
    for row in HELD_OUT:
        inputs = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True, return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=7, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        total += sum(each % 7 == ord(row["letter"]) % 7 for each in ids.tolist())
    return total / len(HELD_OUT)


def test_evaluate_scores_greedy_answers_with_the_runs_own_copy_of_its_rewards(runs, monkeypatch):
    without_processes(monkeypatch)
    run, base = runs.alone["kl", True], runs.base["model.name"]
    expected = [greedy_reward(each, AutoTokenizer.from_pretrained(base)) for each in (run.model_dir, base)]
    assert [each.scores["reward"] for each in run.history.evaluations[::-1]] == pytest.approx(expected)
    runs.code.rename(moved := runs.code.with_name("moved.py"))
    try:
        report = runs.workspace.evaluate(run.folder.id, runs.base["data.eval"], metrics="reward/rewards.py:letters")
        assert str(run.folder.reward_code(0)) in runs.workspace.config(run.folder.id).yaml
    finally:
        moved.rename(runs.code)
    assert [report.scores["reward"].model, report.scores["reward"].base] == pytest.approx(expected)
    assert report.metric == "reward/rewards.py:letters" and "loss" not in report.scores
    other = runs.workspace.evaluate(
        run.folder.id, overrides=["grpo.rewards=pattern", "grpo.pattern=^"], max_new_tokens=2
    )
    assert (other.scores["reward/pattern"].model, other.max_new_tokens) == (1, 2)
    (run.folder.reward_code(0) / "rewards.py").write_text(f"{rewarded.REWARDS}# Changed")
    with pytest.raises(InputError, match="no longer the code that it began with"):
        runs.workspace.evaluate(run.folder.id)
