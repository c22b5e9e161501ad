"""`trainwright data` and `trainwright import`, called in this process."""

import json
import subprocess
import sys

import pytest
import yaml
from typer.testing import CliRunner

from support import tiny
from trainwright.backend.cli.app import app

AXOLOTL = "base_model: acme/base\ndatasets: [{path: acme/chats}]\ntrust_remote_code: true\nnovel_key: 1\n"


def run(*arguments, status=0):
    result = CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def test_data_shows_the_count_the_shape_and_what_is_learned(saved, model):
    file = saved("a.csv", "question,answer,id\nred [b],old \x1b[2J,1\n")
    shown = run("data", file, "--model", model(), "data.max_length=99").stdout
    for fact in (
        "1 row",
        "question/answer, for sft",
        "not used: id",
        "0, at 99 tokens",
        "red [b]",
        "⟦old ",
        "<|end|>⟧",
    ):
        assert fact in shown
    assert "\x1b" not in shown


def test_data_prints_only_json_when_asked(tmp_path):
    file = tiny.write_jsonl(tmp_path / "a.jsonl", rows := tiny.pairs(6))
    report = json.loads(run("data", file, "--row", 5, "--json").stdout)
    assert (report["rows"], report["shape"], report["task"]) == (6, "preference pairs", "dpo")
    assert {each["part"]: each["pieces"][1]["text"] for each in report["preview"]} == {
        side: rows[4][side] for side in ("chosen", "rejected")
    }
    assert json.loads(run("data", file, "--task", "kto", "--json").stdout)["labels"] == {"wanted": 4, "unwanted": 2}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["data", "b.jsonl"], "does not exist"),
        (["data", "a.jsonl", "--task", "sft"], "Set task to pretrain"),
        (["data", "a.jsonl", "--task", "stf"], "'stf' is not allowed"),
        (["data", "a.jsonl", "data.columns.text=body"], "the fields are text"),
        (["data", "a.jsonl", "--row", "2"], "the data has 1 row"),
        (["import", "a.jsonl"], "is not a config of"),
    ],
)
def test_refused_input_gives_status_2_and_its_cause(saved, monkeypatch, arguments, cause):
    monkeypatch.chdir(saved("a.jsonl", '{"text": "a lamp"}').parent)
    assert cause in json.loads(run(*arguments, "--json", status=2).stdout)["errors"][0]["message"]


def test_import_prints_yaml_that_lists_what_was_not_carried(saved):
    file = saved("theirs.yml", AXOLOTL.encode("utf-16"))
    printed, report = run("import", file).stdout, json.loads(run("import", file, "--json").stdout)
    assert yaml.safe_load(printed) == report["config"]
    assert report["config"]["model"] == {"name": "acme/base"}
    assert {each["key"] for each in report["dropped"]} == {"trust_remote_code", "novel_key"}
    assert "novel_key" in printed


def test_starting_a_command_does_not_import_the_index():
    """Its library brings pandas, which would be a third of a preview's time."""
    code = "import sys, trainwright.webui.commands; sys.exit('sqlite_utils' in sys.modules)"
    assert subprocess.run([sys.executable, "-P", "-c", code], check=False).returncode == 0
