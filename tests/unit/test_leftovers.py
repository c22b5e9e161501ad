"""What killed processes leave hidden in a run's folder."""

import fcntl
import multiprocessing
import os
import shutil
import signal
from pathlib import Path

import pytest

from support.written import write_run
from trainwright.backend.checkpoints.catalogue import discard
from trainwright.backend.checkpoints.leftovers import sweep_run, sweep_workspace
from trainwright.backend.checkpoints.side_files import pin_file
from trainwright.backend.manager.locks import take_lock
from trainwright.backend.store.drafts import drafts_in, sweep_drafts
from trainwright.backend.store.files import Versioned, building, is_held, read_record, write_record


def killed_at(owner, name, work):
    """Does `work` in a process that gets SIGKILL as it calls `owner.name`."""

    def child():
        setattr(owner, name, lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL))
        work()

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL


def contents(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*")}


def build(folder):
    with building(folder) as draft:
        (draft / "half").touch()


SWEEPS = {
    "listing": lambda workspace, run: workspace.checkpoints(run.id),
    "the console's start": lambda workspace, _: sweep_workspace(workspace.runs_dir),
}


@pytest.mark.parametrize("sweep", SWEEPS)
def test_all_that_a_killed_process_leaves_is_swept_and_nothing_else(workspace, sweep):
    run = write_run(workspace.runs_dir, "run", 12, saves=(6, 12))
    (run.path / ".notes.20260101").write_text("The user's own, though named like a draft.")
    run.ranks.mkdir(exist_ok=True)
    kept = {name for name in contents(run.path) if "step-000006" not in name}
    killed_at(shutil, "rmtree", lambda: discard(run.checkpoint(6)))
    killed_at(Path, "rename", lambda: build(run.reference))
    for file in (run.state_file, run.ranks / "0.json", run.checkpoints / "step-000012.verdict.json"):
        killed_at(Path, "replace", lambda file=file: write_record(file, Versioned()))
    left = contents(run.path) - kept
    assert "checkpoints/step-000006.verdict.json" in left
    assert sum(Path(name).name.startswith(".") for name in left) == 5
    SWEEPS[sweep](workspace, run)
    assert contents(run.path) == kept


def test_the_ranks_draft_and_a_pin_go_only_once_the_ranks_have(workspace):
    run = write_run(workspace.runs_dir, "run", 12, total=100, saves=(6,), status="running")
    (run.drafts / "1-12").mkdir(parents=True)
    pin_file(run.checkpoint(12)).touch()
    with os.fdopen(take_lock(run.lock_file)):
        before = contents(run.checkpoints)
        workspace.checkpoints(run.id)
        assert contents(run.checkpoints) == before
    assert workspace.show(run.id).status == "interrupted"
    assert contents(run.checkpoints) == {name for name in before if name.startswith("step-000006")}


def test_a_draft_in_progress_is_left_alone(workspace, monkeypatch):
    run = write_run(workspace.runs_dir, "run", 12, saves=(6, 12))
    with building(run.reference) as draft:
        (draft / "table").touch()
        sweep_run(run)
    assert contents(run.reference) == {"table"}

    def rmtree(folder, real=shutil.rmtree):
        sweep_run(run)
        assert (folder / "model").exists()
        real(folder)

    monkeypatch.setattr(shutil, "rmtree", rmtree)
    discard(run.checkpoint(6))
    assert not drafts_in(run.checkpoints, "*")


def test_a_slurm_jobs_drafts_are_left_to_it_since_its_locks_may_not_be_seen(tmp_path):
    run = write_run(tmp_path, "run", 12, total=100, status="running", slurm_job="7")
    (draft := run.path / ".reference.0123abcd").mkdir()
    sweep_run(run)
    assert draft.exists()
    run.update_state(status="failed")
    sweep_run(run)
    assert not draft.exists()


def test_a_sweep_between_a_drafts_birth_and_its_lock_costs_nothing(tmp_path, monkeypatch):
    swept = []

    def flock(descriptor, kind, real=fcntl.flock):
        if not swept:
            swept.extend(drafts_in(tmp_path, "folder"))
            swept[0].rmdir()
        real(descriptor, kind)

    monkeypatch.setattr(fcntl, "flock", flock)
    build(tmp_path / "folder")
    assert (len(swept), contents(tmp_path)) == (1, {"folder", "folder/half"})


def test_a_record_is_written_again_if_a_sweep_takes_its_draft_and_is_never_locked_under_its_own_name(
    tmp_path, monkeypatch
):
    drafts = []

    def replace(draft, path, real=Path.replace):
        assert not is_held(draft)  # On SMB nobody could read it.
        drafts.append(draft)
        if len(drafts) == 1:
            sweep_drafts(tmp_path, "*")
        return real(draft, path)

    monkeypatch.setattr(Path, "replace", replace)
    write_record(tmp_path / "record.json", Versioned())
    assert (len(drafts), contents(tmp_path)) == (2, {"record.json"})
    assert read_record(tmp_path / "record.json", Versioned) == Versioned()
