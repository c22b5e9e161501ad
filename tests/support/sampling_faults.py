"""The silent failures of learning from rewards, for a test to plant."""

from contextlib import contextmanager, nullcontext
from dataclasses import replace
from unittest.mock import patch

import torch

from trainwright.backend.core.kernels.ops import cross_entropy, divergence
from trainwright.backend.core.modeling import decoding
from trainwright.backend.core.tasks.generation import sampler
from trainwright.backend.core.tasks.generation.on_policy import OnPolicy
from trainwright.backend.core.tasks.grpo import GrpoTask


def _stale_sampler():
    """It keeps the weights of the first step, as an engine does that is never sent new ones."""
    real, first = OnPolicy.sample, []

    @contextmanager
    def with_first_weights(network):
        now = [each.detach().clone() for each in network.parameters()]
        first[:] = first or now
        with torch.no_grad():
            torch._foreach_copy_(list(network.parameters()), first)
            yield
            torch._foreach_copy_(list(network.parameters()), now)

    def sample(self, *arguments, **keywords):
        with with_first_weights(self.network):
            return real(self, *arguments, **keywords)

    return patch.object(OnPolicy, "sample", sample)


def _sampler_without_numbers():
    real = sampler.Sampler.chooser

    def chooser(self, *arguments):
        choose = real(self, *arguments)
        return lambda logits, rows: choose(logits * torch.nan, rows)

    return patch.object(sampler.Sampler, "chooser", chooser)


def _with_denominator(change):
    real = GrpoTask.step

    def step(self, number):
        found = real(self, number)
        return replace(found, denominator=change(self, found))

    return patch.object(GrpoTask, "step", step)


def _recorded_samples():
    real, steps = OnPolicy.sample_step, []

    def sample_step(self, number):
        rows, rollouts = real(self, number)
        steps.append([(each.prompt.tolist(), each.answer.tolist()) for each in rollouts])
        torch.save(steps, self.data.folder.parents[1] / "sampled.pt")
        return rows, rollouts

    return patch.object(OnPolicy, "sample_step", sample_step)


@contextmanager
def _small_chunks():
    """Of 12 positions, 5 of them in fp32 at a time. Whole logits are taken only for the few rows of a proof."""
    real = divergence.between

    def between(student, *others):
        if len(student) > 12:
            raise torch.OutOfMemoryError(f"the logits of {len(student)} positions")
        return real(student, *others)

    with (
        patch.object(cross_entropy, "logits_at_once", lambda *_: 12 * 330),
        patch.dict(divergence.WIDE_LOGITS_AT_ONCE, cpu=5 * 330),
        patch.object(divergence, "between", between),
    ):
        yield


SAMPLING_FAULTS = {
    "small chunks": _small_chunks,
    "recorded samples": _recorded_samples,
    "stale sampler": _stale_sampler,
    "leaking defaults": lambda: patch.object(decoding, "_without_defaults", nullcontext),
    "sampler without numbers": _sampler_without_numbers,
    "greedy draws": lambda: patch.object(sampler, "draw", lambda weights, _: weights.argmax(-1)),
    "divided by the accumulation count": lambda: _with_denominator(
        lambda _, step: step.denominator * len(step.micro_batches)
    ),
    "masked tokens in the divisor": lambda: _with_denominator(
        lambda task, step: (
            step.tokens - task.sampling.generations * int(task.data.lengths[task.rows_of_step(task._updates)[1]].sum())
        )
    ),
}
