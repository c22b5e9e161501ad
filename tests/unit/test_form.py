"""The New run form's values, and the config that they spell."""

import ast
import itertools
import json
import re
import shutil
from pathlib import Path

import pytest

import trainwright.backend
from support import tiny
from support.written import write_run
from trainwright.backend import Workspace
from trainwright.backend.config.documents import flattened, nested, to_yaml
from trainwright.backend.config.keys import KEYS
from trainwright.backend.config.loading import load_config
from trainwright.backend.config.presets import load_presets
from trainwright.backend.config.tasks import TASKS
from trainwright.backend.errors import InputError, how_to_install
from trainwright.backend.preflight import models
from trainwright.backend.preflight.recipe import rate_warnings
from trainwright.webui import form, webhooks
from trainwright.webui.pages.new_run import dropped, edits, varying, wording
from trainwright.webui.pages.new_run.routes import runnable


@pytest.mark.parametrize("preset", load_presets(), ids=lambda preset: preset.title)
def test_a_preset_comes_out_of_the_form_as_it_went_in(preset):
    values = {"model.name": "owner/model", "data.train": "/rows.jsonl"} | preset.values
    wanted, got = load_config(nested(values)), load_config(form.to_config(form.to_values(values)))
    assert (got.problems, got.config) == ([], wanted.config)


def test_a_clone_keeps_its_secrets_without_showing_them(tmp_path):
    secrets = {
        "report.webhook": "https://me:secret@hooks.example:8443?key=secret",
        "compute.slurm.setup": ["export HF_TOKEN=secret", "module load cuda"],
        "compute.slurm.extra_args": ["--export=KEY=secret"],
    }
    folder = write_run(tmp_path, "run", 1, config=secrets | {"compute.launcher": "slurm"})
    config, renamed = folder.spec().config, folder.path.rename(tmp_path / "模型 (v1.0) #2")
    values, workspace = form.to_values(webhooks.cloned_config(config, renamed.name)), Workspace(tmp_path)
    assert "secret" not in str([values, webhooks.shown_config(config)])
    assert flattened(runnable(values, workspace)).items() >= secrets.items()
    # Or the stand-in itself would be run as a line of the job's script.
    with pytest.raises(InputError, match=r"slurm\.setup: .*cannot be edited"):
        runnable(values | {"compute.slurm.setup": values["compute.slurm.setup"] + "; true"}, workspace)
    shutil.rmtree(renamed)
    with pytest.raises(InputError, match=r"slurm\.setup: .*is gone"):
        runnable(values, workspace)


def test_a_form_that_another_release_kept_loses_only_what_no_control_takes():
    whole = form.to_values({"task": "dpo", "name": "kept", "report.trackers": ["mlflow"], "data.shuffle": False})
    assert form.taken_back(whole | {"gone": "1"}) == whole
    spoilt = {"compute.precision": "fp4", "report.trackers": ["gone"], "data.shuffle": "no", "train.epochs": [1]}
    defaults = {"compute.precision": "auto", "report.trackers": [], "data.shuffle": True, "train.epochs": ""}
    assert form.taken_back(whole | spoilt) == whole | defaults


def changed(current, values):
    """As the browser has it after these were typed or chosen."""
    return edits.settled(current.model_copy(update={"values": current.values | values}))


def spelt(current):
    return flattened(form.to_config(current.values))


def test_the_browser_hides_just_the_controls_that_the_config_leaves_out():
    tables = {name: form.conditions(name) for name in KEYS}
    switches = {switch: form.choices(switch) for switch in form.FIRST_SWITCHES}
    switches |= {form.ON_POLICY: (False, True), form.REWARDS: ([], ["pattern"], ["valid_json", "length"])}
    for chosen in itertools.product(*switches.values()):
        values = dict(zip(switches, chosen, strict=True))
        held = {switch: set(value) if isinstance(value, list) else {value} for switch, value in values.items()}
        shown = [
            name
            for name in KEYS
            if any(all(held[switch] & {*each} for switch, each in table.items()) for table in tables[name])
        ]
        assert shown == [name for name in KEYS if form.applies(name, values)]


@pytest.mark.parametrize("title", edits.presets())
def test_nothing_of_a_preset_is_left_after_another_task_and_all_that_was_typed_is_kept_or_named(title):
    typed = {"model.name": "my/model", "data.train": "/my.csv", "data.columns.text": "body", "data.encoding": "cp1250"}
    typed |= {"train.epochs": "7", "train.warmup_steps": "9", "compute.precision": "fp32", "name": "mine"}
    chosen = edits.with_preset(changed(edits.sample(), typed).form, title)
    for name, value in typed.items():
        assert (
            chosen.form.values[name] == value or f"{wording.label(name)}</a> went from {value} to" in chosen.notice.html
        )
    if chosen.form.values["data.train"] == "/my.csv":
        assert (chosen.form.values["data.columns.text"], chosen.form.values["data.encoding"]) == ("body", "cp1250")

    alone = edits.with_preset(edits.sample(), title).form
    for task in TASKS.keys() - {alone.values["task"]}:
        assert spelt(changed(alone, {"task": task}).form).keys() == {"task", "model.name", "data.train"}
    other = changed(alone, {form.METHOD: "full" if alone.values[form.METHOD] == "lora" else "lora"}).form
    assert not spelt(other).keys() & {"train.learning_rate", "model.from_scratch", "model.quantize"}


@pytest.fixture
def drop(tmp_path, monkeypatch, workspace):
    monkeypatch.setenv("GRADIO_TEMP_DIR", str(tmp_path))

    def drop(current, files):
        for name, content in files.items():
            (tmp_path / name).write_text(json.dumps(content))
        arrived = dropped.sort_out([str(tmp_path / name) for name in files], workspace, takes_data=True)
        return dropped.with_dropped(current, arrived, workspace)

    return drop


FILES = {
    "sft.yaml": {"model_name_or_path": "a/b", "stage": "sft", "dataset": "mine", "per_device_train_batch_size": 4},
    "accelerate.yaml": {"distributed_type": "MULTI_GPU", "num_processes": 8, "mixed_precision": "fp16"},
    "zero.json": {"zero_optimization": {"stage": 3}, "gradient_accumulation_steps": 2, "bf16": {"enabled": True}},
    "dataset_info.json": {"mine": {"hf_hub_url": "my/rows", "columns": {"prompt": "ask", "response": "tell"}}},
}


def test_files_dropped_in_any_order_give_what_they_give_together(drop, workspace, tmp_path):
    together = drop(edits.sample(), FILES).form
    by_the_command = workspace.import_config(*(tmp_path / name for name in FILES)).config
    assert load_config(form.to_config(together.values)).config == load_config(by_the_command).config
    assert (together.values["train.batch_size"], together.values["compute.strategy"]) == ("64", "zero3")
    for order in itertools.permutations(FILES):
        current = edits.sample()
        for name in order:
            current = drop(current, {name: FILES[name]}).form
        assert current.values == together.values, order

    after_a_preset = edits.with_preset(together, "Full fine-tuning on chats").form
    assert drop(after_a_preset, {"accelerate.yaml": FILES["accelerate.yaml"]}).form.values["train.batch_size"] == "32"

    fewer = drop(together, {"two.yaml": FILES["accelerate.yaml"] | {"num_processes": 2}})
    assert spelt(fewer.form).get("train.batch_size", 16) == 16 and "in place of accelerate.yaml" in fewer.notice.html
    refused = drop(together, {"other.yaml": {"colour": "red"}})
    assert refused.form == together and "is not a config" in refused.notice.html


@pytest.mark.parametrize(
    "content",
    [
        tiny.chats(2),
        {"base_model": "a/b", "prompt": ["red"], "rows": tiny.chats(2)},
        {"dataset_name": ["one", "two"], "text": ["red", "old"]},
        {"1": {"file_name": "a.png", "caption": "red"}},
        {"dataset_name": "one row", "text": "red"},
    ],
)
def test_json_data_that_shares_a_key_with_a_config_is_still_data(drop, content):
    after = drop(edits.sample(), {"rows.json": content}).form
    assert after.files == [] and after.values["data.train"].endswith("/rows.json")


def test_a_config_of_our_own_fills_in_the_form_and_what_does_not_fit_is_named(drop, workspace):
    ours = {"task": "dpo", "model": {"name": "a/b", "trust_remote_code": True}, "data": {"train": "c/d"}, "lora": {}}
    after = drop(edits.sample(), {"run.yaml": ours | {"train": {"epoch": 2}, "compute": {"precision": "fp4"}}})
    assert form.to_config(after.form.values) == ours | {"model": {"name": "a/b"}}
    assert "fp4" in after.notice.html
    assert all(text in dropped.account(after.form, workspace) for text in ("train.epoch<", "trust_remote_code"))
    later = drop(after.form, {"accelerate.yaml": FILES["accelerate.yaml"]}).form
    assert spelt(later).items() >= (spelt(after.form) | {"compute.processes": 8}).items()


def test_a_dropped_config_brings_no_code_and_the_other_rewards_keep_their_weights(drop, workspace):
    grpo = {"rewards": ["/x/steal.py:score", "exact_match", "valid_json"], "reward_weights": [5, 2, 1]}
    ours = {"task": "grpo", "model": {"name": "a/b"}, "data": {"train": "c/d"}}
    after = drop(edits.sample(), {"run.yaml": ours | {"grpo": grpo, "eval": {"metric": "/x/judge.py:same"}}}).form
    assert ".py" not in str(after.values)
    assert form.to_config(after.values)["grpo"] == {"rewards": ["exact_match", "valid_json"], "reward_weights": [2, 1]}
    assert all(text in dropped.account(after, workspace) for text in ("/x/steal.py:score", "[5, 2, 1]", "judge.py"))
    alone = drop(edits.sample(), {"one.yaml": ours | {"grpo.rewards": "steal.py:score", "grpo.reward_weights": 2}})
    assert form.to_config(alone.form.values) == ours


def test_dropping_questions_and_answers_keeps_the_task_and_its_rewards(drop):
    chosen = changed(changed(edits.sample(), {"task": "grpo"}).form, {form.REWARDS: ["exact_match"]}).form
    after = spelt(drop(chosen, {"sums.json": [{"question": "2 + 2", "answer": "4"}]}).form)
    assert (after["task"], after[form.REWARDS], Path(after["data.train"]).name) == (
        "grpo",
        ["exact_match"],
        "sums.json",
    )


@pytest.mark.parametrize(
    ("chosen", "kept"),
    [
        ({"task": "sft"}, {"lora.dropout"}),
        ({"task": "grpo"}, {"grpo.rewards", "grpo.pattern"}),
        ({"task": "grpo", "grpo.rewards": ["length"]}, {"grpo.rewards", "grpo.target_length"}),
        ({"task": "distill", "distill.on_policy": False}, {"distill.teacher", "lora.dropout"}),
        ({"task": "distill"}, {"distill.teacher", "distill.on_policy", "distill.max_new_tokens"}),
    ],
)
def test_only_the_keys_of_the_task_and_of_its_rewards_reach_the_config(chosen, kept):
    typed = {"grpo.rewards": ["pattern"], "grpo.pattern": "a", "grpo.target_length": "9", "lora.dropout": "0.1"}
    typed |= {"distill.teacher": "a/big", "distill.on_policy": True, "distill.max_new_tokens": "9"}
    config = form.to_config(form.BLANK | {"model.name": "a/b", "data.train": "/rows.jsonl"} | typed | chosen)
    assert flattened(config).keys() & typed.keys() == kept
    assert load_config(config).problems == []


@pytest.mark.parametrize(
    "pattern", [r"^\d{1,3}, \w+$", " #### ", "[a-z]+", "{a: 1}", "007", "no", "a\nb", "'\"", "null"]
)
def test_a_pattern_survives_the_form_the_yaml_an_override_and_a_clone(pattern, tmp_path):
    typed = {"task": "grpo", "model.name": "a/b", "data.train": "/rows.jsonl", "grpo.rewards": ["pattern"]}
    varied = varying.read(form.taken_back(typed | {"grpo.pattern": pattern}))
    (file := tmp_path / "run.yaml").write_text(to_yaml(form.to_config(varied.values)))
    config = load_config(file).config
    assert (config.grpo.pattern, varied.vary) == (pattern, [])
    assert load_config(form.to_config(form.to_values(webhooks.cloned_config(config, "run")))).config == config
    if pattern != "null":  # As an override, that word clears any key.
        assert load_config(typed, [f"grpo.pattern={pattern}"]).config.grpo.pattern == pattern


def test_messages_name_labels_and_no_command_but_leave_names_of_files_alone():
    assert wording.plain('Raise data.max_length. /a/data.train.csv has no "model.name".') == (
        'Raise “Max length (tokens)”. /a/data.train.csv has no "model.name".'
    )
    assert (
        wording.fix(["data.columns.text=body", "data.shuffle=false"]) == "Set Text column to body and turn off Shuffle"
    )
    assert wording.plain(f"needs it. Run {how_to_install('quantize')}.") == (
        "needs it. Have Trainwright's quantize extra installed."
    )
    assert wording.linked("Give `<a>`.") == "Give <code>&lt;a&gt;</code>."
    backend = Path(trainwright.backend.__file__).parent
    files = [
        file for folder in ("config", "data", "importers", "preflight") for file in (backend / folder).rglob("*.py")
    ]
    texts = [
        each.value for file in files for each in ast.walk(ast.parse(file.read_text())) if isinstance(each, ast.Constant)
    ]
    command = re.compile(r"`(hf|git|trainwright|pip) [^`]*`")
    advice = [text for text in texts if isinstance(text, str) and command.search(text)]
    assert advice and [text for text in advice if command.search(wording.plain(text))] == []


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"train.learning_rate": 5e-4}, "5e-4 is 25 times auto, which is 2e-5 for full fine-tuning"),
        ({"train.learning_rate": 2e-6, "lora.rank": 4}, "2e-6 is 1/100 of auto, which is 2e-4 for LoRA"),
        ({"train.learning_rate": 0}, "learn nothing"),
        ({"train.learning_rate": 5e-4, "lora.rank": 4}, None),
        ({"train.learning_rate": 0.1, "train.optimizer": "sgd"}, None),
    ],
)
def test_the_check_warns_of_a_rate_far_from_auto(workspace, config, changes, said):
    found = [each for each in workspace.check(config | changes).warnings if each.key == "train.learning_rate"]
    assert [said in each.message for each in found] == [True] * bool(said)
    assert all(workspace.check(config | changes, each.fix).warnings == [] for each in found)


def test_no_preset_is_far_from_auto():
    for preset in load_presets():
        assert rate_warnings(load_config(preset.values).config) == [], preset.title


@pytest.mark.parametrize(("task", "rate"), [("dpo", 5e-6), ("sft", 2e-5), ("sft", 1e-5), ("sft", 1e-3)])
def test_the_usual_rates_of_lora_raise_no_alarm(config, task, rate):
    assert rate_warnings(load_config(config | {"task": task, "lora": {}, "train.learning_rate": rate}).config) == []


def test_the_check_names_faults_of_the_data_and_of_the_model_at_once(workspace, config, tmp_path, monkeypatch):
    (rows := tmp_path / "rows.jsonl").write_text(json.dumps(tiny.chats(1)[0]) + '\n{"messages": [\n')
    errors = workspace.check(config | {"model.name": tmp_path / "absent", "data.train": rows}).errors
    assert [each.key for each in errors] == ["model.name", "data.train"] and "line 2" in errors[1].message
    monkeypatch.setattr(models, "ask", lambda *_: models.Described(obstacle="it has no tokenizer"))
    (model := tmp_path / "model").mkdir()
    (model / "config.json").write_text("{}")
    (model / "model.safetensors").touch()
    errors = workspace.check(config | {"model.name": model, "data.train": tmp_path / "absent.jsonl"}).errors
    assert {each.key for each in errors} == {"model.name", "data.train"}
