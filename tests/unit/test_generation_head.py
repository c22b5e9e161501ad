"""Generating for several prompts at once does not copy a frozen output head for each of them."""

import torch
from transformers import AutoModelForCausalLM

from trainwright.backend.core.modeling.cached_generation import cached_differences
from trainwright.backend.core.modeling.decoding import Decoder


def test_the_head_is_never_repeated_for_each_prompt(model):
    network = AutoModelForCausalLM.from_pretrained(model()).requires_grad_(False)
    prompts = torch.arange(5, 20).view(3, 5)
    inputs = {"input_ids": prompts, "attention_mask": torch.ones_like(prompts)}
    repeated = [3, *network.get_output_embeddings().weight.T.shape]

    def repeats(work):
        with torch.no_grad(), torch.autograd.profiler.profile(record_shapes=True) as profile:
            work()
        return any(repeated in event.shapes() for event in profile.kineto_results.events())

    assert repeats(lambda: network.generate(**inputs, max_new_tokens=1))
    assert not repeats(lambda: cached_differences(network, prompts))
    assert not repeats(lambda: Decoder([1] * 3, set(), sheds_rows=False).run(network, inputs))
    assert not network.get_output_embeddings()._forward_pre_hooks
