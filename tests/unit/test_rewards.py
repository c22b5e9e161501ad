"""The built-in rewards, a user's functions in their process, and what `check` says of both."""

import json
import textwrap

import psutil
import pytest

from support import tiny
from support.commands import until
from trainwright.backend.config.loading import load_config
from trainwright.backend.config.schema import GrpoConfig
from trainwright.backend.data.tokenize.tokens import TokenRows
from trainwright.backend.errors import TrainwrightError
from trainwright.backend.manager.scheduling.submission import create_run
from trainwright.backend.scoring.rewards.built_in import BUILT_IN
from trainwright.backend.scoring.rewards.client import RewardError, RewardProcess
from trainwright.backend.scoring.rewards.messages import Completion, SampleGroup, TrainerState
from trainwright.backend.store.prompts import PromptRow

ROWS = [
    {"prompt": "a bird", "answer": 4, "Unit Tests": ["x", {"y": None}]},
    {"prompt": "the river", "answer": "5", "level": 2.5},
    {"prompt": "a lamp", "answer": ["6", "six"]},
]


@pytest.mark.parametrize(
    ("name", "answer", "cut_off", "reward"),
    [
        ("exact_match", " six\n", False, 1),
        ("exact_match", "<think>five?</think>1,200", False, 1),
        ("exact_match", "Six", False, 0),
        ("exact_match", "six", True, 0),
        ("final_number", "It is 3 x 400 = $1200.", False, 1),
        ("final_number", "1200, or 7", False, 0),
        ("valid_json", '{"a": [1]}', False, 1),
        ("valid_json", "{'a': 1}", False, 0),
        ("pattern", "<think>a\nb</think> c\n", False, 1),
        ("pattern", "c <think>a</think>", False, 0),
        ("length", "ab", False, 1),
        ("length", "abcde", False, 0.5),
        ("length", "ab", True, 0),
        ("length", " ", False, 0),
    ],
)
def test_built_in_rewards(name, answer, cut_off, reward):
    settings = GrpoConfig(pattern=r"^<think>.+</think>\s*\w$", target_length=2, max_new_tokens=8)
    row = PromptRow(messages=[], is_text=True, references=["six", "1,200"], fields={})
    sample = Completion(text=answer, ids=[0] * (len(answer) + (not cut_off)), cut_off=cut_off)
    assert BUILT_IN[name](sample, SampleGroup(place="", row=row, prompt_end="", completions=[]), settings) == reward


@pytest.fixture
def settings(tmp_path, config):
    def make(code="", rows=ROWS, **grpo):
        (tmp_path / "judge.py").write_text(textwrap.dedent(code))
        data = {"data.train": tiny.write_jsonl(tmp_path / "rows.jsonl", rows), "data.eval_fraction": 0}
        asked = {"rewards": f"{tmp_path}/judge.py:f", "max_new_tokens": 8} | grpo
        return config | data | {"task": "grpo", "train.learning_rate": "auto", "grpo": asked}

    return make


@pytest.fixture
def scored(workspace, settings):
    def score(code, answers=("4", "no"), change=lambda _run: None, **changes):
        report, plan = workspace.plan(settings(code, **changes))
        assert plan, report.errors
        change(run := create_run(workspace.runs_dir, plan))
        rows = TokenRows.open(run.data("train"))
        samples = [Completion(text=each, ids=[7, 1], cut_off=False) for each in answers]
        groups = [
            SampleGroup(place=rows.place(at), row=rows.prompt(at), prompt_end="", completions=samples)
            for at in range(len(rows))
        ]
        with RewardProcess(run, run.spec(), lambda: None) as process:
            return process.score(groups, TrainerState(global_step=3, max_steps=9, epoch=1))

    return score


@pytest.mark.parametrize("form", ["auto", "messages"])
def test_a_function_gets_trls_arguments_with_each_field_under_its_own_name(scored, tmp_path, form):
    code = f"""
        import json, numpy
        def f(trainer_state, log_metric, log_extra, **given):
            print("chatter")
            json.dump(given, open({str(tmp_path / "given.json")!r}, "w"))
            log_metric("step", trainer_state.global_step), log_extra("column", [])
            return numpy.arange(6)
    """
    found = scored(code, reward_input=form)["judge.py:f"]
    assert (found.values, found.logged) == ([0, 1, 2, 3, 4, 5], {"step": 3})
    given = json.loads((tmp_path / "given.json").read_text())
    for name in ("answer", "Unit Tests", "level"):
        assert given[name] == [row.get(name) for row in ROWS for _ in range(2)]
    as_messages = [{"role": "user", "content": "a bird"}], [{"role": "assistant", "content": "4"}]
    assert (given["prompts"][0], given["completions"][0]) == (as_messages if form == "messages" else ("a bird", "4"))
    assert given["completion_ids"] == [[7, 1]] * 6


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("return [1 / (at != '5') for at in answer]", "raised ZeroDivisionError: division by zero at judge.py line 3"),
        ("return [None if at == '5' else 1 for at in answer]", "returned None for"),
        ("return [float('nan') if at == '5' else 1 for at in answer]", "returned nan for"),
        ("return ['1' if at == '5' else 1 for at in answer]", "returned '1' for"),
        ("return [1 for at in answer if at != '5']", "returned 0 values for 2 completions"),
        ("return 1.0 if '5' in answer else [1, 1]", "returned 1.0 for"),
        ("return os._exit(3) if '5' in answer else [1, 1]", "ended its process with status 3"),
    ],
)
def test_a_reward_that_gives_no_number_is_named_with_its_row(scored, body, words):
    with pytest.raises(RewardError) as raised:
        scored(f"import os\ndef f(answer, **_):\n    {body}")
    assert all(each in str(raised.value) for each in ("The reward judge.py:f ", words, "for rows.jsonl, line 2"))


def test_a_reward_that_hangs_is_named_with_its_row_and_leaves_no_process(scored, tmp_path):
    code = f"""
        import subprocess
        def f(answer, **_):
            if "5" in answer:
                child = subprocess.Popen(["sleep", "600"])
                open({str(tmp_path / "pid")!r}, "w").write(str(child.pid))
                child.wait()
            return [1] * len(answer)
    """
    with pytest.raises(RewardError, match=r"judge\.py:f had not answered after 1 s for rows\.jsonl, line 2\. "):
        scored(code, reward_seconds=1)
    pid = int((tmp_path / "pid").read_text())
    until(lambda: not any(each.pid == pid and each.status() != "zombie" for each in psutil.process_iter()))


def test_a_pattern_that_never_finishes_is_stopped_too(scored):
    with pytest.raises(RewardError, match=r"The reward pattern had not answered after 0\.2 s for rows\.jsonl, line 1"):
        scored("", answers=["a" * 60 + "b"], rewards="pattern", pattern="^(a+)+$", reward_seconds=0.2)


def test_a_function_that_expects_messages_is_told_how_to_get_them(scored):
    with pytest.raises(RewardError, match=r"set grpo\.reward_input to messages"):
        scored("def f(completions):\n    return [len(each[0]['content']) for each in completions]")


def test_a_file_that_cannot_be_imported_is_named(scored):
    with pytest.raises(RewardError, match=r"No module named 'not_here' at judge\.py line 1 as its file was imported\."):
        scored("import not_here\ndef f(completions): ...")


def test_the_run_uses_its_own_copy_with_the_modules_beside_it_and_refuses_a_changed_one(scored, tmp_path):
    code = "import random, helper\ndef f(completions):\n    return [helper.ONE + random.random() for _ in completions]"
    values = []
    for _ in range(2):
        (tmp_path / "helper.py").write_text("ONE = 1")
        values.append(
            scored(code, change=lambda _: (tmp_path / "helper.py").write_text("ONE = 5"))["judge.py:f"].values
        )
    assert values[0] == values[1] and all(1 <= each < 2 for each in values[0])
    with pytest.raises(TrainwrightError, match="is no longer the code that it began with"):
        scored(code, change=lambda run: (run.reward_code(0) / "helper.py").write_text("ONE = 7"))


@pytest.mark.parametrize(
    ("code", "changes", "key", "words"),
    [
        ("def g(completions): ...", {}, "grpo.rewards", "has no function f. It has g."),
        ("def f(prediction, reference): ...", {}, "grpo.rewards", "takes prediction, which is no field of the rows"),
        ("", {"rewards": "exact_match", "rows": [*ROWS, {"prompt": "a"}]}, "data.columns.completion", "line 4"),
        (
            "",
            {"rewards": "final_number", "rows": [*ROWS, {"prompt": "a", "answer": "b"}]},
            "data.columns.completion",
            "has no number, from rows.jsonl, line 4",
        ),
        ("", {"rewards": "valid_json", "max_new_tokens": 255}, "grpo.max_new_tokens", "the model's 256 positions"),
    ],
)
def test_check_refuses_rewards_that_cannot_work_without_running_them(workspace, settings, code, changes, key, words):
    (error,) = workspace.check(settings(f"raise SystemExit\n{code}", **changes)).errors
    assert error.key == key and words in error.message


def test_check_names_the_fields_that_nothing_reads(workspace, settings):
    (warning,) = workspace.check(settings("def f(level, **others):\n    others['Unit Tests']")).warnings
    assert warning.message.startswith('"answer" is never shown to the model, and no reward reads it')


@pytest.mark.parametrize(
    ("rows", "name"),
    [
        ([{"prompt": "a"}] * 300 + [{"prompt": "b", "options": "red or old"}], "options"),
        ([{"prompt": "Solve it.", "question": "a bird"}], "question"),
        ([{"prompt": [{"role": "system", "content": "a"}, {"role": "user", "content": "b"}], "system": "c"}], "system"),
    ],
)
def test_check_names_a_part_of_any_row_that_reaches_nothing(workspace, settings, rows, name):
    report = workspace.check(settings('def f(completions):\n    """Of the question."""', rows=rows))
    assert any(each.message.startswith(f'"{name}" is never shown to the model') for each in report.warnings)


def test_check_warns_that_a_worked_solution_cannot_be_matched_exactly(workspace, settings):
    rows = [{"question": "a bird", "answer": "the river " * 15 + "#### 4"}]
    (warning,) = workspace.check(settings(rewards="exact_match", rows=rows)).warnings
    assert "use final_number" in warning.message


def test_a_model_without_a_score_is_no_reward_model(workspace, settings, model):
    asked = settings(rewards="reward_model", reward_model=str(model("llama", "reward")))
    assert [(each.key, "no head that gives one score" in each.message) for each in workspace.check(asked).errors] == [
        ("grpo.reward_model", True)
    ]


@pytest.mark.parametrize(
    ("overrides", "key"),
    [
        ("", "grpo.rewards"),
        ("grpo.rewards=exact", "grpo.rewards"),
        ("grpo.rewards=valid_json,valid_json", "grpo.rewards"),
        ("grpo.rewards=valid_json grpo.reward_weights=1,2", "grpo.reward_weights"),
        ("grpo.rewards=valid_json grpo.reward_weights=0", "grpo.reward_weights"),
        ("grpo.rewards=pattern", "grpo.pattern"),
        ("grpo.rewards=pattern grpo.pattern=(", "grpo.pattern"),
        ("grpo.rewards=valid_json grpo.target_length=3", "grpo.target_length"),
        ("grpo.rewards=length grpo.target_length=256", "grpo.target_length"),
        ("grpo.rewards=valid_json grpo.generations=1", "grpo.generations"),
        ("grpo.rewards=valid_json grpo.top_k=1", "grpo.top_k"),
        ("grpo.rewards=valid_json lora.dropout=0.1", "lora.dropout"),
        ("grpo.rewards=valid_json eval.metric=loss", "eval.metric"),
        ("task=sft grpo.beta=0.1", "grpo.beta"),
        ("task=distill", "distill.teacher"),
        ("task=distill distill.teacher=a/b distill.max_new_tokens=9", "distill.max_new_tokens"),
    ],
)
def test_a_setting_that_would_be_ignored_or_teach_nothing_is_refused_once(overrides, key):
    loaded = load_config({"task": "grpo", "model.name": "a/b", "data.train": "rows.jsonl"}, overrides.split())
    assert [problem.key for problem in loaded.problems] == [key]
