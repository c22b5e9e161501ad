"""What `check` finds by trying a shrunk copy of an architecture at its published size, and what it must not find."""

from unittest.mock import patch

import pytest
import torch
from transformers import AutoConfig, Cache, Qwen3ForCausalLM
from transformers.models.qwen3 import modeling_qwen3

from support.families import family_class
from support.family_settings import PUBLISHED
from trainwright.backend.core.modeling import trial


def skeleton(model_type, **settings):
    with torch.device("meta"):
        return family_class(model_type)(AutoConfig.for_model(model_type, **PUBLISHED.get(model_type, {}) | settings))


LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 48, "long_factor": [2.0] * 48}


@pytest.mark.parametrize(
    ("model_type", "settings", "layers"),
    [
        ("qwen3_5", {}, 4),  # Up to its first layer of full attention.
        ("deepseek_v3", {"quantization_config": {"quant_method": "fp8"}, "dtype": "bfloat16"}, 4),
        ("gemma4_text", {"num_hidden_layers": 30, "layer_types": None, "num_kv_shared_layers": 18}, 12),
        ("qwen2_5_vl", {}, 2),
        ("phi3", {"rope_parameters": LONG_ROPE, "max_position_embeddings": 131072}, 2),
    ],
)
def test_a_large_model_is_tried_small_with_each_kind_of_layer_and_accepted(model_type, settings, layers):
    large, state = skeleton(model_type, **settings), torch.get_rng_state()
    before = large.config.to_dict()
    small = next(trial.shrunk_copies(large))
    assert small.config.get_text_config().num_hidden_layers == layers
    assert small.num_parameters() < 2e6 < 1e9 < large.num_parameters()
    assert small(input_ids=torch.arange(20)[None]).logits.isfinite().all()
    assert trial.architecture_obstacle(large) is None
    assert large.config.to_dict() == before and torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("model_type", "settings", "reason"),
    [
        ("gemma3_text", {"use_bidirectional_attention": True}, "sees those after it"),
        ("bert-generation", {}, "sees those after it"),
        ("kosmos-2", {}, "cannot be trained on text alone"),
        ("kolibri1_1", {}, "padding changes its outputs"),  # Its sparse attention assumes padding on the left.
        ("molmo2", {}, "required as a model input when training"),
    ],
)
def test_a_model_that_cannot_learn_the_next_token_is_refused(model_type, settings, reason):
    assert reason in trial.architecture_obstacle(skeleton(model_type, **settings))


def _changed_layer(change):
    real = modeling_qwen3.Qwen3DecoderLayer.forward
    return patch.object(
        modeling_qwen3.Qwen3DecoderLayer, "forward", lambda *given, **named: change(real(*given, **named), named)
    )


def _with_a_cache(states, named):
    return states + any(isinstance(each, Cache) for each in named.values())


def _overwritten(states, _):
    return states.sigmoid().mul_(2)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda states, _: states + states.shape[1] % 2, "padding changes its outputs"),
        (_with_a_cache, "other outputs in training"),
        (_overwritten, "overwrites a tensor"),
    ],
)
def test_a_planted_fault_in_an_architecture_is_named(change, reason):
    with _changed_layer(change):
        assert reason in trial.architecture_obstacle(skeleton("qwen3", num_hidden_layers=2))


@pytest.mark.parametrize("spoilt", [{"hidden_size": "wide"}, {"num_key_value_heads": 3}], ids=["build", "run"])
def test_a_model_is_not_refused_for_a_fault_of_the_shrinker(spoilt):
    real = trial.shrunk_settings
    with patch.object(trial, "shrunk_settings", lambda *given: real(*given) | spoilt):
        assert trial.architecture_obstacle(skeleton("qwen3", num_hidden_layers=2)) is None


def test_a_model_with_its_own_code_is_not_tried():
    class OwnCode(Qwen3ForCausalLM):
        def forward(self, image, **_):
            raise NotImplementedError

    with torch.device("meta"):
        model = OwnCode(AutoConfig.for_model("qwen3", num_hidden_layers=2))
    assert trial.architecture_obstacle(model) is None
