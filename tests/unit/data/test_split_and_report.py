"""Holding rows out, and what is reported of data before anything is spent."""

import json
import math
import random
from collections import Counter
from itertools import count, pairwise
from types import SimpleNamespace

import pytest
from transformers import AutoTokenizer

from support import tiny
from support.rows import warnings_of
from trainwright.backend import InputError
from trainwright.backend.data import formats
from trainwright.backend.data.tokenize import ingestion


def sides(plan):
    return [[rows[index] for index in range(len(rows))] for rows in (plan.data.train, plan.data.held_out)]


def test_the_split_is_seeded_and_keeps_copies_on_one_side(prepare):
    def split(seed):
        plan = prepare(tiny.chats(30) * 3, data__eval_fraction=0.2, seed=seed)[1]
        return [[row.ids.tobytes() for row in side] for side in sides(plan)]

    train, held_out = split(0)
    assert (len(train), len(held_out)) == (72, 18)
    assert not set(train) & set(held_out)
    assert split(0) == [train, held_out] != split(1)


def test_rows_that_share_a_prompt_stay_on_one_side(prepare):
    rows = [{"prompt": f"red {number // 4}", "completion": f"old {number}"} for number in range(80)]
    train, held_out = sides(prepare(rows, data__eval_fraction=0.2)[1])
    assert len(held_out) == 16
    assert not {(row.line - 1) // 4 for row in train} & {(row.line - 1) // 4 for row in held_out}


@pytest.mark.parametrize("seed", range(3))
def test_each_label_gives_its_share_and_keeps_a_row_to_train_on(prepare, model, seed):
    sizes = {"a": 100, "b": 50, "c": 10, "d": 1}
    rows = [{"text": f"{label} {number}", "label": label} for label, size in sizes.items() for number in range(size)]
    settings = {"task": "classify", "model__name": model("bert", "classify"), "seed": seed}
    train, held_out = sides(prepare(rows, data__eval_fraction=0.2, **settings)[1])
    held = Counter(row.label for row in held_out)
    assert all(abs(held[label] - size / 5) < 1 for label, size in sizes.items())
    assert {row.label for row in train} == set(sizes)


def test_the_report_counts_what_an_independent_count_does(workspace, model, tmp_path):
    rows = tiny.chats(30) + tiny.chats(4)
    train, held_out = (
        tiny.write_jsonl(tmp_path / name, each) for name, each in (("a.jsonl", rows), ("b.jsonl", rows[:7]))
    )
    report = workspace.data(train, [f"model.name={model()}", "data.max_length=48", f"data.eval={held_out}"])
    tokenizer = AutoTokenizer.from_pretrained(model())
    lengths = [len(tokenizer.apply_chat_template(row["messages"])["input_ids"]) for row in rows]
    assert (report.rows, report.shape, report.duplicates, report.shared_with_eval) == (34, "messages", 4, 7)
    assert 0 < report.rows_cut == sum(length > 48 for length in lengths) < 34
    assert report.rows_cut == sum(each.rows for each in report.histogram if each.cut)
    edges = [0, *(each.up_to for each in report.histogram)]
    assert [each.rows for each in report.histogram] == [
        sum(low < length <= high for length in lengths) for low, high in pairwise(edges)
    ]
    assert "7 rows also in the training data" in warnings_of(report)


def test_any_row_is_shown_as_the_model_sees_it(workspace, model, tmp_path):
    rows = [{"prompt": f"red {number}", "completion": f"é {number}"} for number in range(1, 10)]
    file = tiny.write_jsonl(tmp_path / "a.jsonl", rows)
    (shown,) = workspace.data(file, [f"model.name={model()}"], row=8).preview
    assert shown.place == "a.jsonl, line 8"
    assert [(piece.text, piece.learned) for piece in shown.pieces] == [
        ("<s><|start|>user\nred 8<|end|>\n<|start|>assistant\n", False),
        ("é 8<|end|>", True),
        ("\n", False),
    ]
    with pytest.raises(InputError, match="the data has 9 rows"):
        workspace.data(file, row=10)


@pytest.mark.parametrize("other", ["Good", "good.", "\uff47\uff4f\uff4f\uff44"])
def test_labels_that_differ_only_in_spelling_are_pointed_out(workspace, saved, other):
    report = workspace.data(saved("a.csv", f"text,label\na,good\nb,{other}\nc,bad\nd,good\n"))
    assert report.labels == {"good": 2, other: 1, "bad": 1}
    assert f"'good' and '{other}' are two labels" in warnings_of(report)


def test_an_empty_request_is_pointed_out(workspace, saved):
    assert "a.csv, line 3 is empty" in warnings_of(workspace.data(saved("a.csv", "question,answer\na,b\n,c\n")))


def test_a_preview_of_a_large_file_stops_early_and_says_so(workspace, saved, monkeypatch):
    # Each look at this clock takes the same time, whatever the machine.
    for module, tick in ((ingestion, 0.1), (formats, 1e-5)):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=count(step=tick).__next__))
    rng = random.Random(0)
    rows = [{"text": tiny.sentence(rng), "label": "ab"[number % 2]} for number in range(1000)]
    file = saved("large.jsonl", "".join(f"{json.dumps(row)}\n" for row in rows) * 200 + "a bad row")
    report = workspace.data(file)
    assert (report.partial, report.exact) == (True, False)
    assert math.isclose(report.rows, 200_000, rel_tol=0.05)
    assert sum(report.labels.values()) == report.rows_examined < 2000
