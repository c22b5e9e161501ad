"""Folders, globs, and Hugging Face data sets on disk or on the hub."""

import json
import random
import re
import shutil

import datasets
import pytest

from support import hub as stand_in
from support import tiny
from support.rows import examples_of, values_of, warnings_of
from trainwright.backend import InputError
from trainwright.backend.config.loading import is_hub_data
from trainwright.backend.data.formats import SUFFIXES
from trainwright.backend.data.rows import DataError
from trainwright.backend.data.sources import find_files
from trainwright.backend.manager.scheduling.submission import create_run, respecified
from trainwright.backend.store.files import write_record


def test_a_folder_gives_its_data_files_and_not_what_is_hidden_or_about_them(saved, tmp_path):
    wanted = ["a.jsonl", "deep/b.CSV.gz", "license_plates.csv", "readme_questions.jsonl"]
    for name in (*wanted, "README.md", "LICENSE.txt", "~$a.xlsx", ".copies/a.jsonl", "photo.png", "dataset_info.json"):
        saved(f"data/{name}", "x")
    assert find_files(str(tmp_path / "data"), "train", tmp_path) == [tmp_path / "data" / name for name in wanted]
    assert find_files(f"{tmp_path}/**/*.gz", "train", tmp_path) == [tmp_path / "data/deep/b.CSV.gz"]
    assert find_files(str(odd := saved("rows[1].csv", "x")), "train", tmp_path) == [odd]
    with pytest.raises(DataError, match="does not exist"):
        find_files(f"{tmp_path}/*.parquet", "train", tmp_path)


def test_a_file_is_read_once_and_never_for_both_training_and_evaluation(workspace, config, tmp_path):
    (tmp_path / "data").mkdir()
    file = tiny.write_jsonl(tmp_path / "data/a.jsonl", tiny.chats(3))
    config = config | {"data.train": [tmp_path / "data", file]}
    report = workspace.check(config)
    assert report.data.rows_read == 3
    assert f"{file} is listed twice, and is read once" in warnings_of(report)
    assert workspace.data(json.dumps([str(file)] * 2)).rows == 3
    (link := tmp_path / "link.jsonl").symlink_to(file)
    assert f"the second time as {link}" in warnings_of(workspace.check(config | {"data.train": [file, link]}))
    assert "is training data too" in workspace.check(config | {"data.eval": link}).errors[0].message
    heavier = [tmp_path / "data", {"path": file, "weight": 2}]
    assert "with another weight" in workspace.check(config | {"data.train": heavier}).errors[0].message
    assert "is training data too" in workspace.check(config | {"data.eval": file}).errors[0].message
    tiny.write_jsonl(tmp_path / "data/test.jsonl", tiny.chats(3, seed=1))
    assert "test.jsonl is named like validation data" in warnings_of(workspace.check(config))


@pytest.mark.parametrize("pattern", ["data", "data/**/*.jsonl", "data/**"])
def test_links_are_followed_once_and_those_that_lead_nowhere_are_named(workspace, saved, tmp_path, pattern):
    for name in ("data/a.jsonl", "data/deep/b.jsonl", "elsewhere/c.jsonl"):
        saved(name, json.dumps({"text": name}))
    links = {"more": "../elsewhere", "again": "deep", "deep/up": "..", "self": ".", "gone.jsonl": "no", "lost": "no"}
    for name, target in links.items():
        (tmp_path / "data" / name).symlink_to(target)
    report = workspace.data(tmp_path / pattern)
    assert [shown.place for shown in report.preview] == [f"{name}.jsonl, line 1" for name in "abc"]
    said = warnings_of(report).replace(f"{tmp_path}/data/", "")
    assert report.rows == 3
    assert "gone.jsonl and lost: a broken link" in said
    assert "self and deep/up: a link back" in said
    assert "again: the same folder as deep" in said


def test_what_a_folder_or_a_glob_passes_over_is_named(workspace, saved, tmp_path):
    for name in ("a.jsonl", "b.jsonl.zst", "c.xls", "README.md", ".hidden.zst", "deep/d.jsonl"):
        saved(f"data/{name}", '{"text": "red"}')
    (warning,) = workspace.data(tmp_path / "data", ["data.eval_fraction=0"]).warnings
    assert "b.jsonl.zst and c.xls: not of a kind" in warning.message.replace(f"{tmp_path}/data/", "")
    assert "deep: a folder, which this pattern does not enter" in warnings_of(workspace.data(tmp_path / "data/[ad]*"))
    (tmp_path / "gone.csv").symlink_to("nowhere.csv")
    with pytest.raises(InputError, match=r"is a link to nowhere\.csv"):
        workspace.data(tmp_path / "gone.csv")


@pytest.mark.parametrize("pattern", [".", "**/*.jsonl"])
def test_the_working_folder_gives_no_run_upload_or_model(workspace, config, model, tmp_path, monkeypatch, pattern):
    monkeypatch.chdir(tmp_path)
    tiny.write_jsonl(tmp_path / "a.jsonl", tiny.chats(3))
    run = create_run(workspace.runs_dir, workspace.plan(config | {"data.train": pattern})[1])
    run.update_state(status="stopped")
    (workspace.runs_dir / "uploads").mkdir()
    tiny.write_jsonl(workspace.runs_dir / "uploads/b.jsonl", tiny.chats(2))
    shutil.copytree(run.path, tmp_path / "copied-run")
    shutil.copytree(model(), tmp_path / "exported")
    report = workspace.check(config | {"data.train": pattern})
    assert [file.path for file in report.data.train_files] == [str(tmp_path / "a.jsonl")]
    assert "copied-run, exported and runs: a workspace" in warnings_of(report).replace(f"{tmp_path}/", "")
    assert respecified(run, ()) == run.spec()
    assert workspace.data("runs/uploads").rows == 2


def test_a_file_in_a_linked_folder_is_new_to_a_run_unless_its_release_never_looked(workspace, config, tmp_path):
    for folder in ("data", "elsewhere"):
        (tmp_path / folder).mkdir()
        tiny.write_jsonl(tmp_path / folder / "a.jsonl", tiny.chats(3))
    run = create_run(workspace.runs_dir, workspace.plan(config | {"data.train": tmp_path / "data"})[1])
    spec = run.spec()
    run.update_state(status="stopped")
    (tmp_path / "data/more").symlink_to("../elsewhere")
    with pytest.raises(InputError, match=r"more/a\.jsonl was added"):
        respecified(run, ())
    write_record(run.spec_file, spec.model_copy(update={"data": spec.data.model_copy(update={"sources": []})}))
    assert respecified(run, ()) == run.spec()


@pytest.mark.parametrize("suffix", [*SUFFIXES, ".CSV", ".jsonl.zst"])
def test_a_mistyped_file_is_not_looked_for_on_the_hub(workspace, saved, tmp_path, monkeypatch, suffix):
    monkeypatch.chdir(tmp_path)
    meant = saved(f"data/train{suffix}", "x")
    with pytest.raises(InputError, match=re.escape(f"does not exist. Did you mean {meant}?")):
        workspace.data(f"dta/train{suffix}")
    assert is_hub_data(f"acme/train{suffix}#train") and is_hub_data("acme/words-v1.5")


def test_a_saved_data_set_gives_the_split_that_suits_with_its_label_names(workspace, tmp_path):
    features = datasets.Features({"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["no", "yes"])})
    train = datasets.Dataset.from_dict({"text": [*"abcde"], "label": [0, 1, 1, 1, 0]}, features)
    folder = tmp_path / "set"
    splits = datasets.DatasetDict(train=train.select([3, 0, 1, 2]), test=train.select([4]))
    splits.save_to_disk(folder, num_shards={"train": 2, "test": 1})
    datasets.load_from_disk(folder)["train"].map(lambda row: row)  # It leaves files of its own beside the rows.
    for path, split, texts in ((folder, "train", "dabc"), (folder, "eval", "e"), (folder / "test", "train", "e")):
        files = find_files(str(path), split, tmp_path)
        assert "".join(example.text for file in files for example in examples_of(file)) == texts
    assert workspace.data(folder).labels == {"yes": 3, "no": 1}
    next((folder / "train").glob("data-00001*")).unlink()
    with pytest.raises(InputError, match="lacks data-00001"):
        workspace.data(folder)
    datasets.DatasetDict(first=train, second=train).save_to_disk(tmp_path / "other")
    with pytest.raises(InputError, match="has the splits first, second"):
        workspace.data(tmp_path / "other")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with stand_in.serving(tmp_path / "hub") as server:
        monkeypatch.setenv("HF_ENDPOINT", server.address)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
        monkeypatch.setenv("HF_HUB_OFFLINE", "0")
        monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        for name in ("HF_TOKEN", "HF_HUB_CACHE", "HF_DATASETS_CACHE"):
            monkeypatch.delenv(name, raising=False)
        yield server


def card(configs, **more):
    entries = [
        {"config_name": name, "data_files": [{"split": split, "path": path} for split, path in splits.items()]}
        for name, splits in configs.items()
    ]
    return f"---\n{json.dumps({'configs': entries} | more)}\n---\n"


def test_a_hub_data_set_is_read_as_written_and_again_with_no_network(hub, saved, tmp_path, monkeypatch):
    configs = {"en": {"train": "en.csv"}, "fr": {"train": "fr/a.csv", "extra": "fr/b.csv"}}
    saved("hub/acme/words/README.md", card(configs))
    for name, rows in (("en", "one,a"), ("fr/a", "un,a"), ("fr/b", "null,NA\n007,None")):
        saved(f"hub/acme/words/{name}.csv", f"text,label\n{rows}\n")
    (file,) = find_files("acme/words:fr#extra", "train", tmp_path)
    assert values_of(file) == [{"text": "null", "label": "NA"}, {"text": "007", "label": "None"}]
    with pytest.raises(DataError, match="its splits are train, extra"):
        find_files("acme/words:fr", "eval", tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert find_files("acme/words:fr#extra", "train", tmp_path) == [file]


def test_a_preview_of_a_large_hub_data_set_fetches_only_its_start(hub, saved, workspace):
    info = {"config_name": "default", "splits": [{"name": "train", "num_examples": 24_000}]}
    saved("hub/acme/large/README.md", card({"default": {"train": "part-*.jsonl"}}, dataset_info=info))
    rng = random.Random(0)
    for part in range(40):
        saved(f"hub/acme/large/part-{part}.jsonl", (json.dumps({"text": tiny.sentence(rng, 9)}) + "\n") * 600)
    report = workspace.data("acme/large")
    assert (report.rows, report.partial, report.rows_examined, report.shape) == (24_000, True, 500, "text")
    sent = hub.bytes_sent
    assert sent < sum(file.stat().st_size for file in (hub.folder / "acme/large").iterdir()) / 4
    assert workspace.data("acme/large") == report
    assert hub.bytes_sent == sent


def test_without_the_datasets_library_a_hub_id_says_what_to_install(monkeypatch, tmp_path):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(DataError, match=r"pip install -e '\.\[datasets\]'"):
        find_files("acme/words", "train", tmp_path)
