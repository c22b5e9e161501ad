"""The text metrics equal their libraries', score only what follows the reasoning, and take a user's function."""

import re
from fractions import Fraction

import pytest
import sacrebleu
from rouge_score.rouge_scorer import RougeScorer

from support import tiny
from trainwright.backend.config.loading import load_config
from trainwright.backend.config.tasks import TEXT_METRICS, metric_spec
from trainwright.backend.errors import InputError, TrainwrightError
from trainwright.backend.scoring.text import final_number, suited_metrics, text_metric

TEXTS = [(row["chosen"], row["rejected"]) for row in tiny.pairs(20)] + [("", "a bird"), ("Red, bird!", "red bird")]


def score(name, answer, reference, prompt="", cut_off=False):
    return text_metric(name).score(answer, reference, prompt, cut_off)


def function(folder, code):
    (folder / "judge.py").write_text(code)
    return f"{folder}/judge.py:score"


def test_rouge_l_and_chrf_are_their_libraries():
    for answer, reference in TEXTS:
        assert (
            score("rouge_l", answer, reference) == RougeScorer(["rougeL"]).score(reference, answer)["rougeL"].fmeasure
        )
        assert score("chrf", answer, reference) == sacrebleu.sentence_chrf(answer, [reference]).score / 100
    assert score("rouge_l", "старый камень", "старый мост") == score("rouge_l", "河川", "河口") == 0.5
    assert score("rouge_l", "5月3日", "5月末に") == score("rouge_l", "लाल दिन", "लाल दान") == 0.5


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("2 + 16 = 18\n#### 1,234", 1234),
        ("#### 7 apples in 3 bags", 7),
        ("#### 1. Add them\n3 + 4 is 7.", 7),
        (r"So \boxed{42}, as step 3 shows.", 42),
        (r"$\boxed{-\frac{3}{4}}$", Fraction(-3, 4)),
        (r"\boxed{1{,}000\text{ m}} or 2", 1000),
        ("She has $18.", 18),
        ("It is 18.00", 18),
        ("a loss of -$5.50.", Fraction(-11, 2)),
        ("x = \N{MINUS SIGN}3", -3),
        ("pages 3-5", 5),
        ("1,2,30", 30),
        ("about .5", Fraction(1, 2)),
        ("12345678901234567891", 12345678901234567891),
        ("9" * 5000, None),
        ("none", None),
    ],
    ids=lambda each: f"{each!s:.20}",
)
def test_the_final_number(text, value):
    assert final_number(text) == value


def test_whole_answers_are_matched_and_a_cut_off_one_never_is():
    right = {
        "exact_match": (" Yes\n", "Yes"),
        "final_number": ("It is 18.0.", "#### 18"),
        "valid_json": ('{"a": 1}', ""),
    }
    for name, texts in right.items():
        assert (score(name, *texts), score(name, *texts, cut_off=True)) == (1, 0)
    assert score("exact_match", "yes", "Yes") == score("final_number", "no", "none") == 0
    assert [score("valid_json", text, "{}") for text in ("", "NaN", "{'a': 1}", "[" * 10**5, "{} and")] == [0] * 5
    assert score("chrf", "a red bird", "a red bird", cut_off=True) == 1


@pytest.mark.parametrize(
    ("prompt", "opening", "closing"),
    [
        ("", "<think>", "</think>"),
        ("assistant\n<think>\n", "", "</think>"),
        ("", "[THINK]", "[/THINK]"),
        ("", "<|channel|>analysis<|message|>", "assistant<|channel|>final<|message|>"),
    ],
)
def test_only_what_follows_the_reasoning_is_scored(prompt, opening, closing):
    reference = f"{opening}3 + 4{closing}\n\nIt is 7"
    assert score("exact_match", f"{opening}It is 8?{closing}It is 7", reference, prompt) == 1
    assert score("final_number", f"{opening}It is 7{closing}No idea", reference, prompt) == 0
    for name in TEXT_METRICS:
        assert score(name, f"{opening}It is 7", reference, prompt, cut_off=True) == 0
    assert score("chrf", "It is 7", reference, "Reason in <think> tags.\nassistant", cut_off=True) == 1


def test_metrics_are_offered_where_they_suit_the_references():
    general = ["exact_match", "rouge_l", "chrf"]
    assert suited_metrics(["In 1990 the river fell.", "a bird", "It is 3"]) == suited_metrics([]) == general
    assert set(suited_metrics(["#### 4", "<think>a</think>12 apples.", "no"])) == {*general, "final_number"}
    assert set(suited_metrics(['{"a": 1}', "[2]", "no"])) == {*general, "valid_json"}


def test_a_users_function_gets_each_row_and_is_not_run_before(tmp_path):
    (tmp_path / "weights_of_mine.py").write_text("PROMPT = 100")
    code = """
from pathlib import Path
from weights_of_mine import PROMPT
Path(__file__).with_name("ran").touch()
def score(prediction, reference, prompt):
    return len(prediction) + 10 * len(reference) + PROMPT * len(prompt)
score.lower_is_better = True
same = lambda a, b: a == b
"""
    metric = text_metric(function(tmp_path, code))
    assert metric.spec.lower_is_better and metric_spec(metric.spec.name) == metric.spec
    assert not (tmp_path / "ran").exists()
    assert metric.score("<think>hm</think>a", "bb", "ccc", False) == 321
    same = text_metric(f"{tmp_path}/judge.py:same")
    assert (same.spec.name, same.spec.lower_is_better, same.score("a", "a", "", False)) == ("judge.py:same", False, 1)


@pytest.mark.parametrize(
    ("code", "words"),
    [
        (None, "there is no file"),
        ("def other(a, b): ...", "has no function score. It has other."),
        ("class Judge:\n    def score(a, b): ...", "has no function score. Add"),
        ("\ndef score(a, b:", "line 2 is not valid Python"),
        ("\0", "is not valid Python"),
        ("def score(a): ...", "line 1 must be `def score(prediction, reference)`"),
        ("def score(a, b, *, weight): ...", "line 1 must be"),
        ("async def score(a, b): ...", "line 1 must be"),
    ],
)
def test_a_function_that_cannot_work_is_refused_unrun(tmp_path, code, words):
    with pytest.raises(InputError, match=re.escape(words)):
        text_metric(f"{tmp_path}/judge.py:score" if code is None else function(tmp_path, code))


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("def score(a, b):\n    return 1 / 0", "judge.py line 2 raised ZeroDivisionError: division by zero, for the"),
        ("def score(a, b):\n    raise SystemExit", "judge.py line 2 raised SystemExit"),
        ("import nothing_here\ndef score(a, b): ...", "judge.py line 1 raised ModuleNotFoundError"),
        ("\ndef score(a, b): ...", "judge.py line 2: score returned None for the answer 'red'"),
        ("def score(a, b): return '1'", "score returned '1'"),
        ("def score(a, b): return float('nan')", "score returned nan"),
        ("def score(a, b): return 1\nsetattr(score, 'lower_is_better', True)", "write `score.lower_is_better = True`"),
    ],
)
def test_a_function_that_fails_is_named_with_its_line(tmp_path, code, words):
    with pytest.raises(TrainwrightError, match=re.escape(words)):
        score(function(tmp_path, code), "red", "bird")


def test_an_unknown_name_is_refused_with_the_known_ones():
    with pytest.raises(InputError, match=r"exact_match.*FILE\.py:FUNCTION"):
        text_metric("bleu")


def test_a_functions_path_is_relative_to_the_config_file(tmp_path):
    (tmp_path / "run.yaml").write_text("task: sft\nmodel.name: m\ndata.train: a.csv\neval.metric: code/judge.py:score")
    loaded = load_config(tmp_path / "run.yaml")
    assert (loaded.config.eval.metric, loaded.problems) == (f"{tmp_path}/code/judge.py:score", [])


@pytest.mark.parametrize(
    ("changes", "key", "words"),
    [
        ({"task": "pretrain", "eval.metric": "chrf"}, "eval.metric", "chrf is no score of pretrain. Use loss."),
        ({"task": "kto", "eval.metric": "a.py:b"}, "eval.metric", "is no score of kto"),
        ({"eval.metric": "accuracy"}, "eval.metric", "valid_json or FILE.py:FUNCTION"),
        ({"eval.metric": "judge.py"}, "eval.metric", "or FILE.py:FUNCTION"),
        ({"eval.metric": "nowhere.py:score"}, "eval.metric", "there is no file"),
        ({"eval.max_new_tokens": 9}, "eval.max_new_tokens", "would be ignored without a text metric"),
    ],
)
def test_check_refuses(workspace, config, changes, key, words):
    assert any(each.key == key and words in each.message for each in workspace.check(config | changes).errors)


@pytest.mark.parametrize(
    ("reply", "changes", "words"),
    [
        ("a bird", {"eval.metric": "final_number"}, "do not end in a number"),
        ("It is {}.", {"eval.metric": "final_number"}, None),
        ("It is {}.", {"eval.metric": "valid_json"}, "are not JSON"),
        ("[{}]", {"eval.metric": "valid_json"}, None),
        ("bird " * 50, {"eval.metric": "exact_match"}, "may stay at 0"),
        ("bird " * 50, {"eval.metric": "chrf", "eval.max_new_tokens": 8}, "2 of 2 validation replies would not fit"),
        ("a bird", {"eval.metric": "chrf", "data.eval_fraction": 0}, "has no validation rows"),
    ],
    ids=lambda each: f"{each!s:.30}",
)
def test_check_warns_of_a_metric_that_does_not_suit_the_data(workspace, config, tmp_path, reply, changes, words):
    rows = [{"prompt": f"row {number}", "completion": reply.format(number)} for number in range(40)]
    report = workspace.check(config | {"data.train": tiny.write_jsonl(tmp_path / "rows.jsonl", rows)} | changes)
    found = [each.message for each in report.warnings if each.key.startswith("eval.")]
    assert report.ok and [words in each for each in found] == [True] * bool(words)
