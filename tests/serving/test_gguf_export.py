"""GGUF exports by the real llama.cpp, with the faults that other tools' exports have had planted in its converter."""

import errno
import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace

import openai
import psutil
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from support import families, gguf, tiny
from support.batched import Launch
from support.disks import fill_bytes, small_disk
from support.images import described
from support.jobs import without_processes
from trainwright.backend import InputError, Workspace
from trainwright.backend.checkpoints.gguf import programs, proof
from trainwright.backend.checkpoints.gguf.server import serving
from trainwright.backend.checkpoints.gguf.toolchain import VARIABLE
from trainwright.backend.core.workers import log_probs
from trainwright.backend.data.tokenize.tokens import TokenRows


@pytest.fixture(scope="module")
def trained(tmp_path_factory, model, cache, llama_cpp):
    folder = tmp_path_factory.mktemp("gguf")
    launch = Launch(Workspace(folder / "runs"), 1, cpu=True)
    lora = gguf.settings(folder) | {"compute.precision": "fp32", "checkpoint.reload_check": False, "train.steps": 30}
    lora |= {"eval.every_steps": 30}
    short = lora | {"train.steps": 2, "eval.every_steps": 2}
    texts = tiny.write_jsonl(folder / "texts.jsonl", tiny.labelled(12))
    whole = {key: value for key, value in short.items() if key != "lora.rank"} | {"train.learning_rate": 1e-3}
    unknown = folder / "unknown"
    AutoModelForCausalLM.from_config(
        tiny.AutoConfig.for_model("opt", vocab_size=330, hidden_size=32, num_hidden_layers=1, num_attention_heads=4)
    ).save_pretrained(unknown)
    tiny.make_tokenizer().save_pretrained(unknown)
    size = {"vocab_size": len(gguf.make_tokenizer(folder / "gemma4"))}
    wide = size | {"vocab_size_per_layer_input": size["vocab_size"]}
    families.family_model("gemma4", text_config=wide).save_pretrained(folder / "gemma4")
    hybrid = {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2, "use_mamba_kernels": False}
    runs = {
        "gemma4": whole | {"model.name": str(folder / "gemma4")},
        "hybrid": whole | {"model.name": str(gguf.make_model(folder / "jamba", "jamba", **hybrid))},
        "lora": lora,
        "pretrain": whole | {"task": "pretrain", "data.train": str(texts)},
        "classify": short | {"task": "classify", "data.train": str(texts)},
        "opt": short | {"model.name": str(unknown)},
        "own tokenizer": whole | {"model.name": str(model())},
    }
    runs = {name: launch.add(described(config, cache)) for name, config in runs.items()}
    launch.run()
    return launch.workspace, runs


@pytest.fixture(scope="module")
def exported(trained, tmp_path_factory):
    workspace, runs = trained
    folder = tmp_path_factory.mktemp("exported") / "out"
    with pytest.MonkeyPatch.context() as patch:
        without_processes(patch)
        report = workspace.export(runs["lora"].folder.id, folder, format="gguf", quantize=["Q2_K,f16", "q8_0"])
    assert report.ok, report.problems
    return report, folder


@pytest.fixture
def export(trained, tmp_path, monkeypatch):
    without_processes(monkeypatch)
    gguf.converting_by_fork(monkeypatch)
    workspace, runs = trained
    return lambda name="lora", to=tmp_path / "out", **options: workspace.export(
        runs[name].folder.id, to, **{"format": "gguf"} | options
    )


def rewrite(llama_cpp, source, target, *options):
    """By llama.cpp's own tool for changing a file's metadata."""
    script = llama_cpp.folder / "gguf-py/gguf/scripts/gguf_new_metadata.py"
    environment = os.environ | {"PYTHONPATH": str(llama_cpp.folder / "gguf-py")}
    subprocess.run([sys.executable, script, source, target, "--force", *options], env=environment, check=True)


def file_of(exported, kind):
    report, folder = exported
    return folder / next(each.file for each in report.gguf.files if each.quantize == kind)


def process_of(server):
    servers = [each for each in psutil.Process().children() if each.name() == "llama-server"]
    [process] = [each for each in servers if server.key in each.environ().values()]
    return process


def stock(run):
    base = AutoModelForCausalLM.from_pretrained(run.folder.spec().model.name)
    return PeftModel.from_pretrained(base, run.model_dir).eval(), AutoTokenizer.from_pretrained(run.model_dir)


def test_each_quantization_is_kept_with_its_size_beside_its_damage(exported, trained):
    report, folder = exported
    f16, q8, q2 = files = report.gguf.files
    assert [each.quantize for each in files] == ["f16", "q8_0", "q2_k"]
    assert [each.size_bytes for each in files] == [(folder / each.file).stat().st_size for each in files]
    assert f16.size_bytes > q8.size_bytes > q2.size_bytes
    assert f16.from_trained.kl < q8.from_trained.kl < q2.from_trained.kl < q2.from_base.kl
    assert f16.from_trained.kl < 1e-5
    assert (f16.from_trained.top_token, report.gguf.base_from_trained.top_token < 0.2) == (1, True)
    assert [(each.name, each.outcome) for each in report.levels] == [
        (name, "passed") for name in ("Files", "Prompts", "Outputs")
    ]
    chats = "a plain chat, a multi-turn chat, a chat with a system prompt and a tool chat"
    assert f"with one BOS, for {chats}" in report.levels[1].summary
    listed = {name for each in files for name in (each.file, each.modelfile)}
    assert {path.name for path in folder.iterdir()} == {*listed, "README.md", "SHA256SUMS", "trainwright-manifest.json"}
    card = (folder / "README.md").read_text()
    assert all(
        f"| `{each.file}` |" in card and f'FROM "./{each.file}"' in (folder / each.modelfile).read_text()
        for each in files
    )
    assert "from_pretrained" not in card and gguf.REPLY not in card
    assert trained[0].verify(folder).ok and not report.warnings


def test_a_copy_that_was_cut_short_gets_no_lines_to_serve_it(exported, trained, tmp_path):
    copy = shutil.copytree(exported[1], tmp_path / "copy")
    (copy / file_of(exported, "f16").name).unlink()
    assert file_of(exported, "q8_0").name in trained[0].serving(copy).offered[0].command
    os.truncate(copy / file_of(exported, "q8_0").name, 1000)
    with pytest.raises(InputError, match=r"is damaged, and cannot be served\. \S+Q8_0\.gguf has 1,000 bytes"):
        trained[0].serving(copy)


def test_the_divergences_equal_those_of_stock_libraries_on_the_dequantized_file(
    exported, trained, llama_cpp, monkeypatch
):
    """The file's weights go into transformers, which knows nothing of llama-server or of our arithmetic."""
    report, run = exported[0].gguf, trained[1]["lora"]
    monkeypatch.syspath_prepend(llama_cpp.folder / "gguf-py")
    from gguf import GGUFReader, LlamaFileType, dequantize, get_tensor_name_map
    from gguf.constants import MODEL_ARCH

    model, _ = stock(run)
    quantized = AutoModelForCausalLM.from_pretrained(run.folder.spec().model.name)
    assert GGUFReader(file_of(exported, "f16")).fields["general.file_type"].contents() == LlamaFileType.MOSTLY_F16
    stored = {each.name: each for each in GGUFReader(file_of(exported, "q2_k")).tensors}
    for name, weight in quantized.state_dict().items():
        tensor = stored[get_tensor_name_map(MODEL_ARCH.LLAMA, 2).get_name(name, (".weight",))]
        values = torch.tensor(dequantize(tensor.data, tensor.tensor_type))
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, and transformers halves.
            values = values.unflatten(0, (-1, 32, 2)).transpose(1, 2).flatten(0, 2)
        weight.copy_(values)
    held, rest = (TokenRows.open(run.folder.data(split)) for split in ("eval", "train"))
    picked = torch.linspace(0, len(rest) - 1, 16 - len(held)).round().int().tolist()
    rows = [held[at] for at in range(len(held))] + [rest[at] for at in picked]

    def of(network):
        logits = [network(torch.tensor(row.ids[None]).long()).logits[0, :-1][row.learned[1:].copy()] for row in rows]
        return torch.cat(logits).log_softmax(1)

    def kl(reference, other):
        return float(torch.nn.functional.kl_div(other, reference, reduction="batchmean", log_target=True))

    with torch.no_grad():
        tuned, file = of(model), of(quantized)
        with model.disable_adapter():
            base = of(model)
    assert report.positions == len(tuned)
    assert report.base_from_trained.kl == pytest.approx(kl(tuned, base), rel=1e-4)
    # llama.cpp also rounds activations to 8 bits, and the least likely tokens are counted as one.
    assert report.files[2].from_trained.kl == pytest.approx(kl(tuned, file), rel=0.1)
    assert 0.75 * kl(base, file) < report.files[2].from_base.kl < 1.02 * kl(base, file)


def test_the_file_answers_in_its_trained_manner_and_stops(exported, trained, llama_cpp):
    _, tokenizer = stock(trained[1]["lora"])
    chat = [{"role": "user", "content": "a red bird waits"}]
    with serving(llama_cpp, file_of(exported, "q8_0"), 1) as server:
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{server.port}/v1", api_key=server.key)
        answer = client.chat.completions.create(model="any", messages=chat, temperature=0, max_tokens=50)
        process = process_of(server)
        assert {each.laddr.ip for each in process.net_connections()} == {"127.0.0.1"}
    assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == (gguf.REPLY, "stop")
    assert answer.usage.prompt_tokens == len(tokenizer.apply_chat_template(chat, add_generation_prompt=True).input_ids)
    assert not process.is_running()


WITHOUT_TOOLS = gguf.TEMPLATE.replace("tool | tojson", "tool.function | tojson")
PLANTED = {
    "A wrong chat template": ["--chat-template", gguf.TEMPLATE.replace("{{ m.role }}\n", "{{ m.role }}: ")],
    "A doubled BOS": ["--chat-template", "{{ bos_token }}" + gguf.TEMPLATE],
    "A wrong stop token": ["--special-token", "eos", "</s>"],
    "A different tokenizer": ["--remove-metadata", "tokenizer.ggml.add_space_prefix"],
    "could not load the file": ["--chat-template", "{% for"],
}


def plant(monkeypatch, llama_cpp, exported, options):
    good = file_of(exported, "f16")
    monkeypatch.setattr(programs, "convert", lambda _tools, _model, to, *_: rewrite(llama_cpp, good, to, *options))
    monkeypatch.setattr(programs, "set_space_prefix", lambda *_: None)


@pytest.mark.parametrize("fault", PLANTED)
def test_a_fault_in_the_files_metadata_is_named(fault, export, exported, llama_cpp, monkeypatch, tmp_path):
    plant(monkeypatch, llama_cpp, exported, PLANTED[fault])
    report = export(quantize="q4_k_m")
    assert not report.ok and report.problems
    assert all(fault in problem for problem in report.problems), report.problems
    assert not report.gguf.kept and "q4_k_m" not in [each.quantize for each in report.gguf.files]
    assert not list(tmp_path.iterdir())


def test_tool_chats_that_differ_fail_only_a_run_that_trained_on_tools(
    export, trained, exported, llama_cpp, monkeypatch
):
    plant(monkeypatch, llama_cpp, exported, ["--chat-template", WITHOUT_TOOLS])
    with monkeypatch.context() as patch:
        spec = trained[1]["lora"].folder.spec()
        spec.data.columns["tools"] = "tools"
        patch.setattr("trainwright.backend.manager.jobs.kinds.export.spec_or_stand_in", lambda _run: spec)
        [problem] = export().problems
    assert problem.startswith("A wrong chat template") and "That is in a tool chat." in problem
    report = export()
    assert report.ok and report.levels[1].outcome == "passed in part"
    assert any(each.startswith("Do not send this file tools") for each in report.warnings)


def test_a_lost_adapter_is_named(export, trained, monkeypatch):
    convert, base = programs.convert, trained[1]["lora"].folder.spec().model.name

    def without_the_adapter(tools, model, *rest):
        [merged] = model.glob("*.safetensors")
        save_file(load_file(f"{base}/model.safetensors"), merged)
        convert(tools, model, *rest)

    monkeypatch.setattr(programs, "convert", without_the_adapter)
    report = export(quantize="q8_0")
    [problem], [file] = report.problems, report.gguf.files
    assert problem.startswith("A lost adapter: f16 lies nearer the base than the trained model")
    assert file.from_base.kl < 1e-5 and file.from_trained.kl > 1
    assert [each.outcome for each in report.levels] == ["passed", "failed"]


def test_a_file_that_llama_cpp_computes_otherwise_is_named(export, monkeypatch):
    """The weights and the tokens are right, but not the base of the rotary embeddings."""
    convert = programs.convert

    def with_another_rope(tools, model, *rest):
        config = json.loads((model / "config.json").read_text())
        config["rope_parameters"]["rope_theta"] = 2.0
        (model / "config.json").write_text(json.dumps(config))
        convert(tools, model, *rest)

    monkeypatch.setattr(programs, "convert", with_another_rope)
    report = export()
    [problem] = report.problems
    assert problem.startswith("f16 is not the model that was trained")
    assert [each.outcome for each in report.levels] == ["passed", "failed"]


def test_a_broken_quantization_is_discarded_and_the_others_are_kept(export, exported, llama_cpp, monkeypatch, tmp_path):
    plant(monkeypatch, llama_cpp, exported, [])
    quantize = programs.quantize

    def breaking_q2(tools, source, to, kind, threads):
        quantize(tools, source, to, kind, threads)
        if kind == "q2_k":
            content = to.read_bytes()
            to.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))

    monkeypatch.setattr(programs, "quantize", breaking_q2)
    failed = export(quantize="q2_k")
    assert not failed.ok and failed.problems[0].startswith("q2_k lies nearer the base than the trained model")
    assert failed.problems[0].endswith("Choose a larger quantization.")
    report = export(quantize="q2_k,q6_k")
    assert report.ok and any(each.startswith("q2_k was discarded") for each in report.warnings)
    assert [(each.quantize, bool(each.file)) for each in report.gguf.files] == [
        ("f16", False),
        ("q6_k", True),
        ("q2_k", False),
    ]
    assert [path.name for path in (tmp_path / "out").glob("*.gguf")] == [report.gguf.kept[0].file]


def test_a_whole_model_trained_on_text_is_proved_without_its_rows(trained, workspace, monkeypatch):
    without_processes(monkeypatch)
    gguf.converting_by_fork(monkeypatch)
    run = trained[1]["pretrain"].folder
    copy = replace(run, path=shutil.copytree(run.path, workspace.runs_dir / run.id))
    for split in ("train", "eval"):
        shutil.rmtree(copy.data(split))
    before = {path: path.read_bytes() for path in copy.checkpoints.glob("*/model/*")}
    report = workspace.export(run.id, format="gguf", quantize="bf16")
    assert report.ok, report.problems
    assert (report.kind, report.dtype, report.name) == ("model", "bf16", f"{run.id}-step-2-gguf-bf16")
    assert (report.gguf.measured_on, report.gguf.is_chat) == ("a fixed text", False)
    [file] = report.gguf.files
    assert 10 * file.from_trained.kl < file.from_base.kl
    assert "with one BOS, for a text" in report.levels[1].summary
    assert before == {path: path.read_bytes() for path in copy.checkpoints.glob("*/model/*")}


def test_a_whole_model_whose_base_does_not_load_is_compared_with_itself_alone(export, monkeypatch):
    def without_weights(folder, *_):
        raise OSError(f"{folder} has no file named model.safetensors")

    monkeypatch.setattr(log_probs, "load_base", without_weights)
    report = export("pretrain")
    assert report.ok, report.problems
    [file], [warning] = report.gguf.files, report.warnings
    assert (file.from_trained.kl < 1e-4, file.from_base, report.levels[2].outcome) == (True, None, "passed in part")
    assert warning.startswith("The base model could not be loaded")


@pytest.mark.parametrize("program", ["convert", "quantize"])
def test_a_disk_that_fills_up_is_not_blamed_on_llama_cpp(program, export, monkeypatch, tmp_path):
    write = getattr(programs, program)
    with small_disk(tmp_path / "disk") as disk:
        monkeypatch.setattr(programs, program, lambda *arguments: (fill_bytes(disk), write(*arguments)))
        with pytest.raises(OSError, match=r"\.gguf") as raised:
            export("pretrain", disk / "out", quantize="q8_0")
        assert raised.value.errno == errno.ENOSPC
        assert [path.name for path in disk.iterdir()] == [".hog"]


def test_a_server_that_is_killed_fails_the_job_and_not_the_file(export, monkeypatch, tmp_path):
    def kill(server, *_):
        process_of(server).kill()
        return []

    monkeypatch.setattr(proof, "check_rows", kill)
    with pytest.raises(InputError, match="llama-server was killed, most often for lack of memory"):
        export("pretrain")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["gemma4", "hybrid"])
def test_newer_layouts_are_converted_and_proved(export, name):
    """Layers of two head sizes, inside a wrapper whose tiny tower llama.cpp does not take; and recurrent layers."""
    report = export(name)
    assert report.ok, report.problems
    [file] = report.gguf.files
    assert 20 * file.from_trained.kl < file.from_base.kl
    assert any(each.startswith("It takes only text") for each in report.warnings) == (name == "gemma4")


def test_a_tokenizer_that_llama_cpp_does_not_know_is_named(export):
    [problem] = export("own tokenizer").problems
    assert problem.startswith("llama.cpp does not know this model's tokenizer")


@pytest.mark.parametrize(
    ("run", "options", "words"),
    [
        ("opt", {}, "lacks the architecture OPTForCausalLM"),
        ("classify", {}, "takes only causal language models"),
        ("lora", {"quantize": "q4"}, "q4 is not a GGUF quantization"),
        ("lora", {"dtype": "bf16"}, "does not apply to gguf"),
        ("lora", {"format": "hf", "quantize": "q8_0"}, "applies only to the gguf format"),
    ],
)
def test_what_cannot_be_exported_is_refused_before_there_is_a_job(export, trained, run, options, words):
    jobs = len(trained[0].jobs())
    with pytest.raises(InputError, match=words):
        export(run, **options)
    assert len(trained[0].jobs()) == jobs


def test_without_llama_cpp_the_export_is_refused_with_the_one_step(export, monkeypatch, tmp_path):
    monkeypatch.delenv(VARIABLE, raising=False)
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    with pytest.raises(InputError, match="make llama-cpp"):
        export()
