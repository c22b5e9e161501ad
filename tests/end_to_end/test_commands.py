"""The commands, on a run that the real supervisor and ranks have finished."""

import json
import sqlite3
from contextlib import closing
from importlib.metadata import version
from itertools import pairwise
from pathlib import Path

import pytest

from support.commands import command


def test_train_prints_the_finished_run_with_what_was_asked_and_what_ran(trained_once):
    _, run = trained_once
    assert (run["status"], run["step"], run["restarts"], run["rank_pids"], run["diagnosis"]) == (
        "finished",
        12,
        0,
        [],
        None,
    )
    assert run["eval_loss"] < run["first_eval_loss"]
    assert run["peak_bytes"] > 100 << 20
    assert {key: (entry["asked"], entry["ran"]) for key, entry in run["observed"].items()}.items() >= {
        "precision": ("fp32", "fp32"),
        "strategy": ("auto", "ddp"),
        "processes": (2, 2),
        "activation_checkpointing": ("auto", False),
        "weights_moved": (True, True),
    }.items()


def test_each_reporting_command_speaks_json_and_words_from_a_moved_folder(workspace, finished):
    shown = command(workspace, "show", finished.id[-6:], "--json")
    assert Path(shown["model_dir"]).is_relative_to(workspace.runs_dir)
    assert command(workspace, "list", "--json") == [shown] == [command(workspace, "wait", finished.name, "--json")]
    metrics = command(workspace, "metrics", finished.id, "--json")
    assert [entry["step"] for entry in metrics] == list(range(1, 13))
    assert metrics[-1]["tokens_seen"] == shown["tokens_seen"]
    assert any("step 12  checkpoint saved" in line for line in command(workspace, "logs", finished.id, "--json"))
    assert [(item["step"], item["ok"]) for item in command(workspace, "checkpoints", finished.id, "--json")] == [
        (4, True),
        (8, True),
        (12, True),
    ]
    assert command(workspace, "verify", finished.id, "--json")["ok"]
    for arguments in (["list"], ["show", finished.id]):
        assert "[red]first[/] \ufffd[2J" in command(workspace, *arguments)
    assert len(command(workspace, "metrics", finished.id).splitlines()) == 13
    assert "(best)" in command(workspace, "checkpoints")


def test_refused_input_has_status_2_and_no_traceback(workspace, finished, config, tmp_path):
    file = tmp_path / "run.json"
    file.write_text(json.dumps(config))
    assert command(workspace, "check", file, "--json")["estimate"]["peak_bytes"] > 0
    assert "Ready to train" in command(workspace, "check", file)
    for verb in ("check", "train"):
        errors = command(workspace, verb, file, "seed=x", "data.train=gone.jsonl", "--json", status=2)["errors"]
        assert [error["key"] for error in errors] == ["seed", "data.train"]
    assert "cannot be read" in command(workspace, "train", tmp_path / "gone.yaml", status=2)
    assert "no such run" in command(workspace, "show", "../runs", status=2)
    assert "nothing to resume" in command(workspace, "resume", finished.id, status=2)
    assert "train.steps: cannot change in a resume" in command(
        workspace, "resume", finished.id, "train.steps=99", status=2
    )
    assert [run.id for run in workspace.list()] == [finished.id]


def test_an_ascii_locale_changes_no_json_and_escapes_what_words_cannot_show(workspace, monkeypatch, tmp_path):
    file = tmp_path / "labelled.csv"
    file.write_text("text,label\nZoë 🙂,一\nRené,二\n", encoding="utf-8")
    usual = command(workspace, "data", file, "--json")
    assert usual["labels"] == {"一": 1, "二": 1}
    for name, value in {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}.items():
        monkeypatch.setenv(name, value)
    assert command(workspace, "data", file, "--json") == usual
    assert r"Zo\xeb \U0001f642" in command(workspace, "data", file)


def test_telemetry_was_recorded_each_second_with_no_console(workspace, finished):
    samples = [json.loads(line) for line in (Path(finished.dir) / "telemetry.jsonl").read_text().splitlines()]
    gaps = sorted(later["time"] - earlier["time"] for earlier, later in pairwise(samples))
    assert gaps[len(gaps) // 2] == pytest.approx(1, abs=0.25)
    assert all(sample["host"]["memory_used_bytes"] > 0 < sample["host"]["disk_free_bytes"] for sample in samples)
    history = command(workspace, "telemetry", finished.id, "--json")["history"]
    assert {sample["time"] for sample in samples} <= set(history["times"])
    assert {curve["device"] for curve in history["curves"]} >= {"Host", "Rank 0"}


@pytest.mark.parametrize("damage", ["lost", "garbage", "truncated", "table dropped", "row spoiled"])
def test_the_index_is_rebuilt_from_the_folders(workspace, finished, damage):
    before, index = (workspace.list(), workspace.checkpoints()), workspace.runs_dir / "index.db"
    if damage == "lost":
        index.unlink()
    elif damage in ("garbage", "truncated"):
        index.write_bytes(b"no database" * 500 if damage == "garbage" else index.read_bytes()[:5000])
    else:
        with closing(sqlite3.connect(index)) as db, db:
            db.execute("drop table checkpoints" if damage == "table dropped" else "update runs set info = '{'")
    assert (workspace.list(), workspace.checkpoints()) == before
    with closing(sqlite3.connect(index)) as db:
        assert db.execute("select step, ok from checkpoints order by step").fetchall() == [(4, 1), (8, 1), (12, 1)]


def test_doctor_proves_on_this_machine_that_every_strategy_trains_the_same_model(workspace):
    report = command(workspace, "doctor", "--selftest", "--json")
    assert report["facts"]["torch"] == version("torch")
    assert {trial["name"].split()[0] for trial in report["selftest"] if trial["ok"]} == {
        "ddp",
        "fsdp",
        "zero2",
        "zero3",
    }
