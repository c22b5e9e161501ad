"""An adapter in `model.name` is trained further. Stock peft makes the adapters, and judges the results."""

import json
import math
import shutil

import huggingface_hub
import peft
import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from support import hub, tiny
from support.batched import Launch
from trainwright.backend import Workspace
from trainwright.backend.checkpoints.outputs import Conversion, Job
from trainwright.backend.config.schema import ModelConfig
from trainwright.backend.core.workers import reload
from trainwright.backend.core.workers.describe import describe
from trainwright.backend.data.tokenize.tokens import TokenRows
from trainwright.backend.errors import InputError
from trainwright.backend.preflight import models
from trainwright.backend.preflight.lora.locating import locate
from trainwright.backend.store.files import write_record
from trainwright.backend.store.run_folder import RunFolder
from trainwright.webui.pages.new_run.links import linked_config

TEMPLATE = tiny.CHATML.replace("{{ m.role }}\n", "{{ m.role }} today\n").replace("assistant\n", "assistant today\n")
ADAPTERS = {
    "plain": {"r": 3, "lora_alpha": 5, "target_modules": ["q_proj", "v_proj"], "layers_to_transform": [1]},
    "dora": {"r": 2, "target_modules": r".*\.(up|down)_proj", "use_dora": True, "use_rslora": True},
    "saved modules": {"target_modules": ["o_proj"], "modules_to_save": ["embed_tokens", "lm_head", "input_layernorm"]},
    "new tokens": {"target_modules": ["o_proj"]},
}


def make_adapter(folder, base, grown=False, **settings):
    network, tokenizer = AutoModelForCausalLM.from_pretrained(base), AutoTokenizer.from_pretrained(base)
    torch.manual_seed(1)
    if grown:
        tokenizer.add_tokens(["river stone"])
        tokenizer.chat_template = TEMPLATE
        tokenizer.save_pretrained(folder)
        network.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=8, mean_resizing=False)
    model = peft.get_peft_model(network, peft.LoraConfig(task_type="CAUSAL_LM", **settings))
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
    model.save_pretrained(folder)
    return folder


def stock_loss(base, adapter, run):
    """On the run's validation rows."""
    network = AutoModelForCausalLM.from_pretrained(base)
    if rows := run.folder.spec().recipe.adapter.embedding_rows:
        network.resize_token_embeddings(rows, mean_resizing=False)
    model, total, count = peft.PeftModel.from_pretrained(network, adapter).eval(), 0.0, 0
    data = TokenRows.open(run.folder.data("eval"))
    for row in (data[at] for at in range(len(data))):
        ids = torch.tensor(row.ids.tolist())[None]
        labels = ids.masked_fill(~torch.tensor(row.learned.tolist()), -100)
        total, count = total + model(ids, labels=labels).loss.item() * row.targets, count + row.targets
    return total / count


@pytest.fixture(scope="module", autouse=True)
def described_here():
    """That spares each adapter a process of its own."""

    def ask(_name, answer, folder, task, model):
        describe(folder, task, ModelConfig.model_validate_json(model))
        return answer()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(models, "ask", ask)
        yield


@pytest.fixture(scope="module")
def adapters(tmp_path_factory, model):
    return {
        name: make_adapter(tmp_path_factory.mktemp("adapter"), model(), name == "new tokens", **settings)
        for name, settings in ADAPTERS.items()
    }


@pytest.fixture(scope="module")
def runs(tmp_path_factory, config, model, adapters):
    folder = tmp_path_factory.mktemp("further")
    launch, short = Launch(Workspace(folder / "runs"), 1, cpu=True), config | {"train.steps": 2, "eval.every_steps": 2}
    found = {name: launch.add(short | {"model.name": str(adapter)}) for name, adapter in adapters.items()}
    pairs = {"task": "dpo", "data.train": str(tiny.write_jsonl(folder / "pairs.jsonl", tiny.pairs(40)))}
    found["dpo"] = launch.add(short | pairs | {"model.name": str(adapters["plain"])})
    labels = short | {"task": "classify", "data.train": str(tiny.write_jsonl(folder / "l.jsonl", tiny.labelled(40)))}
    found["classifier"] = launch.add(labels | {"model.name": str(model("distilbert", "classify")), "lora.rank": 2})
    rounded = shutil.copytree(model(), folder / "in-bf16")
    AutoModelForCausalLM.from_pretrained(rounded, dtype=torch.bfloat16).save_pretrained(rounded)
    found["bf16 base"] = launch.add(short | {"model.name": str(adapters["new tokens"]), "model.base": str(rounded)})
    launch.run()
    found["ours"] = launch.add(short | {"model.name": str(found["new tokens"].model_dir)})
    found["our classifier"] = launch.add(labels | {"model.name": str(found["classifier"].model_dir)})
    others = [row | {"label": row["label"] == "warm"} for row in tiny.labelled(40)]
    others = {"data.train": str(tiny.write_jsonl(folder / "others.jsonl", others))}
    found["other labels"] = launch.add(labels | others | {"model.name": str(found["classifier"].model_dir)})
    found["bf16 base, extended"] = launch.add_extension(found["bf16 base"], "train.steps=3")
    found["extended"] = launch.add_extension(found["saved modules"], "train.steps=3")
    launch.run()
    return found


@pytest.mark.parametrize("name", ADAPTERS)
def test_it_starts_as_stock_peft_has_it_and_ends_as_the_same_adapter_on_the_same_base(runs, adapters, model, name):
    run, adapter = runs[name], adapters[name]
    assert run.failure is None, run.failure
    first, last = (each.scores["loss"] for each in run.history.evaluations)
    assert first == pytest.approx(stock_loss(model(), adapter, run), abs=1e-5)
    assert last == pytest.approx(stock_loss(model(), run.model_dir, run), abs=1e-5)
    assert abs(first - last) > 1e-3
    before, after = (json.loads((each / "adapter_config.json").read_text()) for each in (adapter, run.model_dir))
    same = ("base_model_name_or_path", "r", "lora_alpha", "use_dora", "use_rslora", "modules_to_save")
    assert [after[key] for key in same] == [before[key] for key in same]
    assert run.weights.keys() == load_file(adapter / "adapter_model.safetensors").keys()
    assert run.ran["adapter"] == str(adapter)
    assert f"and the adapter `{adapter.name}`" in (run.model_dir / "README.md").read_text()


@pytest.mark.parametrize("name", ["saved modules", "new tokens", "extended", "bf16 base"])
def test_the_result_passes_the_reload_check_and_merges(runs, tmp_path, name):
    folder, base = runs[name].model_dir, runs[name].folder.spec().model.name
    found = reload.do(Job(model=folder, base=base))
    assert (found.faults, found.obstacle) == ([], None)
    assert found.difference < found.bound
    merged = reload.do(Job(model=folder, base=base, conversion=Conversion(to=tmp_path, merge=True, dtype="fp32")))
    assert (merged.faults, merged.obstacle) == ([], None)
    assert merged.merge_difference < 1e-4


@pytest.mark.parametrize("name", ["bf16 base", "bf16 base, extended"])
def test_frozen_embeddings_are_not_rounded_to_the_bases_stored_type(runs, adapters, name):
    key = "base_model.model.model.embed_tokens.weight"
    held = load_file(adapters["new tokens"] / "adapter_model.safetensors")[key]
    assert not torch.equal(held, held.bfloat16().float())
    assert torch.equal(runs[name].weights[key], held)


def test_it_takes_the_adapters_tokenizer_and_template(runs):
    run = runs["new tokens"]
    tokenizer = AutoTokenizer.from_pretrained(run.model_dir)
    data = TokenRows.open(run.folder.data("train"))
    assert "user today\n" in tokenizer.decode(data[0].ids)
    assert tokenizer.convert_tokens_to_ids("river stone") in data.ids


def test_the_reference_of_dpo_is_the_model_with_the_adapter_as_it_was(runs):
    run = runs["dpo"]
    assert run.history.evaluations[0].scores["loss"] == pytest.approx(math.log(2))
    assert run.losses[0] == pytest.approx(math.log(2), abs=1e-5)
    assert run.losses[1] != pytest.approx(math.log(2), abs=1e-5)


def test_one_of_ours_goes_on_from_its_last_score_with_its_head_and_lineage(runs):
    for first, second in (("new tokens", "ours"), ("classifier", "our classifier")):
        assert runs[second].failure is None, runs[second].failure
        assert runs[second].history.evaluations[0].scores == pytest.approx(runs[first].history.evaluations[-1].scores)
        workspace = Workspace(runs[first].folder.path.parent)
        assert workspace.show(runs[second].folder.id).parent.run_id == runs[first].folder.id
        card = (runs[second].model_dir / "README.md").read_text()
        assert "It trains the adapter of stage 1 further" in card
        assert "fits only" not in card
    assert (runs["our classifier"].ran["head"], runs["other labels"].ran["head"]) == ("kept", "new")
    assert len(runs["other labels"].steps) == 2


def test_the_form_takes_the_adapter_of_a_run_whose_config_is_lost(runs, workspace):
    source = runs["plain"].folder
    run = RunFolder(shutil.copytree(source.path, workspace.runs_dir / source.id))
    run.spec_file.write_text("")
    adapter = str(run.checkpoint(2) / "model")
    assert linked_config({"clone": run.id, "model": adapter}, workspace)["model.name"] == adapter


def test_its_config_repeats_it_from_the_runs_own_copy_once_the_adapter_is_gone(workspace, config, adapters, tmp_path):
    adapter = shutil.copytree(adapters["plain"], tmp_path / "adapter")
    run = Launch(workspace, 1, cpu=True).add(config | {"model.name": str(adapter)}).folder
    assert workspace.config(run.id).config["model"]["name"] == str(adapter)
    shutil.rmtree(adapter)
    report = workspace.check(workspace.config(run.id).config)
    assert report.ok, report.errors
    assert report.recipe.adapter.targets == run.spec().recipe.adapter.targets
    assert report.recipe.adapter.start.fingerprint == run.spec().recipe.adapter.start.fingerprint
    spec = run.spec()
    spec.model = spec.model.model_copy(update={"name": "owner/base", "revision": hub.COMMIT})
    write_record(run.spec_file, spec)
    assert [each.key for each in workspace.config(run.id).notes if hub.COMMIT in each.message] == ["model.base"]


@pytest.mark.parametrize(
    ("settings", "changes", "key", "words"),
    [
        ({}, {"lora.rank": 8}, "lora.rank", "has 3"),
        ({}, {"lora.alpha": 6}, "lora.alpha", "has 5"),
        ({}, {"lora.dora": True}, "lora.dora", "has false"),
        ({}, {"lora.targets": ["q_proj", "v_proj"]}, "lora.targets", "other layers"),
        ({}, {"model.from_scratch": True}, "model.from_scratch", "random weights"),
        ({"rank_pattern": {"q_proj": 2}}, {}, "model.name", "sets rank_pattern"),
        ({"bias": "all"}, {}, "model.name", "sets bias to all"),
        ({"init_lora_weights": "pissa"}, {}, "model.name", "sets init_lora_weights to pissa"),
        ({"a_feature_to_come": 1}, {}, "model.name", "sets a_feature_to_come"),
        ({"peft_type": "IA3"}, {}, "model.name", "peft_type is IA3"),
        ({"r": 4}, {}, "model.name", "has tensors of the shapes"),
        ({"modules_to_save": 5}, {}, "model.name", "modules_to_save is not a list"),
        ({"r": "many"}, {}, "model.name", "sets r to many"),
        ({"base_model_name_or_path": "/gone/model"}, {}, "model.base", "/gone/model is not a folder"),
        ({"base_model_name_or_path": None}, {}, "model.base", "names no base model"),
    ],
)
def test_what_cannot_be_kept_is_refused_by_name(workspace, config, adapters, tmp_path, settings, changes, key, words):
    adapter = shutil.copytree(adapters["plain"], tmp_path / "adapter") if settings else adapters["plain"]
    if settings:
        file = adapter / "adapter_config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | settings))
    errors = workspace.check(config | {"model.name": str(adapter)} | changes).errors
    assert [(each.key, words in each.message) for each in errors] == [(key, True)], errors


def test_a_hub_adapter_is_pinned_to_its_commit_and_pickles_are_refused(
    workspace, config, adapters, model, tmp_path, monkeypatch
):
    repository, commit = tmp_path / "hub/models--someone--adapter", "a" * 40
    snapshot = shutil.copytree(adapters["plain"], repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    file = snapshot / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"base_model_name_or_path": "/home/someone/base"}))
    config = config | {"model.name": "someone/adapter", "model.base": str(model()), "lora.dropout": 0.1}
    report = workspace.check(config)
    assert report.ok, report.errors
    adapter = report.recipe.adapter
    assert (adapter.start.revision, adapter.rank, adapter.dropout) == (commit, 3, 0.1)
    (snapshot / "adapter_model.safetensors").rename(snapshot / "adapter_model.bin")
    assert "Pickled weights are never opened" in workspace.check(config).errors[0].message


def test_a_hub_adapter_is_downloaded_whole_or_refused(adapters, tmp_path, monkeypatch):
    shutil.copytree(adapters["new tokens"], tmp_path / "hub/owner/adapter")
    asked = ModelConfig(name="owner/adapter")

    def cut_short(*_arguments, **_options):
        raise OSError("the connection was lost")

    with hub.serving(tmp_path / "hub") as server:
        monkeypatch.setattr(constants, "ENDPOINT", server.address)
        address = server.address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", address)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        found = locate(asked)[1]
        assert (found.source.revision, (found.folder / "chat_template.jinja").read_text()) == (hub.COMMIT, TEMPLATE)
        monkeypatch.setattr(huggingface_hub, "snapshot_download", cut_short)
        with pytest.raises(InputError, match=r"could not be downloaded.*connection was lost"):
            locate(asked)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert locate(asked)[1] == found
