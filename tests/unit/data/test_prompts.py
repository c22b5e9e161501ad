"""Rows that are prompts: their tokens, their reference answers, and the fields that the rewards get."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from support import tiny

ASKED, SAID = {"role": "user", "content": "a bird"}, {"role": "assistant", "content": "7"}
SYSTEM = {"role": "system", "content": "the lamp"}
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=5,
)


@pytest.fixture
def planned(workspace, config, tmp_path):
    def plan(rows, **changes):
        file = tiny.write_jsonl(tmp_path / "rows.jsonl", rows) if isinstance(rows, list) else rows
        grpo = {"task": "grpo", "grpo": {"rewards": "valid_json", "max_new_tokens": 8}, "data.eval_fraction": 0}
        return workspace.plan(config | grpo | {"data.train": file, "train.learning_rate": "auto"} | changes)

    return plan


@pytest.mark.parametrize(
    ("row", "messages", "references"),
    [
        ({"prompt": "a bird"}, [ASKED], []),
        ({"prompt": [SYSTEM, ASKED], "ground_truth": 7.0}, [SYSTEM, ASKED], ["7"]),
        ({"question": "a bird", "solution": "so", "answer": 0, "system": "the lamp"}, [SYSTEM, ASKED], ["0"]),
        ({"problem": "a bird", "reward_model": {"ground_truth": ["7", "seven"]}}, [ASKED], ["7", "seven"]),
        ({"prompt": "a bird", "answer": [1e-5, 1200.0]}, [ASKED], ["0.00001", "1200"]),
        ({"messages": [ASKED]}, [ASKED], []),
        ({"messages": [ASKED, SAID, ASKED, SAID]}, [ASKED, SAID, ASKED], ["7"]),
        ({"conversations": [{"from": "human", "value": "a bird"}, {"from": "gpt", "value": "7"}]}, [ASKED], ["7"]),
        ({"instruction": "a", "input": "bird", "output": "7"}, [ASKED | {"content": "a\n\nbird"}], ["7"]),
        ({"prompt": [ASKED], "completion": [SAID]}, [ASKED], ["7"]),
    ],
)
def test_a_prompt_has_the_tokens_that_a_server_would_give_it(planned, config, row, messages, references):
    rows = planned([row])[1].data.train
    tokenizer = AutoTokenizer.from_pretrained(config["model.name"])
    assert rows[0].ids.tolist() == tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert (rows.prompt(0).messages, rows.prompt(0).references, rows.prompt(0).fields) == (messages, references, row)


@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(VALUES, min_size=2, max_size=5))
def test_any_field_reaches_the_rewards_unchanged_on_both_sides_of_the_split(planned, values):
    rows = [{"prompt": f"bird {at}", "Extra Field": [value]} for at, value in enumerate(values)]
    data = planned(rows, **{"data.eval_fraction": 0.3})[1].data
    kept = [each.fields for side in (data.train, data.held_out) for each in side.prompts()]
    assert sorted(kept, key=lambda row: row["prompt"]) == rows


def test_a_long_prompt_is_left_out_and_never_cut(planned):
    report, plan = planned([{"prompt": "a bird"}, {"prompt": "the river " * 20}], **{"data.max_length": 30})
    assert len(plan.data.train) == 1 and report.data.longest_row == len(plan.data.train[0].ids) + 8
    assert [each.message for each in report.warnings if each.key == "data.max_length"] == [
        "1 prompt of over 30 tokens left out, since none is cut. Raise it to keep them."
    ]


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"prompt": [ASKED, SAID]}, "ends in an assistant turn"),
        ({"prompt": [SYSTEM]}, "has no request to answer"),
        ({"prompt": "a", "note": "\ud800"}, "half of a Unicode character"),
        ({"answer": "7"}, '"prompt" is missing'),
    ],
)
def test_a_row_that_is_no_prompt_is_named(planned, row, words):
    (error,) = planned([{"prompt": [ASKED]}, {"prompt": [ASKED]}, row])[0].errors
    assert "line 3" in error.message and words in error.message


def test_an_empty_answer_is_not_made_up_for_by_another_field(planned, tmp_path):
    table = {"question": ["a", "b"], "answer": [7, None], "solution": ["so", "so"]}
    pq.write_table(pa.table(table), file := tmp_path / "rows.parquet")
    assert [each.references for each in planned(file)[1].data.train.prompts()] == [["7"], []]


def test_rows_suggest_grpo_only_if_they_hold_nothing_else(workspace, tmp_path):
    def task_of(row):
        return workspace.data(tiny.write_jsonl(tmp_path / "rows.jsonl", [row])).task

    assert (task_of({"prompt": "a"}), task_of({"prompt": "a", "answer": "b"})) == ("grpo", "sft")
