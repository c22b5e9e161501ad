"""Sorting and comparing runs, searching their logs, and the fixes that their diagnoses carry."""

import io
import random
import re
import time

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

from support import tiny
from support.commands import command
from support.written import holding, step_line, trained_on, write_run
from trainwright.backend import InputError
from trainwright.backend.core.faults import explain
from trainwright.backend.errors import FixableError
from trainwright.backend.manager.scheduling.submission import create_run
from trainwright.backend.manager.supervision.diagnosis import Failure, own_failure
from trainwright.backend.manager.supervision.recovery import decide
from trainwright.backend.store.records import Heartbeat
from trainwright.backend.store.run_folder.log import plain, read_window, search
from trainwright.webui.api import api_routes


@pytest.fixture
def client(workspace):
    app = FastAPI()
    app.include_router(api_routes(workspace))
    return TestClient(app)


def scored(workspace, name, scores, config=None, **options):
    """Its scores are far better before training, which must not count."""

    def evaluation(step):
        return {"scores": scores if step else {"loss": 0, "accuracy": 1}}

    return trained_on(write_run(workspace.runs_dir, name, 10, evaluation=evaluation, config=config), **options)


def test_runs_are_sorted_over_all_pages_by_each_scores_own_direction(workspace, client):
    values = random.Random(0).sample(range(1, 99), 7)
    for value in values:
        scored(workspace, str(value), {"loss": value, "accuracy": value / 100}, {"task": "classify"})
    scored(workspace, "none", {"loss": None})
    rising = [*map(str, sorted(values))]
    pages = [workspace.find_runs("", start, 3, sort="score").items for start in (0, 3, 6)]
    assert [run.name for page in pages for run in page] == [*rising, "none"]
    assert [run.name for run in workspace.find_runs("", 0, 9, sort="score", reverse=True).items][-2:] == [
        rising[0],
        "none",
    ]
    by_accuracy = client.get("/api/runs?sort=score&metric=accuracy").json()
    assert [run["name"] for run in by_accuracy] == [*rising[::-1], "none"]
    assert command(workspace, "list", "--sort", "score", "--metric", "accuracy", "--json") == by_accuracy
    with pytest.raises(InputError, match="is no validation score"):
        workspace.list("score", "x'")


def test_a_running_run_is_sorted_by_how_far_it_is_now(workspace):
    write_run(workspace.runs_dir, "half", 5, total=10, status="stopped")
    with holding(write_run(workspace.runs_dir, "running", 4, total=10, status="running")) as running:
        assert [run.name for run in workspace.list("progress")] == ["half", "running"]
        with running.events_file.open("a") as events:
            events.writelines(step_line(step, 1.0, time.time()) for step in (5, 6))
        assert [run.name for run in workspace.list("progress")] == ["running", "half"]


@pytest.mark.parametrize(
    ("both", "second", "options", "verdict"),
    [
        ({}, {}, {}, "“b” wins: loss 1 at step 10, against 2 for “a”"),
        ({}, {}, {"held_out": range(49, -1, -1)}, "“b” wins"),
        ({}, {}, {"tokens": 8}, "became different tokens"),
        ({"task": "classify"}, {}, {"tokens": 8}, "“b” wins"),
        ({}, {"task": "pretrain"}, {}, "their tasks differ (sft and pretrain)"),
        ({"task": "classify"}, {}, {"metric": "accuracy"}, "by different scores (loss and accuracy)"),
        ({"task": "mlm"}, {"seed": 1}, {}, "their seeds differ"),
        ({"task": "dpo"}, {"preference.beta": 0.5}, {}, "preference.beta"),
        ({"task": "dpo"}, {}, {"revision": "2"}, "different base models"),
    ],
)
def test_a_winner_is_named_only_where_the_scores_measure_the_same(workspace, both, second, options, verdict):
    scored(workspace, "a", {"loss": 2}, both)
    better = scored(workspace, "b", {"loss": 1}, both | second, **options)
    found = workspace.compare(["a", "b"])
    assert verdict in found.verdict
    assert found.winner == (better.id if "wins" in verdict else None)


@pytest.mark.parametrize(("task", "metric"), [("tag", "entity_f1"), ("seq2seq", "rouge_l")])
def test_a_run_does_not_win_by_truncating_the_answers_that_it_is_scored_on(workspace, task, metric):
    scored(workspace, "whole", {metric: 0.5}, {"task": task})
    scored(workspace, "cut", {metric: 0.9}, {"task": task}, tokens=4, cut=True)
    other = scored(workspace, "other tokenizer", {metric: 0.6}, {"task": task}, tokens=12)
    assert "cut their validation rows differently" in workspace.compare(["whole", "cut"], metric).verdict
    assert workspace.compare(["whole", "other tokenizer"], metric).winner == other.id


def test_a_tie_has_no_winner_and_a_larger_accuracy_wins(workspace, client):
    runs = [scored(workspace, "same", {"loss": 1, "accuracy": each}, {"task": "classify"}).id for each in (0.5, 0.6)]
    tie = command(workspace, "compare", *runs)
    assert f"“same ({runs[0][-6:]})” and “same ({runs[1][-6:]})” tie at loss 1" in tie
    assert client.get("/api/compare", params={"run": runs, "metric": "accuracy"}).json()["winner"] == runs[1]


def test_secrets_are_said_to_differ_and_never_shown(workspace):
    for name in "ab":
        secrets = {"report.webhook": f"https://hunter2@host/hunter2{name}", "compute.slurm.setup": f"KEY=hunter2{name}"}
        scored(workspace, name, {"loss": 1}, secrets)
    found = workspace.compare(["a", "b"])
    assert [each.key for each in found.differences] == ["compute.slurm.setup", "report.webhook"]
    assert "hunter2" not in found.model_dump_json()


def test_real_runs_differ_by_their_files_bytes_their_split_and_their_auto_rate(workspace, config, tmp_path):
    def differences(rows, changes):
        tiny.write_jsonl(tmp_path / "chats.jsonl", rows)
        plan = workspace.plan(
            config | {"data.train": str(tmp_path / "chats.jsonl"), "train.learning_rate": "auto"} | changes
        )[1]
        runs.append(create_run(workspace.runs_dir, plan))
        runs[-1].update_state(status="cancelled")
        return {each.key: each for each in workspace.compare([runs[0].id, runs[-1].id]).differences}

    runs, rows = [], tiny.chats(41)
    differences(rows[:40], {})
    assert differences(rows[:40], {"train.learning_rate": 2e-5}) == {}
    assert differences(rows[1:], {})["Training data"].note == "The same path, but different contents."
    assert list(differences(rows[:40], {"seed": 1})) == ["Validation rows", "seed"]
    assert differences(rows[:40], {"lora.rank": 4})["train.learning_rate"].values == ["2e-5 (auto)", "2e-4 (auto)"]


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        ("\x1b[1;31mred\x1b[0m", "red"),
        ("10%\r20%\r\x1b[2K\r", "20%"),
        ("windows\r", "windows"),
        ("\x1b]0;title\x07\x1b[?25l\x1b[Aup\x1b(B\x00\x07", "up"),
        ("\x1b]8;;http://x\x1b\\link\x1b]8;;\x1b\\", "link"),
        ("cut \x1b[3", "cut "),
    ],
)
def test_a_line_of_the_log_is_what_a_terminal_would_show(written, shown):
    assert plain(written) == shown


def test_windows_and_searches_of_a_log_miss_no_line_and_repeat_none():
    rng = random.Random(0)
    lines = [f"{n} {'é' * rng.randrange(200)} {rng.choice(['Émile', 'other'])}" for n in range(3000)]
    log = "".join(line.replace("mile", "\x1b[31mmile\x1b[0m") + "\n" for line in lines).encode()
    seen, start = [], 0
    while start < len(log):
        window = read_window(io.BytesIO(log), start, 5000)
        seen, start = [*seen, *map(plain, window.lines.values())], window.end
    assert seen == lines
    found, offset = [], 0
    while offset is not None:
        page = search(io.BytesIO(log), "éMILE", offset, 400)
        found, offset = found + page.matches, page.next_offset
    assert [match.line for match in found] == [n for n, line in enumerate(lines, 1) if "Émile" in line]
    assert all(log[match.offset :].startswith(f"{match.line - 1} ".encode()) for match in found)
    assert search(io.BytesIO(log), "31m", 0, 9).matches == []


def test_commands_name_the_zone_of_their_times(workspace, monkeypatch):
    monkeypatch.setenv("TZ", "NPT-5:45")
    run = write_run(workspace.runs_dir, "run", 10, saves=(10,))
    there = time.strftime("%H:%M", time.gmtime(workspace.checkpoint(run.id, 10).created_at + 345 * 60))
    for name in ("timeline", "checkpoints"):
        assert re.search(rf"{there}(:\d\d)? NPT", command(workspace, name, run.id))


def test_the_log_is_searched_on_every_face(workspace, client):
    run = write_run(workspace.runs_dir, "run", 0, total=9)
    run.log_file.write_text("first\n\x1b[31mCUDA\x1b[0m error\n")
    assert command(workspace, "logs", run.id, "--search", "cuda e") == "2: CUDA error\n"
    assert command(workspace, "logs", run.id) == "first\nCUDA error\n"
    assert command(workspace, "logs", run.id, "--json") == run.log_file.read_text().splitlines()
    found = client.get(f"/api/runs/{run.id}/logs/search?text=cuda e").json()
    assert found == {"matches": [{"line": 2, "offset": 6, "text": "CUDA error"}], "next_offset": None}


@pytest.mark.parametrize(
    ("error", "fix"),
    [
        (RuntimeError("No available kernel. Aborting execution."), ("compute.attention=auto",)),
        (FixableError("In any words.", "train.learning_rate=0.1"), ("train.learning_rate=0.1",)),
        (ValueError("Resume with compute.attention=auto."), ()),
    ],
)
def test_a_ranks_fix_reaches_the_decision_as_overrides(workspace, error, fix):
    run = write_run(workspace.runs_dir, "run", 0, total=9)
    words, fault, advised = explain(error, run)
    beat = Heartbeat.model_construct(time=0, failure=words, fault=fault, fix=list(advised))
    assert decide(own_failure([beat]), run, run.spec(), run.state()).fix == fix


def test_a_fix_that_changes_the_recipe_is_refused_by_a_resume_and_passes_the_check_of_a_new_run(workspace, config):
    leanest = {"compute.micro_batch_tokens": 1, "compute.activation_checkpointing": True}
    run = create_run(workspace.runs_dir, workspace.plan(config | leanest)[1])
    run.update_state(status="failed")
    with pytest.raises(InputError, match="no diagnosis that advises a change"):
        workspace.resume(run.id, fix=True)
    run.update_state(fix=list(decide(Failure("It ran out.", "memory"), run, run.spec(), run.state()).fix))
    with pytest.raises(InputError, match="Start a new run") as refused:
        workspace.resume(run.id, fix=True)
    assert workspace.check(workspace.config(run.id).config, refused.value.problems[0].fix).recipe.adapter
