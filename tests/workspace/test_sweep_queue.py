"""Queueing, stopping and widening a sweep's runs together. They wait behind a run that only seems to train."""

import errno
import multiprocessing
import os
import shutil
import signal
from pathlib import Path

import httpx
import pytest

from support import tiny
from support.commands import command, folder_of
from support.console import Console
from support.written import holding, write_run
from trainwright.backend import InputError
from trainwright.backend.data.tokenize.cache import Tokeniser
from trainwright.backend.data.tokenize.tokens import TokenRows

RATE = "train.learning_rate"
RATES = f"{RATE}=1e-4,3e-4,1e-3"


@pytest.fixture(autouse=True)
def busy(workspace):
    with holding(write_run(workspace.runs_dir, "ahead", 1, status="running")) as run:
        yield run


def queued(workspace):
    return sorted((run for run in workspace.list() if run.status == "queued"), key=lambda run: run.queued_at)


def drafts(workspace):
    return [path.name for path in workspace.runs_dir.glob(".*") if path.is_dir()]


def test_runs_share_their_tokens_and_validation_rows_whatever_their_seed(workspace, config, tmp_path, monkeypatch):
    config, written = config | {"data.train": tiny.write_jsonl(tmp_path / "new.jsonl", tiny.chats(60, 77))}, []
    write, link = Tokeniser._write, os.link
    monkeypatch.setattr(Tokeniser, "_write", lambda *given: written.append(1) or write(*given))

    def link_on_one_disk(source, target):
        if not Path(source).is_relative_to(workspace.runs_dir):
            raise OSError(errno.EXDEV, "The cache is on another disk")
        link(source, target)

    monkeypatch.setattr(os, "link", link_on_one_disk)
    report = workspace.sweep(config | {"seed": 9}, ["seed=1,2", "lora.rank=2,4"], ["data.eval_fraction=0.2"])
    runs = queued(workspace)
    assert [run.id for run in runs] == report.runs
    assert [run.name for run in runs] == ["seed=1, rank=2", "seed=1, rank=4", "seed=2, rank=2", "seed=2, rank=4"]
    assert {run.sweep_id for run in runs} == {report.id}
    assert (report.status, report.best, written, drafts(workspace)) == ("queued", None, [1], [])
    assert len({(folder_of(run).data("train") / "ids.bin").stat().st_ino for run in runs}) == 1
    alone = workspace.plan(config, ["seed=9", "data.eval_fraction=0.2"])[1].data.held_out.selection.tolist()
    assert [TokenRows.open(folder_of(run).data("eval")).selection.tolist() for run in runs] == [alone] * 4
    assert [each.key for each in workspace.compare(report.runs[::2]).differences] == ["seed"]

    again = workspace.train(workspace.config(runs[3].id).config)
    assert again.sweep_id is None
    assert TokenRows.open(folder_of(again).data("eval")).selection.tolist() == alone
    assert workspace.show_sweep(report.id).runs == report.runs


def test_one_bad_combination_or_data_that_changes_on_the_way_queues_none(workspace, config, tmp_path):
    with pytest.raises(InputError, match=r"With data\.max_length=999"):
        workspace.sweep(config, "data.max_length=32,64,999")
    file = tiny.write_jsonl(tmp_path / "growing.jsonl", tiny.chats(40))
    with pytest.raises(InputError, match="has changed since"):
        workspace.sweep(
            config | {"data.train": file},
            RATES,
            say=lambda text: text.startswith("Checking 3") and tiny.write_jsonl(file, tiny.chats(41)),
        )
    assert (queued(workspace), drafts(workspace)) == ([], [])


def at_rename(monkeypatch, is_it, count, act):
    """Acts in place of the `count`th rename of a folder for which `is_it(source, target)`."""
    real, seen = Path.rename, []

    def rename(source, target):
        if is_it(source, Path(target)):
            seen.append(source)
            if len(seen) == count:
                act()
        return real(source, target)

    monkeypatch.setattr(Path, "rename", rename)


MOMENTS = {
    "while the runs are made": (lambda source, target: target.parent.name.startswith(".2"), 2, 0),
    "just before they are queued": (lambda source, target: target.name == ".arriving", 1, 0),
    "as the first is moved in": (lambda source, target: source.parent.name == ".arriving", 1, 3),
    "as the last is moved in": (lambda source, target: source.parent.name == ".arriving", 3, 3),
}


@pytest.mark.parametrize("moment", MOMENTS)
def test_a_full_disk_queues_none_and_a_kill_all_or_none(workspace, config, monkeypatch, moment):
    is_it, count, after_a_kill = MOMENTS[moment]

    def fill():
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        at_rename(patch, is_it, count, fill)
        workspace.sweep(config, RATES)
    assert (workspace.sweeps(), queued(workspace), drafts(workspace)) == ([], [], [])

    def child():
        at_rename(monkeypatch, is_it, count, lambda: os.kill(os.getpid(), signal.SIGKILL))
        workspace.sweep(config, RATES)

    (process := multiprocessing.get_context("fork").Process(target=child)).start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    assert sum(len(each.runs) for each in workspace.sweeps()) == len(queued(workspace)) == after_a_kill
    workspace.sweep_leftovers()
    assert drafts(workspace) == []


def test_runs_are_stopped_and_resumed_together_but_for_one_that_was_ended_early(workspace, config, busy):
    report = workspace.sweep(config, RATES)
    assert workspace.sweep(config, RATES).id == report.id  # A double click.
    assert len(queued(workspace)) == 3
    first, poor, last = report.runs
    assert "by hand" in workspace.end_early(poor).diagnosis
    with pytest.raises(InputError, match="not part of a sweep"):
        workspace.end_early(busy.id)

    stopped = workspace.stop_sweep(report.id)
    assert (stopped.status, stopped.statuses) == ("stopped", {"cancelled": 2, "ended early": 1})
    assert not busy.stop_file.exists()
    with pytest.raises(InputError, match="only compute keys"):
        workspace.resume_sweep(report.id, ["seed=1"])
    assert queued(workspace) == []
    workspace.resume_sweep(report.id, ["compute.micro_batch_tokens=64"])
    assert [run.id for run in queued(workspace)] == [first, last]
    assert workspace.spec(last).compute.micro_batch_tokens == 64
    with pytest.raises(InputError, match="no run left"):
        workspace.resume_sweep(report.id)

    workspace.resume(poor)
    assert workspace.stop_sweep(report.id).statuses == {"cancelled": 3}
    assert workspace.sweep(config, RATES).id != report.id


def test_widening_adds_to_the_same_sweep_only_what_it_lacks(workspace, config, chat_file, tmp_path):
    config = config | {"name": "try", "data.train": shutil.copy(chat_file, tmp_path)}
    report = workspace.sweep(config, [f"{RATE}=1e-4,3e-4", "seed=1,2"])
    wider = workspace.widen_sweep(report.id, RATE, "0.0003,1e-3")
    assert (wider.id, wider.runs[:4], wider.removed) == (report.id, report.runs, 0)
    added = [workspace.spec(run) for run in wider.runs[4:]]
    assert [spec.name for spec in added] == [f"try: learning_rate=1e-3, seed={seed}" for seed in (1, 2)]
    assert [(spec.recipe.learning_rate, spec.config.seed, spec.config.split_seed) for spec in added] == [
        (1e-3, 1, 0),
        (1e-3, 2, 0),
    ]
    assert sum("the sweep has that run" in each.message for each in wider.warnings) == 2
    request = workspace.sweep_request(report.id)
    assert workspace.check_sweep(request.config, request.vary).ok
    tiny.write_jsonl(Path(config["data.train"]), tiny.chats(50))
    for key, values, words in (("lora.rank", "1", "does not vary"), (RATE, None, "no values"), (RATE, "1", "changed")):
        with pytest.raises(InputError, match=words):
            workspace.widen_sweep(report.id, key, values)
    assert len(queued(workspace)) == 6


def test_an_adapter_as_the_model_has_loras_rates_and_is_each_runs_parent(workspace, config, trained):
    config = config | {"model.name": trained["lora"].checkpoint(6) / "model"}
    assert workspace.rates_around_auto(config)[1] == "2e-4"
    report = workspace.widen_sweep(workspace.sweep(config, f"{RATE}=auto,2e-5").id, RATE, [1e-3])
    specs = [workspace.spec(run) for run in report.runs]
    assert [spec.recipe.learning_rate for spec in specs] == [2e-4, 2e-5, 1e-3]
    assert {spec.recipe.adapter.start.name for spec in specs} == {str(config["model.name"])}
    assert {workspace.show(run).parent.run_id for run in report.runs} == {trained["lora"].id}


def test_a_sweep_is_steered_over_http_and_from_the_command_line(workspace, config):
    with (
        Console(workspace.runs_dir) as console,
        httpx.Client(
            base_url=f"{console.origin}/api",
            headers={"Authorization": f"Bearer {console.token}"},
            timeout=120,
            trust_env=False,
        ) as client,
    ):
        bad = {"config": config, "vary": {"data.max_length": [64, 999]}}
        assert client.post("/check-sweep", json=bad | {"quick": True}).json()["ok"]
        refused = client.post("/sweeps", json=bad)
        assert (refused.status_code, refused.json()["errors"][0]["key"]) == (422, "data.max_length")

        job = client.post("/sweep-later", json={"config": config, "vary": {"lora.targets": [["q_proj"], "all-linear"]}})
        sweep = client.get(f"/jobs/{job.json()['id']}/wait?timeout=100").json()["result"]["sweep_id"]
        assert [each["id"] for each in client.get("/sweeps").json()] == [sweep] == [job.json()["id"]]
        job = client.post(f"/sweeps/{sweep}/widen", params={"key": "lora.targets", "values": "[k_proj,v_proj]"})
        assert client.get(f"/jobs/{job.json()['id']}/wait?timeout=100").json()["status"] == "done"
        runs = client.get(f"/sweeps/{sweep}/wait?timeout=0").json()["runs"]
        assert [workspace.spec(run).config.lora.targets for run in runs] == [
            *(["q_proj"], "all-linear", ["k_proj", "v_proj"])
        ]
        assert client.post(f"/runs/{runs[0]}/end-early").json()["status"] == "cancelled"
        assert client.post(f"/sweeps/{sweep}/stop").json()["status"] == "stopped"
        assert client.post(f"/sweeps/{sweep}/resume").json()["statuses"] == {"ended early": 1, "queued": 2}

        assert "2 cancelled" in command(workspace, "sweeps", sweep, "--stop")
        assert "Add --yes" in command(workspace, "sweeps", sweep, "--remove", status=2)
        assert client.delete(f"/sweeps/{sweep}").json()["removed"]
        assert client.get(f"/sweeps/{sweep}").status_code == 404
        made = client.post("/sweeps", json={"config": config, "vary": [f"{RATE}=0,1e-4"]})
        assert (made.status_code, len(made.json()["runs"])) == (201, 2)
        assert made.json()["warnings"][0]["message"].endswith(f"(With {RATE}=0.)")
