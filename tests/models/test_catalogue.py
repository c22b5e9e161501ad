import os
import shutil

import pytest

from support.damage import set_values
from trainwright.backend import InputError, Workspace
from trainwright.backend.checkpoints.catalogue import surplus
from trainwright.backend.checkpoints.verify import architecture
from trainwright.backend.core.workers.dry_load import dry_load


@pytest.fixture
def run(workspace, run_of):
    run = run_of("whole")
    assert workspace.verify(run.folder.id).ok
    return run


@pytest.mark.parametrize("of_all_runs", [False, True])
def test_a_later_change_shows_as_damage_until_it_is_undone(workspace, run, of_all_runs):
    def verdicts():
        return {info.step: info.ok for info in workspace.checkpoints(None if of_all_runs else run.folder.id)}

    file = run.model_dir / "model.safetensors"
    whole = file.read_bytes()
    assert verdicts() == {1: True, 2: True, 3: True}
    file.write_bytes(whole[:-4] + bytes([whole[-4] ^ 1]) + whole[-3:])
    assert verdicts() == {1: True, 2: True, 3: False}
    file.write_bytes(whole)
    assert verdicts() == {1: True, 2: True, 3: True}


def test_a_copy_is_not_damage_and_is_hashed_only_once(workspace, run, tmp_path, in_process):
    workspace.verify(run.folder.id, 3, behaviour=True)
    copy = Workspace(shutil.copytree(workspace.runs_dir, tmp_path / "copy", copy_function=shutil.copyfile))
    first = copy.checkpoints(run.folder.id)
    assert [info.ok for info in first] == [True] * 3
    assert first[-1].levels[2].outcome == "passed"
    assert copy.checkpoints(run.folder.id) == first


def test_disk_use_counts_the_resume_state_while_it_is_there(workspace, run):
    def both():
        files = [file for file in run.model_dir.parent.glob("*/**/*") if file.is_file()]
        return workspace.checkpoints(run.folder.id)[-1].disk_bytes, sum(map(os.path.getsize, files))

    before = both()
    shutil.rmtree(run.model_dir.with_name("state"))
    after = both()
    assert before[0] == before[1] > after[0] == after[1]


def test_a_pin_survives_pruning_and_a_rebuilt_index_and_blocks_deletion(workspace, run, cli):
    assert 1 in [info.step for info in surplus(workspace.checkpoints(run.folder.id), 1)]
    assert "1 (pinned)" in cli("pin", run.folder.id, 1)
    assert 1 not in [info.step for info in surplus(workspace.checkpoints(run.folder.id), 1)]
    assert [info.step for info in workspace.checkpoints() if info.pinned] == [1]
    (workspace.runs_dir / "index.db").unlink()
    assert [info.step for info in workspace.checkpoints() if info.pinned] == [1]
    assert "pinned" in cli("delete", run.folder.id, 1, status=2)
    cli("pin", run.folder.id, 1, "--undo")
    cli("delete", run.folder.id, 1)
    assert list(run.folder.checkpoints.glob("*step-000001*")) == []
    assert "no checkpoint of step 1" in cli("pin", run.folder.id, 1, status=2)


def test_the_checkpoint_that_an_active_run_needs_is_not_deleted(workspace, run):
    shutil.rmtree(run.model_dir.with_name("state"))
    run.folder.update_state(status="queued")
    try:
        with pytest.raises(InputError, match="would resume from step 2"):
            workspace.delete_checkpoint(run.folder.id, 2)
        workspace.delete_checkpoint(run.folder.id, 1)
    finally:
        run.folder.update_state(status="stopped")
    workspace.delete_checkpoint(run.folder.id, 2)
    assert run.folder.checkpoint_steps() == [3]


def test_the_command_repairs_and_compares_with_a_base(run, cli, model, tmp_path, monkeypatch):
    monkeypatch.setattr(architecture, "ask_core", dry_load)
    folder = shutil.copytree(run.model_dir, tmp_path / "theirs")
    set_values(folder / "generation_config.json", eos_token_id=1)
    assert "Level 2, tensors: failed" in cli("verify", folder, status=1)
    assert "Give both" in cli("verify", folder, "--repair", status=2)
    told = cli("verify", folder, "--repair", "--to", tmp_path / "new")
    assert "mended: generation_config.json now stops" in told
    assert "generation_config.json\n  eos_token_id was 1, and is now [" in told
    assert "differ from it" in cli("verify", tmp_path / "new", "--base", model())
    assert "untrained" in cli("verify", tmp_path / "new", "--base", folder, status=1)
    assert "a step's number" in cli("verify", run.folder.id, "--step", "last", status=2)
