"""The merge, on adapters that stock peft makes of tiny random models, against stock peft's own merge."""

import json
import weakref

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from support.families import make_family
from support.stock import IDS, logits
from trainwright.backend.checkpoints.outputs import Conversion, Job, Loading, Probe, Recorded
from trainwright.backend.core.merging import shards
from trainwright.backend.core.merging.merge import merge
from trainwright.backend.core.modeling.quantization import loading_options, patch_bitsandbytes_on_cpu
from trainwright.backend.core.modeling.weights import stored as stored_weights

CPU, TEXT, WHOLE = torch.device("cpu"), "AutoModelForCausalLM", "AutoModelForImageTextToText"
ATTENTION = {"target_modules": ["q_proj", "v_proj"]}
EXPERTS = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
CASES = {
    "stacked on loading": ("qwen3_moe", TEXT, EXPERTS),
    "stored stacked": ("gpt_oss", TEXT, EXPERTS | ATTENTION),
    "renamed, with its tower": ("gemma3", WHOLE, ATTENTION | {"use_dora": True}),
    "a wrapper's tied head": ("gemma3", WHOLE, {"target_modules": ["lm_head"]}),
    "infinite buffers": ("gemma4", WHOLE, {"target_modules": r".*language_model.*\.q_proj"}),
    "conv1d": ("gpt2", TEXT, {"target_modules": ["c_attn", "c_fc"], "fan_in_fan_out": True, "use_rslora": True}),
}


def stored(folder):
    return {name: tensor for file in folder.glob("model*.safetensors") for name, tensor in load_file(file).items()}


def adapt(base, auto, settings, quantize="none"):
    """Saves an adapter beside the base. Returns the model, and the record that a run would have left."""
    torch.manual_seed(0)
    options = loading_options(quantize, torch.float32, CPU, []) | {"dtype": torch.float32}
    network = getattr(transformers, auto).from_pretrained(base, attn_implementation="eager", **options)
    patch_bitsandbytes_on_cpu(network)
    model = peft.get_peft_model(network, peft.LoraConfig(r=4, lora_alpha=8, **settings)).eval()
    for name, value in model.named_parameters():
        if "lora_B" in name:
            value.data.normal_(std=0.2)
    model.save_pretrained(base.with_name("adapter"), save_embedding_layers=False)
    return model, Recorded(
        task="sft",
        base=None,
        loading=Loading(auto_class=auto, generates=True, grown_rows=None, labels=[], new_modules=[], pad_token_id=0),
        precision="fp32",
        quantize=quantize,
        device="cpu",
        attention="eager",
        own_code=False,
        probe=Probe(text="", text_ids=[], rows=IDS.tolist(), columns=[[0]] * 24, values=[[0, 0]] * 24),
    )


@torch.no_grad()
def merged(base, recorded, dtype="fp32"):
    (out := base.with_name("merged")).mkdir()
    found = merge(
        Job(model=base.with_name("adapter"), base=base), Conversion(to=out, merge=True, dtype=dtype), recorded, CPU
    )
    return out, found


@pytest.mark.parametrize("case", CASES)
def test_a_merge_has_the_names_of_its_base_and_the_values_of_pefts(case, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 100_000)
    family, auto, settings = CASES[case]
    make_family(base := tmp_path / "base", family)
    model, recorded = adapt(base, auto, settings)
    expected = logits(model)
    out, found = merged(base, recorded)
    assert not found.faults and (out / "model.safetensors.index.json").exists()
    before, after = stored(base), stored(out)
    loaded = getattr(transformers, auto).from_pretrained(out, attn_implementation="eager")
    assert loaded.config.architectures == json.loads((base / "config.json").read_text())["architectures"]
    torch.testing.assert_close(logits(loaded), expected, atol=1e-4, rtol=0)
    if "tied" in case:
        assert after.keys() - before.keys() == {"lm_head.weight"}
        assert all(torch.equal(after[name], tensor) for name, tensor in before.items())
    else:
        assert after.keys() == before.keys()
        assert any(not torch.equal(after[name], tensor) for name, tensor in before.items())
        torch.testing.assert_close(loaded.state_dict(), model.merge_and_unload().state_dict())


@pytest.mark.parametrize("pickled", [False, True])
def test_tensors_that_loading_drops_and_wider_ones_come_out_as_they_went_in(pickled, tmp_path):
    make_family(base := tmp_path / "base", "qwen3")
    tensors = {name: tensor.bfloat16() for name, tensor in stored(base).items()}
    kept = {"mtp.fc.weight": torch.randn(8, 8).half(), "model.norm.weight": torch.rand(64), "steps": torch.tensor(7)}
    (base / "model.safetensors").unlink()
    if pickled:
        torch.save(tensors | kept, base / "pytorch_model.bin")
    else:
        save_file(tensors | kept, base / "model.safetensors", {"format": "pt"})
    after = stored(merged(base, adapt(base, TEXT, ATTENTION)[1], "bf16")[0])
    assert after.keys() == (tensors | kept).keys()
    untouched = {name: each for name, each in (tensors | kept).items() if "q_proj" not in name and "v_proj" not in name}
    torch.testing.assert_close({name: after[name] for name in untouched}, untouched, atol=0, rtol=0)


def test_a_4_bit_conv1d_is_merged_as_it_was_rounded(tmp_path):
    pytest.importorskip("bitsandbytes")
    make_family(base := tmp_path / "base", "gpt2")
    model, recorded = adapt(base, TEXT, {"target_modules": ["c_attn", "c_fc"]}, "4bit")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(merged(base, recorded)[0])
    torch.testing.assert_close(logits(loaded), logits(model), atol=1e-4, rtol=0)


def test_a_fault_in_a_tower_is_found_although_text_never_reaches_it(tmp_path, monkeypatch):
    make_family(base := tmp_path / "base", "gemma3")
    recorded = adapt(base, WHOLE, {"target_modules": ["fc1"]})[1]
    monkeypatch.setattr(peft.tuners.lora.Linear, "merge", lambda _: None)
    out, found = merged(base, recorded)
    assert "not the model that was trained" in found.faults[0]
    assert not stored(out)


def test_only_a_few_weights_are_in_memory_at_once(tmp_path, monkeypatch):
    make_family(tmp_path / "base", "llama", num_hidden_layers=8)
    recorded, read, live, counts = adapt(tmp_path / "base", TEXT, ATTENTION)[1], stored_weights._read, [], []

    def watched(file, name):
        tensor = read(file, name).clone()
        live.append(weakref.ref(tensor.untyped_storage()))
        counts.append(sum(each() is not None for each in live))
        return tensor

    monkeypatch.setattr(stored_weights, "_read", watched)
    assert not merged(tmp_path / "base", recorded)[1].faults
    assert len(counts) > 3 * len(stored(tmp_path / "base")) > 200
    assert max(counts) <= 4
