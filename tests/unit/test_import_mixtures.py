"""Other tools' mixtures of data sets. The expected rows are worked out from each tool's rules."""

import json

import pytest

from support import tiny
from trainwright.backend.config.loading import load_config
from trainwright.backend.errors import InputError
from trainwright.backend.importers import import_config

FACTORY = {"model_name_or_path": "acme/base", "stage": "sft", "dataset": "a,b", "dataset_dir": "."}
AXOLOTL = {"base_model": "acme/base"}
TRL = {"model_name_or_path": "acme/base"}
INFO = {
    "a": {"file_name": "a.jsonl"},
    "b": {"file_name": "b.jsonl"},
    "few": {"file_name": "a.jsonl", "num_samples": 5},
    "many": {"file_name": "b.jsonl", "num_samples": 25},
    "far": {"hf_hub_url": "acme/far"},
}


@pytest.fixture
def imported(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "dataset_info.json").write_text(json.dumps(INFO))
    for name, count in (("a", 40), ("b", 10)):
        tiny.write_jsonl(
            tmp_path / f"{name}.jsonl", [{"instruction": f"{name} {n}", "output": "x"} for n in range(count)]
        )

    def imported(document):
        (tmp_path / "theirs.json").write_text(json.dumps(document))
        return import_config([tmp_path / "theirs.json"])

    return imported


@pytest.mark.parametrize(
    ("document", "rows"),
    [
        (FACTORY | {"max_samples": 15}, [15, 10]),
        (FACTORY | {"dataset": "few,many"}, [5, 25]),
        (FACTORY | {"dataset": "few,many", "max_samples": 20}, [5, 20]),
        (FACTORY | {"dataset": "b,a,b"}, [20, 40]),
        (FACTORY | {"mix_strategy": "interleave_under"}, [10, 10]),
        (FACTORY | {"mix_strategy": "interleave_under", "interleave_probs": "0.75,0.25"}, [30, 10]),
        (FACTORY | {"mix_strategy": "interleave_over", "interleave_probs": [0.4, 0.6]}, [40, 60]),
        (
            AXOLOTL | {"datasets": [{"path": "a.jsonl", "split": "train[:25%]"}, {"path": "b.jsonl", "shards": 5}]},
            [10, 2],
        ),
        (AXOLOTL | {"datasets": [{"path": "json", "data_files": "a.jsonl", "split": "train[:7]"}]}, [7]),
        (TRL | {"datasets": [{"path": "a.jsonl", "fraction": 2}, {"path": "b.jsonl", "fraction": 1}]}, [20, 10]),
        (
            TRL | {"dataset_mixture": {"datasets": [{"id": "a.jsonl", "weight": 0.3}, {"id": "b.jsonl", "weight": 0}]}},
            [12],
        ),
    ],
)
def test_an_epoch_has_the_rows_that_it_had_there(imported, workspace, document, rows):
    result = imported(document)
    assert result.dropped == [] and load_config(result.config).problems == []
    report = workspace.data(json.dumps(result.config["data"]["train"]), ["data.eval_fraction=0"])
    assert [source.rows for source in report.sources] == rows


def test_slices_and_fields_of_hub_data_sets_stay_with_their_own(imported):
    sets = [
        {"path": "acme/a", "split": "train[:1000]", "type": "chat_template", "field_messages": "turns"},
        {"path": "acme/b", "split": "train[:10%]"},
        {"path": "acme/c", "split": "train[10%:]"},
    ]
    result = imported(AXOLOTL | {"datasets": sets, "test_datasets": [{"path": "acme/b", "split": "test[:5%]"}]})
    assert result.config["data"]["train"] == [
        {"path": "acme/a#train", "max_rows": 1000, "columns": {"messages": "turns"}},
        {"path": "acme/b#train", "weight": 0.1},
        "acme/c#train",
    ]
    assert result.config["data"]["eval"] == "acme/b#test"
    assert "all of train is used" in result.yaml and "takes no weight" in result.yaml


def test_shares_are_dropped_where_a_size_is_unknown_and_refused_where_they_make_no_sense(imported):
    mixed = FACTORY | {"dataset": "a,far", "mix_strategy": "interleave_over"}
    result = imported(mixed | {"interleave_probs": "0.5,0.5"})
    assert {problem.key for problem in result.dropped} == {"mix_strategy", "interleave_probs"}
    assert result.config["data"]["train"][1] == "acme/far"
    for shares in ("0.5", "0,0", "1,-1", "1,nan", "1,many"):
        with pytest.raises(InputError, match="interleave_probs"):
            imported(mixed | {"interleave_probs": shares})


@pytest.mark.parametrize(
    ("document", "packing"),
    [
        (FACTORY | {"stage": "pt"}, True),
        (FACTORY | {"stage": "pt", "packing": False}, False),
        (AXOLOTL | {"pretraining_dataset": "acme/text", "sample_packing": True}, True),
        (TRL | {"dataset_name": "acme/text", "dataset_text_field": "text", "packing": True}, True),
        (TRL | {"dataset_name": "acme/text", "dataset_text_field": "text"}, None),
    ],
)
def test_pre_training_is_packed_where_it_was(imported, document, packing):
    result = imported(document)
    assert (result.config["data"].get("packing"), result.dropped) == (packing, [])
