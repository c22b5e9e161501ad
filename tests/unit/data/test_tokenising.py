"""From examples to rows of tokens, their cache, and what a run records of them."""

import hashlib
import json

import numpy as np
import pytest
from transformers import AutoTokenizer

from support import tiny
from support.rows import learned_text, warnings_of
from trainwright.backend import InputError
from trainwright.backend.data.formats import long_text
from trainwright.backend.data.tokenize.tokens import TokenRows
from trainwright.backend.manager.scheduling.submission import create_run, respecified

GOOD = json.dumps({"prompt": "red", "completion": "old"})
WITH_BAD_ROWS = "\n".join([GOOD, "", '{"prompt": [', '{"prompt": "red"}', GOOD.replace("old", "\\ud83d"), GOOD, GOOD])


def test_rows_cut_and_rows_with_nothing_left_are_counted_and_the_latter_dropped(prepare):
    rows = [("a", "a"), ("a", "red " * 50), ("red " * 50, "a"), ("a", " ")]
    report, plan = prepare([{"prompt": one, "completion": other} for one, other in rows], data__max_length=30)
    data = report.data
    assert (data.rows_read, data.rows_cut, data.rows_dropped, data.train_rows) == (4, 2, 2, 2)
    assert {warning.key for warning in report.warnings} >= {"data.max_length", "data.train"}
    assert plan.data.train.lengths.max() == 30


def test_a_run_with_nothing_to_learn_is_refused_with_the_cause(prepare):
    report, _ = prepare([{"prompt": "red " * 50, "completion": "a"}], data__max_length=30)
    assert "Raise data.max_length" in report.errors[0].message


def test_a_pair_is_two_sequences_and_one_whose_sides_are_equal_is_dropped(prepare):
    pair = {"prompt": "red", "chosen": "old lamp", "rejected": "stone"}
    report, plan = prepare([pair, pair | {"rejected": "old lamp"}], task="dpo")
    sides = [plan.encoder.pieces(side)[1] for side in plan.data.train[0].sequences()]
    assert sides == [("old lamp<|end|>", True), ("stone<|end|>", True)]
    assert report.data.rows_dropped == 1


def test_text_is_cut_into_rows_that_lose_no_token(prepare, model, saved, monkeypatch):
    monkeypatch.setattr(long_text, "_BLOCK_CHARACTERS", 200)
    text = "".join(chat["messages"][0]["content"] + "\n" for chat in tiny.chats(40))
    _, plan = prepare(saved("book.txt", text), task="pretrain", data__max_length=50)
    rows, tokenizer = plan.data.train, AutoTokenizer.from_pretrained(model())
    assert set(rows.lengths[:-1]) == {50}
    assert np.concatenate([rows[index].ids for index in range(len(rows))]).tolist() == [*tokenizer.encode(text), 1]
    assert (rows.targets == rows.lengths - 1).all()


def test_token_ids_are_taken_as_they_are(prepare):
    report, plan = prepare([{"input_ids": [5, 6, 7]}, {"input_ids": [*range(20)]}], task="pretrain", data__max_length=8)
    assert [plan.data.train[row].ids.tolist() for row in (0, 1)] == [[5, 6, 7], list(range(8))]
    assert report.data.rows_cut == 1
    report, _ = prepare([{"input_ids": [1, 99_999]}], task="pretrain")
    assert "token id 99999 is past the model's" in report.errors[0].message


def test_labels_are_sorted_by_value_and_one_that_only_evaluation_has_is_refused(prepare, model, saved):
    file, settings = saved("a.csv", "text,label\na,10\nb,2\n"), {"model__name": model("bert", "classify")}
    assert prepare(file, task="classify", **settings)[0].data.labels == ["2", "10"]
    report, _ = prepare(file, task="classify", data__eval=saved("b.csv", "text,label\nc,3\n"), **settings)
    assert "no training row has the label '3'" in report.errors[0].message


def test_the_cache_is_reused_until_anything_that_decides_the_tokens_changes(prepare, model):
    def other_tokenizer(folder):
        file = folder / "tokenizer.json"
        file.write_text(file.read_text().replace('"add_prefix_space": false', '"add_prefix_space": true'))

    rows = [{"prompt": "red", "completion": "old", "text": "red old"}]
    first = prepare(rows)[1].data.train
    written = (first.folder / "ids.bin").stat().st_mtime_ns
    assert prepare(rows, seed=5)[1].data.train.folder == first.folder
    assert (first.folder / "ids.bin").stat().st_mtime_ns == written
    assert isinstance(first.ids, np.memmap)
    variants = [
        prepare([rows[0] | {"completion": "odd"}]),
        prepare(rows, data__max_length=99),
        prepare(rows, data__columns__completion="text"),
        prepare(rows, model__chat_template=tiny.CHATML + "."),
        prepare(rows, task="pretrain"),
        prepare(rows, model__name=model(prepare=other_tokenizer)),
    ]
    assert len({first.folder, *(plan.data.train.folder for _, plan in variants)}) == 7
    assert learned_text(variants[0][1]) == ["odd<|end|>"]


def test_progress_rises_to_the_whole(prepare):
    prepare(tiny.chats(600, seed=7), on_progress=(shares := []).append)
    assert len(shares) > 2
    assert shares == sorted(shares)
    assert shares[0] < shares[-1] == 1


def test_bad_rows_are_all_named_by_file_line_and_field(prepare, saved):
    report, plan = prepare(saved("bad.jsonl", WITH_BAD_ROWS))
    causes = ["3: this is not valid JSON", '4: "completion" is missing', "5: it holds half of a Unicode character"]
    assert plan is None
    for error, cause in zip(report.errors, causes, strict=True):
        assert str(error).startswith(f"data.train: bad.jsonl, line {cause}")
    assert report.errors[-1].fix == ("data.skip_bad_rows=true",)


def test_skipped_rows_are_counted_in_the_runs_record(prepare, saved, tmp_path):
    file = saved("bad.jsonl", WITH_BAD_ROWS)
    report, plan = prepare(file, data__skip_bad_rows=True)
    assert "3 bad rows skipped. The first is bad.jsonl, line 3" in warnings_of(report)
    run = create_run(tmp_path / "made", plan)
    record, rows = run.spec().data, TokenRows.open(run.data("train"))
    assert (record.rows_read, record.rows_skipped, record.train_rows, len(record.skipped)) == (6, 3, 3, 3)
    assert [rows[index].line for index in range(len(rows))] == [1, 6, 7]
    assert prepare(file)[1] is None, "rows cached with skipping on must not excuse a run that has it off"


def test_a_resume_on_changed_data_is_refused(prepare, saved, tmp_path):
    file = saved("data.d/a.jsonl", GOOD)
    run = create_run(tmp_path / "made", prepare(file.parent)[1])
    assert run.spec().data.train_files[0].sha256 == hashlib.sha256(GOOD.encode()).hexdigest()
    file.write_text(GOOD.replace("old", "odd"))
    with pytest.raises(InputError, match=r"a\.jsonl has changed"):
        respecified(run, [])
    file.write_text(GOOD)
    assert respecified(run, []) == run.spec()
    saved("data.d/b.jsonl", GOOD)
    with pytest.raises(InputError, match=r"b\.jsonl was added"):
        respecified(run, [])
