"""A folder with no manifest is whole only if it can be used. Stock transformers says whether it can."""

import json
import random
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from tokenizers.models import BPE
from torch.nn.utils import prune

from support import tiny
from support.damage import set_values
from trainwright.backend.checkpoints.tensors import stored_tensors
from trainwright.backend.checkpoints.verify import architecture
from trainwright.backend.checkpoints.verify.verification import verify_folder
from trainwright.backend.core.workers.dry_load import dry_load

CHAT = [{"role": "user", "content": "the red bird"}]
BROKEN = "{% for m in messages %}{{ m.content }}"


@pytest.fixture(autouse=True)
def core_in_process(monkeypatch):
    monkeypatch.setattr(architecture, "ask_core", dry_load)


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    root = tmp_path_factory.mktemp("originals")
    for kind in ("llama", "gpt2", "gemma2", "bert"):
        tiny.make_model(root / kind, kind, eos_token_id=3)
    tiny.make_model(root / "padded", "gpt2", eos_token_id=3, vocab_size=384)
    model = transformers.AutoModelForCausalLM.from_pretrained(root / "llama")
    shutil.copytree(root / "llama", root / "sharded", ignore=shutil.ignore_patterns("*.safetensors"))
    model.bfloat16().save_pretrained(root / "sharded", max_shard_size="15KB")
    settings = peft.LoraConfig(task_type="CAUSAL_LM", r=4, target_modules=["q_proj", "v_proj"])
    adapted = peft.get_peft_model(model.float(), settings)
    for name, value in adapted.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(value, std=0.1)
    adapted.save_pretrained(root / "adapter")
    return root


@pytest.fixture
def folder_of(originals, tmp_path):
    return lambda kind: shutil.copytree(originals / kind, tmp_path / kind)


def zeroed(content, start, stop=None):
    return content[:start] + bytes(len(content[start:stop])) + content[stop or len(content) :]


@pytest.mark.parametrize("kind", ["llama", "gpt2", "bert", "sharded", "adapter"])
def test_weights_that_are_zero_from_any_offset_on_fail(folder_of, cache, kind):
    folder, rng = folder_of(kind), random.Random(0)
    assert verify_folder(folder, cache).ok
    for file in sorted(folder.glob("*.safetensors")):
        whole, tensors = file.read_bytes(), list(stored_tensors(file).values())
        starts = [tensor.start for tensor in (tensors[0], *tensors[-2:])]
        last_row = len(whole) - tensors[-1].shape[-1] * tensors[-1].value_bytes
        for offset in {*starts, last_row, len(whole) - 16, *rng.sample(range(starts[0], len(whole) - 16), 8)}:
            file.write_bytes(zeroed(whole, offset))
            problems = verify_folder(folder, cache).problems
            assert any(f"{file.name} holds only zeros" in each and "its end" in each for each in problems), offset
        file.write_bytes(whole)


@pytest.mark.parametrize(("kind", "block"), [("llama", 512), ("llama", 4096), ("bert", 4096), ("adapter", 1024)])
def test_a_block_of_the_disk_that_was_never_written_fails(folder_of, cache, kind, block):
    (file,) = folder_of(kind).glob("*.safetensors")
    whole, first = file.read_bytes(), next(iter(stored_tensors(file).values())).start
    holes = range(first + -first % block, len(whole) - block, block)
    for hole in holes[:: len(holes) // 8 + 1]:
        file.write_bytes(zeroed(whole, hole, hole + block))
        assert "holds only zeros" in " ".join(verify_folder(file.parent, cache).problems), hole
    for hole in holes[:16:2]:  # As a download that fetches pieces in any order leaves them.
        whole = zeroed(whole, hole, hole + block)
    file.write_bytes(whole)
    assert "holds only zeros" in " ".join(verify_folder(file.parent, cache).problems)


def in_each(part, change):
    def apply(tensors):
        for name, value in tensors.items():
            if part in name and value.dim() == 2:
                change(value)

    return apply


def pruned(how, **options):
    def change(value):
        layer = torch.nn.Linear(*value.shape[::-1])
        layer.weight.data = value
        value.copy_(how(layer, "weight", **options).weight.data)

    return change


def smallest(share):
    return lambda value: value.masked_fill_(value.abs() < value.abs().quantile(share), 0)


MEANT = {
    "fresh biases": ("bert", lambda _: None),
    "zero-centred norms": ("gemma2", lambda _: None),
    "rows that pad the vocabulary": ("padded", in_each("wte", lambda value: value[330:].zero_())),
    "layers that were added as identities": ("llama", in_each("down_proj", torch.Tensor.zero_)),
    "B matrices that training never reached": ("adapter", in_each("v_proj.lora_B", torch.Tensor.zero_)),
    "half pruned": ("gpt2", in_each("", smallest(0.5))),
    "nearly all pruned": ("gpt2", in_each("", smallest(0.97))),
    "pruned rows": ("llama", in_each("proj", lambda value: value[len(value) // 2 :].zero_())),
    "pruned columns": ("llama", in_each("down_proj", lambda value: value[:, 8:].zero_())),
    "rows pruned by a mask": ("bert", in_each("dense", pruned(prune.ln_structured, amount=0.5, n=2, dim=0))),
    "rounded to three values": ("gpt2", in_each("", lambda value: value.div_(0.3).round_().clamp_(-1, 1))),
}


@pytest.mark.parametrize("case", MEANT)
def test_zeros_that_are_meant_raise_no_alarm(folder_of, cache, case):
    kind, change = MEANT[case]
    (file,) = folder_of(kind).glob("*.safetensors")
    change(tensors := {name: value.clone() for name, value in load_file(file).items()})
    assert sum(int((value == 0).sum()) for value in tensors.values()) >= 32
    save_file(tensors, file)
    assert verify_folder(file.parent, cache).problems == []
    file.write_bytes(zeroed(whole := file.read_bytes(), len(whole) * 2 // 3))
    assert "holds only zeros" in " ".join(verify_folder(file.parent, cache).problems)


def test_one_layer_of_zeros_is_named_in_the_headline(folder_of, cache):
    (file,) = folder_of("llama").glob("*.safetensors")
    tensor = stored_tensors(file)[name := "model.layers.0.self_attn.o_proj.weight"]
    file.write_bytes(zeroed(file.read_bytes(), tensor.start, tensor.end))
    verdict = verify_folder(file.parent, cache)
    assert (verdict.ok, verdict.outcome) == (True, "passed in part")
    assert f"whether the zeros in {name} are meant" in verdict.headline


def test_a_zero_padding_row_that_is_a_page_of_the_disk_is_no_hole(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "unknown"}')
    tensors = {name: torch.randn(64, 1024) for name in ("embed_tokens.weight", "out.weight")}
    tensors["embed_tokens.weight"][1] = 0
    save_file(tensors, file := tmp_path / "model.safetensors", {"fill": ""})
    save_file(tensors, file, {"fill": " " * (4096 - stored_tensors(file)["embed_tokens.weight"].start)})
    assert stored_tensors(file)["embed_tokens.weight"].start == 4096
    assert verify_folder(tmp_path).problems == []


@pytest.mark.parametrize("special", [True, False])
def test_a_tokenizer_of_added_tokens_fails_only_if_none_is_a_word(folder_of, cache, special):
    tokenizer = Tokenizer(BPE())
    (tokenizer.add_special_tokens if special else tokenizer.add_tokens)(list("ACGT"))
    tokenizer.save(str((folder := folder_of("bert")) / "tokenizer.json"))
    assert ("has no vocabulary" in " ".join(verify_folder(folder, cache).problems)) == special


def write(name, content):
    def change(folder):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())

    return change


def remove(name):
    return lambda folder: (folder / name).unlink()


def values(name, **changes):
    return lambda folder: set_values(folder / name, **changes)


def both(*changes):
    return lambda folder: [change(folder) for change in changes]


def as_lists(folder):
    """The tokenizer as older releases of transformers saved it."""
    tiny.make_tokenizer().backend_tokenizer.model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    added = {at: {"content": token.content} for at, token in tiny.make_tokenizer().added_tokens_decoder.items()}
    settings = {"tokenizer_class": "GPT2Tokenizer", "unk_token": "</s>", "added_tokens_decoder": added}
    set_values(folder / "tokenizer_config.json", **settings)


def with_a_mark(folder):
    (folder / "config.json").write_text((folder / "config.json").read_text(), encoding="utf-8-sig")


def in_settings(template):
    return both(remove("chat_template.jinja"), values("tokenizer_config.json", chat_template=template))


def is_usable(folder):
    try:
        if (folder / "adapter_config.json").exists():
            return bool(peft.AutoPeftModelForCausalLM.from_pretrained(folder))
        with torch.device("meta"):  # A config's defaults are those of a large model.
            config = transformers.AutoConfig.from_pretrained(folder)
            if transformers.AutoModelForCausalLM.from_config(config).num_parameters() > 10**6:
                return False
        _, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        names = tokenizer.chat_template if isinstance(tokenizer.chat_template, dict) else [None]
        chats = [tokenizer.apply_chat_template(CHAT, chat_template=name, tokenize=False) for name in names]
        ids = [each.encode("the red bird", add_special_tokens=False) for each in (tokenizer, tiny.make_tokenizer())]
    except Exception:
        return False
    return not report["missing_keys"] and all("the red bird" in chat for chat in chats) and ids[0] == ids[1]


NAMED = [{"name": "default", "template": tiny.CHATML}, {"name": "tools", "template": BROKEN}]
FILES = {
    "an empty config": ("llama", write("config.json", "{}"), "config.json is empty"),
    "no type": ("llama", values("config.json", model_type=None), "names no model_type"),
    "only a type": ("llama", write("config.json", '{"model_type": "llama"}'), "No model can be built"),
    "a mistyped type": ("llama", values("config.json", model_type="lama"), "that of LlamaForCausalLM is llama"),
    "another model's type": ("llama", values("config.json", model_type="gpt2"), "describes a GPT2Model"),
    "no class": ("llama", values("config.json", architectures=None), None),
    "a byte order mark": ("llama", with_a_mark, "byte order mark"),
    "an empty adapter config": ("adapter", write("adapter_config.json", "{}"), "adapter_config.json is empty"),
    "an index without metadata": ("sharded", values("model.safetensors.index.json", metadata=None), "its metadata"),
    "a cut template": ("llama", write("chat_template.jinja", BROKEN), "chat_template.jinja does not parse (line 1"),
    "an unknown filter": ("llama", write("chat_template.jinja", "{{ messages | shout }}"), "does not parse"),
    "an empty template": ("llama", write("chat_template.jinja", ""), "is empty"),
    "a template of zeros": ("llama", write("chat_template.jinja", bytes(99)), "is not readable text"),
    "a template in the settings": ("llama", in_settings(tiny.CHATML), None),
    "a cut one there": ("llama", in_settings(BROKEN), "in tokenizer_config.json does not parse"),
    "a cut named one": ("llama", in_settings(NAMED), "'tools' in tokenizer_config.json does not parse"),
    "a cut named file": ("llama", write("additional_chat_templates/tools.jinja", BROKEN), "tools.jinja does not parse"),
    "transformers' own tags": (
        "llama",
        write("chat_template.jinja", "{% generation %}{% endgeneration %}" + tiny.CHATML),
        None,
    ),
    "no tokenizer.json": ("llama", remove("tokenizer.json"), "tokenizer.json is missing"),
    "lists in its place": ("llama", as_lists, None),
    "no merges": ("llama", both(as_lists, remove("merges.txt")), "so is merges.txt"),
    "empty merges": ("llama", both(as_lists, write("merges.txt", "")), "merges.txt is empty"),
    "a cut list": ("llama", both(as_lists, write("vocab.json", '{"a": 1')), "vocab.json is damaged"),
    "lists that its class cannot use": (
        "llama",
        both(as_lists, values("tokenizer_config.json", tokenizer_class="TokenizersBackend")),
        "cannot do without it",
    ),
    "an id for a token": ("llama", values("tokenizer_config.json", eos_token=2), "2 for eos_token"),
    "a negative length": ("llama", values("generation_config.json", max_new_tokens=-5), "max_new_tokens"),
    "a temperature without sampling": ("llama", values("generation_config.json", temperature=0.5), None),
    "cut special tokens": ("llama", write("special_tokens_map.json", "{"), "special_tokens_map.json is damaged"),
}


@pytest.mark.parametrize("case", FILES)
def test_a_folder_fails_if_stock_libraries_cannot_use_it(folder_of, cache, case):
    kind, change, named = FILES[case]
    change(folder := folder_of(kind))
    verdict = verify_folder(folder, cache)
    assert verdict.ok == is_usable(folder) == (named is None), verdict.problems
    assert named is None or named in " ".join(verdict.problems)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (write("preprocessor_config.json", '{"size": '), "preprocessor_config.json is damaged"),
        (write("preprocessor_config.json", "{}"), "has no settings"),
        (write("chat_template.json", json.dumps({"chat_template": BROKEN})), "in chat_template.json does not parse"),
        (values("generation_config.json", pad_token_id="</s>"), "needs a token's id"),
        (both(remove("tokenizer.json"), write("tokenizer.model", bytes(99))), "holds no vocabulary"),
    ],
)
def test_the_processors_and_generations_files_count_too(folder_of, cache, change, named):
    change(folder := folder_of("llama"))
    assert named in " ".join(verify_folder(folder, cache).problems)
