"""Verifying and repairing folders that other tools wrote. Stock transformers and peft say what is really wrong."""

import functools
import hashlib
import json
import shutil
import tracemalloc

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoModelForSequenceClassification

from support import tiny
from support.damage import add_a_token, rewrite, set_values
from trainwright.backend import InputError
from trainwright.backend.checkpoints.repair import repair
from trainwright.backend.checkpoints.tensors import Scan, same_values, stored_tensors
from trainwright.backend.checkpoints.verify import architecture
from trainwright.backend.checkpoints.verify.verification import verify_folder
from trainwright.backend.core.workers.dry_load import dry_load

IDS = torch.arange(4, 14)[None]
NORM, EMBEDDINGS, HEAD = "model.norm.weight", "model.embed_tokens.weight", "lm_head.weight"
INDEX = "model.safetensors.index.json"


@pytest.fixture(autouse=True)
def asked(monkeypatch):
    """The core's function is called here, which spares each question a process of its own."""
    questions = []

    def ask(question):
        questions.append(question)
        return dry_load(architecture.FitRequest.model_validate_json(question.model_dump_json()))

    monkeypatch.setattr(architecture, "ask_core", ask)
    return questions


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A healthy folder, which stops on its template's end of turn. An adapter's base is another of them."""

    @functools.cache
    def make(kind):
        folder = tmp_path_factory.mktemp(kind.replace(" ", "-"))
        if kind == "sharded":
            shutil.copytree(make("llama"), folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors"))
            stock(make("llama")).save_pretrained(folder, max_shard_size="30KB")
        elif kind.endswith(" lora"):
            classifies = kind == "bert lora"
            base = make(kind.split()[0])
            network = (
                AutoModelForSequenceClassification.from_pretrained(base, num_labels=5) if classifies else stock(base)
            )
            targets = ["query", "value"] if classifies else ["q_proj", "v_proj"]
            task = "SEQ_CLS" if classifies else "CAUSAL_LM"
            model = peft.get_peft_model(network, peft.LoraConfig(task_type=task, r=4, target_modules=targets))
            for name, value in model.named_parameters():
                if "lora_B" in name:
                    torch.nn.init.normal_(value, std=0.1)
            model.save_pretrained(folder)
            tiny.make_tokenizer().save_pretrained(folder)
        else:
            tiny.make_model(folder, kind, eos_token_id=3)
        return folder

    return make


@pytest.fixture
def copy_of(original, tmp_path):
    return lambda kind: shutil.copytree(original(kind), tmp_path / "theirs")


def stock(folder):
    """Loaded by the libraries alone, with no tensor made up."""
    if (folder / "adapter_config.json").exists():
        return peft.AutoPeftModelForCausalLM.from_pretrained(folder)
    is_bert = "bert" in json.loads((folder / "config.json").read_text())["model_type"]
    kind = AutoModelForMaskedLM if is_bert else AutoModelForCausalLM
    model, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"]
    return model


def weights(change):
    def damage(folder):
        for file in folder.glob("*.safetensors"):
            rewrite(change)(file)

    return damage


def without(part):
    return weights(lambda all: {name: value for name, value in all.items() if part not in name})


def renamed(change):
    return weights(lambda all: {change(name): value for name, value in all.items()})


def changed(part, change):
    return weights(lambda all: {name: change(value) if part in name else value for name, value in all.items()})


def config(file="config.json", **values):
    return lambda folder: set_values(folder / file, **values)


def shard(folder):
    return sorted(folder.glob("*.safetensors"))[1]


def both(*damages):
    return lambda folder: [damage(folder) for damage in damages]


def digests(folder):
    return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in folder.iterdir()}


NO_BASE = config("adapter_config.json", base_model_name_or_path="nobody/nothing")
HEALTHY = {
    **{kind: (kind, both()) for kind in ("llama", "gpt2", "mixtral", "gpt_neox", "bert", "sharded")},
    **{kind: (kind, both()) for kind in ("llama lora", "bert lora", "mixtral lora")},
    "gamma and beta": (
        "bert",
        renamed(lambda name: name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")),
    ),
    "no name for the body": ("gpt2", renamed(lambda name: name.removeprefix("transformer."))),
    "an old mask of infinities": (
        "gpt_neox",
        weights(lambda all: all | {"gpt_neox.layers.0.attention.masked_bias": torch.tensor(-1e9).half()}),
    ),
    "a tie stored twice": ("llama", weights(lambda all: all | {HEAD: all[EMBEDDINGS].clone()})),
    "a tie stored as its head": ("llama", renamed(lambda name: HEAD if name == EMBEDDINGS else name)),
}


@pytest.mark.parametrize("case", HEALTHY)
def test_a_healthy_folder_passes(copy_of, case):
    kind, change = HEALTHY[case]
    change(folder := copy_of(kind))
    verdict = verify_folder(folder)
    assert verdict.problems == []
    assert "names and shapes compared" in verdict.levels[1].summary
    if kind != "bert lora":
        stock(folder)


LOST = {
    "dropped tensors": (
        "bert",
        without("self.value"),
        "4 tensors are missing: bert.encoder.layer.0.attention.self.val",
    ),
    "both names of a tie": ("llama", without(EMBEDDINGS), f"2 tensors are missing: {HEAD}, {EMBEDDINGS}"),
    "ZeRO-3": ("llama", changed("mlp", lambda _: torch.zeros(0)), "6 tensors are empty"),
    "one rank's share": ("llama", changed(NORM, lambda value: value[:16]), f"{NORM} ([16] for [32])"),
    "half an expert": ("mixtral", without("layers.0.block_sparse_moe.experts.1.w1"), "cannot be joined"),
    "a whole expert": ("mixtral", without("layers.0.block_sparse_moe.experts.1."), "not at the shape"),
    "too few layers in the config": ("llama", config(num_hidden_layers=1), "9 tensors are without a place"),
    "an impossible config": ("llama", config(hidden_size="wide"), "No model can be built"),
    "no config": ("llama", lambda folder: (folder / "config.json").write_text("["), "no readable config.json"),
    "a lost head": ("gpt_neox", without("embed_out"), "the head is lost"),
    "a classifier's head": ("bert", config(architectures=["BertForSequenceClassification"]), "the head is lost"),
    "NaN": ("llama", changed(NORM, lambda value: value * torch.nan), f"1 tensor is NaN or infinite: {NORM}"),
    "a missing shard": ("sharded", lambda folder: shard(folder).unlink(), ".safetensors is missing"),
    "a missing shard and index": (
        "sharded",
        lambda folder: [shard(folder).unlink(), (folder / INDEX).unlink()],
        "model-00002-of-",
    ),
    "a truncated shard": ("sharded", lambda at: shard(at).write_bytes(shard(at).read_bytes()[:-9]), "is truncated"),
    "an LFS pointer": (
        "sharded",
        lambda at: shard(at).write_text("version https://git-lfs.github.com/"),
        "git lfs pull",
    ),
    "two saves in one": ("llama", weights(lambda all: all | {f"module.{NORM}": all[NORM] + 1}), "more than once"),
    "a token without a row": ("llama", add_a_token, "1 token beyond the"),
    "a damaged tokenizer": ("llama", lambda at: (at / "tokenizer.json").write_text("{}"), "tokenizer's files are dam"),
    "an empty adapter": ("llama lora", weights(lambda _: {}), "The adapter is empty"),
    "an adapter under ZeRO-3": ("llama lora", changed("lora_", lambda _: torch.zeros(0)), "8 tensors are empty"),
    "an untrained adapter": ("llama lora", changed("lora_B", torch.zeros_like), "The adapter is untrained"),
    "an adapter's layer": ("llama lora", without("layers.1."), "4 tensors are missing"),
    "an adapter's rank": ("llama lora", config("adapter_config.json", r=8), "8 tensors are not at the shape"),
    "an adapter's targets": ("llama lora", config("adapter_config.json", target_modules=["q_proj"]), "without a place"),
    "an adapter's new token": ("llama lora", add_a_token, "1 token beyond the"),
    "an adapter's head": ("bert lora", without("classifier"), "classifier.weight. So the head is lost"),
    "an adapter's head, with no base": ("bert lora", both(NO_BASE, without("classifier")), "the head is lost"),
    "half a pair, with no base": (
        "llama lora",
        both(NO_BASE, without("0.self_attn.q_proj.lora_A")),
        "1 tensor is miss",
    ),
}


@pytest.mark.parametrize("case", LOST)
def test_a_loss_is_named_and_cannot_be_mended(copy_of, tmp_path, cache, case):
    kind, damage, named = LOST[case]
    damage(folder := copy_of(kind))
    verdict = verify_folder(folder, cache)
    assert not verdict.ok
    assert any(named in problem for problem in verdict.problems), verdict.problems
    with pytest.raises(InputError, match="cannot be mended") as refused:
        repair(folder, tmp_path / "mended", cache)
    assert named in str(refused.value)
    assert list(tmp_path.iterdir()) == [folder]


def test_what_is_called_missing_is_what_stock_transformers_makes_up(copy_of, asked):
    without("layer.1.output")(folder := copy_of("bert"))
    verify_folder(folder)
    _, report = AutoModelForMaskedLM.from_pretrained(folder, output_loading_info=True)
    assert dry_load(asked[0]).missing == sorted(report["missing_keys"]) != []


def prefix_the_index(folder):
    listed = json.loads((folder / INDEX).read_text())["weight_map"]
    set_values(folder / INDEX, weight_map={f"module.{name}": file for name, file in listed.items()})


STOP_ON_EOS = config("generation_config.json", eos_token_id=1)
MENDABLE = {
    "compile": ("llama", renamed("_orig_mod.{}".format), "wrapper's prefix"),
    "compiled blocks": ("llama", renamed(lambda name: name.replace(".mlp", "._orig_mod.mlp")), "wrapper's prefix"),
    "DDP": ("sharded", both(renamed("module.{}".format), prefix_the_index), "wrapper's prefix"),
    "a compiled adapter": ("llama lora", renamed("_orig_mod.{}".format), "wrapper's prefix"),
    "a live adapter's names": ("llama lora", renamed(lambda name: name[:-6] + "default.weight"), "wrapper's prefix"),
    "no index": ("sharded", lambda folder: (folder / INDEX).unlink(), f"{INDEX}, is missing"),
    "an index that leads outside": ("sharded", config(INDEX, weight_map={NORM: "../x.safetensors"}), "is damaged"),
    "the stop token": ("llama", STOP_ON_EOS, "ends with <|end|> (3), but generation_config.json stops on </s> (1)"),
    "the stop token of an old folder": (
        "llama",
        both(config(eos_token_id=1), lambda folder: (folder / "generation_config.json").unlink()),
        "but config.json stops on </s> (1)",
    ),
    "two faults": ("llama", both(STOP_ON_EOS, renamed("module._orig_mod.{}".format)), "wrapper's prefix"),
}


def contents(folder):
    """Each file's tensors' names, or its settings. An index is only noted, since it follows from the rest."""

    def read(file):
        if file.suffix == ".safetensors":
            return dict.fromkeys(load_file(file))
        return json.loads(file.read_text()) if file.suffix == ".json" and "index" not in file.name else {}

    return {file.name: read(file) for file in folder.iterdir()}


def replayed(files, changes):
    for change in changes:
        held = files.setdefault(change.file, {})
        if change.kind == "file left out":
            del files[change.file]
        elif change.kind == "setting changed":
            assert held.get(change.name) == json.loads(change.before or "null")
            held[change.name] = json.loads(change.after)
        elif change.name:
            held[change.name] = held.pop(change.before) if change.kind == "tensor renamed" else held[change.before]
    return files


@pytest.mark.parametrize("case", MENDABLE)
def test_a_mended_copy_gives_the_originals_outputs_in_stock_libraries(original, copy_of, tmp_path, cache, case):
    kind, damage, named = MENDABLE[case]
    damage(folder := copy_of(kind))
    assert any(named in problem for problem in verify_folder(folder, cache).problems)
    before = digests(folder)
    verdict = repair(folder, tmp_path / "mended", cache)
    assert verdict.ok
    assert verdict.checked[0].startswith("mended: ")
    assert digests(folder) == before
    assert replayed(contents(folder), verdict.changes) == contents(tmp_path / "mended")
    mended = stock(tmp_path / "mended")
    assert torch.equal(mended(IDS).logits, stock(original(kind))(IDS).logits)
    assert 3 in torch.tensor(mended.generation_config.eos_token_id)


@pytest.mark.parametrize("kind", ["llama", "bert"])
def test_a_head_that_left_its_embeddings_is_untied_in_the_copy(copy_of, tmp_path, kind):
    live = stock(folder := copy_of(kind))
    head = live.get_output_embeddings()
    head.weight = torch.nn.Parameter(head.weight + torch.randn_like(head.weight))
    name = next(name for name, value in live.named_parameters() if value is head.weight)
    weights(lambda all: all | {name: head.weight.data})(folder)
    assert "but they differ" in verify_folder(folder).problems[0]
    repair(folder, tmp_path / "mended")
    mended = stock(tmp_path / "mended")
    mended.tie_weights()  # As peft and the Trainer do, which would overwrite a head that was still marked as tied.
    assert torch.equal(mended(IDS).logits, live(IDS).logits)


def test_an_adapter_stops_as_its_base_does_until_it_has_a_generation_config(original, copy_of, tmp_path):
    STOP_ON_EOS(base := shutil.copytree(original("llama"), tmp_path / "base"))
    config("adapter_config.json", base_model_name_or_path=str(base))(folder := copy_of("llama lora"))
    assert "the base model's generation_config.json stops on </s>" in verify_folder(folder).problems[0]
    assert "peft does not read it" in repair(folder, tmp_path / "mended").checked[0]
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "mended").eos_token_id == [3, 1]


def test_repair_overwrites_nothing_and_leaves_a_healthy_folder_alone(copy_of, tmp_path):
    folder = copy_of("llama")
    with pytest.raises(InputError, match="nothing to mend"):
        repair(folder, tmp_path / "mended")
    STOP_ON_EOS(folder)
    (tmp_path / "empty").mkdir()
    for target, cause in ((folder, "already exists"), (tmp_path / "empty", "already exists"), (folder / "x", "inside")):
        with pytest.raises(InputError, match=cause):
            repair(folder, target)


def test_a_copy_that_fails_verification_is_not_kept(copy_of, tmp_path, monkeypatch):
    STOP_ON_EOS(folder := copy_of("llama"))
    monkeypatch.setattr(shutil, "copyfile", lambda source, copy: copy.write_bytes(source.read_bytes()[:50]))
    with pytest.raises(InputError, match="the copy failed verification"):
        repair(folder, tmp_path / "mended")
    assert list(tmp_path.iterdir()) == [folder]


def test_an_adapter_may_hold_grown_or_trained_embeddings_under_their_plain_names(original, copy_of):
    folder, rows = copy_of("llama lora"), torch.randn(len(tiny.make_tokenizer()) + 1, 32)
    add_a_token(folder)
    weights(lambda all: all | {f"base_model.model.{name}": rows.clone() for name in (EMBEDDINGS, HEAD)})(folder)
    assert verify_folder(folder).problems == []
    assert torch.equal(stock(folder).get_input_embeddings().weight, rows)
    changed(HEAD, lambda value: value + 1)(folder)
    assert "but they differ" in verify_folder(folder).problems[0]


def test_a_model_that_equals_its_base_is_untrained_in_any_type(copy_of, tmp_path):
    changed("", torch.Tensor.bfloat16)(base := copy_of("llama"))
    folder = shutil.copytree(base, tmp_path / "trained")
    changed("", torch.Tensor.float)(folder)
    assert "The model is untrained" in verify_folder(folder, base=base).problems[0]
    changed(NORM, lambda value: value + 1e-6)(folder)
    assert "1 of the 20 tensors that the base model also has differ from it" in verify_folder(folder, base=base).checked


UNKNOWABLE = {
    "which is never run": ("llama", config(model_type="own", auto_map={"AutoConfig": "own.Config"})),
    "does not know OwnForCausalLM": ("llama", config(architectures=["OwnForCausalLM"])),
    "quantised": ("llama", config(quantization_config={"quant_method": "gptq"})),
    "nobody/nothing, is not on this machine": ("llama lora", NO_BASE),
}


@pytest.mark.parametrize("cause", UNKNOWABLE)
def test_what_could_not_be_checked_is_said(copy_of, cause):
    kind, change = UNKNOWABLE[cause]
    change(folder := copy_of(kind))
    verdict = verify_folder(folder)
    assert verdict.ok
    assert verdict.levels[1].outcome == "passed in part"
    assert cause in verdict.levels[1].summary.partition("Not checked: ")[2]


def test_a_config_cannot_name_a_module_to_import(copy_of, tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    config("adapter_config.json", megatron_config={"a": 1}, megatron_core="planted")(folder := copy_of("llama lora"))
    assert verify_folder(folder).ok
    assert not (tmp_path / "ran").exists()


def test_t5_may_keep_a_head_of_its_own(tmp_path):
    settings = transformers.T5Config(vocab_size=40, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    transformers.T5ForConditionalGeneration(settings).save_pretrained(tmp_path)
    weights(lambda all: all | {HEAD: torch.randn(40, 8)})(tmp_path)
    assert verify_folder(tmp_path).problems == []
    loaded = transformers.T5ForConditionalGeneration.from_pretrained(tmp_path)
    assert torch.equal(loaded.lm_head.weight, load_file(tmp_path / "model.safetensors")[HEAD])


@pytest.mark.parametrize("limit", [torch.inf, {"__float__": "Infinity"}], ids=["old", "new"])
def test_a_config_may_hold_an_infinity(tmp_path, limit):
    settings = transformers.Mamba2Config(
        vocab_size=40, hidden_size=8, num_heads=4, head_dim=4, num_hidden_layers=1, n_groups=1
    )
    transformers.Mamba2ForCausalLM(settings).save_pretrained(tmp_path)
    set_values(tmp_path / "config.json", time_step_limit=[0.0, limit])
    assert "names and shapes compared with those that Mamba2ForCausalLM needs" in verify_folder(tmp_path).checked


def test_a_sentence_embedder_needs_no_head(copy_of):
    without("cls.")(folder := copy_of("bert"))
    assert "the head is lost" in verify_folder(folder).problems[0]
    (folder / "modules.json").write_text('[{"type": "sentence_transformers.models.Pooling"}]')
    assert verify_folder(folder).ok


def test_the_core_is_asked_once_for_each_config_and_set_of_names(copy_of, tmp_path, asked):
    folder, cache = copy_of("llama"), tmp_path / "cache"
    verify_folder(folder, cache)
    changed(NORM, torch.neg)(other := shutil.copytree(folder, tmp_path / "other"))
    assert verify_folder(other, cache).ok
    assert len(asked) == 1
    tiny.claim_another_layer(other)
    assert not verify_folder(other, cache).ok


@pytest.mark.parametrize("name", ["float64", "float32", "float16", "bfloat16", "float8_e5m2", "float8_e4m3fn"])
def test_one_pass_gives_the_checksum_and_finds_a_last_bad_value_in_flat_memory(tmp_path, name):
    dtype, file = getattr(torch, name), tmp_path / "model.safetensors"
    ends = {"largest": torch.finfo(dtype).max, "nan": torch.nan, "zero": 0.0}
    ends |= {} if name == "float8_e4m3fn" else {"infinite": -torch.inf}
    tensors = {key: torch.tensor([0.0, end], dtype=torch.float64).to(dtype) for key, end in ends.items()}
    tensors = {key: pair[(torch.arange(3_000_001) == 3_000_000).long()] for key, pair in tensors.items()}
    save_file(tensors, file)
    stored, scan = stored_tensors(file), Scan()
    tracemalloc.start()
    scan.read(file, stored, hashed=True)
    assert not same_values(stored["largest"], stored["zero"])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert scan.not_finite == {key for key, tensor in tensors.items() if not tensor.double().isfinite().all()}
    assert scan.not_zero == ends.keys() - {"zero"}
    assert scan.entries[file].sha256 == hashlib.sha256(file.read_bytes()).hexdigest()
    assert peak < file.stat().st_size / 10


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_base_that_was_only_rounded_is_untrained(original, tmp_path, dtype):
    shutil.copytree(original("llama"), tmp_path / "model")
    stock(original("llama")).to(dtype).save_pretrained(tmp_path / "model")
    (tmp_path / "manifest.json").write_text('{"name": "of some other tool"}')
    (problem,) = verify_folder(tmp_path / "model", base=original("llama")).problems
    assert "The model is untrained" in problem


def test_a_new_head_on_a_frozen_body_is_no_false_alarm(original, tmp_path):
    AutoModelForSequenceClassification.from_pretrained(original("llama")).save_pretrained(tmp_path)
    assert verify_folder(tmp_path, base=original("llama")).problems == []
