"""Runs that began from other runs, once the workspace that trained them is gone."""

import errno
import io
import json
import shutil
import subprocess
import tarfile
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import yaml
from peft import AutoPeftModelForCausalLM, PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from support import images, tiny
from support.batched import Launch, Trained
from support.commands import command
from support.console import TRAINWRIGHT
from support.jobs import without_processes
from support.stock import by_its_card, logits
from trainwright.backend import InputError, Workspace
from trainwright.backend.checkpoints.archive import archive_of
from trainwright.backend.checkpoints.base.identity import Identity, weights_fingerprint
from trainwright.backend.checkpoints.base.lineage import LINEAGE_FILE
from trainwright.backend.checkpoints.base.location import find_base, identity_file
from trainwright.backend.checkpoints.card import write_card
from trainwright.backend.checkpoints.manifest import TrainerState
from trainwright.backend.manager.scheduling.submission import create_run, ready_base
from trainwright.backend.store.files import write_record
from trainwright.backend.store.model_description import ModelSource
from trainwright.backend.store.run_folder import RunFolder


def plain_copy(source, target):
    """With no links and no times, as `scp -r` leaves it."""
    return shutil.copytree(source, target, copy_function=shutil.copyfile)


def created(workspace, config, cache, model):
    report, plan = workspace.plan(config | images.described({"model.name": str(model)}, cache))
    assert plan, report.errors
    (run := create_run(workspace.runs_dir, plan)).update_state(status="cancelled")
    return run


def unpacked(checkpoint, folder):
    with tarfile.open(fileobj=io.BytesIO(b"".join(archive_of(checkpoint, "download").stream()))) as archive:
        archive.extractall(folder, filter="data")
    return folder / "download"


def hidden_paths_in(folder):
    return [file.name for file in folder.iterdir() if b".starting-points" in file.read_bytes()]


@pytest.fixture(scope="module")
def chain(tmp_path_factory, trained, config, cache):
    """`adapter` and `whole` began from step 4 of `full`, and `again` from the adapter's config in another workspace."""
    top = tmp_path_factory.mktemp("chain")
    first, other = Workspace(top / "first"), Workspace(top / "other")
    shutil.copytree(trained["full"].path, first.runs_dir / trained["full"].id)
    start = images.described({"model.name": first.starting_point("full", 4)}, cache)
    mixture = [
        {"path": tiny.write_jsonl(top / "more.jsonl", tiny.chats(9, seed=3)), "weight": 1.5},
        config["data.train"],
    ]
    short = config | start | {"train.steps": 4, "checkpoint.every_steps": 2}
    launch, elsewhere = Launch(first, 1, cpu=True), Launch(other, 1, cpu=True)
    lora = {"name": "no", "seed": 7, "lora.rank": 4, "lora.dropout": 0.1, "data.train": mixture}
    adapter, whole = launch.add(short | lora), launch.add(short | {"name": "whole", "train.steps": 2})

    printed = subprocess.check_output([TRAINWRIGHT, "config", "no", "--runs-dir", "first"], cwd=top)
    (file := tmp_path_factory.mktemp("desk") / "again.yaml").write_bytes(printed)
    again = elsewhere._queue(create_run(other.runs_dir, other.plan(file)[1]), None)
    launch.jobs += elsewhere.jobs
    launch.run()
    for run in (adapter, whole):
        run.folder.update_state(status="finished", ended_at=time.time())
    parent = AutoModelForCausalLM.from_pretrained(trained["full"].checkpoint(4) / "model")
    expected = logits(PeftModel.from_pretrained(parent, adapter.model_dir).eval())
    by_stock = [logits(AutoPeftModelForCausalLM.from_pretrained(adapter.model_dir).eval())]
    by_stock.append(logits(by_its_card(adapter.model_dir)[0]))
    moved = first.runs_dir.rename(top / "moved")
    adapter, whole = (Trained(RunFolder(moved / run.folder.id)) for run in (adapter, whole))
    return SimpleNamespace(adapter=adapter, whole=whole, again=again, expected=expected, by_stock=by_stock, root=moved)


@pytest.fixture
def handed(chain, workspace, monkeypatch):
    """Only the adapter's folder, in a workspace that has never seen its parent."""
    without_processes(monkeypatch)
    return RunFolder(plain_copy(chain.adapter.folder.path, workspace.runs_dir / chain.adapter.folder.id))


def test_a_runs_config_trains_the_same_bits_in_another_workspace(chain, trained):
    assert len(set(chain.adapter.losses)) == 4
    assert chain.again.losses == chain.adapter.losses
    ours, theirs = ((run.model_dir / "adapter_model.safetensors").read_bytes() for run in (chain.adapter, chain.again))
    assert ours == theirs
    again = Workspace(chain.again.folder.path.parent).show("no")
    assert (again.parent.run_id, again.parent.step) == (trained["full"].id, 4)


def test_a_run_knows_its_parent_without_it(handed, workspace, trained, config):
    shown = command(workspace, "show", handed.id, "--json")
    wanted = {"run_id": trained["full"].id, "name": "full", "step": 4, "total_steps": 6, "task": "sft"}
    assert shown["parent"].items() >= (wanted | {"method": "full", "data": ["chats.jsonl"]}).items()
    assert (shown["stages"], shown["original_model"]) == ([shown["parent"]], config["model.name"])


def test_stock_peft_finds_the_parent_and_no_download_has_a_hidden_path(chain, tmp_path):
    for found in chain.by_stock:
        torch.testing.assert_close(found, chain.expected)
    for run in (chain.adapter, chain.whole):
        download = unpacked(run.model_dir.parent, tmp_path / run.folder.id)
        assert hidden_paths_in(download) == []
        assert str(chain.root.parent) not in (download / "README.md").read_text()
    with pytest.raises(OSError, match="parent-model"):  # Rather than load it onto the original model.
        AutoPeftModelForCausalLM.from_pretrained(chain.adapter.model_dir)


@pytest.mark.parametrize("merge", [False, True])
def test_a_handed_over_adapter_exports(handed, workspace, chain, trained, config, tmp_path, merge):
    report = workspace.export(handed.id, out := tmp_path / "out", merge=merge)
    assert [level.outcome for level in report.levels] == ["passed"] * 3, report
    stock = (AutoModelForCausalLM if merge else AutoPeftModelForCausalLM).from_pretrained(out)
    for model in (stock.eval(), by_its_card(out)[0]):
        torch.testing.assert_close(logits(model), chain.expected, atol=1e-4, rtol=0)
    card = (out / "README.md").read_text()
    assert "Training began from `tiny-llama`" in card and config["model.name"] not in card
    assert f"1. Run `full` (`{trained['full'].id}`) at step 4 of 6: `sft`, full fine-tuning, on `chats.jsonl`." in card
    assert f"2. Run `no` (`{handed.id}`) at step 4 of 4: `sft`, LoRA, on `more.jsonl` and `chats.jsonl`." in card
    assert "base_model:" not in card
    assert hidden_paths_in(out) == []
    assert workspace.verify(out).ok


def test_a_handed_over_run_is_verified_in_full(handed, workspace, chain):
    plain_copy(chain.whole.folder.path, workspace.runs_dir / chain.whole.folder.id)
    for run, step in ((handed, 4), (chain.whole.folder, 2)):
        verdict = workspace.verify(run.id, step, behaviour=True)
        assert [level.outcome for level in verdict.levels] == ["passed"] * 3, verdict


def test_a_handed_over_adapter_answers_beside_its_parent(handed, workspace):
    *_, last = workspace.ask(handed.id, 4, "the river", max_tokens=3)
    workspace._playground.close()
    assert (last.failed, bool(last.answer), bool(last.base_answer)) == (False, True, True), last


def test_a_handed_over_adapter_resumes_to_the_same_bits(handed, workspace, chain):
    shutil.rmtree(handed.checkpoint(4))
    handed.update_state(status="stopped")
    run = workspace.wait(workspace.resume(handed.id).id)
    assert run.status == "finished", run.diagnosis
    assert [step.attempt for step in workspace.metrics(run.id)] == [1, 1, 2, 2]
    ours, theirs = (Path(each, "adapter_model.safetensors") for each in (run.model_dir, chain.adapter.model_dir))
    assert ours.read_bytes() == theirs.read_bytes()


def test_a_base_that_has_moved_is_taken_only_if_it_is_the_same(handed, workspace, chain, trained, config, tmp_path):
    base = (handed.path / "parent-model").rename(tmp_path / "base")
    assert "--base" in command(workspace, "export", handed.id, "--to", tmp_path / "out", status=2)
    edited = plain_copy(base, tmp_path / "edited")
    settings = json.loads((base / "config.json").read_text())
    (edited / "config.json").write_text(json.dumps(settings | {"rms_norm_eps": 0.1}))
    wrong = {config["model.name"]: "weights", trained["full"].checkpoint(6) / "model": "weights"}
    for folder, cause in (wrong | {edited: "rms_norm_eps", tmp_path: "no config.json"}).items():
        with pytest.raises(InputError, match=cause):
            workspace.export(handed.id, tmp_path / "out", base=folder)
    assert workspace.jobs() == []
    assert workspace.export(handed.id, tmp_path / "out", base=base).ok
    loaded = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out").eval()
    torch.testing.assert_close(logits(loaded), chain.expected)


def test_one_changed_tensor_tells_a_large_base_from_another(handed, tmp_path):
    """Samples at even steps through a large file pass over it. A hub model has not even those."""
    tensors = {"a": torch.zeros(1 << 20), "b": torch.zeros(8), "c": torch.zeros(1 << 21)}
    for name, value in (("same", 0), ("other", 1)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text('{"model_type": "llama"}')
        save_file(tensors | {"b": tensors["b"] + value}, tmp_path / name / "model.safetensors")
    sampled = weights_fingerprint(tmp_path / "same")
    assert sampled == weights_fingerprint(tmp_path / "other")
    write_record(identity_file(handed), Identity.of(tmp_path / "same"))
    for source in (
        ModelSource(name="/gone", revision=None, fingerprint=sampled),
        ModelSource(name="owner/model", revision="a" * 40),
    ):
        assert find_base(source, handed.path, tmp_path / "same") == tmp_path / "same"
        with pytest.raises(InputError, match="another model"):
            find_base(source, handed.path, tmp_path / "other")


def test_a_run_with_no_link_of_its_own_finds_the_starting_point_of_a_copied_workspace(
    chain, trained, tmp_path, monkeypatch
):
    """As the runs of earlier releases are."""
    without_processes(monkeypatch)
    workspace = Workspace(plain_copy(chain.root, tmp_path / "copy"))
    run = RunFolder(workspace.runs_dir / chain.adapter.folder.id)
    shutil.rmtree(run.path / "parent-model")
    for file in (run.path / "lineage.json", *workspace.runs_dir.glob(f".starting-points/*/*/{LINEAGE_FILE}")):
        file.unlink()
    assert workspace.show(run.id).parent == Workspace(chain.root).show(run.id).parent
    shutil.rmtree(workspace.runs_dir / trained["full"].id)
    left = workspace.show(run.id)
    assert (left.parent.run_id, left.parent.name, left.parent.step) == (trained["full"].id, None, 4)
    assert left.original_model == trained["full"].spec().model.name
    assert workspace.export(run.id, tmp_path / "out").ok
    assert hidden_paths_in(tmp_path / "out") == []
    shutil.rmtree(workspace.runs_dir / ".starting-points")
    torch.testing.assert_close(logits(AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out")), chain.expected)


@pytest.mark.parametrize("way", ["starting point", "checkpoint", "kept export", "export", "download"])
def test_the_chain_is_recorded_whichever_way_a_run_began(handed, workspace, chain, config, cache, tmp_path, way):
    whole = RunFolder(plain_copy(chain.whole.folder.path, workspace.runs_dir / chain.whole.folder.id))
    model = {
        "starting point": lambda: workspace.starting_point(handed.id),
        "checkpoint": lambda: whole.checkpoint(2) / "model",
        "kept export": lambda: workspace.export(whole.id).dir,
        "export": lambda: workspace.export(handed.id, tmp_path / "out", merge=True).dir,
        "download": lambda: unpacked(whole.checkpoint(2), tmp_path),
    }[way]()
    other, weights = Workspace(tmp_path / "other"), load_file(Path(model, "model.safetensors"))
    run = created(other, config, cache, model)
    for gone in (model, workspace.runs_dir):
        shutil.rmtree(gone)
    shown = other.show(run.id)
    parent = ("no", 4, "lora") if way in ("starting point", "export") else ("whole", 2, "full")
    assert [(each.name, each.step, each.method) for each in shown.stages] == [("full", 4, "full"), parent]
    assert shown.original_model == config["model.name"]
    again = other.config(run.id)
    assert again.notes == []
    torch.testing.assert_close(load_file(Path(again.config["model"]["name"], "model.safetensors")), weights)


def test_a_parent_on_another_disk_is_copied_before_training(chain, workspace, config, cache, monkeypatch):
    def across_disks(*_):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    monkeypatch.setattr(Path, "hardlink_to", across_disks)
    run = created(workspace, config | {"lora.rank": 2}, cache, chain.whole.model_dir)
    spec, own = run.spec(), run.path / "parent-model"
    ready_base(run, spec.model_copy(update={"estimate": spec.estimate.model_copy(update={"disk_bytes": 2**60})}), False)
    assert list(run.path.glob("*parent-model*")) == []
    ready_base(run, spec, False)
    assert (own / "model.safetensors").read_bytes() == (chain.whole.model_dir / "model.safetensors").read_bytes()
    assert workspace.verify(own).ok


def test_another_tools_checkpoint_is_an_original(workspace, config, cache, tmp_path):
    model = shutil.copytree(config["model.name"], tmp_path / "out/checkpoints/step-000100/model")
    run = created(workspace, config, cache, model)
    shown = workspace.show(run.id)
    assert (shown.parent, shown.original_model) == (None, str(model))
    assert not (run.path / "parent-model").exists()


@pytest.mark.parametrize(("original", "base_model"), [("owner/model", "owner/model"), ("[x](http://y) z", None)])
def test_a_cards_base_model_is_a_hub_id_or_absent(handed, original, base_model):
    lineage = json.loads((file := handed.path / "lineage.json").read_text())
    file.write_text(json.dumps(lineage | {"original": original, "revision": "a" * 40}))
    write_card(model := handed.checkpoint(4) / "model", handed, handed.spec(), TrainerState(step=4), {})
    _, front, text = (model / "README.md").read_text().split("---\n", 2)
    metadata = yaml.safe_load(front)
    assert (metadata.get("base_model"), metadata.get("base_model_relation")) == (base_model, base_model and "finetune")
    assert f"from `{original}` at commit" in text
