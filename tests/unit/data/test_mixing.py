"""Sources with a weight, a row limit or columns of their own; and packs."""

import json
import math
import random
from collections import Counter
from itertools import count, pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from support import reference, tiny
from support.rows import warnings_of
from trainwright.backend import InputError
from trainwright.backend.cli.data_output import print_data
from trainwright.backend.config.documents import flattened
from trainwright.backend.config.loading import load_config
from trainwright.backend.data.mixing import pack_bounds, packing_order, weighted
from trainwright.backend.data.steps import step_packs
from trainwright.backend.data.tokenize import ingestion
from trainwright.backend.manager.diagnostics import dry_run
from trainwright.backend.manager.scheduling.submission import create_run
from trainwright.webui import form, source_table

A, B = tiny.chats(20), tiny.chats(10, seed=1)


@pytest.fixture
def files(tmp_path):
    return [str(tiny.write_jsonl(tmp_path / name, rows)) for name, rows in (("a.jsonl", A), ("b.jsonl", B))]


@pytest.fixture
def planned(workspace, config):
    def planned(sources, **changes):
        changes = {key.replace("__", "."): value for key, value in changes.items()}
        usual = {"data.train": sources, "data.eval_fraction": 0, "train.learning_rate": "auto"}
        report, plan = workspace.plan(config | usual | changes)
        assert plan, report.errors
        return report, plan

    return planned


def places(rows):
    return Counter(rows.place(index) for index in range(len(rows)))


def test_each_sources_share_is_what_an_independent_count_gives(planned, files, model, workspace):
    sources = [{"path": files[0], "max_rows": 7}, {"path": files[1], "weight": 2}]
    report, plan = planned(sources)
    wanted = {f"a.jsonl, line {n}": 1 for n in range(1, 8)} | {f"b.jsonl, line {n}": 2 for n in range(1, 11)}
    assert places(plan.data.train) == wanted
    tokenizer = AutoTokenizer.from_pretrained(model())
    trained = [
        sum(label != -100 for row in rows for label in reference.labelled_chat(tokenizer, row)[1])
        for rows in (A[:7], B * 2)
    ]
    shares = report.data.sources
    assert [(each.path, each.rows, each.trained_tokens) for each in shares] == [
        *zip(files, (7, 20), trained, strict=True)
    ]
    assert (shares[0].row_share, shares[0].trained_share) == (7 / 27, trained[0] / sum(trained))
    assert (report.data.train_rows, report.recipe.steps, report.warnings) == (27, 7, [])
    assert create_run(workspace.runs_dir, plan).spec().data.sources == shares
    seen = workspace.data(json.dumps(sources), [f"model.name={model()}", "data.eval_fraction=0"], row=8)
    assert (seen.sources, seen.rows, seen.duplicates, seen.preview[0].place) == (shares, 17, 0, "b.jsonl, line 1")


def test_the_data_command_shows_the_shares(workspace, files, capsys):
    listed = f"data.train=[{files[0]}, {{path: {files[1]}, weight: 0.5}}]"
    print_data(workspace.data(files[0], [listed, "data.eval_fraction=0"]))
    shown = capsys.readouterr().out
    assert "20 rows (80.0%)" in shown and "5 rows (20.0%)" in shown and "b.jsonl (weight 0.5)" in shown


def test_a_repeated_row_is_never_held_out_and_the_split_does_not_depend_on_weights(planned, files):
    plain, heavy = (planned([files[0], {"path": files[1], "weight": n}], data__eval_fraction=0.3) for n in (1, 3))
    held = places(heavy[1].data.held_out)
    assert held == places(plain[1].data.held_out) and set(held.values()) == {1}
    assert any(place.startswith("b") for place in held) and not held.keys() & places(heavy[1].data.train).keys()
    assert heavy[0].warnings == []


def test_a_fraction_is_a_sample_that_the_seed_decides(planned, files):
    first, again, other = (places(planned({"path": files[0], "weight": 1.25}, seed=n)[1].data.train) for n in (0, 0, 1))
    assert Counter(first.values()) == {1: 15, 2: 5}
    assert first == again != other


@given(st.lists(st.tuples(st.integers(0, 30), st.floats(0.01, 4)), min_size=1, max_size=4), st.integers(0, 2**32 - 1))
def test_a_weight_shows_each_row_that_often_to_the_nearest_row(sources, seed):
    sizes, weights = zip((1, 1.0), *sources, strict=True)
    owners = np.repeat(np.arange(len(sizes)), sizes)
    times = np.bincount(weighted(owners, weights, seed), minlength=len(owners))
    for number, (size, weight) in enumerate(zip(sizes, weights, strict=True)):
        assert set(times[owners == number]) <= {math.floor(weight), math.ceil(weight)}
        assert not size or abs(times[owners == number].sum() - max(1, size * weight)) <= 0.5


def test_max_rows_spans_a_sources_files_and_reads_nothing_past_it(planned, saved, tmp_path):
    for name in "abc":
        lines = [json.dumps({"prompt": f"{name} {number}", "completion": "old"}) for number in range(3)]
        saved(f"set/{name}.jsonl", "\n".join(lines if name == "a" else [*lines[:2], "not a row"]))
    report, plan = planned({"path": tmp_path / "set", "max_rows": 5})
    assert [*places(plan.data.train)][2:] == ["a.jsonl, line 3", "b.jsonl, line 1", "b.jsonl, line 2"]
    assert report.data.rows_read == 5


def test_max_rows_of_a_plain_text_counts_the_rows_that_it_is_cut_into(planned, saved):
    book = saved("book.txt", tiny.sentence(random.Random(0), 500, 500))
    whole, start = (
        planned([source], task="pretrain", data__max_length=16)[1].data.train
        for source in (book, {"path": book, "max_rows": 3})
    )
    assert [row.ids.tolist() for row in start] == [whole[index].ids.tolist() for index in range(3)]


def test_a_source_has_its_own_columns_and_one_file_may_be_read_two_ways(planned, saved, workspace, config):
    words = saved("words.csv", "en,de\nred,old\nbird,stone\n")
    other = saved("other.csv", "ask,tell\nriver,lamp\n")
    sources = [
        other,
        *({"path": words, "columns": {"prompt": a, "completion": b}} for a, b in (("en", "de"), ("de", "en"))),
    ]
    report, plan = planned(sources, data__columns={"prompt": "ask", "completion": "tell"})
    learned = [text for row in plan.data.train for text, is_learned in plan.encoder.pieces(row) if is_learned]
    assert learned == [f"{word}<|end|>" for word in ("lamp", "old", "stone", "red", "bird")]
    assert [each.columns["prompt"] for each in report.data.sources] == ["ask", "en", "de"]
    (error,) = workspace.check(config | {"data.train": {"path": words, "columns": {"prompt": "enn"}}}).errors
    assert "this source's columns.prompt" in error.message and not error.fix


def test_a_preview_estimates_the_share_of_every_large_source(workspace, saved, monkeypatch):
    monkeypatch.setattr(ingestion, "time", SimpleNamespace(monotonic=count(step=1).__next__))
    line = json.dumps({"text": "red bird"}) + "\n"
    sources = [{"path": str(saved(f"{size}.jsonl", line * size))} for size in (3000, 2000, 4000)]
    sources[1]["weight"], sources[2]["max_rows"] = 2, 1000
    report = workspace.data(json.dumps(sources), ["data.eval_fraction=0"])
    assert (report.partial, report.rows) == (True, 6000) and report.rows_examined < 2000
    assert [each.rows for each in report.sources] == [3000, 4000, 1000]


def test_plain_items_stay_plain_and_paths_are_relative_to_the_config(saved, tmp_path):
    text = (
        "task: sft\nmodel: {name: a/b}\ndata:\n  train: [a.jsonl, {path: b.csv, columns: {prompt: 1}}, {path: acme/c}]"
    )
    config = load_config(saved("in/run.yaml", text)).config
    plain, own, on_hub = config.model_dump()["data"]["train"]
    assert (plain, own["path"], on_hub["path"]) == (f"{tmp_path}/in/a.jsonl", f"{tmp_path}/in/b.csv", "acme/c")
    assert own["columns"] == {"prompt": "1"}
    assert load_config(config.model_dump()).config == config


def test_a_cloned_mixture_survives_the_form_and_its_table():
    sources = ["/a, b.jsonl", {"path": "/ż: [1].csv", "weight": 0.25, "max_rows": 9, "columns": {"prompt": "a: b"}}]
    config = load_config({"task": "sft", "model.name": "a/b", "data.train": [*sources, {"path": "/c.csv"}]}).config
    values = form.to_values(flattened(config.model_dump()))
    assert load_config(form.to_config(values)).config == config
    values["data.train"] = source_table.from_table(source_table.to_table(values["data.train"]))
    assert form.to_config(values)["data"]["train"] == [*sources, "/c.csv"]


@pytest.mark.parametrize(
    ("override", "key", "words"),
    [
        ("data.train=[a.csv, {path: b.csv, wieght: 2}]", "data.train", "item 2 has the unknown key wieght"),
        ("data.train=[{weight: 2}]", "data.train", "item 1 has no path"),
        ("data.train=[{path: a.csv, weight: 0}]", "data.train", "0 for weight"),
        ("data.train=[{path: a.csv, weight: true}]", "data.train", "True for weight"),
        ("data.train=[{path: a.csv, max_rows: 1.5}]", "data.train", "a whole number"),
        ("data.train=[{path: a.csv, columns: {answer: b}}]", "data.train", "Did you mean completion?"),
        ("data.train=[{path: a.csv, columns: text}]", "data.train", "a mapping"),
        ("data.train.0.weight=2", "data.train", "the whole list"),
        ("data.eval=[{path: a.csv, weight: 2}]", "data.eval", "takes no weight"),
        ("data.packing=true", "data.packing", "is for pretrain"),
    ],
)
def test_a_wrong_item_is_named(override, key, words):
    (problem,) = load_config({"task": "sft", "model.name": "a/b", "data.train": "a.csv"}, [override]).problems
    assert problem.key == key and words in problem.message


def test_a_weight_that_would_fill_the_memory_is_refused(workspace, files):
    with pytest.raises(InputError, match="Lower them"):
        workspace.data(json.dumps([{"path": files[0], "weight": 10**30}]))


def test_a_source_that_gives_nothing_is_named(planned, files, saved):
    empty = saved("empty.jsonl", '{"prompt": "red", "completion": "old"}\n'.replace("red", "red " * 300))
    assert "empty.jsonl gives no row" in warnings_of(planned([files[0], empty])[0])


@given(st.lists(st.integers(2, 64), min_size=1, max_size=200), st.integers(1, 5), st.integers(0, 2**32 - 1))
def test_packs_hold_every_row_once_an_epoch_and_none_could_take_the_next(lengths, size, seed):
    lengths = np.array(lengths, dtype=np.int32)
    order = packing_order(lengths, 64, seed)
    assert sorted(order) == list(range(len(lengths)))
    lengths = lengths[order]
    bounds = pack_bounds(lengths, 64)
    for start, end in pairwise(bounds):
        assert lengths[start:end].sum() <= 64 and (end == len(lengths) or lengths[start : end + 1].sum() > 64)
    per_epoch = math.ceil((len(bounds) - 1) / size)
    rows = [row for step in range(per_epoch) for row in step_packs(per_epoch + step + 1, bounds, size, seed)[1]]
    assert sorted(rows) == list(range(len(lengths)))


def test_shuffled_packs_are_nearly_full():
    lengths = np.random.RandomState(0).randint(2, 1025, 5000).astype(np.int32)
    packs = len(pack_bounds(lengths[packing_order(lengths, 1024, 0)], 1024)) - 1
    assert lengths.sum() / (packs * 1024) > 0.97


def test_short_documents_are_pointed_out_and_packing_is_estimated_and_rehearsed_at_full_steps(planned, saved):
    rng = random.Random(0)
    rows = [{"text": tiny.sentence(rng)} for _ in range(400)] + [{"text": tiny.sentence(rng, 40, 40)}]
    file = saved("short.jsonl", "\n".join(map(json.dumps, rows)))
    loose, _ = planned(file, task="pretrain")
    assert [warning.fix for warning in loose.warnings] == [("data.packing=true",)]
    packed, plan = planned(file, task="pretrain", data__packing=True)
    assert packed.warnings == [] and packed.data.train_tokens == loose.data.train_tokens
    assert packed.recipe.steps == math.ceil(packed.data.train_tokens / (4 * 256)) < loose.recipe.steps / 10
    full, _ = planned(saved("long.txt", tiny.sentence(rng, 3000, 3000)), task="pretrain")
    assert full.warnings == []
    assert packed.estimate.parts["activations"] == full.estimate.parts["activations"]
    lengths = dry_run._shortened(plan).data.train.lengths
    steps = [lengths[step_packs(step, pack_bounds(lengths, 256), 4, None)[1]] for step in (1, 2, 3)]
    assert all(step.sum() > 0.85 * 4 * 256 for step in steps) and steps[1].max() == packed.data.longest_row


def test_one_of_several_sources_is_told_once_that_it_can_have_its_own_columns(workspace, config, saved):
    odd = saved("faq.jsonl", '{"frage": "red", "antwort": "old"}')
    (error,) = workspace.check(config | {"data.train": [config["data.train"], str(odd)]}).errors
    assert error.message.count("To map one source alone") == 1


@pytest.mark.parametrize(
    ("typed", "sources"),
    [
        ("", "new.csv"),
        ("old.csv", "new.csv"),
        ("[a.csv, b.csv]", ["a.csv", "b.csv", "new.csv"]),
        ("[{path: a.csv, wieght: 2}]", [{"path": "a.csv", "wieght": 2}, "new.csv"]),
        ("[{path: new.csv, weight: 2}]", [{"path": "new.csv", "weight": 2}]),
    ],
)
def test_an_upload_replaces_a_path_and_joins_a_mixture_once(typed, sources):
    assert yaml.safe_load(source_table.with_upload(typed, "new.csv")) == sources
