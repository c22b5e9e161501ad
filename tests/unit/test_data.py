"""From files to tokens and targets."""

import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from support import reference, tiny
from trainwright.backend.data import rows as readers
from trainwright.backend.data.rows import read_rows

TALK = [
    {"role": "system", "content": "be brief"},
    {"role": "user", "content": "the red bird"},
    {"role": "assistant", "content": "the red bird"},
    {"role": "user", "content": "assistant\nsay é 🙂"},
    {"role": "assistant", "content": " é 🙂 "},
]


@pytest.fixture
def prepare(workspace, config, tmp_path):
    def prepare(rows, **changes):
        file = rows if hasattr(rows, "suffix") else tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
        changes = {key.replace("__", "."): value for key, value in changes.items()}
        return workspace._preflight(config | {"data.train": file, "data.eval_fraction": 0} | changes)

    return prepare


def learned_text(plan, row=0):
    return [text for text, learned in plan.encoder.pieces(plan.data.train[row]) if learned]


def test_tokens_are_those_of_inference_with_one_bos_and_targets_are_the_replies(prepare, model):
    rows = tiny.chats(12)
    _, plan = prepare(rows)
    tokenizer = AutoTokenizer.from_pretrained(model())
    for index, row in enumerate(rows):
        found = plan.data.train[index]
        assert found.ids.tolist() == tokenizer.apply_chat_template(row["messages"])["input_ids"]
        assert found.ids.tolist().count(tokenizer.bos_token_id) == 1
        assert np.where(found.learned, found.ids, -100).tolist() == reference.labelled_chat(tokenizer, row)[1]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (tiny.CHATML, ["the red bird<|end|>", " é 🙂 <|end|>"]),
        (  # Header style, which trims what it is given.
            "{% for m in messages %}<|start|>{{ m.role }}<|start|>\n\n{{ m.content | trim }}<|end|>{% endfor %}"
            "{% if add_generation_prompt %}<|start|>assistant<|start|>\n\n{% endif %}",
            ["the red bird<|end|>", "é 🙂<|end|>"],
        ),
        (  # [INST] style, with no generation prompt, ending on the EOS that is also the pad token.
            "<s>{% for m in messages %}{% if m.role == 'assistant' %}{{ m.content }}</s>"
            "{% else %}[INST] {{ m.content }} [/INST]{% endif %}{% endfor %}",
            ["the red bird</s>", " é 🙂 </s>"],
        ),
        (  # It rewrites earlier turns: only the last reply has a thinking block, which the model must write.
            "{% for m in messages %}<|start|>{{ m.role }}\n{{ '(hm)' if loop.last and m.role == 'assistant' else '' }}"
            "{{ m.content }}<|end|>{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}",
            ["the red bird<|end|>", "(hm) é 🙂 <|end|>"],
        ),
        (  # It closes the whole chat with an EOS, which is no part of the reply.
            tiny.CHATML + "{% if not add_generation_prompt %}</s>{% endif %}",
            ["the red bird<|end|>", " é 🙂 <|end|>"],
        ),
        ("{% for m in messages %}{{ m.role }}:\n{{ m.content }}|{% endfor %}", ["the red bird", " é 🙂 </s>"]),
    ],
)
def test_each_family_of_template_gives_the_replies_and_their_end_of_turn(prepare, template, expected):
    _, plan = prepare([{"messages": TALK}], model__chat_template=template)
    assert learned_text(plan) == expected


def test_a_base_model_gets_a_plain_template_that_ends_on_its_eos(prepare, model):
    _, plan = prepare([{"prompt": "the lamp", "completion": "a stone"}], model__name=model(template=None))
    assert plan.encoder.pieces(plan.data.train[0]) == [
        ("<s>### User:\nthe lamp\n### Assistant:\n", False),
        ("a stone</s>", True),
        ("\n", False),
    ]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "red\n\nold", "completion": "42"},
        {"prompt": [{"role": "user", "content": "red\n\nold"}], "completion": [{"role": "assistant", "content": "42"}]},
        {"instruction": "red", "input": "old", "output": 42, "prompt": "a template that says red again"},
        {"instruction": "red", "context": "old", "response": "42", "category": "x"},
        {"question": "red", "context": "old", "answer": "42"},
    ],
)
def test_every_shape_is_the_same_chat(prepare, row):
    _, plan = prepare([row])
    assert "".join(text for text, _ in plan.encoder.pieces(plan.data.train[0])) == (
        "<s><|start|>user\nred\n\nold<|end|>\n<|start|>assistant\n42<|end|>\n"
    )
    assert learned_text(plan) == ["42<|end|>"]


def test_replies_inside_a_prompt_or_of_weight_zero_are_not_learned(prepare):
    _, plan = prepare([{"prompt": TALK[:4], "completion": "a stone"}])
    assert learned_text(plan) == ["a stone<|end|>"]
    _, plan = prepare([{"messages": [*TALK[:4], TALK[4] | {"weight": 0}]}])
    assert learned_text(plan) == ["the red bird<|end|>"]


def test_rows_cut_and_rows_with_nothing_left_are_counted_and_the_latter_dropped(prepare):
    rows = [
        {"prompt": "a", "completion": "a"},
        {"prompt": "a", "completion": "red " * 50},
        {"prompt": "red " * 50, "completion": "a"},
    ]
    report, plan = prepare(rows, data__max_length=30)
    assert (report.data.rows_read, report.data.rows_cut, report.data.rows_dropped, report.data.train_rows) == (
        3,
        2,
        1,
        2,
    )
    assert {warning.key for warning in report.warnings} == {"data.max_length", "data.train"}
    assert plan.data.train.lengths.max() == 30


def test_a_run_with_nothing_to_learn_is_refused_with_the_cause(prepare):
    report, _ = prepare([{"prompt": "red " * 50, "completion": "a"}], data__max_length=30)
    assert "Raise data.max_length" in report.errors[0].message
    report, _ = prepare(
        tiny.chats(2), model__chat_template="{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"
    )
    assert str(report.errors[0]).startswith("model.chat_template: the chat template leaves out the assistant's reply")


def test_bad_rows_are_all_named_by_file_line_and_field(prepare, tmp_path):
    good = json.dumps({"messages": TALK})
    bad = [
        '{"messages": [',
        json.dumps({"messages": TALK[:2]}),
        '{"text": "x"}',
        json.dumps({"messages": [TALK[2] | {"content": None}]}),
    ]
    (tmp_path / "bad.jsonl").write_text("\n".join([good, "", *bad, good]))
    report, _ = prepare(tmp_path / "bad.jsonl")
    causes = [
        "line 3: this is not valid JSON",
        'line 4: "messages" has no assistant turn',
        'line 5: "messages" is missing',
        'line 6: "content" holds null',
    ]
    assert len(report.errors) == len(causes)
    for error, cause in zip(report.errors, causes, strict=True):
        assert str(error).startswith(f"data.train: bad.jsonl, {cause}")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "holds no rows"),
        (b'{"text": "x"}', "set task to pretrain"),
        (b'{"a": 1}', "the fields are a, but sft needs one of: messages"),
        (b'{"prompt": "caf\xe9", "completion": "x"}', "line 1 is not UTF-8"),
        (b'{"prompt": "\\ud83d", "completion": "x"}', "half of a Unicode character"),
        (b'[{"prompt": "a", "completion": "b"},\n', "line 2: this is not valid JSON"),
        (b'{"prompt": "a", "completion": "b", "label": 0}', "unwanted reply"),
        (
            json.dumps({"messages": [TALK[1], TALK[2] | {"tool_calls": [{"name": "f"}]}]}).encode(),
            "leaves out this row's tool calls",
        ),
        (b"[" * 100_000, "nested too deeply"),
        (json.dumps({"messages": TALK, "label": False}).encode(), "unwanted reply"),
    ],
    ids=range(10),
)
def test_a_file_that_cannot_be_used_is_refused_with_the_cause(prepare, tmp_path, content, cause):
    (tmp_path / "bad.json").write_bytes(content)
    report, plan = prepare(tmp_path / "bad.json")
    assert plan is None
    assert cause in report.errors[0].message


@given(
    rows=st.lists(
        st.dictionaries(st.text(max_size=4), st.text(max_size=12) | st.integers(), min_size=1, max_size=3),
        min_size=1,
        max_size=5,
    ),
    layout=st.sampled_from(["lines", "array", "indented", "indented objects"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    newline=st.sampled_from(["\n", "\r\n"]),
)
def test_json_gives_the_same_rows_however_it_was_saved(tmp_path_factory, rows, layout, encoding, newline):
    text = {
        "lines": "\n\n".join(json.dumps(row, ensure_ascii=False) for row in rows),
        "array": json.dumps(rows, ensure_ascii=False),
        "indented": json.dumps(rows, indent=2),
        "indented objects": "\n".join(json.dumps(row, indent=1) for row in rows),
    }[layout]
    file = tmp_path_factory.getbasetemp() / "saved.json"
    file.write_text(text, encoding=encoding, newline=newline)
    found = list(read_rows(file))
    assert [row.value for row in found] == rows
    assert all("{" in text.split("\n")[row.line - 1] for row in found)


def test_text_is_cut_into_rows_that_lose_no_token(prepare, model, tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "_TEXT_BLOCK_CHARACTERS", 200)
    text = "".join(chat["messages"][0]["content"] + "\n" for chat in tiny.chats(40))
    (tmp_path / "book.txt").write_text(text)
    _, plan = prepare(tmp_path / "book.txt", task="pretrain", data__max_length=50)
    rows, tokenizer = plan.data.train, AutoTokenizer.from_pretrained(model())
    assert set(rows.lengths[:-1]) == {50}
    assert np.concatenate([rows[index].ids for index in range(len(rows))]).tolist() == [*tokenizer.encode(text), 1]
    assert (rows.targets == rows.lengths - 1).all()


def test_token_ids_are_taken_as_they_are_from_parquet(prepare, tmp_path):
    file = tmp_path / "ids.parquet"
    pyarrow.parquet.write_table(pyarrow.table({"input_ids": [[5, 6, 7], list(range(20))]}), file)
    report, plan = prepare(file, task="pretrain", data__max_length=8)
    assert [plan.data.train[row].ids.tolist() for row in (0, 1)] == [[5, 6, 7], list(range(8))]
    assert report.data.rows_cut == 1
    report, _ = prepare([{"input_ids": [1, 99_999]}], task="pretrain")
    assert "token id 99999 is past the model's" in report.errors[0].message


def test_the_cache_is_reused_until_anything_that_decides_the_tokens_changes(prepare, model):
    def other_tokenizer(folder):
        file = folder / "tokenizer.json"
        file.write_text(file.read_text().replace('"add_prefix_space": false', '"add_prefix_space": true'))

    rows = [{"prompt": "red", "completion": "old", "text": "red old"}]
    first = prepare(rows)[1].data.train.folder
    written = (first / "ids.bin").stat().st_mtime_ns
    assert prepare(rows, seed=5)[1].data.train.folder == first
    assert (first / "ids.bin").stat().st_mtime_ns == written
    variants = [
        prepare([rows[0] | {"completion": "odd"}]),
        prepare(rows, data__max_length=99),
        prepare(rows, model__chat_template=tiny.CHATML + "."),
        prepare(rows, task="pretrain"),
        prepare(rows, model__name=model(prepare=other_tokenizer)),
    ]
    assert len({first, *(plan.data.train.folder for _, plan in variants)}) == 6


def test_the_split_is_seeded_and_keeps_copies_on_one_side(prepare):
    def sides(seed):
        data = prepare(tiny.chats(30) * 3, data__eval_fraction=0.2, seed=seed)[1].data
        return [[rows[index].ids.tobytes() for index in range(len(rows))] for rows in (data.train, data.held_out)]

    train, held_out = sides(0)
    assert (len(train), len(held_out)) == (72, 18)
    assert not set(train) & set(held_out)
    assert sides(0) == [train, held_out] != sides(1)


@pytest.mark.parametrize(
    ("name", "task", "shape", "rows"),
    [
        ("dolly_1000.jsonl", "sft", "instruction", 1000),
        ("dolly_native.json", "sft", "instruction", 1402),
        ("alpaca_instructions.json", "sft", "instruction", 1100),
        ("openai_toy_chat.jsonl", "sft", "messages", 5),
        ("prompt_completion_valid.jsonl", "sft", "prompt/completion", 144),
        ("gsm8k_test.parquet", "sft", "question/answer", 1319),
    ],
)
def test_public_files_are_read_whole(prepare, public_data, name, task, shape, rows):
    report, _ = prepare(public_data / name, task=task)
    assert (report.data.shape, report.data.rows_read) == (shape, rows)


def test_padding_in_token_ids_is_not_learned_and_labels_are_not_ignored(prepare):
    _, plan = prepare(
        [{"input_ids": [5, 6, 1, 1], "attention_mask": [1, 1, 0, 0], "labels": [5, 6, -100, -100]}], task="pretrain"
    )
    assert plan.data.train[0].ids.tolist() == [5, 6]
    assert (
        "would be ignored"
        in prepare([{"input_ids": [5, 6], "labels": [5, -100]}], task="pretrain")[0].errors[0].message
    )


def test_a_folder_is_read_once_without_its_hidden_files_or_the_evaluation_data(workspace, config, tmp_path):
    (tmp_path / "data/.ipynb_checkpoints").mkdir(parents=True)
    tiny.write_jsonl(tmp_path / "data/.ipynb_checkpoints/a.jsonl", tiny.chats(5))
    file = tiny.write_jsonl(tmp_path / "data/a.jsonl", tiny.chats(3))
    config = config | {"data.train": [tmp_path / "data", file]}
    assert workspace.check(config).data.rows_read == 3
    assert "is training data too" in workspace.check(config | {"data.eval": file}).errors[0].message
    (warning,) = workspace.check(config | {"data.eval": tiny.write_jsonl(tmp_path / "b.jsonl", tiny.chats(9))}).warnings
    assert warning.message.startswith("3 rows also in the training data")


def test_a_csv_keeps_quoted_newlines_and_words_like_null_and_sorts_its_labels(prepare, model, tmp_path):
    file, bert = tmp_path / "rows.csv", model("bert", "classify")
    file.write_bytes(b'\xef\xbb\xbf Text ,LABEL\r\n"a,\nb",10\r\n\r\nnull,2\r\n')
    report, plan = prepare(file, task="classify", model__name=bert)
    rows = [plan.data.train[index] for index in (0, 1)]
    assert [(plan.encoder.pieces(row)[0][0], row.label, row.line) for row in rows] == [
        ("<s>a,\nb<|end|>", "10", 2),
        ("<s>null<|end|>", "2", 5),
    ]
    assert report.data.labels == ["2", "10"]
    other = tiny.write_jsonl(tmp_path / "other.jsonl", [{"text": "a", "label": 3}])
    assert (
        "no training row has the label '3'"
        in prepare(file, task="classify", model__name=bert, data__eval=other)[0].errors[0].message
    )
    file.write_text("text,label\na,1\nb,c,2\n")
    assert "line 3: it has 3 cells" in prepare(file, task="classify", model__name=bert)[0].errors[0].message
