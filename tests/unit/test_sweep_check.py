"""A sweep's combinations, and all that is wrong with them, before anything is queued."""

import itertools
import json
import math
from statistics import median

import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save_file

from support import tiny
from trainwright.backend.config.loading import load_config
from trainwright.backend.manager.sweeps.grid import join_values, split_values

RATE = "train.learning_rate"
BASE = {"task": "sft", "model.name": "owner/model", "data.train": "/chats.jsonl", "lora.rank": 16}


def quick(workspace, vary, *overrides, **options):
    return workspace.check_sweep(BASE, vary, overrides, quick=True, **options)


def configs(check):
    assert check.errors == []
    return [load_config(BASE, each.overrides).config for each in check.combinations]


def told(problems):
    return [str(each) for each in problems]


def test_the_grid_has_each_combination_once_with_the_first_seed_first(workspace):
    check = quick(workspace, [f"{RATE}=1e-4, 3e-4", "seed=7,8", "lora.rank=4,8"])
    found = [(each.seed, each.train.learning_rate, each.lora.rank) for each in configs(check)]
    assert found == list(itertools.product([7, 8], [1e-4, 3e-4], [4, 8]))
    assert check.combinations[1].name == "learning_rate=1e-4, seed=7, rank=8"


@pytest.mark.parametrize(
    ("key", "text", "values"),
    [
        ("lora.targets", "[q_proj,v_proj],[k_proj],all-linear", [["q_proj", "v_proj"], ["k_proj"], "all-linear"]),
        ("lora.targets", r"(q|v)_proj,layers\.\d{1,2}\..*", [["(q|v)_proj"], [r"layers\.\d{1,2}\..*"]]),
        ("train.betas", "[0.9, 0.95], [0.9,0.999]", [[0.9, 0.95], [0.9, 0.999]]),
        ("data.train", """[/a,/b],/it's,"/c, d.csv\"""", [["/a", "/b"], ["/it's"], ["/c, d.csv"]]),
        ("model.revision", "1.10,1.1", ["1.10", "1.1"]),
        ("model.chat_template_kwargs", "{a: 1, b: 'x, }'},{}", [{"a": 1, "b": "x, }"}, {}]),
        ("data.shuffle", "true,false", [True, False]),
        ("eval.patience", "null,2", [None, 2]),
        (RATE, "[1e-4, 1e-3]", [1e-4, 1e-3]),
    ],
)
def test_values_with_commas_and_lists_are_read_alike_as_text_and_as_python_values(workspace, key, text, values):
    section, leaf = key.split(".")
    for vary in (f"{key}={text}", {key: text}, {key: values}):
        assert [each.model_dump()[section][leaf] for each in configs(quick(workspace, vary))] == values


@given(st.lists(st.text("ab,[({ '", min_size=1).filter(lambda text: text[0] not in "[{"), min_size=2))
def test_values_survive_being_written_as_one_text(texts):
    assert split_values("model.revision", join_values(texts)) == texts


def test_a_whole_section_can_vary(workspace):
    assert [each.lora and each.lora.rank for each in configs(quick(workspace, "lora=null,{rank: 2}"))] == [None, 2]


def test_names_tell_paths_and_long_values_apart(workspace):
    check = quick(workspace, {"model.name": ["/x/a/model", "/x/b/model"]}, "name=try")
    assert [each.name for each in check.combinations] == ["try: model.name=a/model", "try: model.name=b/model"]
    long = {key: ["x" * 300 + "1", "x" * 300 + "2"] for key in ("model.revision", "data.columns.text", "lora.targets")}
    names = [each.name for each in quick(workspace, long, f"name={'n' * 200}").combinations]
    assert len(set(names)) == 8
    assert max(map(len, names)) <= 200


@pytest.mark.parametrize(
    ("vary", "options", "words"),
    [
        ([], {}, "vary: is missing"),
        ("lr=1,2", {}, f"Did you mean {RATE}"),
        ("seed", {}, "has no values"),
        ("seed=1,,2", {}, "an empty value"),
        ("data.train=a\udcff,b", {}, "not UTF-8"),
        pytest.param(f"seed={'[' * 3000}1{']' * 3000}", {}, "makes one run", id="deep brackets"),
        ("seed=1", {}, "makes one run"),
        ("seed=1,2,1", {}, "has 1 twice"),
        ("lora.targets=[a,b", {}, "lacks a closing ]"),
        (["seed=1,2", "seed=3"], {}, "varied twice"),
        ("report.webhook=http://a,http://b", {}, "secret"),
        (f"{RATE}=0,001,0,01", {}, "write decimals with a point"),
        (f"{RATE}=1e-4,0.0001", {}, "1e-4 and 0.0001 would train the same run"),
        ([f"{RATE}=auto,2e-4", "seed=1,2"], {}, "auto and 2e-4 would train the same run"),
        ({"seed": range(1000), "lora.rank": range(1, 1001)}, {}, "makes 1,000,000 runs"),
        ({"seed": range(10**12)}, {"random": 3}, "Give fewer, or a range"),
        (f"{RATE}=uniform(0,1)", {}, "only a random draw"),
        (f"{RATE}=loguniform(0,1)", {"random": 2}, "reaches 0"),
        (f"{RATE}=uniform(2,1)", {"random": 2}, "the lower one first"),
        ("lora.rank=uniform(1,2)", {"random": 3}, "only 2 combinations"),
        ("seed=1,2", {"random": 3}, "there are 2 combinations"),
        ("seed=1,2", {"random": 0}, "Use 1 to 2"),
        ("seed=1,2", {"random_seed": 1}, "would be ignored"),
    ],
)
def test_a_grid_that_makes_no_sense_is_refused(workspace, vary, options, words):
    (error,) = told(quick(workspace, vary, **options).errors)
    assert words in error


def test_a_key_cannot_be_both_varied_and_overridden(workspace):
    assert "both varied and set" in told(quick(workspace, "seed=1,2", "seed=3").errors)[0]


def test_where_two_keys_meet_one_run_does_for_both(workspace):
    check = quick(workspace, ["lora.rank=8,16", "lora.alpha=auto,32"])
    assert [(each.lora.rank, each.lora.alpha) for each in configs(check)] == [(8, "auto"), (8, 32), (16, "auto")]
    assert told(check.warnings) == ["vary: rank=16, alpha=32 is left out: it is the same as rank=16, alpha=auto."]


def test_a_draw_is_distinct_repeatable_and_spread_as_its_range_says(workspace):
    vary = [f"{RATE}=loguniform(1e-6,1e-2)", "lora.rank=uniform(1,4)", "train.weight_decay=uniform(0,0.1)"]
    drawn = configs(quick(workspace, vary, random=200))
    rates = [each.train.learning_rate for each in drawn]
    assert len({each.model_dump_json() for each in drawn}) == 200
    assert 1e-6 <= min(rates) < 2e-6 < 5e-3 < max(rates) <= 1e-2
    assert math.log10(median(rates)) == pytest.approx(-4, abs=0.4)
    assert median(each.train.weight_decay for each in drawn) == pytest.approx(0.05, abs=0.01)
    assert {each.lora.rank for each in drawn} == {1, 2, 3, 4}
    assert configs(quick(workspace, vary, random=3)) == drawn[:3]
    assert configs(quick(workspace, vary, random=3, random_seed=1)) != drawn[:3]
    huge = {"seed": range(1000), "lora.rank": range(1, 1001)}
    assert len(configs(quick(workspace, huge, random=5))) == 5
    assert {each.seed for each in configs(quick(workspace, "seed=1,2,3,4", random=4))} == {1, 2, 3, 4}


def test_the_rates_around_auto_follow_the_method(workspace, tmp_path, monkeypatch):
    lora, full = ["6.7e-5", "2e-4", "6e-4"], ["6.7e-6", "2e-5", "6e-5"]
    assert workspace.rates_around_auto(BASE | {RATE: 1, "lora.rank": "8, 16"}) == lora
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    for name, file, settings, rates in (
        ("model", "config.json", {}, full),
        ("adapter", "adapter_config.json", {"peft_type": "LORA", "base_model_name_or_path": "owner/model"}, lora),
        ("orphan", "adapter_config.json", {"peft_type": "LORA"}, lora),
    ):
        repository, commit = tmp_path / f"models--owner--{name}", "a" * 40
        for path, text in ((f"snapshots/{commit}/{file}", json.dumps(settings)), ("refs/main", commit)):
            (repository / path).parent.mkdir(parents=True)
            (repository / path).write_text(text)
        save_file({}, repository / "snapshots" / commit / "adapter_model.safetensors")
        assert workspace.rates_around_auto(BASE, ["lora=null", f"model.name=owner/{name}"]) == rates


def test_every_problem_is_told_once_with_the_values_that_have_it(workspace, config):
    vary = ["lora.rank=0,4", "data.max_length=64,999", "lora.targets=[q_proj],[nowhere]", f"{RATE}=1e-3,0.001"]
    errors = told(workspace.check_sweep(config, vary, ["train.bach_size=2"]).errors)
    endings = {error.partition(":")[0]: error.rpartition(". ")[2] for error in errors}
    assert len(errors) == len(endings)
    assert endings == {
        "lora.rank": "(With lora.rank=0.)",
        "data.max_length": "(With data.max_length=999.)",
        "lora.targets": "(With lora.targets=[nowhere].)",
        "train.bach_size": "Did you mean train.batch_size?",
        RATE: "Keep one of the two.",
    }


def test_values_that_only_the_model_or_the_data_shows_to_be_the_same_are_refused(workspace, config, tmp_path):
    files = [tiny.write_jsonl(tmp_path / name, tiny.chats(40)) for name in ("a.jsonl", "b.jsonl")]
    for vary in ("data.max_length=auto,256", "lora.targets=[q_proj,v_proj],[v_proj,q_proj]", {"data.train": files}):
        assert workspace.check_sweep(config, vary, quick=True).ok
        assert "would train the same run" in told(workspace.check_sweep(config, vary).errors)[0]


def test_scores_that_could_not_be_ranked_are_told_beforehand(workspace, config, model, tmp_path):
    files = [tiny.write_jsonl(tmp_path / f"{seed}.jsonl", tiny.chats(40, seed)) for seed in (1, 2, 3)]
    pairs = {"task": "dpo", "data.train": tiny.write_jsonl(tmp_path / "pairs.jsonl", tiny.pairs(40))}
    texts = {"task": "mlm", "model.name": model("bert", "mlm")}
    texts["data.train"] = tiny.write_jsonl(tmp_path / "texts.jsonl", tiny.labelled(40))
    for changes, vary, cause in (
        ({}, "seed=1,2", None),
        (texts, "seed=1,2", None),
        ({"data.eval": files[2]}, {"data.train": files[:2]}, None),
        ({}, {"data.train": files[:2]}, "different validation rows"),
        ({}, "data.split_seed=1,2", "different validation rows"),
        ({}, "model.chat_template=plain,chatml", "different tokens"),
        ({"data.eval_fraction": 0}, "seed=1,2", "no validation rows"),
        (pairs, "preference.beta=0.1,0.5", "preference.beta"),
        (pairs, "eval.metric=loss,reward_accuracy", "different scores"),
        (pairs, "task=dpo,orpo", "tasks differ"),
    ):
        check = workspace.check_sweep(config | changes, vary)
        said = [each for each in told(check.warnings) if "no winner" in each]
        assert check.ok, check.errors
        assert [cause in each for each in said] == [True] * bool(cause), vary
    (error,) = workspace.check_sweep(config, "data.split_seed=1,2", prune=True).errors
    assert error.key == "prune"


def test_the_split_follows_its_own_seed_or_else_the_runs(workspace, config):
    def held_out(*overrides):
        return workspace.plan(config, ["data.eval_fraction=0.3", *overrides])[1].data.held_out.selection.tolist()

    assert held_out("seed=5") == held_out("seed=6", "data.split_seed=5") != held_out("seed=6")
    assert held_out("seed=6", "data.split_seed=0") == held_out()
