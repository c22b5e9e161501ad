"""Builds Liger's kernels for real GPUs with Triton's own compiler, as our code launches them. Nothing is run."""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from transformers import AutoConfig, AutoModelForCausalLM
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from trainwright.backend.core.device import DTYPES
from trainwright.backend.core.kernels.dispatch import Dispatcher
from trainwright.backend.core.kernels.ops import cross_entropy
from trainwright.backend.core.kernels.proof import Bench, Trial
from trainwright.backend.core.kernels.registry import OPERATIONS

_8B = {"hidden_size": 4096, "intermediate_size": 14_336, "num_attention_heads": 32, "num_key_value_heads": 8}
_VOCABULARY = 128_256


def _cases(architecture, dtype, cap):
    """Of one layer at the widths of Llama 3.1 8B. Its weights are never written, and so take no memory."""
    config = AutoConfig.for_model(architecture, **_8B, head_dim=128, num_hidden_layers=1, vocab_size=8, pad_token_id=0)
    with torch.device("meta"):
        network = AutoModelForCausalLM.from_config(config, dtype=dtype)
    network.to_empty(device="cpu").requires_grad_(False)
    head, ids = torch.nn.Linear(1, _VOCABULARY, bias=False, dtype=dtype), torch.zeros(1, 1, dtype=torch.long)

    def trial_pass():
        hidden = network.model(ids, use_cache=False).last_hidden_state[0, :, :1]
        for weight in (1.0, None):
            cross_entropy.head_loss(hidden, head, ids[0], cross_entropy.LogitTransform(cap=cap), weight)

    with Dispatcher(network, [each for each in OPERATIONS if each.liger_modules], False) as dispatcher, torch.no_grad():
        return dispatcher.survey(trial_pass)


def _build(capability, precision, architecture):
    """Each kernel's name, and the shared memory that it needs."""
    built, target = {}, GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: capability, get_current_stream=lambda _: 0, get_current_target=lambda: target
        )
    )

    def compile_only(function, *arguments, warmup, **options):
        kernel = _RUN(function, *arguments, warmup=True, **options)
        assert kernel.asm["cubin"]
        built[kernel.name] = max(kernel.metadata.shared, built.get(kernel.name, 0))

    JITFunction.run = compile_only
    for case in _cases(architecture, DTYPES[precision], 30.0 if architecture == "gemma2" else None):
        trial = Trial(case, Bench(torch.device("cpu"), DTYPES[precision]), tokens=2)
        trial._results(trial.kernels["liger"].run)
    return built


_RUN = JITFunction.run

if __name__ == "__main__":
    print(json.dumps([_build(*job) for job in json.loads(sys.argv[1])]))
