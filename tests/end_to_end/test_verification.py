import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from support.commands import command
from support.damage import add_a_token, rewrite, set_values
from trainwright.backend import InputError
from trainwright.backend.checkpoints.manifest import file_entry
from trainwright.backend.checkpoints.outputs import Finding
from trainwright.backend.checkpoints.repair import repair
from trainwright.backend.checkpoints.verify import architecture, reloading
from trainwright.backend.checkpoints.verify.verdict import combined
from trainwright.backend.checkpoints.verify.verification import verify_checkpoint
from trainwright.backend.core.workers.dry_load import dry_load

NORM = "model.norm.weight"


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[-4] ^= 1
    file.write_bytes(content)


DAMAGE = {
    "truncated or damaged": lambda file: file.write_bytes(file.read_bytes()[:-100]),
    "No weights could be read": Path.unlink,
    f"1 tensor is NaN or infinite: {NORM}": rewrite(lambda all: all | {NORM: (all[NORM] * torch.nan).bfloat16()}),
    f"1 tensor is empty: {NORM}": rewrite(lambda all: all | {NORM: torch.zeros(0)}),
    "wrapper's prefix": rewrite(lambda all: {f"_orig_mod.{name}": tensor for name, tensor in all.items()}),
}
SEEN_BY_MANIFEST = {
    "SHA-256 differs": flip_a_bit,
    f"1 tensor is missing: {NORM}": rewrite(lambda all: {name: tensor for name, tensor in all.items() if name != NORM}),
    "manifest.json: is damaged": lambda file: (file.parents[1] / "manifest.json").write_text("{"),
}


@pytest.mark.parametrize("named", DAMAGE | SEEN_BY_MANIFEST)
def test_damage_to_a_checkpoint_is_named_and_remembered(workspace, finished, named):
    (DAMAGE | SEEN_BY_MANIFEST)[named](Path(finished.model_dir) / "model.safetensors")
    verdict = workspace.verify(finished.id)
    assert not verdict.ok
    assert any(named in problem for problem in verdict.problems)
    assert all(problem.startswith("step 12: ") for problem in verdict.problems)
    (workspace.runs_dir / "index.db").unlink()
    assert {item.step: item.ok for item in workspace.checkpoints()} == {4: True, 8: True, 12: False}
    assert "step-000008" in workspace.show(finished.id).model_dir


@pytest.fixture
def checkpoint(finished, monkeypatch):
    """The supervisor verifies each one, so that must never wait for a core process."""
    monkeypatch.setattr(architecture, "ask_core", lambda _: pytest.fail("a core process was started"))
    return Path(finished.model_dir).parent


def as_if_saved_so(checkpoint):
    """The checksums then agree, and only the second level can see the fault."""
    manifest = json.loads((checkpoint / "manifest.json").read_text())
    manifest["files"] = {name: file_entry(checkpoint / name).model_dump() for name in manifest["files"]}
    (checkpoint / "manifest.json").write_text(json.dumps(manifest))


def outcomes(verdict):
    return [(level.number, level.name, level.outcome) for level in verdict.levels]


def test_a_whole_checkpoint_passes_both_levels_and_says_what_was_seen(checkpoint, model):
    verdict = verify_checkpoint(checkpoint)
    assert outcomes(verdict) == [(1, "Files", "passed"), (2, "Tensors", "passed")]
    before, after = (load_file(folder / "model.safetensors") for folder in (model(), checkpoint / "model"))
    changed = sum(not torch.equal(before[name], after[name]) for name in before)
    assert f"{changed} of the {len(before)} tensors that the base model also has differ" in verdict.levels[1].summary
    assert "generation stops on <|end|> (3)" in verdict.levels[1].summary


SAVED_WRONG = {
    "The model is untrained": lambda folder, base: shutil.copy(base / "model.safetensors", folder),
    "were trained as one tensor": lambda folder, _: set_values(folder / "config.json", tie_word_embeddings=False),
    "The stop token disagrees": lambda folder, _: set_values(folder / "generation_config.json", eos_token_id=1),
    "1 token beyond the": lambda folder, _: add_a_token(folder),
}


@pytest.mark.parametrize("named", SAVED_WRONG)
def test_a_checkpoint_that_was_saved_wrong_passes_the_first_level_and_fails_the_second(checkpoint, model, named):
    SAVED_WRONG[named](checkpoint / "model", model())
    as_if_saved_so(checkpoint)
    verdict = verify_checkpoint(checkpoint)
    assert outcomes(verdict) == [(1, "Files", "passed"), (2, "Tensors", "failed")]
    (problem,) = verdict.problems
    assert named in problem


def test_a_base_that_was_since_replaced_by_the_checkpoint_raises_no_alarm(checkpoint, tmp_path):
    base = shutil.copytree(checkpoint / "model", tmp_path / "base")
    live = json.loads((checkpoint / "manifest.json").read_text())["live"]
    set_values(checkpoint / "manifest.json", live=live | {"base": {"name": str(base), "revision": None}})
    verdict = verify_checkpoint(checkpoint)
    assert verdict.ok
    assert verdict.levels[1].outcome == "passed in part"
    assert "newer than the run" in verdict.levels[1].summary


def test_each_level_of_a_run_is_as_bad_as_its_worst_checkpoint(checkpoint):
    flip_a_bit(checkpoint.with_name("step-000008") / "model/model.safetensors")
    verdict = combined({step: verify_checkpoint(checkpoint.with_name(f"step-{step:06d}")) for step in (4, 8, 12)})
    assert outcomes(verdict) == [(1, "Files", "failed"), (2, "Tensors", "passed")]
    assert verdict.levels[0].summary.startswith("Passed at steps 4 and 12. Failed at step 8. Step 8: 1 problem found.")
    assert not verdict.ok


def test_a_reload_of_only_the_final_model_shows_in_the_verdict_on_its_run():
    passed = reloading.judged(Finding(difference=1e-6, bound=1e-4))
    (level,) = combined({4: reloading.not_run("Not asked for."), 8: passed}).levels
    assert level.outcome == "passed in part"
    assert level.summary.startswith("Not run at step 4. Passed at step 8. Step 8: Checked: stock libraries")


def test_a_changed_checkpoint_is_not_mended_since_a_copy_has_no_checksums(checkpoint, tmp_path):
    flip_a_bit(checkpoint / "model/model.safetensors")
    with pytest.raises(InputError, match=r"no longer what was saved.*SHA-256 differs"):
        repair(checkpoint, tmp_path / "mended")
    assert not (tmp_path / "mended").exists()


def test_a_checkpoint_that_lost_its_index_is_mended(checkpoint, tmp_path, monkeypatch):
    folder = checkpoint / "model"
    whole = AutoModelForCausalLM.from_pretrained(folder)
    whole.save_pretrained(folder, max_shard_size="30KB")
    (folder / "model.safetensors").unlink()
    set_values(checkpoint / "manifest.json", files={f"model/{file.name}": None for file in folder.iterdir()})
    as_if_saved_so(checkpoint)
    assert verify_checkpoint(checkpoint).ok
    (folder / "model.safetensors.index.json").unlink()
    assert not verify_checkpoint(checkpoint).ok
    monkeypatch.setattr(architecture, "ask_core", dry_load)
    assert repair(checkpoint, tmp_path / "mended").ok
    torch.testing.assert_close(
        AutoModelForCausalLM.from_pretrained(tmp_path / "mended").state_dict(), whole.state_dict()
    )


def test_the_command_asks_a_real_core_process_and_runs_no_code_from_the_folder(workspace, model, tmp_path):
    folder = shutil.copytree(model(), tmp_path / "theirs")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    set_values(folder / "config.json", auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"})
    SEEN_BY_MANIFEST[f"1 tensor is missing: {NORM}"](folder / "model.safetensors")
    printed = command(workspace, "verify", folder, "--json", status=1)
    assert printed["problems"][0].startswith(f"1 tensor is missing: {NORM}")
    assert [level["outcome"] for level in printed["levels"]] == ["passed in part", "failed", "not run"]
    assert not (tmp_path / "ran").exists()


def test_a_failed_verification_has_status_1(workspace, finished):
    flip_a_bit(Path(finished.model_dir) / "model.safetensors")
    assert not command(workspace, "verify", finished.model_dir, "--json", status=1)["ok"]


def test_resume_state_may_be_deleted(workspace, finished):
    shutil.rmtree(Path(finished.model_dir).with_name("state"))
    assert workspace.verify(finished.id).ok


def test_a_manifest_cannot_point_outside_and_pickles_are_not_opened(workspace, finished, tmp_path):
    file = Path(finished.model_dir).with_name("manifest.json")
    manifest = json.loads(file.read_text())
    manifest["files"]["../../run.json"] = {"size": 1, "sha256": "0"}
    file.write_text(json.dumps(manifest))
    assert workspace.verify(file.parent).problems == ["../../run.json leads outside the checkpoint."]
    (tmp_path / "pytorch_model.bin").write_bytes(b"x")
    with pytest.raises(InputError, match="never opened"):
        workspace.verify(tmp_path)


def test_a_file_that_was_added_and_would_be_loaded_is_named(workspace, finished):
    (Path(finished.model_dir) / "adapter_config.json").write_text("{}")
    assert any(
        "adapter_config.json was added since the save" in each for each in workspace.verify(finished.id).problems
    )
