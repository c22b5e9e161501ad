"""Runs that a release made of models with towers, which it trained as their text part or saved with no processor."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import httpx
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from support import tiny
from support.commands import command
from support.console import Console
from support.families import make_family
from support.images import make_wrapper
from support.jobs import without_processes
from support.releases import RELEASES, Installation, is_in_history
from support.stock import by_its_card, logits
from support.sweep import SWEEP
from trainwright.backend import Workspace
from trainwright.backend.checkpoints.verify import architecture
from trainwright.backend.core.workers.dry_load import dry_load

LAST_WITH_THE_FAULT = "43cc231"
SAYS = {
    ("qwen3_5", "lora"): "fits only Qwen3_5ForCausalLM",
    ("qwen3_5", "full"): "has no vision tower",
    ("llama4", "lora"): "changes nothing on Llama4ForConditionalGeneration",
    ("llama4", "full"): "has no vision tower",
    ("gemma3", "lora"): "lacks its base's processor_config.json",
    ("gemma3", "full"): "lacks its base's processor_config.json",
}
CASES = [(commit, *case) for commit in (RELEASES[0], LAST_WITH_THE_FAULT) for case in SAYS]
TRAIN = """
import json, sys
from trainwright.backend import Workspace
workspace = Workspace(sys.argv[1])
run = workspace.train(json.loads(sys.argv[2]), foreground=True)
assert run.status == "finished", run.diagnosis
assert [level.outcome for level in workspace.verify(run.id, 2, behaviour=True).levels] == ["passed"] * 3
workspace.checkpoints()
"""


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(case, id="-".join(case), marks=pytest.mark.xdist_group("-".join(case)))
        for case in CASES[: None if SWEEP else 1]
    ],
)
def old(request, tmp_path_factory):
    commit, family, method = request.param
    if not is_in_history(commit):
        pytest.skip(f"the commit {commit} is not in this checkout's git history; fetch the whole history")
    folder = tmp_path_factory.mktemp(commit)
    base = (make_family if family == "llama4" else make_wrapper)(folder / "base", family)
    config = {"task": "sft", "model.name": str(base), "model.chat_template": "chatml", "name": "old"}
    config |= {"data.train": str(tiny.write_jsonl(folder / "chats.jsonl", tiny.chats(8))), "data.eval_fraction": 0}
    config |= {"train.steps": 2, "train.batch_size": 2, "train.learning_rate": 2e-2, "train.warmup_steps": 0}
    config |= {"checkpoint.every_steps": 1, "checkpoint.reload_check": False, "eval.samples": 0}
    config |= {"compute.devices": "cpu", "compute.precision": "fp32"} | ({"lora.rank": 4} if method == "lora" else {})
    if (family, method) == ("llama4", "lora"):  # The release took its routers for linear layers, and crashed.
        config["lora.targets"] = ["q_proj", "v_proj", "down_proj"]
    environment = (
        os.environ | Installation.of(commit, folder).environment | {"TRAINWRIGHT_CACHE": str(folder / "cache")}
    )
    subprocess.run(
        [sys.executable, "-P", "-c", TRAIN, folder / "runs", json.dumps(config)], env=environment, check=True
    )
    return SimpleNamespace(workspace=Workspace(folder / "runs"), base=base, method=method, says=SAYS[family, method])


@pytest.fixture(autouse=True)
def in_process(monkeypatch):
    monkeypatch.setattr(architecture, "ask_core", dry_load)
    without_processes(monkeypatch)


def assert_says(result, words):
    assert result.ok
    assert words in " ".join(result.warnings)
    assert any(level.outcome == "passed in part" and words in level.summary for level in result.levels)


def test_every_face_says_what_it_is_although_its_kept_verdict_passed(old, tmp_path):
    run = old.workspace.show("old")
    assert old.says in next(iter(run.warnings))
    assert_says(old.workspace.checkpoints()[0], old.says)
    assert old.says in command(old.workspace, "show", "old")
    assert "vllm-adapter" not in [each.engine for each in old.workspace.serving("old").offered]
    with Console(old.workspace.runs_dir) as console:
        headers = {"Authorization": f"Bearer {console.token}"}
        answer = httpx.get(f"{console.origin}/api/runs/old/checkpoints", headers=headers, trust_env=False)
    assert old.says in answer.json()[-1]["warnings"][0]
    assert_says(old.workspace.verify("old", 2, behaviour=True), old.says)
    (tmp_path / "old.tar").write_bytes(b"".join(old.workspace.checkpoint_archive("old", 2).stream()))
    shutil.unpack_archive(tmp_path / "old.tar", tmp_path / "download", filter="data")
    assert_says(old.workspace.verify(next((tmp_path / "download").iterdir()), behaviour=True), old.says)


@pytest.mark.parametrize("merge", [False, True])
def test_an_export_is_the_trained_model_and_as_whole_as_it_can_be(old, tmp_path, merge):
    saved = Path(old.workspace.show("old").model_dir)
    before = {file.name: file.read_bytes() for file in saved.iterdir()}
    report = old.workspace.export("old", tmp_path / "export", merge=merge)
    assert report.ok, report.problems
    assert {file.name: file.read_bytes() for file in saved.iterdir()} == before
    folder, trained = Path(report.dir), logits(by_its_card(saved)[0])
    torch.testing.assert_close(logits(by_its_card(folder)[0]), trained, atol=1e-4, rtol=0)
    if "no vision tower" in old.says:
        assert_says(old.workspace.verify(folder), old.says)
        assert old.says in report.levels[1].summary
        onward = old.workspace.details("old").spec.config.model_dump(mode="json")
        warnings = old.workspace.check(onward, [f"model.name={folder}"]).warnings
        assert any(old.says in each.message for each in warnings)
        return
    assert old.workspace.verify(folder).warnings == []
    assert {file.name for file in old.base.glob("processor*")} <= {file.name for file in folder.iterdir()}
    own = getattr(transformers, transformers.AutoConfig.from_pretrained(old.base).architectures[0])
    if report.kind == "adapter":
        served = peft.PeftModel.from_pretrained(own.from_pretrained(old.base), folder)
    else:
        served = own.from_pretrained(folder)
        assert load_file(folder / "model.safetensors").keys() == load_file(old.base / "model.safetensors").keys()
    torch.testing.assert_close(logits(served), trained, atol=1e-4, rtol=0)


def test_it_resumes_on_the_class_that_it_began_with(old, tmp_path):
    run = old.workspace.show("old")
    copy = shutil.copytree(run.dir, tmp_path / run.id)
    shutil.rmtree(copy / "checkpoints/step-000002")
    state = json.loads((copy / "state.json").read_text())
    (copy / "state.json").write_text(json.dumps(state | {"status": "stopped"}))
    workspace = Workspace(tmp_path)
    resumed = workspace.wait(workspace.resume("old").id, 600)
    assert resumed.status == "finished", resumed.diagnosis
    assert [step.attempt for step in workspace.metrics("old")] == [1, 2]
    assert resumed.loss == pytest.approx(run.loss, abs=1e-5)
    assert_says(workspace.verify("old", 2, behaviour=True), old.says)


def test_it_answers_in_the_playground(old):
    *_, last = old.workspace.ask("old", None, "red fox", 4, 0.0, cpu=True)
    assert (last.done, last.failed) == (True, False), last.status
    assert last.answer != last.base_answer
