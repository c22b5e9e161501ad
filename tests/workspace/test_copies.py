"""A process or a Slurm job is signalled, and reported, only by the folder that it trains."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from support.commands import command, folder_of, stepping, until
from support.written import write_run
from trainwright.backend import Workspace
from trainwright.backend.manager.scheduling.copies import moved_to
from trainwright.backend.store.files import write_record
from trainwright.backend.store.records import Heartbeat
from trainwright.backend.telemetry.host import HOST

ENDLESS = {"train.steps": 10**6, "eval.every_steps": 10**6, "compute.processes": 1, "compute.devices": "cpu"}


def copy(how, source, target):
    subprocess.run(["cp", how, source, target], check=True)
    return Workspace(target)


@pytest.fixture(scope="module")
def busy(tmp_path_factory, config):
    """A run that trains, and one behind it. The rank is held still, so that it takes no time from the tests."""
    workspace = Workspace(tmp_path_factory.mktemp("busy") / "runs")
    run, queued = (workspace.train(config | ENDLESS) for _ in range(2))
    rank = psutil.Process(stepping(workspace, run.id).rank_pids[0])
    rank.suspend()
    yield workspace, run, queued, rank
    for each in (queued, run) if workspace.runs_dir.exists() else ():
        workspace.stop(each.id, force=True)


def assert_undisturbed(workspace, run, queued, rank):
    now = workspace.show(run.id)
    assert (now.status, now.restarts, now.rank_pids, rank.status()) == ("running", 0, [rank.pid], "stopped")
    assert workspace.show(queued.id).status == "queued"
    assert not folder_of(run).kill_file.exists()


@pytest.mark.parametrize("how", ["-a", "-al"])
def test_commands_on_a_copy_leave_the_original_alone_and_start_nothing(busy, how, tmp_path):
    workspace, run, queued, _ = busy
    backup = copy(how, workspace.runs_dir, tmp_path / "backup")
    listed = command(backup, "list", "--json")
    assert [(each["status"], each["rank_pids"]) for each in listed] == [("interrupted", [])] * 2
    assert f"a copy of {run.dir}" in backup.show(run.id).diagnosis
    assert (backup.recover(), backup.machine().runs) == ([], {})
    assert backup.stop(run.id, force=True).status == "stopped"
    assert not folder_of(backup.show(run.id)).events_file.samefile(folder_of(run).events_file)
    assert not folder_of(backup.show(queued.id)).log_file.exists()
    assert_undisturbed(*busy)


@pytest.mark.parametrize("how", ["-a", "-al"])
def test_a_copy_can_be_resumed_and_killed_beside_its_original(busy, how, tmp_path):
    workspace, run, *_ = busy
    backup = copy(how, workspace.runs_dir, tmp_path / "backup")
    assert backup.resume(run.id).status == "running"
    assert backup.stop(run.id, force=True).status == "stopped"
    assert_undisturbed(*busy)


def test_a_copy_of_one_run_within_its_workspace_is_no_second_run_in_training(busy):
    workspace, run, *_ = busy
    twin = shutil.copytree(run.dir, workspace.runs_dir / "twin")
    assert (workspace.show("twin").status, workspace.show("twin").rank_pids) == ("interrupted", [])
    shutil.rmtree(twin)
    assert_undisturbed(*busy)


def test_a_link_to_the_workspace_or_to_the_run_is_the_same_folder(busy, tmp_path):
    workspace, run, _, rank = busy
    (tmp_path / "link").symlink_to(workspace.runs_dir)
    (tmp_path / "other").mkdir()
    (tmp_path / "other" / run.id).symlink_to(run.dir)
    for name in ("link", "other"):
        assert Workspace(tmp_path / name).show(run.id).rank_pids == [rank.pid]
    assert_undisturbed(*busy)


def test_a_workspace_that_is_renamed_ends_its_run_there_and_not_in_a_copy_at_the_old_path(busy, tmp_path):
    """The last to use `busy`."""
    workspace, run, queued, rank = busy
    workspace.stop(queued.id)
    backup = copy("-a", workspace.runs_dir, tmp_path / "backup")
    renamed = Workspace(workspace.runs_dir.rename(tmp_path / "renamed"))
    backup.runs_dir.rename(workspace.runs_dir)
    ended = renamed.wait(run.id, timeout=60)
    assert (ended.status, rank.is_running() and rank.status() != "zombie") == ("interrupted", False)
    assert "was moved while it trained" in ended.diagnosis
    assert "was moved" not in folder_of(run).state_file.read_text()


def test_a_rank_that_outlived_its_supervisor_is_killed_by_its_own_folder_alone(workspace, tmp_path):
    """With what every release records: a pid and its birth, and no home."""
    run = write_run(workspace.runs_dir, "dead", status="running")
    run.ranks.mkdir()
    with subprocess.Popen([sys.executable, "-c", "input()"], cwd=run.path, stdin=subprocess.PIPE) as rank:
        process = {"host": HOST, "pid": rank.pid, "pid_created_at": psutil.Process(rank.pid).create_time()}
        beat = Heartbeat(rank=0, attempt=1, time=time.time(), step=3, phase="training", peak_bytes=0, **process)
        write_record(run.ranks / "0.json", beat)
        assert copy("-a", workspace.runs_dir, tmp_path / "backup").show(run.id).status == "interrupted"
        with pytest.raises(subprocess.TimeoutExpired):
            rank.wait(0.2)
        assert Workspace(workspace.runs_dir.rename(tmp_path / "renamed")).show(run.id).status == "interrupted"
        assert until(rank.poll) == -9


@pytest.mark.parametrize(("job", "slurm_answers"), [("71", True), ("72", False)])
def test_only_the_folder_that_submitted_a_job_cancels_it(workspace, tmp_path, monkeypatch, job, slurm_answers):
    """Earlier releases recorded no home, and there Slurm's word decides."""
    run = write_run(workspace.runs_dir, "job", 0, total=9, status="queued", attempt=0, slurm_job=job)
    run.update_state(home=None if slurm_answers else str(run.path))
    scripts = {"squeue": f"echo PENDING {run.path}" if slurm_answers else "exit 1", "scancel": 'echo "$1" >> "$0.log"'}
    for name, script in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")

    assert copy("-a", workspace.runs_dir, tmp_path / "stopped").stop(run.id).status == "cancelled"
    looked_at = copy("-a", workspace.runs_dir, tmp_path / "looked-at").show(run.id)
    assert (looked_at.status, looked_at.slurm_job) == ("interrupted", None)
    assert not (tmp_path / "scancel.log").exists()
    assert workspace.stop(run.id).status == "cancelled"
    assert (tmp_path / "scancel.log").read_text() == f"{job}\n"


def test_a_disk_that_gives_one_folder_two_inodes_makes_no_copy_and_no_move(workspace, tmp_path, monkeypatch):
    """As a second mount of a network or FUSE disk does."""
    run = write_run(workspace.runs_dir, "job", 0, total=9, status="queued", attempt=0, slurm_job="73")
    (tmp_path / "mount").symlink_to(workspace.runs_dir)
    run.update_state(home=str(tmp_path / "mount" / run.id))
    monkeypatch.setattr("trainwright.backend.manager.scheduling.slurm._ask", lambda *_: ("PENDING", str(run.path)))
    monkeypatch.setattr(Path, "samefile", lambda *_: False)
    assert workspace.show(run.id).status == "queued"
    assert copy("-a", workspace.runs_dir, tmp_path / "backup").show(run.id).status == "interrupted"
    with run.lock_file.open("w") as lock:
        (tmp_path / "linked").hardlink_to(run.lock_file)  # So that the lock's own inode settles nothing.
        assert moved_to(run, lock.fileno()) is None
    assert not list(run.path.glob(".*"))
