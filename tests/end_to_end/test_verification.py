import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.commands import command
from trainwright.backend import InputError

NORM = "model.norm.weight"


def rewrite(change):
    def damage(file):
        save_file(change({name: tensor.clone() for name, tensor in load_file(file).items()}), file)

    return damage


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


@pytest.mark.parametrize("named", DAMAGE)
def test_damage_to_another_tools_folder_is_named(workspace, model, tmp_path, named):
    folder = shutil.copytree(model(), tmp_path / "theirs")
    assert workspace.verify(folder).ok
    DAMAGE[named](folder / "model.safetensors")
    assert any(named in problem for problem in workspace.verify(folder).problems)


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
