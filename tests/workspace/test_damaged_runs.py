"""Runs whose own records are damaged, and a workspace that holds things which are no runs."""

import errno
import json
import os
import random
import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest

from support.commands import folder_of, until, weights
from support.disks import User, unprivileged
from support.written import holding, write_run
from trainwright.backend import InputError
from trainwright.backend.store.claims import devices_claimed
from trainwright.backend.store.events import Began
from trainwright.backend.store.files import LineWriter
from trainwright.backend.store.run_folder import run_stamps

FILES = ("state.json", "run.json", "events.jsonl")
HARMS = {
    "empty": lambda file: file.write_bytes(b""),
    "cut": lambda file: os.truncate(file, file.stat().st_size // 3),
    "missing": Path.unlink,
    "zeros": lambda file: file.write_bytes(bytes(file.stat().st_size)),
    "garbage": lambda file: file.write_bytes(random.Random(0).randbytes(4000)),
    "other JSON": lambda file: file.write_text('{"status": "banana", "kind": "step"}\n'),
    "a folder": lambda file: (file.unlink(), file.mkdir()),
}


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("name", FILES)
def test_a_damaged_run_is_listed_with_its_cause_and_its_checkpoints(workspace, copy_of, name, harm):
    run, other = copy_of("lora"), write_run(workspace.runs_dir, "other", 3)
    assert len(workspace.list()) == 2  # So that the index holds the earlier summary.
    whole = (file := Path(run.dir, name)).read_bytes()
    HARMS[harm](file)
    listed = {info.id: info for info in workspace.list()}
    assert listed[other.id].status == "finished"
    for info in (listed[run.id], workspace.show(run.id), workspace.wait(run.id)):
        assert (info.status, info.damaged_files, info.diagnosis.split()[0]) == ("damaged", [name], name)
        assert (info.step, info.model_dir, info.model, info.method) == (6, run.model_dir, run.model, "lora")
    for found in (workspace.checkpoints(run.id), workspace.checkpoints()):
        assert sorted((info.step, info.ok) for info in found) == [(2, True), (4, True), (6, True)]
    assert workspace.pin(run.id, 4).pinned
    workspace.delete_checkpoint(run.id, 2)
    assert folder_of(run).checkpoint_steps() == [4, 6]
    if file.is_dir():
        file.rmdir()
    file.write_bytes(whole)
    assert {info.status for info in workspace.list()} == {"finished"}


@pytest.mark.parametrize("name", ["state.json", "events.jsonl"])
def test_a_resume_mends_a_finished_run_and_trains_nothing(workspace, copy_of, name):
    run = copy_of("full")
    HARMS["cut"](file := Path(run.dir, name))
    left = file.read_bytes()
    mended = workspace.resume(run.id)
    assert (mended.status, mended.step, mended.diagnosis) == ("finished", 6, None)
    assert name in mended.alerts[-1]
    assert (file.with_suffix(".damaged") if name == "state.json" else file).read_bytes() == left
    assert any("are missing" in warning for warning in mended.warnings) == (name == "events.jsonl")


def test_a_run_without_its_config_cannot_be_resumed_but_can_be_verified_and_removed(workspace, copy_of):
    run, user = copy_of("full"), User(workspace.runs_dir)
    for name in FILES:
        Path(run.dir, name).write_text("")
    assert user("wait", run.id, status=1)["damaged_files"] == ["run.json", "state.json", "events.jsonl"]
    with pytest.raises(InputError, match=r"cannot be resumed.*restore run\.json"):
        workspace.resume(run.id)
    assert workspace.stop(run.id).status == "damaged"
    assert workspace.verify(run.id).ok
    assert (Path(workspace.starting_point(run.id)) / "model.safetensors").read_bytes() == weights(run)
    workspace.remove(run.id)
    assert workspace.list() == []


def test_a_supervised_run_keeps_its_device_and_can_be_stopped_while_its_state_is_lost(workspace):
    with holding(write_run(workspace.runs_dir, "busy", 3, status="running")) as run:
        whole = run.state_file.read_bytes()
        run.state_file.write_text("")
        assert devices_claimed(workspace.runs_dir) == {"cpu": f"run {run.id}"}
        assert workspace.stop(run.id, wait=False).status == "running"
        assert run.asked_to_stop()
        run.state_file.write_bytes(whole)


def test_a_long_history_that_is_cut_is_read_again(workspace):
    run = write_run(workspace.runs_dir, "long", 2000, saves=[2000])
    assert len(workspace.metrics(run.id)) == 2000
    lines = run.events_file.read_bytes().splitlines(keepends=True)[:1000]
    run.events_file.write_bytes(b"".join(lines))
    assert len(workspace.metrics(run.id)) == sum(json.loads(line)["kind"] == "step" for line in lines)
    assert workspace.show(run.id).status == "damaged"


def test_steps_that_a_resume_superseded_are_no_damage(workspace):
    run = write_run(workspace.runs_dir, "again", 60, saves=[20, 60], status="stopped")
    LineWriter(run.events_file).append(Began(step=20, attempt=2))
    assert (workspace.show(run.id).status, workspace.show(run.id).step) == ("stopped", 20)


def test_a_run_that_lost_its_last_events_in_a_power_cut_is_not_damaged_once_it_is_queued(workspace):
    with holding(write_run(workspace.runs_dir, "first", 3, status="running")):
        run = write_run(workspace.runs_dir, "cut", 60, total=90, saves=[60], status="queued")
        HARMS["cut"](run.events_file)
        assert workspace.show(run.id).status == "queued"


def test_an_interrupted_run_whose_events_lag_is_not_damaged_before_or_after_its_resume(workspace):
    run = write_run(workspace.runs_dir, "cut", 60, total=90, saves=[60], status="interrupted")
    HARMS["cut"](run.events_file)
    shown = workspace.show(run.id)
    assert (shown.status, shown.step) == ("interrupted", 60)
    assert any("are missing" in warning for warning in shown.warnings)
    LineWriter(run.events_file).append(Began(step=60, attempt=2))
    run.update_state(status="failed")
    assert workspace.show(run.id).status == "failed"


def test_a_step_of_a_run_that_trains_is_no_change_for_the_index(workspace):
    run = write_run(workspace.runs_dir, "busy", 3, status="stopped")
    os.utime(run.state_file, (0, 0))

    def is_noticed():
        before = run_stamps(workspace.runs_dir)
        LineWriter(run.events_file).append(Began(step=3, attempt=2))
        return run_stamps(workspace.runs_dir) != before

    assert is_noticed()
    run.reserve_file.touch()
    assert not is_noticed()


def test_a_disk_that_fails_to_list_the_checkpoints_is_not_taken_for_a_run_without_any(workspace, monkeypatch):
    run = write_run(workspace.runs_dir, "saved", 3, saves=[3])
    with monkeypatch.context() as patch:
        patch.setattr(os, "listdir", Mock(side_effect=OSError(errno.ESTALE, "Stale file handle")))
        with pytest.raises(OSError, match="Stale"):
            run.checkpoint_steps()


def litter(folder):
    folder.mkdir(exist_ok=True)
    (folder / "lost+found").mkdir(mode=0)
    (folder / "loop").symlink_to("loop")
    (folder / "here").symlink_to(".")
    (folder / "dangling").symlink_to("nowhere")
    (folder / "notes.txt").write_text("Not a run.")
    os.mkfifo(folder / "pipe")
    (folder / os.fsdecode(b"caf\xe9")).mkdir()
    (folder / "sweep").mkdir()
    (folder / "sweep/run.json").write_text('{"tool": "another"}')
    (folder / ".scratch-theirs").mkdir(mode=0)
    (folder / "step-000090").symlink_to("step-000090")
    (folder / "step-000091").touch()
    (folder / "step-000092").mkdir(mode=0)
    (folder / ".step-000093.0123abcd").mkdir(mode=0)


def test_among_foreign_entries_a_renamed_run_is_rebuilt_and_trains_through_new_damage(workspace, trained):
    root, expected = workspace.runs_dir, (trained["full"].checkpoint(6) / "model/model.safetensors").read_bytes()
    name = "模型 v1.0 'b\"est' [a]*?#%41"
    shutil.copytree(trained["full"].path, root / name, ignore=shutil.ignore_patterns("step-00000[46]*"))
    (root / "latest").symlink_to(name)
    for folder in (root, root / "exports", root / name / "checkpoints"):
        litter(folder)
    (root / name / "state.json").write_text("")
    user = User(root, unprivileged())
    assert [(run["id"], run["status"]) for run in user("list")] == [(name, "damaged")]
    assert user("exports") == []

    assert user("resume", "latest", "--detach")["status"] == "running"
    run = folder_of(workspace.show(name))
    spec = run.spec()
    until(run.reserve_file.exists)
    for _ in range(2):  # Before the rank has read them, and after.
        run.state_file.write_text("")
        run.spec_file.unlink()
        assert workspace.show(name).status == "running"
        until(lambda: run.heartbeats(2) and run.spec_file.exists())
    ended = workspace.wait(name)
    assert (ended.status, ended.restarts, weights(ended), run.spec()) == ("finished", 0, expected, spec)
    assert [step.step for step in workspace.metrics(name)] == [1, 2, 3, 4, 5, 6]
    assert sum("The supervisor wrote it again" in alert for alert in ended.alerts) >= 2
    assert [(info["step"], info["ok"]) for info in user("checkpoints", name)] == [(2, True), (4, True), (6, True)]
    user("clean", "--yes")
    assert all((folder / "sweep/run.json").exists() for folder in (root, root / "exports", run.checkpoints))
