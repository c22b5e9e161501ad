import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainwright.backend import InputError
from trainwright.backend.config.documents import flattened
from trainwright.backend.config.keys import KEYS
from trainwright.backend.config.loading import load_config
from trainwright.backend.config.presets import load_presets
from trainwright.webui import form

MINIMAL = "task: sft\nmodel: {name: owner/model}\ndata: {train: chats.jsonl}\n"


@pytest.fixture
def load(tmp_path):
    def load(text=MINIMAL, overrides=(), name="run.yaml", encoding="utf-8"):
        (tmp_path / name).write_text(text, encoding=encoding)
        return load_config(tmp_path / name, overrides)

    return load


def test_three_lines_are_a_whole_config_with_paths_relative_to_the_file(load, tmp_path):
    loaded = load()
    assert loaded.problems == []
    assert loaded.config.data.train == [str(tmp_path / "chats.jsonl")]
    assert loaded.config.lora is None


def test_a_path_in_an_override_is_relative_to_the_working_folder(load, tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    assert load(overrides=["data.train=a, b: c.jsonl"]).config.data.train == [str(tmp_path / "elsewhere/a, b: c.jsonl")]


@pytest.mark.parametrize("key", [name for name, key in KEYS.items() if "number" in key.types])
@pytest.mark.parametrize("spelling", ["2e-5", "'2e-5'", "2.0E-05", ".00002"])
def test_every_float_key_reads_scientific_notation(load, key, spelling):
    tasks = {"grpo": "grpo\ngrpo.rewards: valid_json", "distill": "distill\ndistill.teacher: owner/large"}
    text = MINIMAL.replace("sft", tasks.get(key.partition(".")[0], "dpo"))  # Under which the key applies.
    for loaded in (load(f"{text}{key}: {spelling}\n"), load(text, [f"{key}={spelling}"])):
        assert loaded.problems == []
        assert flattened(loaded.config.model_dump())[key] == 0.00002


def test_all_errors_come_at_once_each_with_its_key(load):
    text = (
        "task: stf\nmodel: {}\ndata: {train: x, max_lenght: 9}\ntrain: "
        "{lr: 1, batch_size: yes, epochs: 2, steps: 3}\ncompute: 4"
    )
    problems = {problem.key: problem.message for problem in load(text, ["seed=-1", "oops"]).problems}
    assert set(problems) == {
        "task",
        "model.name",
        "data.max_lenght",
        "train.lr",
        "train.batch_size",
        "train.steps",
        "compute",
        "seed",
        "oops",
    }
    assert "Did you mean data.max_length?" in problems["data.max_lenght"]
    assert "Did you mean train.learning_rate?" in problems["train.lr"]
    assert problems["train.batch_size"] == "True is not allowed. Use a whole number (at least 1)."


def test_a_key_in_the_wrong_section_is_pointed_home(load):
    (problem,) = load(MINIMAL + "precision: bf16\n").problems
    assert "compute.precision" in problem.message


@pytest.mark.parametrize(("line", "is_lora"), [("lora:", True), ("lora: {}", True), ("lora: null", False)])
def test_a_bare_lora_section_asks_for_lora(load, line, is_lora):
    assert (load(MINIMAL + line).config.lora is not None) == is_lora


def test_numbers_are_decimal_and_text_stays_text(load):
    config = load(MINIMAL + "name: 2026-01-02\nseed: 010\n", ["model.revision=1234e5"]).config
    assert (config.name, config.seed, config.model.revision) == ("2026-01-02", 10, "1234e5")


def test_steps_on_the_command_line_replace_the_epochs_of_the_file(load):
    loaded = load(MINIMAL + "train: {epochs: 3}", ["train.steps=5"])
    assert (loaded.problems, loaded.config.train.steps, loaded.config.train.epochs) == ([], 5, None)


def test_json_toml_and_windows_files_give_the_same_config(load):
    expected = load().config
    document = {"task": "sft", "model": {"name": "owner/model"}, "data": {"train": "chats.jsonl"}}
    assert load(json.dumps(document), name="run.json", encoding="utf-8-sig").config == expected
    assert (
        load('task = "sft"\nmodel.name = "owner/model"\ndata.train = "chats.jsonl"', name="run.toml").config == expected
    )
    assert load(MINIMAL.replace("\n", "\r\n"), encoding="utf-16").config == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (MINIMAL + "task: pretrain", 'line 4: "task" is set twice'),
        ("a: [1", "line 1"),
        ("", "holds no settings"),
        ("- 1", "holds no settings"),
    ],
)
def test_a_file_that_is_no_config_is_refused_with_the_cause(load, text, cause):
    with pytest.raises(InputError, match=cause):
        load(text)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("run.yaml", f"```yaml\n{MINIMAL}```", "line 1: this is a Markdown fence"),
        ("run.yaml", MINIMAL.replace("task: ", "task:\xa0"), "line 1: it has a no-break space"),
        ("run.yaml", MINIMAL + "train:\n\tsteps: 3", "line 5: it has a tab"),
        ("run.yaml", "# A note\n}", "line 2: expected the node content"),
        ("run.yaml", MINIMAL + "train: &again {steps: *again}", "nests them too deeply"),
        ("run.toml", "task = \u201csft\u201d", "line 1: it has curly quotes"),
        ("run.json", '{\n// A note\n"task": "sft"}', "line 2: this is a comment"),
        ("run.json", " ", "holds no settings"),
    ],
)
def test_a_slip_that_the_parser_would_not_name_is_named(load, name, text, cause):
    with pytest.raises(InputError, match=cause):
        load(text, name=name)


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["name", "train", "x", 1]), inner),
    max_leaves=5,
)


@given(st.dictionaries(st.sampled_from([*KEYS, "model", "lora", "train", "data", "x.y.z", ""]), VALUES, max_size=6))
def test_any_values_give_a_config_or_problems_never_a_crash(values):
    loaded = load_config(values)
    if not loaded.problems:
        assert load_config(loaded.config.model_dump()).config == loaded.config
    assert all(problem.message.endswith((".", "?")) for problem in loaded.problems)


@pytest.mark.parametrize("preset", load_presets(), ids=lambda preset: preset.title)
def test_each_preset_is_valid_and_survives_the_form(preset):
    extras = {
        "compute.devices": [0, 2],
        "compute.activation_checkpointing": False,
        "data.eval": ["/a b.json", "/c,d.json"],
    }
    loaded = load_config({"model.name": "owner/model", "data.train": "x.jsonl"} | extras | preset.values)
    assert loaded.problems == []
    assert load_config(form.to_config(form.to_values(flattened(loaded.config.model_dump())))).config == loaded.config


def test_slurm_keys_nest_three_deep(load):
    text = MINIMAL + "compute: {launcher: slurm, slurm: {time: 12:00:00, acount: x}}"
    loaded = load(text, ["compute.slurm.extra_args=--nodelist=a,b", "lora=", "seed=!!int x"])
    assert [problem.key for problem in loaded.problems] == ["seed", "compute.slurm.acount"]
    assert (loaded.config.compute.slurm.time, loaded.config.compute.slurm.extra_args) == (
        "12:00:00",
        ["--nodelist=a,b"],
    )
    assert loaded.config.lora is not None


def test_a_revision_that_yaml_read_as_a_number_is_refused(load):
    assert "Put it in quotes" in load(MINIMAL + "model.revision: 1.10").problems[0].message


def test_only_the_first_of_very_many_unknown_keys_are_explained():
    unknown = {f"key{number}": 1 for number in range(20_000)}
    loaded = load_config({"x" * 10**6: 1, **unknown, "task": "sft", "model.name": "a/b", "data.train": 1.5})
    assert len(loaded.problems) == 22 and max(len(problem.key) for problem in loaded.problems) == 200
    assert "19,981 more unknown keys" in loaded.problems[-1].message and not loaded.usable("data.train")
