"""Rows that look usable and would teach the wrong thing."""

import json

import openpyxl
import pytest

from support import tiny
from support.rows import examples_of, said
from trainwright.backend.data.rows import DataError

ASKED, REPLY = {"role": "user", "content": "red"}, {"role": "assistant", "content": "42"}


@pytest.fixture
def read(tmp_path):
    return lambda *rows, task=None, **columns: examples_of(
        tiny.write_jsonl(tmp_path / "a.jsonl", rows), task, **columns
    )


def calling(**call):
    return {"messages": [ASKED, {"role": "assistant", "tool_calls": [{"name": "weather", **call}]}]}


@pytest.mark.parametrize(
    ("row", "task", "cause"),
    [
        ({"messages": [ASKED, REPLY], "kto_tag": False}, "sft", '"kto_tag" is false'),
        (
            {"prompt": "[{'role': 'user', 'content': 'a'}\n {'role': 'user'}]", "completion": "b"},
            "sft",
            "not valid JSON",
        ),
        (calling(params={"city": "Oslo"}), "sft", 'has "params" and no "arguments"'),
        ({"text": "red", "label": "[a, b]"}, "classify", "no valid list"),
        ({"messages": [ASKED, REPLY | {"content": [{"type": "image", "text": "hm"}]}]}, "sft", "image"),
    ],
)
def test_it_is_refused(read, row, task, cause):
    with pytest.raises(DataError, match=cause):
        read(row, task=task)


def test_turns_written_into_a_text_are_turns(read):
    (chat,) = read({"prompt": json.dumps([ASKED]), "completion": json.dumps([REPLY])})
    assert said(chat) == [("user", "red"), ("assistant", "42")]


def test_arguments_by_another_name_are_kept(read):
    (chat,) = read(calling(args={"city": "Oslo"}))
    assert chat.messages[1]["tool_calls"][0]["function"]["arguments"] == {"city": "Oslo"}


def test_an_input_that_happens_to_be_in_one_prompt_is_kept(read):
    chats = read(*({"prompt": "Translate this word", "input": word, "completion": "x"} for word in ("word", "lamp")))
    assert [said(chat)[0][1] for chat in chats] == ["Translate this word\n\nword", "Translate this word\n\nlamp"]


def test_an_empty_system_turn_takes_the_rows_system_prompt(read):
    (chat,) = read({"system": "be brief", "messages": [{"role": "system", "content": ""}, ASKED, REPLY]})
    assert said(chat)[0] == ("system", "be brief")


def test_a_question_beside_an_instruction_is_asked_about_in_any_file_of_a_folder(workspace, config, tmp_path):
    tiny.write_jsonl(tmp_path / "a.jsonl", [{"question": "red", "answer": "old"}])
    tiny.write_jsonl(tmp_path / "b.jsonl", [{"instruction": "Be brief.", "question": "red", "answer": "old"}])
    (error,) = workspace.check(config | {"data.train": str(tmp_path / "*.jsonl")}).errors
    assert 'b.jsonl: either "instruction" or "question" could be the request' in error.message


def test_a_spreadsheets_error_is_no_reply_and_does_no_harm_in_an_unused_column(tmp_path):
    book = openpyxl.Workbook()
    for row in (("prompt", "completion", "notes"), ("red", "old", "#REF!"), ("lamp", "#N/A", "")):
        book.active.append(row)
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(DataError, match=r'3: "completion" holds "the spreadsheet error #N/A"'):
        examples_of(tmp_path / "a.xlsx", "sft")


def test_one_column_from_pandas_has_its_header(saved):
    assert examples_of(saved("a.csv", ",text\n0,red lamp\n1,old river\n"), "pretrain") == ["red lamp", "old river"]
