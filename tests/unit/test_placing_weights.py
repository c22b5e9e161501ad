"""What a rank still holds of a model's files once its weights are in place."""

import gc
from types import SimpleNamespace

import psutil
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from trainwright.backend.core.strategies.base import Strategy


def test_a_stored_buffer_does_not_keep_the_whole_file_mapped(tmp_path):
    shape = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "moe_intermediate_size": 8, "head_dim": 8}
    shape |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2, "n_routed_experts": 8}
    saved = AutoModelForCausalLM.from_config(AutoConfig.for_model("glm4_moe", **shape))
    saved.model.layers[1].mlp.gate.e_score_correction_bias.copy_(torch.arange(8))
    saved.save_pretrained(tmp_path)

    def is_mapped():
        gc.collect()
        return any(each.path.startswith(str(tmp_path)) for each in psutil.Process().memory_maps())

    network = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert is_mapped()
    Strategy.place(SimpleNamespace(group=SimpleNamespace(device=torch.device("cpu")), dtype=torch.float32), network)
    assert not is_mapped()
    torch.testing.assert_close(network.state_dict(), saved.state_dict(), atol=0, rtol=0)
