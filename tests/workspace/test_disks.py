"""A workspace on a disk that is full or read-only."""

import json
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from support.commands import until
from support.disks import User, fill_bytes, fill_inodes, mounted, over_quota, pages_of, small_disk, unprivileged
from support.written import holding, write_run
from trainwright.backend import InputError, Workspace
from trainwright.backend.manager.locks import queue_lock
from trainwright.backend.store.claims import devices_claimed, is_watched
from trainwright.backend.store.run_folder import RunFolder
from trainwright.backend.store.work_dir import work_dir, work_dirs

FILLS = {"bytes": fill_bytes, "inodes": fill_inodes}


@pytest.fixture(autouse=True)
def own_temporary_folder(tmp_path, monkeypatch):
    (folder := tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.delenv("TRAINWRIGHT_CACHE")


@pytest.fixture
def disk(tmp_path):
    with small_disk(tmp_path / "disk") as folder:
        yield folder


def furnish(root, trained):
    """A finished run, one that has died and one that is queued. There is no index, and no lock file."""
    shutil.copytree(trained["full"].path, root / "done")
    for name, status in (("dead", "running"), ("next", "queued")):
        write_run(root, name, 3 * (name == "dead"), status=status, attempt=int(name == "dead")).path.rename(root / name)
    kept = root / "exports/kept"
    shutil.copytree(trained["full"].checkpoint(6), kept, ignore=shutil.ignore_patterns("state"))


def statuses(runs):
    return {run["id"]: run["status"] for run in runs}


@pytest.mark.parametrize("lack", ["bytes", "inodes", "quota"])
def test_the_commands_make_room_on_a_full_disk(disk, trained, tmp_path, lack):
    furnish(disk, trained)
    user = User(disk, over_quota(disk, tmp_path) if lack == "quota" else ())
    fill = FILLS.get(lack, lambda _: None)
    fill(disk)
    runs = user("list")
    assert statuses(runs) == {"done": "finished", "dead": "interrupted", "next": "queued"}
    assert "room on the workspace's disk" in next(run["waiting_for"] for run in runs if run["id"] == "next")
    assert user("stop", "next")["status"] == json.loads((disk / "next/state.json").read_text())["status"] == "cancelled"
    user("delete", "done", 2)
    fill(disk)
    assert user("exports", "--delete", "kept") == []
    left = sorted(path.name for path in (disk / "done/checkpoints").glob("*step-*") if path.is_dir())
    assert left == ["step-000004", "step-000006"]
    assert list((disk / "exports").iterdir()) == []


def test_the_console_starts_and_works_on_a_disk_without_a_byte_or_an_inode(disk, trained):
    furnish(disk, trained)
    RunFolder(disk / "next").update_state(status="cancelled")
    assert len(Workspace(disk).find_runs("", 0, 9).items) == 3
    shutil.copytree(trained["lora"].path, disk / "new")  # The index is now stale.
    for fill in FILLS.values():
        fill(disk)
    with User(disk).console() as client:
        assert "interrupted" in pages_of(client, "new", 6)["runs"].lower()
        assert statuses(client.get("/api/runs").json()).keys() == {"done", "dead", "next", "new"}
        assert "Make room" in client.put("/api/uploads/rows.txt", content=b"a row").json()["errors"][0]["message"]
        assert client.delete("/api/runs/done/checkpoints/4").status_code == 204
        for fill in FILLS.values():
            fill(disk)
        found = [(each["run_id"], each["step"]) for each in client.get("/api/checkpoints").json()]
        assert sorted(found) == [("done", 2), ("done", 6), ("new", 2), ("new", 4), ("new", 6)]
        assert client.delete("/api/exports/kept").status_code == 204


@pytest.mark.parametrize("lack", FILLS)
def test_a_running_run_can_be_told_to_stop_on_a_full_disk(disk, lack):
    workspace = Workspace(disk)
    with holding(write_run(disk, "busy", 3, status="running")) as run:
        run.reserve_file.write_bytes(bytes(4096))
        FILLS[lack](disk)
        assert workspace.stop(run.id, wait=False).status == "running"
        assert run.asked_to_stop()
        workspace.stop(run.id, force=True, wait=False)
        assert run.kill_file.exists()


def test_a_queued_run_waits_for_room_and_holds_up_no_export_meanwhile(disk):
    run = write_run(disk, "next", 0, status="queued", attempt=0)
    fill_bytes(disk)
    workspace = Workspace(disk)
    assert "room" in workspace.show(run.id).waiting_for
    assert (is_watched(disk), devices_claimed(disk)) == (True, {})
    assert work_dir(disk) == work_dirs(disk)[1]
    run.spec_file.write_text("")  # So that its turn shows, with no supervisor started.
    (disk / ".hog").unlink()
    until(lambda: run.state().status == "failed")
    assert work_dir(disk) == disk


@pytest.mark.parametrize("lack", FILLS)
def test_there_is_a_temporary_folder_when_the_systems_is_full_too(disk, monkeypatch, lack):
    monkeypatch.setattr(tempfile, "tempdir", str(disk))
    FILLS[lack](disk)
    Workspace(disk)
    with tempfile.TemporaryDirectory() as folder:
        assert Path(folder, "file").write_bytes(bytes(9000)) == 9000


def test_the_queue_lock_excludes_where_its_file_cannot_be_made(disk):
    fill_inodes(disk)
    with queue_lock(disk):
        assert subprocess.run(["flock", "--nonblock", disk, "true"]).returncode == 1
    assert subprocess.run(["flock", "--nonblock", disk, "true"]).returncode == 0


def test_a_hard_linked_backup_is_not_changed_with_its_original(disk):
    run = write_run(disk, "next", 0, status="queued", attempt=0)
    (disk / "backup.json").hardlink_to(run.state_file)
    fill_bytes(disk)
    with pytest.raises(OSError, match="No space left"):
        run.update_state(status="cancelled")
    assert json.loads((disk / "backup.json").read_text())["status"] == "queued"


def contents(root):
    return {path: path.stat().st_mtime_ns for path in (root, *root.rglob("*"))}


def test_a_workspace_that_is_mounted_read_only_can_be_read_in_every_way(tmp_path, trained, config):
    furnish(source := tmp_path / "source", trained)
    with mounted(tmp_path / "runs", "--bind", "-o", "ro", source) as root:
        workspace = Workspace(root)
        assert workspace.wait("dead").status == "interrupted"
        assert workspace.verify("done").ok
        assert workspace.check(config).ok
        assert devices_claimed(root) == {}
        writes = [
            lambda: workspace.train(config),
            lambda: workspace.resume("dead"),
            lambda: workspace.stop("next"),
            lambda: workspace.move("next", 1),
            lambda: workspace.pin("done", 2),
            lambda: workspace.delete_checkpoint("done", 2),
            lambda: workspace.delete_export("kept"),
            lambda: workspace.export("done"),
            lambda: workspace.starting_point("done"),
            lambda: workspace.remove("done"),
            lambda: workspace.rename("done", "other"),
        ]
        for write in writes:
            with pytest.raises(InputError, match="read-only"):
                write()
        with User(root).console() as client:
            pages_of(client, "done", 6)
            expected = {"done": "finished", "dead": "interrupted", "next": "queued"}
            assert statuses(client.get("/api/runs").json()) == expected
            assert client.get("/api/runs/dead/wait").json()["status"] == "interrupted"
            assert "cannot start" in client.get("/api/runs/next/wait").json()["errors"][0]["message"]
            assert client.get("/api/runs/done/checkpoints/6/download").status_code == 200
            assert client.put("/api/uploads/rows.txt", content=b"a row").status_code == 422
            kept = (work_dir(root) / ".token").read_text()
            assert client.headers["Authorization"] == f"Bearer {kept}"


def test_a_user_who_may_not_write_is_never_left_waiting(tmp_path, trained):
    furnish(root := tmp_path / "runs", trained)
    subprocess.run(["chmod", "-R", "a-w", root], check=True)
    user, before = User(root, unprivileged()), contents(root)
    assert user("wait", "dead", status=1)["status"] == "interrupted"
    assert "cannot start, since its folder is read-only" in user.refusal("wait", "next")
    assert len(user("checkpoints")) == 3
    assert "this user may not write" in user.refusal("resume", "dead")
    assert contents(root) == before
    subprocess.run(["chmod", "-R", "u+w", root], check=True)
