"""Folders, globs, and Hugging Face data sets on disk or on the hub."""

import json
import random

import datasets
import pytest

from support import hub as stand_in
from support import tiny
from support.rows import examples_of, values_of, warnings_of
from trainwright.backend import InputError
from trainwright.backend.data.rows import DataError
from trainwright.backend.data.sources import find_files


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
    assert workspace.check(config).data.rows_read == 3
    assert "is training data too" in workspace.check(config | {"data.eval": file}).errors[0].message
    tiny.write_jsonl(tmp_path / "data/test.jsonl", tiny.chats(3, seed=1))
    assert "test.jsonl is named like validation data" in warnings_of(workspace.check(config))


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
