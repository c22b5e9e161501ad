"""Which layers LoRA reaches in wrappers, mixtures of experts and hybrids, against what peft then builds."""

import peft
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, BertConfig, EncoderDecoderConfig

from support.families import make_family
from trainwright.backend.config.loading import load_config
from trainwright.backend.core.modeling.classes import auto_class_of, towers
from trainwright.backend.core.workers.describe import describe
from trainwright.backend.errors import InputError
from trainwright.backend.preflight.lora.targets import adapter_size, adapter_warnings, resolve_adapter
from trainwright.backend.store.model_description import read_description

ATTENTION = {"q_proj", "k_proj", "v_proj", "o_proj"}
MLP = {"gate_proj", "up_proj", "down_proj"}


class Family:
    def __init__(self, folder, kind):
        self.folder = make_family(folder / "model", kind)
        describe(folder, "sft", self.config().model)
        self.description = read_description(folder)

    def config(self, *overrides):
        settings = {"task": "sft", "model.name": str(self.folder), "data.train": "rows.jsonl", "lora.rank": 2}
        loaded = load_config(settings, overrides)
        assert not loaded.problems
        return loaded.config

    def adapter(self, *overrides):
        return resolve_adapter(self.config(*overrides), self.description)

    def adapted(self, *overrides):
        """The modules on which stock peft puts the adapter, whose size must be the one that was announced."""
        adapter = self.adapter(*overrides)
        network = auto_class_of(AutoConfig.from_pretrained(self.folder)).from_pretrained(self.folder)
        config = peft.LoraConfig(r=2, target_modules=adapter.targets, target_parameters=adapter.parameters or None)
        model = peft.get_peft_model(network, config)
        assert model.get_nb_trainable_parameters()[0] == adapter_size(adapter, self.description)
        return {name.replace(".base_layer", "") for name, each in network.named_modules() if hasattr(each, "lora_A")}


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    made = {}

    def of(kind):
        if kind not in made:
            made[kind] = Family(tmp_path_factory.mktemp(kind), kind)
        return made[kind]

    return of


def leaves(names):
    return {name.rpartition(".")[2] for name in names}


@pytest.mark.parametrize("kind", ["qwen3_5", "llama4", "gemma3", "gemma4", "mistral3", "idefics3"])
def test_a_wrapper_is_its_own_class_and_all_linear_stays_in_its_language_model(family, kind):
    model = family(kind)
    assert [model.description.architecture] == AutoConfig.from_pretrained(model.folder).architectures
    adapted = model.adapted()
    assert all("language_model." in name or ".text_model." in name for name in adapted)
    assert leaves(adapted) >= ATTENTION | MLP
    assert not leaves(adapted) & {"router", "lm_head"}


@pytest.mark.parametrize("kind", ["llama4", "phimoe", "jetmoe", "qwen2_moe", "longcat_flash", "deepseek_v3", "gpt_oss"])
def test_all_linear_leaves_routers_and_routed_experts_alone_unless_experts_are_asked_for(family, kind):
    plain, with_experts = family(kind).adapted(), family(kind).adapted("lora.experts=true")
    assert not any("router" in name or name.endswith((".gate", "_gate")) for name in with_experts)
    assert plain < with_experts
    assert leaves(with_experts - plain) == ({"input_linear", "output_linear"} if kind == "jetmoe" else {"experts"})


@pytest.mark.parametrize("kind", ["mamba2", "granitemoehybrid"])
def test_a_layer_that_a_fused_kernel_would_not_call_is_left_out(family, kind):
    adapted = leaves(family(kind).adapted())
    assert "in_proj" in adapted
    assert "out_proj" not in adapted


def test_the_text_only_class_of_a_wrapper_refuses_its_adapter_and_does_not_ignore_it(family):
    model = family("qwen3_5")
    config = peft.LoraConfig(target_modules=model.adapter().targets)
    with pytest.raises(ValueError, match="not found in the base model"):
        peft.get_peft_model(AutoModelForCausalLM.from_pretrained(model.folder), config)


def test_neither_half_of_an_encoder_decoder_is_a_tower():
    two_berts = EncoderDecoderConfig.from_encoder_decoder_configs(BertConfig(), BertConfig())
    with torch.device("meta"):
        configs = [two_berts, *map(AutoConfig.for_model, ("t5gemma", "t5gemma2"))]
        found = [towers(AutoModelForSeq2SeqLM.from_config(config)) for config in configs]
    assert found == [[], [], ["model.encoder.vision_tower", "model.encoder.multi_modal_projector"]]


def test_naming_such_a_layer_is_warned_of(family):
    model = family("granitemoehybrid")
    (warning,) = adapter_warnings(model.adapter("lora.targets=out_proj"), model.description)
    assert "reads the weight of out_proj without calling the layer" in warning.message
    assert adapter_warnings(model.adapter(), model.description) == []


def test_a_regular_expression_picks_whole_names(family):
    adapted = family("gemma3").adapted(r"lora.targets=.*layers\.0{1,2}\..*\.(q|v)_proj")
    assert adapted == {f"model.language_model.layers.0.self_attn.{each}_proj" for each in "qv"}


def test_a_regular_expression_picks_among_experts_and_passes_over_routers(family):
    model, block = family("qwen2_moe"), "model.layers.1.mlp"
    shared = {f"{block}.shared_expert.{leaf}" for leaf in MLP}
    assert model.adapted(r"lora.targets=.*layers\.1\.mlp\..*") == shared
    assert model.adapted(r"lora.targets=.*layers\.1\.mlp\..*", "lora.experts=true") == {*shared, f"{block}.experts"}
    assert model.adapted(r"lora.targets=.*layers\.1\.mlp\.experts.*", "lora.experts=true") == {f"{block}.experts"}
    assert leaves(model.adapted("lora.targets=shared_expert_gate")) == {"shared_expert_gate"}


def test_the_usual_names_serve_where_only_stacked_experts_have_them(family):
    adapter = family("gpt_oss").adapter("lora.targets=q_proj,gate_proj,up_proj", "lora.experts=true")
    assert (leaves(adapter.targets), leaves(adapter.parameters)) == ({"q_proj"}, {"gate_up_proj", "down_proj"})


def test_a_name_reaches_into_towers_only_when_they_are_trained(family):
    model = family("gemma3")
    frozen = model.adapted("lora.targets=q_proj")
    trained = model.adapted("lora.targets=q_proj", "model.train_vision=true")
    assert all(name.startswith("model.language_model.") for name in frozen)
    # The projector has no linear layer, only a matrix.
    assert {name.split(".")[1] for name in trained - frozen} == {"vision_tower", "multi_modal_projector"}
    assert leaves(trained) == {"q_proj", "multi_modal_projector"}


@pytest.mark.parametrize(
    ("kind", "overrides", "said"),
    [
        ("gemma3", ["lora.targets=fc1"], "only layers of a frozen tower. Set model.train_vision"),
        ("gemma3", ["lora.targets=(q|v)_proj"], "must match a whole name, such as model.language_model"),
        ("gemma3", ["lora.targets=.*(q_proj"], "neither a layer's name nor a regular expression"),
        ("gemma3", ["lora.experts=true"], "has no routed experts"),
        ("llama4", ["lora.targets=router"], "which peft cannot adapt"),
        ("deepseek_ocr2", [], "has no layer that peft can adapt. Remove the lora section"),
        ("falcon_mamba", ["lora.targets=out_proj"], "which peft cannot adapt"),
        ("gpt_oss", ["lora.targets=gate_up_proj"], "For the routed experts, set lora.experts"),
        ("gpt_oss", ["lora.experts=true", "lora.dropout=0.1"], "lora.dropout: peft cannot apply it"),
        ("gpt_oss", ["lora.experts=true", "lora.dora=true"], "lora.dora: peft cannot apply it"),
    ],
)
def test_targets_that_cannot_work_are_refused_with_the_way_forward(family, kind, overrides, said):
    with pytest.raises(InputError) as raised:
        family(kind).adapter(*overrides)
    assert said in str(raised.value)
