"""Removing, renaming and annotating runs, and what a deletion says that it frees."""

import json
import os
import pty
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

import pytest

from support.commands import command, folder_of
from support.console import TRAINWRIGHT
from support.disks import mounted
from support.jobs import without_processes
from support.written import holding, write_run
from trainwright.backend import InputError, RunNotFoundError, Workspace
from trainwright.backend.manager.jobs import control
from trainwright.backend.manager.results import CheckpointQuery
from trainwright.backend.manager.run_info import read_run
from trainwright.backend.manager.tidying import removal
from trainwright.backend.manager.tidying.deleting import hide
from trainwright.backend.units import size


@pytest.fixture(autouse=True)
def own_cache(monkeypatch):
    """These tests clean, and the session's cache is other tests' too."""
    monkeypatch.delenv("TRAINWRIGHT_CACHE")


@pytest.fixture
def disk(tmp_path):
    with mounted(tmp_path / "disk", "-t", "tmpfs", "-o", "size=8m", "none") as disk:
        yield disk


def free(disk):
    return shutil.disk_usage(disk).free


def du(*paths):
    return int(subprocess.check_output(["du", "-csB1", *paths]).split()[-2])


def written(workspace, name, **more):
    return write_run(workspace.runs_dir, name, 10, saves=(5, 10), **more)


def refusal_of(workspace, run, **options):
    with pytest.raises(InputError) as refused:
        workspace.remove(run.id, **options)
    assert run.checkpoint_steps() == [5, 10]
    return str(refused.value)


def test_the_id_of_a_removed_run_does_not_remove_its_copy(workspace):
    run = written(workspace, "old")
    run = run.path.rename(run.path.with_name("260102-0304-abcdef"))
    copy = shutil.copytree(run, f"{run}-copy")
    workspace.remove(run.name)
    for ask in (workspace.removal, workspace.remove, workspace.removals, workspace.remove_runs):
        with pytest.raises(RunNotFoundError, match=f"{run.name}-copy"):
            ask(run.name)
    with pytest.raises(RunNotFoundError, match=f"{run.name}-copy"):
        workspace.delete_checkpoint(run.name, 5)
    assert workspace.show(run.name).dir == copy
    workspace.remove(run.name[:-1])
    assert workspace.list() == []


def test_the_command_removes_only_after_a_yes(workspace):
    run = written(workspace, "old")

    def answering(answer):
        ours, theirs = pty.openpty()
        os.write(ours, answer)
        arguments = [TRAINWRIGHT, "remove", "old", "--runs-dir", workspace.runs_dir]
        done = subprocess.run(arguments, stdin=theirs, capture_output=True, text=True)
        os.close(ours), os.close(theirs)
        return done

    piped = subprocess.run(
        [TRAINWRIGHT, "remove", "old", "--runs-dir", workspace.runs_dir], input="y\n", capture_output=True, text=True
    )
    assert (piped.returncode, "Add --yes" in piped.stderr) == (2, True)
    asked = answering(b"\n")
    assert f"with 2 checkpoints, which frees {size(du(run.path))}?" in asked.stderr
    assert (asked.returncode, [each.name for each in workspace.list()]) == (1, ["old"])
    assert answering(b"y\n").returncode == 0
    assert (workspace.list(), workspace.checkpoints()) == ([], [])
    assert [path.name for path in workspace.runs_dir.iterdir() if path.is_dir()] == []


def test_an_active_or_pinned_run_stays_even_by_force(workspace):
    running = written(workspace, "running", status="running")
    with holding(running):
        queued = written(workspace, "queued", status="queued")
        assert "Stop it first" in refusal_of(workspace, queued, force=True)
        state = running.state_file.read_bytes()
        running.state_file.write_text("")
        assert "Stop it first" in refusal_of(workspace, running, force=True)
        queued.update_state(status="cancelled")
        running.state_file.write_bytes(state)
    workspace.pin("queued", 5)
    assert "step 5 pinned" in refusal_of(workspace, queued, force=True)
    queued.spec_file.write_text("")
    assert workspace.removal(queued.id).pinned_steps == [5]


def test_a_pin_that_comes_after_the_removal_looked_for_pins_is_refused(workspace, monkeypatch):
    run, pins = written(workspace, "raced"), []

    def hide_late(folder):
        pins.append(pool.submit(workspace.pin, run.id, 5))
        wait(pins, 0.5)
        return hide(folder)

    monkeypatch.setattr(removal, "hide", hide_late)
    with ThreadPoolExecutor() as pool:
        assert workspace.remove(run.id).removed
    assert isinstance(pins[0].exception(), RunNotFoundError)
    assert not run.path.exists()


def test_a_job_stands_in_the_way_until_it_ends(workspace, copy_of, monkeypatch):
    run, locks = copy_of("full"), []
    monkeypatch.setattr(control, "launch", lambda root, job, descriptor: locks.append(descriptor))
    job = workspace.export_later(run.id)
    assert workspace.removal(run.id).jobs == [job.id]
    with pytest.raises(InputError, match="in use by the job “Export step 6”"):
        workspace.remove(run.id, force=True)
    os.close(locks.pop())
    # The reload check that follows each run is cancelled instead.
    monkeypatch.setattr(control, "cancel", lambda job: os.close(locks.pop()))
    workspace.verify_later(run.id, 6)
    assert (len(locks), workspace.removal(run.id).ok) == (1, True)
    assert (workspace.remove(run.id).removed, locks) == (True, [])


@pytest.mark.parametrize("how", ["model", "data", "link", "links inside", "moved", "cut"])
def test_a_run_whose_folder_another_needs_goes_only_by_force(workspace, tmp_path, how):
    first = written(workspace, "first")
    model = first.checkpoint(5) / "model"
    (tmp_path / "link").symlink_to(model.parent)
    (tmp_path / "linked").mkdir()
    (tmp_path / "linked/model.safetensors").symlink_to(model / "model.safetensors")
    config = {
        "data": {"data.train": [{"path": str(first.events_file), "weight": 2}]},
        "link": {"model.name": str(tmp_path / "link/model")},
        "links inside": {"model.name": str(tmp_path / "linked")},
        "moved": {"model.name": str(Path("/where/it/was") / model.relative_to(workspace.runs_dir))},
    }.get(how, {"model.name": str(model)})
    second, other = written(workspace, "second", config=config), written(workspace, "other")
    if how == "cut":
        os.truncate(second.spec_file, second.spec_file.stat().st_size // 2)
    assert workspace.removal(first.id).needed_by == [second.id]
    assert "force the removal" in refusal_of(workspace, first)
    assert workspace.remove(other.id).removed
    second.update_state(status="running")
    with holding(second):
        assert "queued or running" in refusal_of(workspace, first, force=True)
    assert workspace.remove(first.id, force=True).removed


def test_runs_that_go_together_free_what_they_share_and_are_not_in_each_others_way(workspace):
    parent, pinned = written(workspace, "parent"), written(workspace, "pinned")
    child = written(workspace, "child", config={"data.train": str(parent.path / "rows.jsonl")})
    (parent.path / "rows.jsonl").write_bytes(os.urandom(1 << 20))
    (child.path / "rows.jsonl").hardlink_to(parent.path / "rows.jsonl")
    workspace.pin(pinned.id, 5)
    assert [each.ok for each in workspace.removals(["parent", "pinned"]).runs] == [False, False]
    names, both = ["parent", "pinned", "child"], du(parent.path, child.path)
    assert f"2 runs with 4 checkpoints, which frees {size(both)}" in command(workspace, "remove", *names, status=2)
    done = command(workspace, "remove", *names, "--yes", "--json", status=1)
    assert [each["removed"] for each in done["runs"]] == [True, False, True]
    assert (done["freed_bytes"], [each["key"] for each in done["problems"]]) == (both, [pinned.id])
    assert [run.name for run in workspace.list()] == ["pinned"]


def test_several_runs_are_relabelled_all_or_none(workspace):
    short, long = written(workspace, "a"), written(workspace, "b" * 199)
    for change in ({"name": "{name} {n}"}, {"name": "{report.webhook}"}, {"note": " ", "append": True}):
        with pytest.raises(InputError):
            workspace.relabel_runs([short.id, long.id], **change)
    assert (short.new_name(), short.user_note()) == ("", "")
    command(workspace, "rename", "a", "{n}: lr {train.learning_rate}", "--also", long.id)
    workspace.annotate(long.id, "Old")
    runs = command(workspace, "note", short.id, "New", "--append", "--also", long.id, "--json")
    assert [(run["name"], run["note"]) for run in runs] == [("1: lr 2e-4", "New"), ("2: lr 2e-4", "Old\nNew")]


def test_links_are_never_followed_and_a_damaged_run_goes(workspace, tmp_path):
    linked, damaged = written(workspace, "linked"), written(workspace, "damaged")
    outside = linked.path.rename(tmp_path / "outside")
    linked.path.symlink_to(outside)
    (damaged.path / "notes").symlink_to(outside)
    damaged.spec_file.write_text("{"), damaged.state_file.write_text("")
    workspace.removal("linked")
    before = {path for path in outside.rglob("*") if path.suffix != ".lock"}
    assert workspace.remove(damaged.id).removed
    assert workspace.remove("linked").link_to == str(outside)
    assert {path for path in outside.rglob("*") if path.suffix != ".lock"} == before
    assert not any(map(os.path.lexists, (linked.path, damaged.path)))
    with pytest.raises(RunNotFoundError):
        workspace.remove(damaged.id)


def test_folders_inside_a_run_that_are_read_only_go_with_it(workspace):
    run, rights = written(workspace, "old"), "-dac_override,-dac_read_search"
    (run.checkpoint(5) / "model").chmod(0o555)
    as_a_user = ["setpriv", f"--bounding-set={rights}", f"--inh-caps={rights}"] if os.getuid() == 0 else []
    if as_a_user and (not shutil.which("setpriv") or subprocess.run([*as_a_user, "true"]).returncode):
        pytest.skip("root cannot give up its rights here")
    subprocess.run([*as_a_user, TRAINWRIGHT, "remove", run.id, "--yes", "--runs-dir", workspace.runs_dir], check=True)
    assert [path for path in workspace.runs_dir.iterdir() if path.is_dir()] == []


def test_a_killed_removal_leaves_only_a_draft_that_clean_takes(workspace):
    run = written(workspace, "old")
    renamed = run.path.rename(run.path.with_name("第一 [v1.0]"))
    program = """
import os, sys
from trainwright.backend import Workspace
sys.addaudithook(lambda event, seen: event == "os.remove" and seen[0] == "manifest.json" and os.kill(os.getpid(), 9))
Workspace(sys.argv[1]).remove(sys.argv[2])
"""
    assert subprocess.run([sys.executable, "-c", program, workspace.runs_dir, renamed.name]).returncode == -9
    (draft,) = [path for path in workspace.runs_dir.iterdir() if path.is_dir()]
    assert (workspace.list(), draft.name[0]) == ([], ".")
    left = du(draft)
    assert (workspace.clean(yes=True).freed_bytes, draft.exists()) == (left, False)


def test_what_a_deletion_says_it_frees_is_what_the_disk_gains(disk, trained):
    workspace = Workspace(disk / "runs")
    shutil.copytree(trained["full"].path, workspace.runs_dir / "first")
    shutil.copytree(workspace.runs_dir / "first", workspace.runs_dir / "second", copy_function=os.link)
    page = workspace.find_checkpoints(CheckpointQuery(), 0, 9, 60)
    assert page.disk_bytes == sum(each.disk_bytes for each in workspace.checkpoints("first"))
    parts = workspace.storage().parts
    assert parts["Runs"] == du(workspace.runs_dir / "first", workspace.runs_dir / "second")
    assert workspace.remove("second").freed_bytes == 0
    workspace.checkpoints()
    workspace.starting_point("first", 2), workspace.starting_point("first", 4)

    def gained(act):
        before = free(disk)
        return act(), free(disk) - before

    listed = [workspace.checkpoints(), workspace.find_checkpoints(CheckpointQuery(), 0, 9, 60).items]
    (promised,) = {each.freed_bytes for items in listed for each in items if each.step == 2}
    assert promised < workspace.checkpoint("first", 2).disk_bytes
    assert gained(lambda: workspace.delete_checkpoint("first", 2))[1] == promised
    with suppress(OSError), (disk / "filler").open("wb", buffering=0) as filler:
        while filler.write(bytes(4096)):
            pass
    assert free(disk) == 0
    promised = workspace.removal("first").freed_bytes
    removed, gain = gained(lambda: command(workspace, "remove", "first", "--yes", "--json"))
    assert promised == removed["freed_bytes"] == gain < removed["size_bytes"]
    promised = workspace.clean().freed_bytes
    report, gain = gained(lambda: workspace.clean(yes=True))
    assert promised == report.freed_bytes == gain > 0


def test_a_new_name_and_a_note_show_everywhere_and_leave_the_records_alone(workspace, copy_of, tmp_path, monkeypatch):
    run, name, note = copy_of("lora"), "Émile's <b>第二</b>", "  lr too high\n\n\tsee step 4"
    folder = folder_of(run)
    workspace.list()
    folder.update_state(status="running")
    with holding(folder):
        records = folder.spec_file.read_bytes(), folder.state_file.read_bytes()
        assert command(workspace, "rename", "lora", f" {name} ", "--json")["name"] == name
        assert workspace.annotate(name, note.replace("\n", "\r\n") + "\r\n").status == "running"
        assert (folder.spec_file.read_bytes(), folder.state_file.read_bytes()) == records
    assert [(each.name, each.note) for each in workspace.list()] == [(name, note)]
    assert [workspace.find_runs(words, 0, 9).found for words in ("émile 第二", "too high", "nothing")] == [1, 1, 0]
    moved = Workspace(tmp_path / "moved")
    shutil.copytree(folder.path, moved.runs_dir / "v1.0")
    assert command(moved, "note", name) == note.expandtabs() + "\n"
    assert {each.run_name for each in moved.checkpoints()} == {name}
    assert json.loads(read_run(folder).model_dump_json())["name"] == name  # What a webhook is sent.
    assert moved.config(name).config["name"] == name
    without_processes(monkeypatch)
    assert name in Path(moved.export(name).dir, "README.md").read_text().partition("\n# ")[2].splitlines()[0]
    assert moved.remove(name).exports == [each.name for each in moved.exports()] == ["v1.0-step-6"]
    assert workspace.annotate(name, " \n").note == workspace.list()[0].note == ""


@pytest.mark.parametrize(
    "name, note", [(" ", "a"), ("a\nb", "a"), ("x" * 201, "a"), ("\udcff", "a"), ("a", "\x1b[2J"), ("a", "x" * 10_001)]
)
def test_a_bad_name_or_note_changes_neither(workspace, name, note):
    run = written(workspace, "old")
    with pytest.raises(InputError, match=r"^(name|note): "):
        workspace.relabel(run.id, name=name, note=note)
    assert [(each.name, each.note) for each in workspace.list()] == [("old", "")]
