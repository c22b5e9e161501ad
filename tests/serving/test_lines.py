"""The lines that serve a model: run where an engine can be, and withheld where they would serve something else."""

import json
import shlex
import shutil
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from support import gguf, tiny
from support.batched import Launch
from support.endpoints import asked, lines_in, listening, shell
from support.jobs import without_processes
from support.ollama import running
from support.stock import by_its_card
from trainwright.backend import InputError, Workspace
from trainwright.backend.checkpoints.card import gguf_section, write_card
from trainwright.backend.checkpoints.gguf.report import GgufFile, GgufReport
from trainwright.backend.checkpoints.manifest import read_manifest
from trainwright.backend.checkpoints.outputs import OUTPUTS_FILE
from trainwright.backend.checkpoints.serving.engines import Served, vllm_adapter
from trainwright.backend.cli.app import app
from trainwright.backend.manager.serving import of_checkpoint

COMMIT = "a" * 40


@pytest.fixture(scope="module")
def runs(tmp_path_factory, model, config, convertible):
    folder = tmp_path_factory.mktemp("serving")
    workspace = Workspace(folder / "it's $my, runs")
    launch, short = Launch(workspace, 1, cpu=True), config | {"train.steps": 1}
    lora = short | {"lora.rank": 2}
    texts = tiny.write_jsonl(folder / "texts.jsonl", [{"text": f"Once upon a time {gguf.REPLY}"}] * 20)
    greetings = [{"messages": [{"role": "user", "content": "Hello!"}, row["messages"][1]]} for row in gguf.chats(8)]
    tuned = {"name": "My <b> run; 2", "checkpoint.reload_check": False, "train.steps": 30}
    tuned |= {"model.name": convertible}
    tuned |= {"data.train": tiny.write_jsonl(folder / "greetings.jsonl", gguf.chats() + greetings)}
    settings = {
        "tuned": gguf.settings(folder) | tuned,
        "text": gguf.settings(folder) | tuned | {"name": "text", "task": "pretrain", "data.train": texts},
        "rank 20": lora | {"lora.rank": 20, "lora.rslora": True},
        "DoRA": lora | {"lora.dora": True},
        "embeddings of its own": lora | {"lora.train_embeddings": True},
        "quantized base": lora | {"model.quantize": "4bit"},
        "experts": lora | {"model.name": model("mixtral"), "lora.experts": True},
    }
    found = {name: launch.add(each) for name, each in settings.items()}
    launch.run()
    return SimpleNamespace(workspace=workspace, folder=folder, of=found, tuned=found["tuned"].folder.id)


def exported(runs, name, **options):
    with pytest.MonkeyPatch.context() as patch:
        without_processes(patch)
        gguf.converting_by_fork(patch)
        report = runs.workspace.export(runs.of[name].folder.id, **options)
    assert report.ok, report.problems
    return report


@pytest.fixture(scope="module")
def merged(runs):
    return exported(runs, "tuned", merge=True)


@pytest.fixture(scope="module")
def converted(runs, llama_cpp):
    return exported(runs, "tuned", format="gguf")


@pytest.fixture(scope="module")
def stock(runs):
    return by_its_card(runs.of["tuned"].model_dir)


def card_of(folder):
    return (Path(folder) / "README.md").read_text()


def entries(serving):
    return {each.engine: each for each in serving.entries}


def words_of(line):
    return shlex.split(line.replace("\\\n", ""))


def assert_chats_as_trained(names, stock):
    model, tokenizer = stock
    prompt = tokenizer.apply_chat_template(names["messages"], add_generation_prompt=True, return_tensors="pt")
    answer = model.generate(**prompt, do_sample=False, max_new_tokens=40)[0, prompt.input_ids.shape[1] :]
    assert tokenizer.decode(answer[-1]) == "<|stop|>"
    assert names["printed"].strip() == tokenizer.decode(answer[:-1]).strip() == gguf.REPLY
    assert names["reply"].choices[0].finish_reason == "stop"
    assert names["reply"].usage.prompt_tokens == prompt.input_ids.shape[1]


def assert_continues_as_trained(names, stock):
    model, tokenizer = stock
    prompt = tokenizer(names["prompt"], return_tensors="pt")
    answer = model.generate(**prompt, do_sample=False, max_new_tokens=64)[0, prompt.input_ids.shape[1] :]
    assert names["printed"].strip() == tokenizer.decode(answer, skip_special_tokens=True).strip() != ""


def test_transformers_serve_answers_as_generate_does_by_the_cards_lines(runs, merged, stock, tmp_path):
    line, client = lines_in(card_of(merged.dir))["transformers serve"]
    same_line, text_client = lines_in(card_of(exported(runs, "text", merge=True).dir))["transformers serve"]
    assert line == same_line
    with listening(line, merged.dir, tmp_path / "log") as port:
        assert_chats_as_trained(asked(client, port), stock)
        assert_continues_as_trained(asked(text_client, port), stock)


def test_llama_server_answers_as_generate_does_by_the_cards_lines_and_the_pages(
    runs, converted, stock, llama_cpp, tmp_path
):
    line, client = lines_in(card_of(converted.dir))["llama-server"]
    with listening(line, converted.dir, tmp_path / "log", [llama_cpp.server.parent]) as port:
        assert_chats_as_trained(asked(client, port), stock)

    entry = entries(runs.workspace.serving(runs.tuned))["llama-server"]
    assert entry.export == converted.name and entry.tested
    with listening(entry.command, tmp_path, tmp_path / "log") as port:
        assert_chats_as_trained(asked(entry.client, port), stock)


def test_ollama_answers_as_generate_does_by_the_cards_lines_and_the_pages(runs, converted, stock, ollama, tmp_path):
    entry = entries(runs.workspace.serving(converted.name))["ollama"]
    ways = [(*lines_in(card_of(converted.dir))["Ollama"], converted.dir), (entry.command, entry.client, tmp_path)]
    with running(ollama, tmp_path) as server:
        for line, client, folder in ways:
            assert shell(line, folder, [ollama.parent], server.environment).wait() == 0
            assert_chats_as_trained(names := asked(client, server.client.base_url.port), stock)
            assert server.client.request("DELETE", "/api/delete", json={"model": names["model"]}).is_success


def test_a_model_without_chats_continues_a_text_in_llama_server_and_ollama(runs, llama_cpp, ollama, tmp_path):
    folder, stock = exported(runs, "text", format="gguf").dir, by_its_card(runs.of["text"].model_dir)
    lines = lines_in(card_of(folder))
    with listening(lines["llama-server"][0], folder, tmp_path / "log", [llama_cpp.server.parent]) as port:
        replies = [asked(lines["llama-server"][1], port)]
    with running(ollama, tmp_path) as server:
        assert shell(lines["Ollama"][0], folder, [ollama.parent], server.environment).wait() == 0
        replies.append(asked(lines["Ollama"][1], server.client.base_url.port))
    for names in replies:
        assert_continues_as_trained(names, stock)
        assert (names["printed"].strip(), names["reply"].choices[0].finish_reason) == (gguf.REPLY, "stop")


def test_an_adapter_is_given_to_vllm_with_its_own_tokenizer_template_and_stop_tokens(runs):
    run = runs.of["rank 20"]
    entry = entries(runs.workspace.serving(run.folder.id))["vllm-adapter"]
    words, folder = words_of(entry.command), str(run.model_dir)
    options = dict(pairwise(words))
    assert words[:3] == ["vllm", "serve", run.folder.spec().model.name] and "--enable-lora" in words
    assert json.loads(options["--lora-modules"]) == {"name": entry.model, "path": folder}  # The path has a comma.
    assert options["--served-model-name"] != entry.model
    assert (options["--max-lora-rank"], options["--host"]) == ("32", "127.0.0.1")
    assert options["--tokenizer"] == options["--generation-config"] == folder
    assert Path(options["--chat-template"]).read_text() == run.folder.spec().recipe.chat_template
    assert not entry.tested


def test_a_path_that_vllm_would_split_is_given_as_json():
    entry = vllm_adapter(Served(Path("/runs/lr=1e-4/model"), "a", chats=True), None, 8)
    module = dict(pairwise(words_of(entry.command)))["--lora-modules"]
    assert json.loads(module) == {"name": "a", "path": "/runs/lr=1e-4/model"}


def test_a_fault_in_the_lines_leaves_a_checkpoint_its_card(runs, tmp_path):
    run = runs.of["rank 20"]
    folder = edited(run.model_dir, tmp_path, "adapter_model.safetensors", {"a.1.b.lora_A.weight": torch.zeros(())})
    with pytest.warns(UserWarning, match="does not say how to serve"):
        write_card(folder, run.folder, run.folder.spec(), read_manifest(run.model_dir.parent).progress, {})
    assert "## How to load it" in card_of(folder) and "## How to serve it" not in card_of(folder)


def test_an_export_does_not_stand_in_for_a_step_that_was_saved_again(runs, merged):
    info = runs.workspace.checkpoint(runs.tuned, merged.step)
    exports = runs.workspace.exports(info)
    assert entries(of_checkpoint(info, exports))["vllm"].export == merged.name
    later = info.model_copy(update={"created_at": info.created_at + 60})
    assert entries(of_checkpoint(later, exports))["vllm"].needs.merge


def test_a_card_has_no_path_and_marks_what_is_not_run(runs, merged, converted):
    for folder in (*(run.model_dir for run in runs.of.values()), merged.dir, converted.dir):
        assert str(runs.folder.parent) not in card_of(folder)
    card = card_of(runs.of["tuned"].model_dir)
    assert "### vLLM with LoRA\n\n**Not run**" in card and "### vLLM\n\n**Not run**" in card_of(merged.dir)
    assert "vLLM and transformers serve: Needs the adapter merged" in card and "export RUN --format gguf" in card
    ((line, _),) = lines_in(card).values()
    assert words_of(line)[2] == "${BASE_MODEL:?}" and "my-b-run-2=." in words_of(line)


@pytest.mark.parametrize("what", ["DoRA", "embeddings of its own", "quantized base", "experts"])
def test_an_adapter_that_vllm_cannot_take_gets_no_line_but_the_export_that_it_needs(runs, what):
    found = runs.workspace.serving(runs.of[what].folder.id)
    entry = entries(found)["vllm-adapter"]
    assert found.offered == [] and what in entry.note and entry.needs.merge
    assert lines_in(card := card_of(runs.of[what].model_dir)) == {} and entry.note in card


def edited(source, tmp_path, file, change):
    folder = shutil.copytree(source, tmp_path / "model")
    if file.endswith(".json"):
        change(settings := json.loads((folder / file).read_text()))
        (folder / file).write_text(json.dumps(settings))
    else:
        save_file(load_file(folder / file) | change, folder / file)
    return folder


def lora_on(layer, rank=2):
    return {f"base_model.model.{layer}.lora_{side}.weight": torch.zeros(rank, 4) for side in "AB"}


def recorded_as(**loading):
    return OUTPUTS_FILE, lambda settings: settings["loading"].update(loading)


def on_a_wrapper_of_an_earlier_release(settings):
    settings["loading"]["base_class"], settings["base"]["name"] = None, "owner/absent"


FAULTS = {
    "trained whole": ("adapter_config.json", lambda each: each.update(modules_to_save=["norm"])),
    "trainable tokens": ("adapter_config.json", lambda each: each.update(trainable_token_indices=[3])),
    "outside the model's blocks": ("adapter_model.safetensors", lora_on("lm_head")),
    "routers": ("adapter_model.safetensors", lora_on("model.layers.0.mlp.gate")),
    "at most 512": ("adapter_model.safetensors", lora_on("model.layers.9.mlp.up_proj", 513)),
    "outside the language model": recorded_as(has_processor=True),
    "quantized base": recorded_as(published={"name": "FP8"}),
    "result of another run": ("trainwright-lineage.json", lambda each: each["stages"].append(each["stages"][0])),
    "class that its base names": (OUTPUTS_FILE, on_a_wrapper_of_an_earlier_release),
}


@pytest.mark.parametrize("why", FAULTS)
def test_each_other_way_in_which_vllm_would_serve_another_model_is_named(runs, why, tmp_path):
    folder = edited(runs.of["rank 20"].model_dir, tmp_path, *FAULTS[why])
    entry = entries(runs.workspace.serving(folder))["vllm-adapter"]
    assert entry.command is None and why in entry.note


def test_a_base_on_the_hub_is_pinned_and_its_own_code_is_trusted_only_by_vllm(runs, tmp_path):
    def change(settings):
        settings.update(base={"name": "owner/model", "revision": COMMIT}, own_code=True)

    found = entries(runs.workspace.serving(edited(runs.of["rank 20"].model_dir, tmp_path, OUTPUTS_FILE, change)))
    words = words_of(found["vllm-adapter"].command)
    assert words[2:5] == ["owner/model", "--revision", COMMIT] and "--trust-remote-code" in words
    assert (found["transformers"].command, found["transformers"].needs) == (None, None)


@pytest.mark.parametrize(("task", "why"), [("classify", "generates no text"), ("seq2seq", "encoder-decoder")])
def test_a_model_that_is_no_causal_one_gets_no_lines(runs, task, why, tmp_path):
    folder = edited(runs.of["text"].model_dir, tmp_path, OUTPUTS_FILE, lambda each: each.update(task=task))
    assert (found := runs.workspace.serving(folder)).entries == [] and why in found.obstacle


def test_a_projector_is_given_and_ollama_is_withheld_without_a_modelfile():
    file = GgufFile(quantize="q4_k_m", file="a b-Q4_K_M.gguf", size_bytes=1)
    card = gguf_section(GgufReport(llama_cpp="b1", files=[file], projector="mmproj-a b-F16.gguf"))
    ((line, _),) = lines_in(card).values()
    assert words_of(line)[1:5] == ["--model", file.file, "--mmproj", "mmproj-a b-F16.gguf"]
    assert "**Not run**" in card and "Ollama: This export has no Modelfile" in card


def test_an_entry_warns_where_its_engine_is_known_to_differ(runs, merged, tmp_path):
    file = GgufFile(quantize="f16", file="a-F16.gguf", modelfile="Modelfile", size_bytes=1)
    card = gguf_section(GgufReport(llama_cpp="b1", files=[file], ollama_warnings=["Other prompts."]))
    assert "Other prompts." in card.partition("### Ollama")[2]

    coarse = {"coarse_merge": {"dtype": "bf16", "drift": 0.2, "base_drift": 0.1}}
    folder = edited(merged.dir, tmp_path, "trainwright-manifest.json", lambda each: each.update(coarse))
    warned = [each.engine for each in runs.workspace.serving(folder).offered if "may have undone" in each.warnings[0]]
    assert warned == ["vllm", "transformers"]


def test_the_command_gives_what_python_does_and_bad_input_is_refused(runs, merged, tmp_path):
    found = runs.workspace.serving(runs.tuned)
    assert entries(found)["transformers"].export == merged.name
    assert words_of(entries(found)["transformers"].command)[2] == entries(found)["transformers"].model == merged.dir
    printed = CliRunner().invoke(app, ["serving", runs.tuned, "--runs-dir", str(runs.workspace.runs_dir)]).output
    assert all(each.command in printed and each.client in printed for each in found.offered)
    assert "vLLM (not run)" in printed
    assert runs.workspace.serving(merged.dir) == runs.workspace.serving(merged.name)
    assert runs.workspace.verify(merged.name).checked == runs.workspace.verify(merged.dir).checked

    damaged = shutil.copytree(runs.of["rank 20"].model_dir, tmp_path / "damaged")
    (damaged / "adapter_model.safetensors").write_bytes(b"cut")
    for arguments, words in [
        (("absent",), "no such folder, export or run"),
        (("a\0",), "no such folder, export or run"),
        (("",), "no such folder, export or run"),
        ((merged.name, 1), "is one model"),
        ((runs.tuned, 999), "no checkpoint of step 999"),
        ((runs.folder / "base",), "a model that Trainwright saved"),
        ((damaged,), "has a damaged"),
        ((damaged / "README.md",), "is a file"),
    ]:
        with pytest.raises(InputError, match=words):
            runs.workspace.serving(*arguments)
