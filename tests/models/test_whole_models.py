"""A checkpoint holds all that its base does, and is judged on the class that its base names."""

import functools
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from support import tiny
from support.batched import Launch, Trained
from support.commands import command
from support.damage import as_if_saved_so, rewrite, set_values
from support.families import make_family
from support.images import drawn, image_chats, make_wrapper
from support.stock import IDS, by_its_card, logits
from trainwright.backend import InputError, Workspace
from trainwright.backend.checkpoints.verify import architecture
from trainwright.backend.config.loading import load_config
from trainwright.backend.core.workers.describe import describe
from trainwright.backend.core.workers.dry_load import dry_load
from trainwright.backend.manager.scheduling.submission import respecified
from trainwright.backend.preflight.models import description_folder, locate_model
from trainwright.backend.store.files import building, write_record
from trainwright.backend.store.run_folder import RunFolder

LORA = {"lora.rank": 4}
MTP = {"mtp.fc.weight": torch.arange(24.0).view(4, 6).bfloat16(), "mtp.norm.weight": torch.arange(6.0)}
NEXT_LAYER = "model.layers.2.input_layernorm.weight"


def tensors(folder):
    return {name: value for file in folder.glob("*.safetensors") for name, value in load_file(file).items()}


def change_weights(folder, change):
    save_file(change(tensors(folder)), folder / "model.safetensors", {"format": "pt"})
    return folder


def described(folder, cache, task="sft"):
    config = load_config({"task": task, "model.name": folder, "data.train": "unused"}).config
    with building(description_folder(locate_model(config.model), config, cache)) as draft:
        describe(draft, task, config.model)
    return folder


def old_gpt2(folder):
    """As the first ones were published: with no prefix, and with their attention masks."""
    mask = {"h.0.attn.masked_bias": torch.tensor(-torch.inf)}
    tiny.make_model(folder, "gpt2")
    return change_weights(folder, lambda all: {n.removeprefix("transformer."): v for n, v in all.items()} | mask)


def tied_twice(folder):
    """With a layer for multi-token prediction, and its tied head stored too."""
    tiny.make_model(folder, tie_word_embeddings=True, num_hidden_layers=2, num_nextn_predict_layers=1)
    more = {"lm_head.weight": tensors(folder)["model.embed_tokens.weight"], NEXT_LAYER: torch.arange(5.0)}
    return change_weights(folder, lambda all: all | more)


def pickled(folder):
    torch.save(tensors(tiny.make_model(folder)) | MTP, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    return folder


@pytest.fixture(scope="module")
def made(tmp_path_factory, config, cache):
    folder = tmp_path_factory.mktemp("whole")
    bases = {
        "qwen3_5": change_weights(make_wrapper(folder / "qwen3_5", "qwen3_5"), lambda all: all | MTP),
        "gemma4": make_family(folder / "gemma4", "gemma4"),
        "idefics3": make_wrapper(folder / "idefics3"),
        "gpt2": old_gpt2(folder / "gpt2"),
        "tied": tied_twice(folder / "tied"),
        "pickled": pickled(folder / "pickled"),
    }
    (bases["qwen3_5"] / "LICENSE").write_text("Terms.")
    (bases["idefics3"] / "special_tokens_map.json").write_text(
        json.dumps({"eos_token": tiny.make_tokenizer().eos_token})
    )
    for base in bases.values():
        described(base, cache)
    images = {"data.train": tiny.write_jsonl(folder / "images.jsonl", image_chats(folder, 8))}
    short = config | {"train.steps": 2, "train.learning_rate": 2e-2, "data.eval_fraction": 0, "train.batch_size": 2}
    often = {"checkpoint.every_steps": 1}
    launch = Launch(Workspace(folder / "runs"), 1, cpu=True)

    def add(base, changes=None, sabotage=None):
        return launch.add(short | {"model.name": bases[base]} | (changes or {}), sabotage)

    runs = {name: add(name) for name in ("gemma4", "gpt2", "pickled")} | {
        "qwen3_5": add("qwen3_5", often | {"compute.precision": "bf16"}, "small shards"),
        "tied": add("tied", often),
        "adapter": add("qwen3_5", LORA),
        "gemma4 adapter": add("gemma4", LORA),
        "towers": add("idefics3", images | {"model.train_vision": True}),
        "towers adapter": add("idefics3", images | LORA | {"model.train_vision": True}),
        "own template": add("idefics3", LORA | {"model.chat_template": "chatml"}),
        "as text": add("qwen3_5", LORA | {"lora.targets": ["q_proj"]}),
        "whole as text": add("qwen3_5"),
    }
    # The fault that a proof by our own class cannot see: training loads only the text part.
    for run in (runs["as text"].folder, runs["whole as text"].folder):
        spec = run.spec()
        spec.recipe.auto_class = "AutoModelForCausalLM"
        if spec.recipe.adapter:
            spec.recipe.adapter.targets = ["q_proj"]
        write_record(run.spec_file, spec)
    launch.run()
    # A full run goes on without its base.
    runs["resumed"] = launch.add_resumed(runs["qwen3_5"], 1)
    away = bases["qwen3_5"].rename(folder / "away")
    try:
        launch.run()
    finally:
        away.rename(bases["qwen3_5"])
    return SimpleNamespace(bases=bases, runs=runs, workspace=launch.workspace)


@pytest.fixture
def copy_of(made, workspace):
    def copy(name):
        source = made.runs[name].folder
        return Trained(RunFolder(shutil.copytree(source.path, workspace.runs_dir / source.id)))

    return copy


@pytest.fixture(autouse=True)
def no_processes(in_process, monkeypatch):
    monkeypatch.setattr(architecture, "ask_core", dry_load)


def as_a_strangers(folder, to):
    return shutil.copytree(folder, to, ignore=shutil.ignore_patterns("trainwright-*"))


@functools.cache
def by_its_own_class(folder):
    return getattr(transformers, json.loads((folder / "config.json").read_text())["architectures"][0])


def test_each_run_passes_every_level(made):
    for name in made.runs.keys() - {"as text", "whole as text", "pickled"}:
        verdict = made.workspace.verify(made.runs[name].model_dir, behaviour=True)
        assert [level.outcome for level in verdict.levels] == ["passed"] * 3, (name, verdict.problems, verdict.levels)


@pytest.mark.parametrize("name", ["qwen3_5", "resumed", "gemma4", "gpt2", "tied"])
def test_a_full_checkpoint_has_the_names_and_shapes_of_its_base(made, name):
    base, saved = tensors(made.bases[name.replace("resumed", "qwen3_5")]), made.runs[name].weights
    assert {name: each.shape for name, each in saved.items()} == {name: each.shape for name, each in base.items()}


@pytest.mark.parametrize("name", ["qwen3_5", "resumed"])
def test_what_is_dropped_or_frozen_keeps_every_bit_in_a_16_bit_run(made, name):
    base, saved = tensors(made.bases["qwen3_5"]), made.runs[name].weights
    same = {name for name in base if base[name].dtype == saved[name].dtype and torch.equal(base[name], saved[name])}
    assert same == {name for name in base if name.startswith(("mtp.", "model.visual."))} > MTP.keys()


def test_a_pickled_base_hands_on_what_loading_drops(made):
    torch.testing.assert_close({name: made.runs["pickled"].weights[name] for name in MTP}, MTP, atol=0, rtol=0)


def test_a_tied_head_that_the_base_stores_is_the_trained_one(made):
    saved = made.runs["tied"].weights
    assert torch.equal(saved["lm_head.weight"], saved["model.embed_tokens.weight"])
    assert not torch.equal(saved["lm_head.weight"], tensors(made.bases["tied"])["lm_head.weight"])


def test_a_save_that_lost_a_tensor_of_the_base_fails_level_2(workspace, copy_of):
    run = copy_of("tied")
    rewrite(lambda all: {name: all[name] for name in all if name != NEXT_LAYER})(run.model_dir / "model.safetensors")
    as_if_saved_so(run.model_dir.parent)
    (problem,) = workspace.verify(run.model_dir).problems
    assert f"in the base model but not here: {NEXT_LAYER}" in problem


def test_what_was_carried_over_is_no_surplus_without_a_manifest(made, workspace, tmp_path):
    folder = as_a_strangers(made.runs["tied"].model_dir, tmp_path / "theirs")
    assert workspace.verify(folder).problems == []
    set_values(folder / "config.json", num_nextn_predict_layers=0)
    assert "without a place" in workspace.verify(folder).problems[0]
    base = shutil.copytree(made.bases["tied"], tmp_path / "base")
    set_values(base / "config.json", num_nextn_predict_layers=0)
    assert workspace.verify(folder, base=base).problems == []
    set_values(folder / "config.json", num_hidden_layers=1)
    assert "model.layers.1." in workspace.verify(folder, base=base).problems[0]


@pytest.mark.parametrize(("name", "merge"), [("qwen3_5", False), ("adapter", False), ("adapter", True)])
def test_an_export_has_the_files_of_its_base_and_loads_by_its_card(made, tmp_path, name, merge):
    base, folder = made.bases["qwen3_5"], tmp_path / "export"
    report = made.workspace.export(made.runs[name].folder.id, folder, merge=merge)
    assert report.ok, report.problems
    for file in ("LICENSE", "processor_config.json"):
        assert (folder / file).read_bytes() == (base / file).read_bytes()
    if report.kind != "adapter":
        assert tensors(folder).keys() == tensors(base).keys()
    model = by_its_card(folder)[0]
    assert type(model.get_base_model() if report.kind == "adapter" else model) is by_its_own_class(base)
    assert (logits(model) - logits(by_its_own_class(base).from_pretrained(base))).abs().max() > 0.05


def test_the_card_of_a_run_on_images_gives_a_processor_that_feeds_the_model(made):
    names = {}
    model = by_its_card(made.runs["towers adapter"].model_dir, names)[0]
    chat = [{"role": "user", "content": [{"type": "image", "image": drawn(0)}, {"type": "text", "text": "red"}]}]
    inputs = names["processor"].apply_chat_template(chat, tokenize=True, return_dict=True, return_tensors="pt")
    assert model(**inputs).logits.shape[1] > inputs["pixel_values"].shape[1] > 1


def test_the_processor_has_the_template_and_the_stop_token_of_training(made, workspace, copy_of):
    for name in ("own template", "towers"):
        run = made.runs[name]
        recipe, processor = run.folder.spec().recipe, transformers.AutoProcessor.from_pretrained(run.model_dir)
        assert (processor.chat_template, processor.tokenizer.eos_token_id) == (
            recipe.chat_template,
            recipe.stop_token_id,
        )
    for name, file in (("own template", "chat_template.json"), ("towers", "special_tokens_map.json")):
        run = copy_of(name)
        shutil.copyfile(made.bases["idefics3"] / file, run.model_dir / file)
        as_if_saved_so(run.model_dir.parent)
        assert "training used" in workspace.verify(run.model_dir).problems[0]


@pytest.mark.parametrize(("name", "words"), [("as text", "have no place in"), ("whole as text", "")])
def test_level_3_fails_a_run_that_trained_another_class_than_its_base_names(made, name, words):
    verdict = made.workspace.verify(made.runs[name].model_dir, behaviour=True)
    assert (verdict.levels[1].outcome[:6], verdict.levels[2].outcome) == ("passed", "failed")
    assert words in verdict.problems[0]


@pytest.mark.parametrize(("name", "part"), [("towers", "vision_model"), ("towers adapter", "vision_model")])
def test_level_3_fails_a_save_that_lost_what_the_towers_learned(made, workspace, copy_of, name, part):
    run, base = copy_of(name), tensors(made.bases["idefics3"])

    def untrained(all):
        return all | {name: base.get(name, torch.zeros_like(value)) for name, value in all.items() if part in name}

    rewrite(untrained)(next(run.model_dir.glob("*.safetensors")))
    as_if_saved_so(run.model_dir.parent)
    verdict = workspace.verify(run.model_dir, behaviour=True)
    assert [level.outcome for level in verdict.levels] == ["passed", "passed", "failed"]
    assert "its outputs differ" in verdict.problems[0]


@pytest.mark.parametrize("family", ["qwen3_5", "llama4"])
def test_a_strangers_adapter_of_the_text_part_fails_and_can_be_mended(workspace, tmp_path, family):
    base = make_family(tmp_path / "base", family)
    settings = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "lm_head"], init_lora_weights=False)
    theirs = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), settings)
    theirs.save_pretrained(tmp_path / "theirs", save_embedding_layers=False)
    problems = workspace.verify(tmp_path / "theirs").problems
    assert [f"On {by_its_own_class(base).__name__}" in problem for problem in problems] == [True], problems

    assert workspace.repair(tmp_path / "theirs", tmp_path / "mended").ok
    served = peft.PeftModel.from_pretrained(by_its_own_class(base).from_pretrained(base), tmp_path / "mended")
    torch.testing.assert_close(logits(served), logits(theirs.eval()))
    with served.disable_adapter():
        assert not torch.allclose(served(input_ids=IDS).logits, logits(theirs), atol=0.01)


def test_bounds_that_are_infinite_in_the_base_are_not_divergence(made, workspace, tmp_path):
    for name in ("gemma4", "gemma4 adapter"):
        report = made.workspace.export(made.runs[name].folder.id, tmp_path / name, merge=True, dtype="bf16")
        assert report.ok, report.problems
    assert any(value.isinf().any() for value in tensors(tmp_path / "gemma4 adapter").values())
    theirs = as_a_strangers(made.runs["gemma4"].model_dir, tmp_path / "theirs")
    assert workspace.verify(theirs).ok
    assert workspace.verify(theirs, base=made.bases["gemma4"]).ok


@pytest.mark.parametrize(("ending", "value"), [("input_max", torch.nan), ("q_proj.weight", torch.inf)])
def test_a_value_that_stopped_being_finite_still_is_divergence(workspace, copy_of, tmp_path, ending, value):
    run = copy_of("gemma4")
    name = next(name for name in run.weights if name.endswith(ending))
    rewrite(lambda all: all | {name: torch.full_like(all[name], value)})(run.model_dir / "model.safetensors")
    as_if_saved_so(run.model_dir.parent)
    for folder in (run.model_dir, as_a_strangers(run.model_dir, tmp_path / "theirs")):
        (problem,) = workspace.verify(folder).problems
        assert problem.startswith(f"1 tensor is NaN or infinite: {name}")


def test_check_names_the_tensors_that_will_be_missing(made, workspace, config, cache, tmp_path):
    wrapper = config | {"model.name": made.bases["qwen3_5"]}
    assert workspace.check(wrapper).left_out == []
    assert "2 tensors (mtp.*)" in workspace.check(wrapper | {"model.from_scratch": True}).left_out[0]
    labelled = {"task": "classify", "data.train": tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.labelled(12))}
    described(made.bases["tied"], cache, "classify")
    (line,) = workspace.check(config | labelled | {"model.name": made.bases["tied"]}).left_out
    assert f"lm_head.weight and {NEXT_LAYER}" in line


def test_check_warns_when_a_new_head_costs_the_towers(workspace, config, cache, tmp_path):
    base = tiny.make_model(tmp_path / "base")
    change_weights(base, lambda all: all | {"vision_tower.weight": torch.ones(2)})
    described(base, cache, "classify")
    labelled = {"task": "classify", "data.train": tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.labelled(12))}
    warnings = workspace.check(config | labelled | {"model.name": base}).warnings
    assert any("vision_tower.weight" in each.message and "read only text" in each.message for each in warnings)


def test_a_starting_point_is_never_replaced_by_random_weights(workspace, copy_of, config, cache, tmp_path):
    run = copy_of("tied")
    start = described(Path(workspace.starting_point(run.folder.id)), cache)
    file = tmp_path / "run.json"
    file.write_text(json.dumps(config | {"model.from_scratch": True}))
    assert command(workspace, "check", file, "--from", run.folder.id, "--json")["ok"]
    (error,) = workspace.check(file, [f"model.name={start}"]).errors
    assert (error.key, error.fix) == ("model.from_scratch", ("model.from_scratch=false",))


def test_a_merged_folder_that_still_holds_its_adapters_config_is_refused(made, workspace, config, tmp_path):
    folder = shutil.copytree(made.bases["tied"], tmp_path / "merged")
    shutil.copy(made.runs["adapter"].model_dir / "adapter_config.json", folder)
    (error,) = workspace.check(config | {"model.name": folder}).errors
    assert "move adapter_config.json" in error.message


def test_an_adapter_refuses_a_base_whose_config_was_edited(made, workspace, copy_of, tmp_path):
    run, file = copy_of("adapter"), made.bases["qwen3_5"] / "config.json"
    saved = file.read_bytes()
    settings = json.loads(saved)
    try:
        file.write_text(json.dumps(settings | {"transformers_version": "9"}, sort_keys=True))
        assert respecified(run.folder, ()).model == run.folder.spec().model
        set_values(file, text_config=settings["text_config"] | {"rms_norm_eps": 0.5})
        change = "text_config.rms_norm_eps was 1e-06 and is 0.5"
        for action in (
            lambda: respecified(run.folder, ()),
            lambda: workspace.export(run.folder.id, tmp_path / "merged", merge=True),
            lambda: next(workspace.ask(run.folder.id, None, "red")),
        ):
            with pytest.raises(InputError, match=change):
                action()
        third = workspace.verify(run.folder.id, behaviour=True).levels[2]
        assert (third.outcome, change in third.summary) == ("not run", True)
    finally:
        file.write_bytes(saved)
