"""The ranks behind `support.batched`, and the faults that a test can plant in them."""

import json
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import torch

from trainwright.backend.core import models, rank, saving
from trainwright.backend.core.strategies.base import Strategy
from trainwright.backend.core.tasks.causal import CausalTask
from trainwright.backend.store.run_folder import RunFolder


def _nan_in(calls):
    """Only the last rank's loss, in these of its training passes."""
    real, seen = CausalTask.loss, []

    def loss(self, batch, weight):
        value = real(self, batch, weight)
        if not torch.is_grad_enabled() or not weight:
            return value
        seen.append(1)
        return value * torch.nan if len(seen) in calls and self.group.rank == self.group.size - 1 else value

    return patch.object(CausalTask, "loss", loss)


def _stale_optimizer():
    real = Strategy._optimizer

    def on_copies(self):
        optimizer = real(self)
        for group in optimizer.param_groups:
            group["params"] = [torch.nn.Parameter(parameter.detach().clone()) for parameter in group["params"]]
        return optimizer

    return patch.object(Strategy, "_optimizer", on_copies)


def _steady_gradient():
    real = Strategy.update

    def update(self, rate, _factor):
        for parameter in self.trainable.values():
            parameter.grad.fill_(1.0)
        real(self, rate, 1.0)

    return patch.object(Strategy, "update", update)


SABOTAGE = {
    None: nullcontext,
    "one NaN": lambda: _nan_in({2}),
    "always NaN": lambda: _nan_in(range(2, 100)),
    "stale optimizer": _stale_optimizer,
    "steady gradient": _steady_gradient,
    "no autocast": lambda: patch.object(torch, "autocast", lambda *_, **__: nullcontext()),
    "kernel ignored": lambda: patch.object(rank, "only_kernel", lambda _: nullcontext()),
    "no recomputation": lambda: patch.object(
        models,
        "checkpoint",
        lambda forward, *args, use_reentrant, preserve_rng_state, **kwargs: forward(*args, **kwargs),
    ),
    "dropped tensor": lambda: patch.object(
        saving, "revert_weight_conversion", lambda _, tensors: dict(list(tensors.items())[1:])
    ),
    "small shards": lambda: patch.object(saving, "SHARD_BYTES", 20_000),
}

if __name__ == "__main__":
    for folder, sabotage in json.loads(sys.argv[1]):
        with SABOTAGE[sabotage]():
            rank.attempt(RunFolder(Path(folder)))
    torch.distributed.destroy_process_group()
