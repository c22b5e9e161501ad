"""QLoRA under FSDP, and base models that were published quantized, each against a run with no such part."""

import shutil
import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoModelForCausalLM

from support import published
from support.batched import Launch
from support.families import make_family
from support.jobs import without_processes
from support.machines import with_gpus
from support.stock import by_its_card, logits
from trainwright.backend import Workspace
from trainwright.backend.config.loading import load_config
from trainwright.backend.core.modeling.weights.stored import stored_weights
from trainwright.backend.core.workers.describe import describe
from trainwright.backend.core.workers.playground import Answerer
from trainwright.backend.manager.jobs import playground
from trainwright.backend.preflight import check
from trainwright.backend.preflight.models import description_folder, locate_model
from trainwright.backend.store.files import building

pytest.importorskip("bitsandbytes")

LORA = {"lora.rank": 4}
QLORA = LORA | {"model.quantize": "4bit"}
FSDP = {"compute.strategy": "fsdp", "compute.micro_batch_tokens": 60}
SHARDED = {
    "fsdp": FSDP,
    "hsdp": FSDP | {"compute.strategy": "hsdp", "compute.activation_checkpointing": True},
    "bf16": FSDP | {"compute.precision": "bf16"},
    "dora": FSDP | {"lora.dora": True},
}
BASES = {
    "fp8": ("qwen3_moe", "fp8", LORA | {"lora.experts": True}),
    "fp8, in full": ("qwen3", "fp8", {}),
    "partial blocks": ("qwen3", "partial blocks", LORA),
    "mxfp4": ("gpt_oss", "mxfp4", LORA),
    "4bit": ("qwen3", "4bit", LORA),
    "8bit": ("qwen3", "8bit", LORA),
}


def described(folder, cache, task="sft"):
    """Here, which spares it a process."""
    config = load_config({"task": task, "model.name": folder, "data.train": "unused"}).config
    with building(description_folder(locate_model(config.model), config, cache)) as draft:
        describe(draft, task, config.model)
    return {"model.name": str(folder)}


def in_form(folder, family, form):
    make_family(folder, family)
    return (published.publish_packed if form.endswith("bit") else published.publish)(folder, form)


@pytest.fixture(scope="module")
def runs(tmp_path_factory, config, model, cache):
    folder = tmp_path_factory.mktemp("quantized")
    workspace = Workspace(folder / "runs")
    one, two = (Launch(workspace, count, cpu=True) for count in (1, 2))
    short = config | {"train.steps": 3, "eval.every_steps": 3, "data.eval_fraction": 0}
    wide = short | QLORA | {"model.name": model(hidden_size=64, intermediate_size=128)}
    runs = SimpleNamespace(workspace=workspace, configs={}, twins={}, on_twin={}, on_base={})
    runs.sharded = {name: two.add(wide | changes) for name, changes in SHARDED.items()}
    runs.alone = {
        name: one.add(wide | SHARDED[name] | {"compute.strategy": "ddp"}) for name in ("fsdp", "bf16", "dora")
    }
    for number, (name, (family, form, method)) in enumerate(BASES.items()):
        twin = runs.twins[name] = in_form(base := folder / f"base-{number}", family, form)
        runs.configs[name] = short | method | described(base, cache)
        runs.on_base[name] = one.add(runs.configs[name])
        runs.on_twin[name] = one.add(short | method | described(twin, cache))
    runs.base_sharded = {name: two.add(runs.configs[name] | FSDP) for name in ("fp8", "fp8, in full", "4bit")}
    make_family(wrapper := folder / "wrapper", "gemma3")
    runs.wrapper = one.add(short | QLORA | described(wrapper, cache))
    one.run()
    two.run()
    return runs


@pytest.fixture
def in_process(monkeypatch):
    without_processes(monkeypatch)


@pytest.mark.parametrize("name", SHARDED)
def test_qlora_learns_the_same_when_its_packed_weights_are_sharded(runs, name, in_process):
    run, alone = runs.sharded[name], runs.alone.get(name, runs.alone["fsdp"])
    assert run.losses == pytest.approx(alone.losses, abs=2e-2 if name == "bf16" else 1e-5)
    if name != "bf16":
        torch.testing.assert_close(run.weights, alone.weights, atol=1e-4, rtol=0)
    observed = run.history.observed
    assert (run.ran["quantize"], run.ran["strategy"]) == ("4bit", SHARDED[name]["compute.strategy"])
    whole = int(alone.history.observed["quantize"].note.split()[-2].replace(",", ""))
    assert observed["quantize"].note.endswith(f"{whole:,} bytes, {whole // 2:,} on rank 0")
    assert all(title in observed["fused_layers"].note for title in ("linear layers", "gated MLPs"))
    assert "each rank: 50%, 50%" in observed["strategy"].note
    verdict = runs.workspace.verify(run.folder.id, 3, behaviour=True)
    assert [level.outcome for level in verdict.levels] == ["passed"] * 3, verdict.problems


def test_qlora_rounds_the_language_model_and_hands_the_tower_back_as_it_was(runs, tmp_path, in_process):
    out = tmp_path / "out"
    assert runs.workspace.export(runs.wrapper.folder.id, out, merge=True).ok
    before, after = (load_file(f"{each}/model.safetensors") for each in (runs.wrapper.folder.spec().model.name, out))
    changed = [name for name, tensor in before.items() if not torch.equal(tensor, after[name])]
    assert changed == [name for name in before if "language_model" in name and name.endswith("proj.weight")]
    assert runs.wrapper.history.observed["quantize"].note.startswith(f"{len(changed)} matrices")
    by_card, merged = (by_its_card(each)[0] for each in (runs.wrapper.model_dir, out))
    assert sum(type(each).__name__ == "Params4bit" for each in by_card.parameters()) == len(changed)
    torch.testing.assert_close(logits(merged), logits(by_card), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("bits", "strategy"), [("4bit", "fsdp"), ("8bit", "ddp")])
def test_auto_shards_what_does_not_fit_only_if_it_can_be_sharded(workspace, config, model, monkeypatch, bits, strategy):
    monkeypatch.setattr(check, "machine_for", lambda _: replace(with_gpus(memory=1 << 20), has_bitsandbytes=True))
    deep = {"model.name": model(num_hidden_layers=24, hidden_size=128, intermediate_size=512), "model.quantize": bits}
    assert workspace.check(config | LORA | deep).compute.strategy == strategy


@pytest.mark.parametrize("form", published.FORMS)
def test_each_form_is_dequantized_to_the_values_of_its_twin(form, tmp_path):
    twin = in_form(tmp_path / "base", "gpt_oss" if form == "mxfp4" else "qwen3", form)
    read = {name: tensor.read() for name, tensor in stored_weights(tmp_path / "base").items()}
    torch.testing.assert_close(read, load_file(twin / "model.safetensors"), atol=0, rtol=0)


@pytest.mark.parametrize("name", BASES)
def test_a_quantized_base_trains_as_its_dequantized_twin(runs, name):
    run, twin = runs.on_base[name], runs.on_twin[name]
    assert run.losses == pytest.approx(twin.losses, abs=2e-2 if name == "8bit" else 1e-5)  # It rounds activations too.
    if name in runs.base_sharded:
        assert runs.base_sharded[name].losses == pytest.approx(twin.losses, abs=1e-5)
    key, ran = ("quantize", name) if name.endswith("bit") else ("base_weights", "dequantized")
    assert run.ran[key] == ran and key not in twin.ran
    assert any("it was published in" in warning.message for warning in run.folder.spec().warnings)
    assert "The base model was published in" in (run.model_dir / "README.md").read_text()


@pytest.mark.parametrize("name", BASES)
def test_what_was_trained_on_a_quantized_base_answers_and_exports_as_a_plain_model(runs, name, tmp_path, in_process):
    run, twin = runs.on_base[name], runs.twins[name]
    verdict = runs.workspace.verify(run.folder.id, 3, behaviour=True)
    assert [level.outcome for level in verdict.levels] == ["passed"] * 3, verdict.problems
    updates = []
    Answerer(updates.append).answer(playground._question(run.model_dir.parent, "the", 2, 0.0), threading.Event())
    assert not updates[-1].failed, updates[-1].status

    report = runs.workspace.export(run.folder.id, out := tmp_path / "out", merge=True)
    assert report.ok, report.problems
    assert "quantization_config" not in (out / "config.json").read_text()
    assert load_file(out / "model.safetensors").keys() == load_file(twin / "model.safetensors").keys()
    if "full" in name:
        expected = AutoModelForCausalLM.from_pretrained(runs.on_twin[name].model_dir)
    else:
        expected = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(twin), run.model_dir)
    torch.testing.assert_close(logits(by_its_card(out)[0]), logits(expected), atol=1e-4, rtol=0)
    if name in ("fp8", "mxfp4", "4bit"):
        torch.testing.assert_close(
            logits(nn.Module.float(by_its_card(run.model_dir)[0])), logits(expected), atol=1e-4, rtol=0
        )
    assert ("dequantize=True" in (run.model_dir / "README.md").read_text()) == (name in ("fp8", "mxfp4"))


@pytest.mark.parametrize(
    ("base", "changes", "cause"),
    [
        ("fp8", {"model.quantize": "4bit"}, "cannot be quantized a second time"),
        ("4bit", {"model.quantize": "8bit"}, "Set it to 4bit"),
        ("4bit", {"lora.rank": None}, "Add a lora section"),
        ("4bit", {"compute.strategy": "fsdp", "compute.offload": True}, "Use fsdp without offload"),
        ("4bit", {"compute.strategy": "zero3"}, "only by fsdp or hsdp"),
        ("4bit", {"compute.strategy": "fsdp", "train.optimizer": "adamw_8bit"}, "Use ddp, or adamw"),
        ("8bit", {"compute.strategy": "fsdp"}, "Use ddp, or 4bit with fsdp"),
    ],
)
def test_what_cannot_work_is_refused_with_a_fix_that_does(runs, base, changes, cause):
    config = {key: value for key, value in (runs.configs[base] | changes).items() if value is not None}
    (error,) = runs.workspace.check(config).errors
    assert cause in error.message
    assert runs.workspace.check(config, error.fix).ok


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3", {"quant_method": "gptq", "bits": 4}),
        ("qwen3", {"quant_method": "one that transformers would pass over"}),
        ("qwen3", published.scheme(type="int", num_bits=4, strategy="group")),
        ("qwen3_moe", {"load_in_4bit": True}),
    ],
)
def test_any_other_form_is_refused_by_check(workspace, config, cache, tmp_path, family, settings):
    make_family(base := tmp_path / "base", family)
    published.declare(base, settings)
    config = config | described(base, cache)
    (error,) = workspace.check(config | LORA).errors
    assert "was published in" in error.message and "Train the model that it was quantized from" in error.message


@pytest.mark.parametrize("cause", ["without a scale", "do not fit its shape"])
def test_scales_that_are_missing_or_misshapen_are_refused_by_check(runs, config, cache, tmp_path, cause):
    base = shutil.copytree(runs.configs["fp8, in full"]["model.name"], tmp_path / "base")
    tensors = load_file(base / "model.safetensors")
    scales = tensors.pop(name := "model.layers.0.mlp.up_proj.weight_scale_inv")
    save_file(tensors | ({name: scales[:, 1:].clone()} if "fit" in cause else {}), base / "model.safetensors")
    (error,) = runs.workspace.check(config | described(base, cache)).errors
    assert cause in error.message and name.removesuffix("_scale_inv") in error.message
