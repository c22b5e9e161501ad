"""The private names of transformers, peft and DeepSpeed that we use still exist, and still mean the same."""

import ast
import inspect
import re
from pathlib import Path
from types import SimpleNamespace

import peft
import pytest
import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    LlamaForCausalLM,
)
from transformers.integrations import moe
from transformers.utils.chat_template_utils import render_jinja_template

from trainwright.backend import core
from trainwright.backend.core.modeling import peft_internals, transformers_internals

IDS = torch.tensor([[5, 6, 7]])


def test_the_attention_in_use_is_read_and_a_named_kernel_is_dropped(model):
    network = AutoModelForCausalLM.from_pretrained(model(), attn_implementation="eager")
    assert transformers_internals.attention_of(network) == "eager"
    assert transformers_internals.supports_sdpa(network) and transformers_internals.can_switch_attention(network)
    network.set_attn_implementation("sdpa")
    assert transformers_internals.attention_of(network) == "sdpa"
    named = dict.fromkeys(("attn_implementation", "experts_implementation"), "someone/kernel")
    config = AutoConfig.from_pretrained(model("mixtral"), **named)
    assert list(vars(config).values()).count("someone/kernel") == 2
    assert "someone/kernel" not in vars(transformers_internals.without_named_kernels(config)).values()


def test_stacked_experts_go_through_the_function_that_is_replaced(model, monkeypatch):
    network = AutoModelForCausalLM.from_pretrained(model("mixtral"), experts_implementation="grouped_mm")
    dtypes, own = set(), transformers_internals._GROUPED_LINEAR

    def noting(inputs, weight, *arguments, **keywords):
        dtypes.add(weight.dtype)
        return own(inputs, weight, *arguments, **keywords)

    monkeypatch.setattr(transformers_internals, "_GROUPED_LINEAR", noting)
    monkeypatch.setattr(moe, "_grouped_linear", moe._grouped_linear)  # So that it is put back.
    transformers_internals.autocast_experts()
    with torch.autocast("cpu", torch.bfloat16):
        network(IDS)
    assert dtypes == {torch.bfloat16}


def test_published_names_are_converted_and_a_missing_tensor_is_reported(model):
    network = AutoModelForCausalLM.from_pretrained(model("mixtral"))
    assert "_weight_conversions" in vars(network)
    published = transformers_internals.revert_weight_conversion(network, network.state_dict())
    assert published.keys() != network.state_dict().keys()
    stored = {name: each.to("meta") for name, each in published.items() if name != "model.norm.weight"}
    with torch.device("meta"), transformers_internals.meta_device_safe_creation_ops():
        skeleton = AutoModelForCausalLM.from_config(network.config)
    report, places = transformers_internals.load_on_meta(skeleton, stored)
    assert (set(report.missing_keys), set(report.unexpected_keys)) == ({"model.norm.weight"}, set())
    assert not report.mismatched_keys and not report.conversion_errors
    assert set(places.values()) == network.state_dict().keys() - {"model.norm.weight"}


def test_the_renderer_that_needs_no_torch_is_the_tokenizers_own(model):
    tokenizer, chat = AutoTokenizer.from_pretrained(model()), [{"role": "user", "content": "the bird"}]
    rendered = render_jinja_template(
        [chat], chat_template=tokenizer.chat_template, add_generation_prompt=True, bos_token="<s>"
    )
    assert rendered[0][0] == tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)


def test_an_adapter_goes_off_and_stays_trainable(model):
    network = AutoModelForCausalLM.from_pretrained(model())
    base, config = network(IDS).logits, peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(network, config)
    with peft_internals.adapter_off(network):
        assert torch.equal(network(IDS).logits, base)
        assert all(each.requires_grad for name, each in network.named_parameters() if ".lora_" in name)
    assert not torch.equal(network(IDS).logits, base)
    stored = peft.get_peft_model_state_dict(adapted)
    assert peft_internals.as_loaded(adapted, config, stored).keys() == stored.keys()


def test_peft_names_the_class_of_an_adapters_base():
    found = [peft_internals.auto_class_for(each) for each in ("CAUSAL_LM", "SEQ_CLS", "None")]
    assert found == [AutoModelForCausalLM, AutoModelForSequenceClassification, None]


def test_an_auto_class_says_which_class_it_would_load():
    found = [
        transformers_internals.class_loaded_by(AutoModelForCausalLM, AutoConfig.for_model(kind))
        for kind in ("llama", "llava")
    ]
    assert found == [LlamaForCausalLM, None]


def test_peft_says_which_layers_it_declines():
    mamba = SimpleNamespace(config=AutoConfig.for_model("mamba2"))
    assert [peft_internals.refuses_layer(mamba, name) for name in ("out_proj", "in_proj")] == [True, False]


def test_deepspeed_has_the_names_that_the_strategy_reads_and_replaces(monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    pytest.importorskip("deepspeed")
    from deepspeed.comm.torch import TorchBackend
    from deepspeed.runtime.zero import partition_parameters, stage3
    from deepspeed.utils import mixed_precision_linkage

    assert "build_shm_op" in TorchBackend.__init__.__code__.co_names
    assert "def _get_norm_groups(self):" in inspect.getsource(stage3)
    assert "._hp_mapping = " in inspect.getsource(mixed_precision_linkage)
    assert ".ds_tensor = " in inspect.getsource(partition_parameters)


@pytest.mark.parametrize(
    ("home", "names"),
    [
        (
            "modeling/transformers_internals.py",
            r"_(attn|experts)_implementation|_supports_sdpa|_can_set_\w+|_weight_conversions|_load_pretrained_model|_model_mapping"
            r"|_prefill|_update_model_kwargs_for_generation"
            r"|transformers\.(conversion_mapping|core_model_loading|initialization)",
        ),
        ("modeling/peft_internals.py", r"_disable_adapters|_target_class|peft\.utils\..+"),
        ("strategies/zero.py", r"_hp_mapping|_get_norm_groups|build_shm_op"),
    ],
    ids=["transformers", "peft", "DeepSpeed"],
)
def test_one_module_holds_each_librarys_private_names(home, names):
    def uses(file):
        nodes = ast.walk(ast.parse(file.read_text()))
        words = (getattr(node, part, None) for node in nodes for part in ("attr", "value", "module"))
        return any(isinstance(word, str) and re.fullmatch(names, word) for word in words)

    root = Path(core.__file__).parent
    assert [str(file.relative_to(root)) for file in root.rglob("*.py") if uses(file)] == [home]
