"""Which field plays which part, and what a row then means."""

import json
import re

import pytest

from support import tiny
from support.rows import examples_of, said
from trainwright.backend.data.rows import DataError
from trainwright.backend.data.schemas.labelled import Labelled

ASKED, REPLY = {"role": "user", "content": "red\n\nold"}, {"role": "assistant", "content": "42"}
OTHER = REPLY | {"content": "7"}
EXCHANGE = [("user", "red\n\nold"), ("assistant", "42")]


@pytest.fixture
def read(tmp_path):
    return lambda *rows, task=None, **columns: examples_of(
        tiny.write_jsonl(tmp_path / "a.jsonl", rows), task, **columns
    )


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [ASKED, REPLY]},
        [ASKED, REPLY],
        {"messages": json.dumps([ASKED, REPLY])},
        {"messages": [ASKED | {"content": [{"type": "text", "text": "red\n\n"}, "old"]}, REPLY]},
        {"conversations": [{"from": "human", "value": "red\n\nold"}, {"From": "GPT", "Value": "42"}]},
        {"prompt": "red\n\nold", "completion": "42"},
        {"prompt": "red\n\nold", "input": "old", "output": "42"},
        {"prompt": [ASKED], "completion": [REPLY]},
        {"instruction": "red", "input": "old", "output": 42, "prompt": "a template that says red again"},
        {"instruction": "red", "context": "old", "response": "42", "category": "x"},
        {"instruction": "red\n\nold", "input": float("nan"), "output": "42"},
        {"question": "red", "context": "old", "answers": {"text": ["42", "forty-two"]}},
        {"input": "red\n\nold", "output": "42"},
        {"source": "red\n\nold", "target": "42"},
    ],
)
def test_every_shape_of_exchange_is_the_same_chat(read, row):
    chat, _ = read(row, row, task="sft")
    assert (said(chat), chat.learned_replies) == (EXCHANGE, [1])


def test_a_chat_that_pandas_wrote_into_a_cell_is_read(saved):
    assert said(examples_of(saved("a.csv", f'messages\n"{[ASKED, REPLY]}"\n'))[0]) == EXCHANGE


@pytest.mark.parametrize(
    ("row", "learned"),
    [
        ({"messages": [ASKED, OTHER, ASKED, REPLY]}, [2, 4]),
        ({"messages": [ASKED, OTHER | {"weight": 0}, ASKED, REPLY]}, [4]),
        ({"prompt": [ASKED, OTHER, ASKED], "completion": "42"}, [4]),
        ({"history": [["red\n\nold", "7"]], "instruction": "red", "input": "old", "output": "42"}, [2, 4]),
    ],
)
def test_earlier_replies_are_learned_unless_they_are_in_the_prompt_or_weigh_nothing(read, row, learned):
    (chat,) = read(row | {"system": "be brief"})
    assert said(chat) == [("system", "be brief"), EXCHANGE[0], ("assistant", "7"), *EXCHANGE]
    assert chat.learned_replies == learned


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "red\n\nold", "chosen": "42", "rejected": "7"},
        {"instruction": "red", "input": "old", "output": "7", "rejected": "7", "chosen": "42"},
        {"chosen": [ASKED, REPLY], "rejected": [ASKED, OTHER]},
        {"prompt": "red\n\nold", "chosen": [ASKED, REPLY], "rejected": [ASKED, OTHER], "messages": [ASKED, REPLY]},
        {"conversations": [ASKED], "chosen": {"from": "gpt", "value": "42"}, "rejected": {"from": "gpt", "value": "7"}},
        {"input": {"messages": [ASKED]}, "preferred_output": [REPLY], "non_preferred_output": [OTHER]},
    ],
)
def test_every_shape_of_preference_is_the_same_pair(read, row):
    (pair,) = read(row)
    assert (said(pair.chosen), said(pair.rejected)) == (EXCHANGE, [EXCHANGE[0], ("assistant", "7")])
    assert pair.chosen.learned_replies == pair.rejected.learned_replies == [1]


def test_a_thumb_judges_the_last_reply_and_an_unwanted_one_is_never_taught(read):
    rows = [{"messages": [ASKED, OTHER, ASKED, REPLY], "label": label} for label in (True, "false", 1, "down")]
    assert [(chat.wanted, chat.learned_replies) for chat in read(*rows)] == [(True, [3]), (False, [3])] * 2
    with pytest.raises(DataError, match=r"line 2: .* unwanted reply .* Set task to kto"):
        read(*rows, task="sft")


def test_labels_are_one_however_they_were_typed_or_stored(read):
    labels = [1, 1.0, " 1 ", "é", "e\u0301"]
    assert [row.label for row in read(*({"sentence": "a", "class": each} for each in labels))] == [*"111éé"]


def test_where_two_shapes_fit_the_task_decides(read):
    row = {"text": "a", "label": "x", "prompt": "red\n\nold", "completion": "42"}
    assert read(row, task="classify") == [Labelled("a", "x")]
    assert read(row, task="pretrain") == ["a"]
    assert said(read(row, task="sft")[0]) == EXCHANGE


@pytest.mark.parametrize(
    ("row", "task", "columns"),
    [
        ({"question": "red\n\nold", "solution": "7", "answer": "42"}, "sft", {"completion": "answer"}),
        ({"translation": {"fr": "42", "en": "red\n\nold"}}, "seq2seq", {"target": "translation.fr"}),
    ],
)
def test_where_the_task_cannot_decide_the_user_is_asked(read, row, task, columns):
    with pytest.raises(DataError, match=f"could be the target. Say which in data.columns.{next(iter(columns))}"):
        read(row, task=task)
    assert said(read(row, task=task, **columns)[0]) == EXCHANGE


def test_columns_override_the_guess(read, saved):
    row = {"Ask Me": "red\n\nold", "b": "42", "prompt": "x", "completion": "y", "input": "z"}
    assert said(read(row, prompt="ask me", completion="B", input="none")[0]) == EXCHANGE
    table = saved("a.tsv", "42\tWhat is it?\n43\tAnd then?\n")
    assert said(examples_of(table, "sft", prompt="2", completion="1")[0])[1] == ("assistant", "42")
    with pytest.raises(DataError, match="the fields are ask_me, b") as refusal:
        read(row, prompt="askme")
    assert refusal.value.fix == ("data.columns.prompt=ask_me",)


def test_one_field_is_neither_suggested_nor_accepted_for_two_parts(read):
    row = {"text": "Where is my card?", "category": "cards"}
    with pytest.raises(DataError, match="the fields are text, category") as refusal:
        read(row, task="sft", prompt="text", completion="intent")
    assert refusal.value.fix == ()
    with pytest.raises(DataError, match=r'prompt and data\.columns\.completion both name "text"'):
        read(row, task="sft", prompt="text", completion="text")


@pytest.mark.parametrize(
    ("row", "task", "cause"),
    [
        ({"text": "x"}, "sft", "Set task to pretrain or mlm"),
        ([ASKED, REPLY], None, "the fields are role, content, which fit no known shape"),
        ({"a": 1}, "sft", "the fields are a, which fit no known shape"),
        ({"messages": [ASKED]}, "sft", '"messages" has no assistant turn'),
        ({"messages": [ASKED | {"role": "narrator"}, REPLY]}, "sft", 'turn 1 of "messages", the role is "narrator"'),
        (
            {"messages": [ASKED | {"content": [{"type": "image"}]}, REPLY]},
            "sft",
            "no field holds its images",
        ),
        ({"messages": [ASKED, REPLY | {"weight": 0.5}]}, "sft", '"weight" is 0.5'),
        ({"messages": [ASKED, REPLY], "tools": "[{"}, "sft", '"tools" holds "[{", which is not valid JSON'),
        ({"chosen": "a", "rejected": "b"}, "dpo", "the replies have no prompt"),
        ({"chosen": [ASKED, REPLY], "rejected": [ASKED | {"content": "x"}, REPLY]}, "dpo", "differ before a reply"),
        ({"text": "a", "label": [0.2, 0.8]}, "classify", '"label" holds [0.2, 0.8]'),
        ({"input_ids": [1, -2]}, "pretrain", "none negative"),
        ({"input_ids": [5, 6], "labels": [5, -100]}, "pretrain", "would be ignored"),
    ],
)
def test_a_row_that_would_be_misread_is_refused_with_the_cause(read, row, task, cause):
    with pytest.raises(DataError, match=re.escape(cause)):
        read(row, task=task)


def test_padding_is_no_part_of_a_row_of_token_ids(read):
    assert read({"input_ids": [5, 6, 1, 1], "attention_mask": [1, 1, 0, 0], "labels": [5, 6, -100, -100]}) == [[5, 6]]
