"""The estimate's account of what blocks keep, against the tensors that autograd really saves."""

import json
from dataclasses import replace
from itertools import pairwise, product

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from support.families import family_model
from support.machines import CPU
from trainwright.backend.core.modeling.layers import routing_of
from trainwright.backend.preflight import check
from trainwright.backend.preflight.memory import Workload, estimate_memory
from trainwright.backend.preflight.memory.saved_tensors import activation_bytes
from trainwright.backend.store.model_description import DESCRIPTION_FILE, Linear, Routing, read_description

TOKENS, LAYERS, EXPERTS = 50, 12, 8
SHAPE = {"hidden_size": 64, "num_hidden_layers": LAYERS, "num_experts": EXPERTS, "moe_intermediate_size": 96}
METHODS = {"full": {}, "lora": {"lora.rank": 2}, "experts": {"lora.rank": 2, "lora.experts": True}}


@pytest.fixture
def planned(workspace, config, model, monkeypatch):
    monkeypatch.setattr(check, "machine_for", lambda _: CPU)

    def plan(changes=(), **settings):
        _, plan = workspace.plan(config | {"model.name": model("qwen2_moe", **SHAPE, **settings)} | dict(changes))
        return Workload(plan.config, read_description(plan.model_folder), plan.data.summary, plan.recipe), plan.compute

    return plan


def described(work, **changes):
    return replace(work, model=work.model.model_copy(update=changes))


def saved_bytes(work, tokens, experts_per_token):
    """In one forward pass of stock transformers and peft, weights included."""
    network = AutoModelForCausalLM.from_pretrained(work.config.model.name, num_experts_per_tok=experts_per_token)
    if adapter := work.recipe.adapter:
        lora = LoraConfig(r=adapter.rank, target_modules=adapter.targets, target_parameters=adapter.parameters)
        network = get_peft_model(network, lora)
    saved = {}

    def keep(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda each: each):
        network(input_ids=torch.arange(tokens)[None], use_cache=False)
    return sum(each.nbytes() for each in saved.values())


@pytest.mark.parametrize("method", METHODS)
def test_each_further_expert_of_a_token_adds_what_transformers_keeps(planned, method):
    work, compute = planned(METHODS[method])
    assert work.model.routing == Routing(experts_per_token=2, balancing_loss=False)
    wider = described(work, routing=Routing(experts_per_token=5, balancing_loss=False))
    estimated = activation_bytes(wider, compute, TOKENS) - activation_bytes(work, compute, TOKENS)
    really = saved_bytes(work, TOKENS, 5) - saved_bytes(work, TOKENS, 2)
    assert really < estimated < 1.15 * really  # With the one block that is at work.


def test_an_adapter_on_stacked_experts_costs_a_copy_of_them(planned):
    plain, adapted = (planned(METHODS[method]) for method in ("lora", "experts"))
    estimated = [estimate_memory(*each, None).parts["weights"] for each in (plain, adapted)]
    really = [saved_bytes(work, 1, 2) for work, _ in (plain, adapted)]
    stacks = 4 * LAYERS * EXPERTS * 3 * 64 * 96
    # The stacks themselves are saved only where they have no adapter, and stay in memory either way.
    assert estimated[1] - estimated[0] == pytest.approx(really[1] - really[0] + stacks, rel=0.02)


def test_experts_count_the_same_in_stacks_and_as_linear_layers(planned):
    stacked, compute = planned()
    linears = [
        Linear(name=name, inputs=inputs, outputs=outputs, is_head=False, transposed=False, part="expert")
        for layer, expert in product(range(LAYERS), range(EXPERTS))
        for leaf, inputs, outputs in (("w1", 64, 96), ("w2", 96, 64), ("w3", 64, 96))
        for name in [f"model.layers.{layer}.mlp.experts.{expert}.{leaf}"]
    ]
    apart = described(stacked, matrices=[], linears=stacked.model.linears + linears)
    assert activation_bytes(apart, compute, TOKENS) == activation_bytes(stacked, compute, TOKENS)
    assert apart.active_parameters == stacked.active_parameters < stacked.body_parameters / 2


def test_fsdp_gathers_the_experts_of_a_few_blocks_only(planned):
    work, compute = planned()
    sharded = compute.model_copy(update={"strategy": "fsdp", "processes": 64})
    assert estimate_memory(work, sharded, None).parts["weights"] < 4 * work.model.parameters / 2


def test_a_balancing_loss_takes_whole_logits(planned):
    changes = {"train.batch_size": 32, "compute.micro_batch_tokens": 500}
    chunked, whole = planned(changes), planned(changes | {"compute.kernels": "none"})
    balanced = planned(changes, output_router_logits=True)
    logits = [estimate_memory(*each, None).parts["logits"] for each in (chunked, whole, balanced)]
    assert logits[0] < logits[1] == logits[2]


def test_one_more_checkpointed_block_never_takes_more_memory(planned):
    for changes in METHODS.values():
        work, compute = planned(changes | {"train.batch_size": 32, "compute.micro_batch_tokens": 500})
        for device, precision, tiled in product(("cpu", "cuda"), ("fp32", "bf16"), (False, True)):
            settings = {"device": device, "precision": precision, "tiled_mlp": tiled}
            choices = [{"activation_checkpointing": k > 0, "checkpointed_blocks": k or None} for k in range(LAYERS + 1)]
            peaks = [
                estimate_memory(work, compute.model_copy(update=settings | each), None).peak_bytes for each in choices
            ]
            assert all(more >= less for more, less in pairwise(peaks)) and peaks[0] > peaks[-1], settings


def test_the_description_in_a_run_of_an_earlier_release_still_gives_an_estimate(planned, tmp_path):
    work, compute = planned()
    earlier = work.model.model_dump(mode="json", exclude={"routing", "inner_norm_values"})
    (tmp_path / DESCRIPTION_FILE).write_text(json.dumps(earlier))
    unknown = replace(work, model=read_description(tmp_path))
    assert estimate_memory(unknown, compute, None).peak_bytes > estimate_memory(work, compute, None).peak_bytes


@pytest.mark.parametrize("family", ["gpt_oss", "llama4_text", "llama"])
def test_experts_per_token_are_those_that_really_take_it(family):
    network, rows = family_model(family), []
    for experts in (each for name, each in network.named_modules() if name.endswith(".experts")):
        # Given the routing, or else a copy of each token for each expert.
        experts.register_forward_pre_hook(
            lambda _, given: rows.append(given[1].numel() if given[1:] else len(given[0]))
        )
    network(input_ids=torch.arange(5, 12)[None], use_cache=False)
    routing = routing_of(network, [])
    assert set(rows) == ({7 * routing.experts_per_token} if routing else set())


@pytest.mark.parametrize(("architecture", "a_block"), [("llama", 0), ("qwen3", 32 + 16), ("gemma2", 2 * 32)])
def test_norms_of_queries_and_keys_and_further_norms_are_counted(workspace, config, model, architecture, a_block):
    _, plan = workspace.plan(config | {"model.name": model(architecture)})
    assert read_description(plan.model_folder).inner_norm_values == 2 * a_block
