"""The part of the sweep that CI runs: some architectures as they are, and faults that the product's proofs miss."""

import sys
from pathlib import Path
from unittest.mock import patch

import trainwright.backend.core  # noqa: F401  Before the libraries, as in every process of the core.
from support.family_sweep import sweep
from trainwright.backend.core.strategies.base import Strategy
from trainwright.backend.core.tasks import causal
from trainwright.backend.core.workers import describe


def _skewed_gradient():
    """One tensor's gradient is a thousandth too large, which no loss of the first step shows."""
    real = Strategy.update

    def update(self, *arguments):
        max(self.trainable.values(), key=lambda each: each.grad.norm()).grad *= 1.001
        real(self, *arguments)

    return patch.object(Strategy, "update", update)


def _unproved_packing():
    """Packing is switched on without its proof, for a model whose convolutions reach into the row before."""
    real = causal.try_unpadded

    def try_unpadded(network, *arguments):
        real(network, *arguments)
        network.set_attn_implementation("trainwright_rows")

    return patch.object(causal, "try_unpadded", try_unpadded)


FAULTS = {
    "skewed gradient": ("qwen3", _skewed_gradient),
    "unproved packing": ("lfm2", _unproved_packing),
    "no trial": ("blip", lambda: patch.object(describe, "architecture_obstacle", lambda _: None)),
}

if __name__ == "__main__":
    folder, *model_types = sys.argv[1:]
    for result in sweep(model_types, Path(folder), faults=[(name, *fault) for name, fault in FAULTS.items()]):
        print(result.model_type, result.verdict, result.reason)
