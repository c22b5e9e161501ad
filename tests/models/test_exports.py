import io
import json
import shutil
import subprocess
import sys
import tarfile
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from fastapi import FastAPI
from fastapi.testclient import TestClient
from peft import PeftModel
from peft.tuners import lora
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from typer.testing import CliRunner

from support import tiny
from support.commands import command
from support.jobs import in_threads
from support.stock import by_its_card, logits
from trainwright.backend import InputError, RunNotFoundError
from trainwright.backend.checkpoints import exporters
from trainwright.backend.checkpoints.outputs import Conversion, Finding, read_recorded, write_recorded
from trainwright.backend.cli.app import app
from trainwright.backend.core.merging import merge as merging
from trainwright.backend.core.workers import converting
from trainwright.backend.manager.jobs import side_process
from trainwright.backend.manager.jobs.kinds import export
from trainwright.backend.manager.scratch import scratch_folder, tie_to
from trainwright.webui.api import api_routes

ADAPTERS = ["lora", "dora", "tied head", "embeddings", "grown", "4bit", "mlm", "classify", "seq2seq", "reward", "dpo"]
TOY_FORMAT = """
import numpy as np
from safetensors.numpy import load_file

from trainwright.backend.checkpoints.exporters import Exporter
from trainwright.backend.checkpoints.verify.verdict import Verdict


class NumpyArchive(Exporter):
    def size(self):
        return self.manifest.model_files["model.safetensors"].size

    def write(self):
        np.savez(self.draft / "weights.npz", **load_file(self.source / "model.safetensors"))
        return self.manifest

    def verify(self):
        lost = sorted(self.manifest.tensors.keys() - np.load(self.draft / "weights.npz").keys())
        return Verdict(ok=not lost, problems=lost, checked=[], verified_at=0)


EXPORTER = NumpyArchive
"""


@pytest.mark.parametrize("kind", ADAPTERS)
def test_a_merged_export_is_its_base_plus_its_adapter(workspace, run_of, kind, tmp_path, in_process):
    run, folder = run_of(kind), tmp_path / "out"
    report = workspace.export(run.folder.id, folder, merge=True)
    assert report.ok, report.problems
    assert (report.kind, report.dtype, report.bound) == ("merged", "fp32", 1e-4)
    merged, adapted = by_its_card(folder)[0], by_its_card(run.model_dir)[0]
    assert isinstance(adapted, PeftModel)
    assert not any("lora" in name for name in merged.state_dict())
    assert not hasattr(merged.config, "quantization_config")
    torch.testing.assert_close(logits(merged), logits(adapted), atol=1e-4, rtol=0)
    with adapted.disable_adapter():
        assert (logits(merged) - logits(adapted)).abs().max() > 1e-2
    assert workspace.verify(folder, behaviour=True).levels[2].outcome == "passed"


def test_a_merge_of_8_bit_weights_reports_its_drift(workspace, run_of, tmp_path, in_process):
    run = run_of("8bit")
    report = workspace.export(run.folder.id, tmp_path / "out", merge=True)
    merged, trained = (logits(by_its_card(folder)[0]) for folder in (tmp_path / "out", run.model_dir))
    drift = float((merged - trained).abs().max() / trained.abs().max())
    assert drift / 5 < report.drift < drift * 5 < report.base_drift * 5
    assert "merged into the 8bit weights" in (tmp_path / "out/README.md").read_text()


@pytest.mark.parametrize(("kind", "merge"), [("whole", False), ("lora", False), ("lora", True), ("bf16", True)])
def test_an_export_in_16_bits_holds_only_that_type(workspace, run_of, kind, merge, tmp_path, in_process):
    run, folder = run_of(kind), tmp_path / "out"
    report = workspace.export(run.folder.id, folder, merge=merge, dtype=None if kind == "bf16" else "bf16")
    assert 1e-4 < report.drift < report.bound == 0.1
    (file,) = folder.glob("*.safetensors")
    assert {tensor.dtype for tensor in load_file(file).values()} == {torch.bfloat16}
    if report.kind != "adapter":
        assert AutoModelForCausalLM.from_pretrained(folder).dtype == torch.bfloat16


def test_a_cast_keeps_in_fp32_what_a_16_bit_base_does(run_of, tmp_path):
    source, wide = run_of("whole").model_dir, "model.norm.weight"
    recorded = read_recorded(source)
    base = shutil.copytree(recorded.base.name, tmp_path / "base")
    tensors = load_file(base / "model.safetensors")
    save_file(
        {name: each if name == wide else each.bfloat16() for name, each in tensors.items()}, base / "model.safetensors"
    )
    recorded.base.name = str(base)
    write_recorded(source, recorded)
    (out := tmp_path / "out").mkdir()
    converting.cast_files(source, Conversion(to=out, merge=False, dtype="bf16"))
    assert [name for name, each in load_file(out / "model.safetensors").items() if each.dtype != torch.bfloat16] == [
        wide
    ]


def test_the_command_exports_through_a_real_process(workspace, run_of, tmp_path):
    run, folder = run_of("lora"), tmp_path / "empty"
    folder.mkdir()
    printed = command(workspace, "export", run.folder.id, "--to", folder, "--json")
    assert printed["drift"] < 1e-4 < printed["base_drift"]
    assert [level["outcome"] for level in printed["levels"]] == ["passed"] * 3
    subprocess.run(["sha256sum", "--quiet", "-c", "SHA256SUMS"], cwd=folder, check=True)
    assert "is not empty" in command(workspace, "export", run.folder.id, "--to", folder, status=2)
    assert (
        [path.name for path in tmp_path.glob(".*")] == [path.name for path in workspace.runs_dir.glob(".export*")] == []
    )


@pytest.mark.parametrize("kind", ["lora", "bf16"])
def test_a_merge_that_lost_the_adapter_is_not_offered(workspace, run_of, kind, tmp_path, in_process, monkeypatch):
    monkeypatch.setattr(lora.Linear, "merge", lambda _: None)
    report = workspace.export(run_of(kind).folder.id, tmp_path / "out", merge=True)
    assert (report.ok, report.dir) == (False, None)
    assert "not the model that was trained" in report.problems[0]
    assert [path.name for path in tmp_path.iterdir()] == ["runs"]


def test_weights_that_were_spoiled_in_the_writing_are_not_offered(workspace, run_of, tmp_path, in_process, monkeypatch):
    def save_reversed(tensors, *arguments, **options):
        save_file({name: tensor.flip(0) for name, tensor in tensors.items()}, *arguments, **options)

    monkeypatch.setattr(converting, "save_file", save_reversed)
    report = workspace.export(run_of("whole").folder.id, tmp_path / "out", dtype="bf16")
    assert "Loaded in a fresh process, this is not the model" in report.problems[0]
    assert report.drift > report.bound and [level.outcome for level in report.levels] == ["failed"]
    assert not (tmp_path / "out").exists()


def test_an_export_that_cannot_be_reloaded_says_why_and_is_not_offered(workspace, run_of, tmp_path, monkeypatch):
    in_threads(monkeypatch)
    monkeypatch.setattr(side_process, "do_when_free", lambda *_: Finding(obstacle="memory ran out"))
    report = workspace.export(run_of("whole").folder.id, tmp_path / "out")
    assert report.problems == ["The export could not be verified, since memory ran out."]
    assert [level.outcome for level in report.levels] == ["not run"] and "memory ran out" in report.levels[0].summary
    assert not report.ok and not (tmp_path / "out").exists()


def test_a_merge_into_a_head_that_stays_tied_is_not_offered(workspace, run_of, tmp_path, in_process, monkeypatch):
    monkeypatch.setattr(merging, "_adapts_a_tied_weight", lambda *_: False)
    assert not workspace.export(run_of("tied head").folder.id, tmp_path / "out", merge=True).ok


def test_the_best_step_is_exported_and_a_damaged_one_is_not(workspace, run_of, tmp_path, in_process):
    run = run_of("whole")
    losses = {each.step: each.scores["loss"] for each in run.history.evaluations if each.step}
    report = workspace.export(run.folder.id, tmp_path / "best", step="best")
    assert report.step == min(losses, key=losses.get)
    saved = run.folder.checkpoint(report.step) / "model/model.safetensors"
    assert saved.read_bytes() == (tmp_path / "best/model.safetensors").read_bytes()
    assert not saved.samefile(tmp_path / "best/model.safetensors")
    saved.write_bytes(saved.read_bytes()[:-1] + b"\1")
    assert "SHA-256 differs" in workspace.export(run.folder.id, tmp_path / "bad", step=report.step).problems[0]
    assert not (tmp_path / "bad").exists()


@pytest.mark.parametrize("kind", ["whole", "lora"])
def test_all_three_configs_stop_on_the_end_of_turn(workspace, run_of, model, kind, tmp_path, in_process):
    run, base = run_of(kind), AutoTokenizer.from_pretrained(model())
    end = base.convert_tokens_to_ids("<|end|>")
    assert end != base.eos_token_id == AutoConfig.from_pretrained(model()).eos_token_id
    assert workspace.export(run.folder.id, tmp_path / "out", merge=True).ok
    chat = tiny.chats(1)[0]["messages"]
    trained_on = base.apply_chat_template(chat, chat_template=run.folder.spec().recipe.chat_template)
    for folder in (run.model_dir, tmp_path / "out"):
        tokenizer = AutoTokenizer.from_pretrained(folder)
        assert tokenizer.eos_token_id == end
        assert tokenizer.apply_chat_template(chat) == trained_on
        assert end in GenerationConfig.from_pretrained(folder).eos_token_id
        if (folder / "config.json").exists():
            assert AutoConfig.from_pretrained(folder).eos_token_id == end


def test_the_cards_recipe_names_a_template_that_replaced_the_models_own(run_of):
    own, replaced = ((run_of(kind).model_dir / "README.md").read_text() for kind in ("lora", "whole"))
    assert "chat_template: " not in own and "\n  chat_template: chat_template.jinja\n" in replaced


def test_neither_the_webhook_nor_a_row_leaves_with_a_model(workspace, run_of, tmp_path, in_process):
    run = run_of("lora")
    assert workspace.export(run.folder.id, tmp_path / "out", merge=True).ok
    secrets = [
        run.folder.spec().config.report.webhook,
        max((row["messages"][0]["content"] for row in tiny.chats(9)), key=len),
    ]
    for file in [*run.model_dir.iterdir(), run.model_dir.with_name("manifest.json"), *(tmp_path / "out").iterdir()]:
        assert not any(secret.encode() in file.read_bytes() for secret in secrets), file
    probe = json.loads((run.model_dir / "trainwright-outputs.json").read_text())["probe"]
    assert AutoTokenizer.from_pretrained(run.model_dir).decode(probe["rows"][0]).startswith("The keep")


@pytest.mark.parametrize("kind", ["whole", "lora"])
def test_a_starting_point_outlives_its_run(workspace, run_of, kind, in_process):
    run = run_of(kind)
    expected, folder = logits(by_its_card(run.model_dir)[0]), Path(workspace.starting_point(run.folder.id))
    assert workspace.starting_point(run.folder.id) == str(folder)
    if kind == "whole":
        assert (folder / "model.safetensors").samefile(run.model_dir / "model.safetensors")
    shutil.rmtree(run.folder.path)
    torch.testing.assert_close(logits(AutoModelForCausalLM.from_pretrained(folder)), expected, atol=1e-4, rtol=0)
    assert workspace.list() == []


def test_a_damaged_checkpoint_is_no_starting_point(workspace, run_of):
    run = run_of("whole")
    (run.model_dir / "config.json").unlink()
    with pytest.raises(InputError, match="cannot start a run from step 3"):
        workspace.starting_point(run.folder.id, 3)


def test_lora_leaves_routed_experts_alone_in_training_and_when_stock_peft_loads_it(kinds):
    run = kinds["shared experts"]
    loaded = by_its_card(run.model_dir)[0]
    adapted = {name.replace(".default", "") for name, _ in loaded.named_parameters() if "lora_" in name}
    assert adapted == run.weights.keys()
    assert any(".shared_expert.gate_proj." in name for name in adapted)
    assert not any(".experts." in name for name in adapted)


def test_check_takes_the_starting_point_that_train_would(workspace, run_of, config, tmp_path):
    run = run_of("whole").folder.id
    (tmp_path / "run.json").write_text(json.dumps(config | {"model.name": "nowhere at all"}))
    assert command(workspace, "check", tmp_path / "run.json", "--from", f"{run}:2", "--json")["ok"]
    assert [path.name for path in workspace.runs_dir.glob(".starting-points/*/*step*")] == [f"{run}-step-2"]


def test_only_a_draft_goes_with_an_abandoned_scratch_folder(tmp_path):
    draft, other = tmp_path / ".model.0123abcd", tmp_path / ".precious"
    for number, folder in enumerate((draft, other)):
        folder.mkdir()
        (abandoned := tmp_path / f".scratch-{number}").mkdir()
        tie_to(abandoned, folder)
    with scratch_folder(tmp_path):
        pass
    assert [path for path in tmp_path.iterdir() if path.is_dir()] == [other]


def test_a_second_request_for_an_export_under_way_is_refused_at_once(workspace, run_of, in_process, monkeypatch):
    run, may_end, seal = run_of("whole").folder.id, threading.Event(), export._seal
    monkeypatch.setattr(export, "_seal", lambda *given: may_end.wait(60) and seal(*given))
    job = workspace.export_later(run)
    with pytest.raises(InputError, match="is being exported already"):
        workspace.export(run)
    may_end.set()
    assert workspace.wait_job(job.id, 60).result["name"] == workspace.exports()[0].name


def test_an_export_with_no_folder_is_kept_in_the_workspace(workspace, run_of, in_process):
    run = run_of("whole").folder.id
    first, second = (workspace.export(run, step=step, dtype=dtype) for step, dtype in [(1, None), (2, "bf16")])
    assert (first.name, second.name) == (f"{run}-step-1", f"{run}-step-2-bf16")
    assert second.dir == str(workspace.runs_dir / "exports" / second.name / "model")
    assert [each.model_dir for each in workspace.exports()] == [second.dir, first.dir]
    assert [each.name for each in workspace.exports(workspace.checkpoint(run, 2))] == [second.name]
    with pytest.raises(InputError, match="exported already"):
        workspace.export(run, step=1)
    assert [each["name"] for each in command(workspace, "exports", "--delete", first.name, "--json")] == [second.name]
    assert not Path(first.dir).parent.exists()
    for name in (first.name, "..", f"../{run}/checkpoints/step-000001"):
        with pytest.raises(RunNotFoundError):
            workspace.delete_export(name)


@pytest.fixture
def toy_format(tmp_path, monkeypatch):
    """One more file among the exporters, and no other change."""
    in_threads(monkeypatch)
    (folder := tmp_path / "exporters").mkdir()
    (folder / "npz.py").write_text(TOY_FORMAT)
    monkeypatch.setattr(exporters, "__path__", [*exporters.__path__, str(folder)])
    yield exporters.exporter_for("npz")
    del sys.modules[f"{exporters.__name__}.npz"]


def test_a_format_of_one_file_exports_from_python_the_command_and_http(workspace, run_of, toy_format, tmp_path):
    run = run_of("whole")
    report = workspace.export(run.folder.id, tmp_path / "python", format="npz")
    assert (report.ok, report.format) == (True, "npz")
    subprocess.run(["sha256sum", "--quiet", "-c", "SHA256SUMS"], cwd=report.dir, check=True)

    arguments = ["export", run.folder.id, "--format", "npz", "--to", tmp_path / "cli", "--runs-dir", workspace.runs_dir]
    assert CliRunner().invoke(app, list(map(str, arguments))).exit_code == 0

    (server := FastAPI()).include_router(api_routes(workspace))
    client = TestClient(server)
    name = client.post(f"/api/runs/{run.folder.id}/export", json={"format": "npz"}).json()["name"]
    assert name == f"{run.folder.id}-step-3-npz"
    with tarfile.open(fileobj=io.BytesIO(client.get(f"/api/exports/{name}/download").content)) as archive:
        archive.extractall(tmp_path, filter="data")

    for folder in ("python", "cli", name):
        written = {key: torch.from_numpy(array) for key, array in np.load(tmp_path / folder / "weights.npz").items()}
        torch.testing.assert_close(written, load_file(run.model_dir / "model.safetensors"), atol=0, rtol=0)


def test_any_format_is_held_to_its_verdict_and_to_the_free_disk(workspace, run_of, toy_format, monkeypatch):
    run = run_of("whole").folder.id
    monkeypatch.setattr(sys.modules[toy_format.__module__], "load_file", lambda _: {})
    report = workspace.export(run, format="npz")
    assert (report.ok, report.name, report.dir) == (False, None, None)
    assert "model.embed_tokens.weight" in report.problems
    monkeypatch.setattr(toy_format, "size", lambda _: 1 << 60)
    with pytest.raises(InputError, match="but the export needs"):
        workspace.export(run, format="npz")
    with pytest.raises(InputError, match="Use gguf, hf or npz"):
        workspace.export(run, format="../hf")
    assert list((workspace.runs_dir / "exports").iterdir()) == []
