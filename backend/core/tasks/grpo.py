"""GRPO: each sample is made more or less likely by how its reward compares with the others of its prompt.

Each batch of samples gives one update, so the probability ratio is 1 and nothing is clipped. The loss is summed over
the step's answer tokens and divided once, as TRL's default `dapo` loss is.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trainwright.backend.config.tasks import REWARD, reward_metric
from trainwright.backend.core.batching.collators import Batch
from trainwright.backend.core.batching.plan import Rows
from trainwright.backend.core.modeling.peft_internals import adapter_off
from trainwright.backend.core.tasks.base import BetweenStepsError, Conclusion, MicroBatch, Step
from trainwright.backend.core.tasks.causal import CausalTask
from trainwright.backend.core.tasks.frozen import as_language_model, load_reference
from trainwright.backend.core.tasks.generation.on_policy import OnPolicy, Rollout
from trainwright.backend.core.tasks.generation.rewards import Rewards, Scored
from trainwright.backend.data.tokenize.tokens import TokenRows
from trainwright.backend.scoring.messages import RowResult
from trainwright.backend.store.events import Observation, Sample, StepSamples
from trainwright.backend.store.run_folder import RunFolder
from trainwright.backend.units import finite

_STD_FLOOR = 1e-4
_MOST_CHARACTERS = 2000


def advantages_of(rewards: NDArray[np.float64], scale: str) -> NDArray[np.float64]:
    """`rewards` has a line for each group. In one that is flat they are exactly 0."""
    centred = (rewards - rewards.mean(1, keepdims=True)) * ~_is_flat(rewards)[:, None]
    if scale == "none":
        return np.asarray(centred)
    return np.asarray(centred / (rewards.std(1 if scale == "group" else None, ddof=1, keepdims=True) + _STD_FLOOR))


def _is_flat(rewards: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Two weighted sums that are equal may still be rounded differently."""
    return np.asarray(np.ptp(rewards, axis=1) <= 1e-12 * np.abs(rewards).max(1))


class GrpoTask(OnPolicy):
    def open(self, run: RunFolder, beat: Callable[[], None]) -> None:
        super().open(run, beat)
        self._settings, self._rewards = self.spec.config.grpo, Rewards(self, run)
        self._reference: CausalTask | None = None
        self._updates, self._has_divided = 0, False
        self._sums: list[Tensor] = []
        """Of each micro-batch of the step: its tokens that count, their weight in the loss, and their KL."""
        if self._settings.beta:
            is_within = self.spec.recipe.has_base_within
            self._reference = self if is_within else as_language_model(self, load_reference(self, run))
            ran = "adapter off" if is_within else "frozen copy"
            note = "the model that the run began with, asked at each step for the KL term"
            self.observations["reference"] = Observation(asked="auto", ran=ran, note=note)
        named = ", ".join(f"{name} × {weight:g}" for name, weight in self._rewards.weights.items())
        hashes = [f"{name} has the SHA-256 {code:.12}…" for name, code in self.spec.recipe.reward_sha256.items()]
        self.observations["rewards"] = Observation(asked=named, ran=named, note="; ".join(hashes) or "all built in")

    def begin(self, run: RunFolder, step: int) -> None:
        self._updates = step

    def step(self, number: int) -> Step:
        rows, rollouts = self.sample_step(number)
        scored = self._rewards.score(self.data, rollouts, number - 1)
        advantages = advantages_of(scored.totals.reshape(len(rows), -1), self._settings.scale_rewards).ravel()
        counted = [at for at, each in enumerate(rollouts) if not (each.cut_off and self._settings.mask_truncated)]
        # Without a KL term, an advantage of 0 gives no gradient, so its sample needs no pass.
        learned = [at for at in counted if advantages[at] or self._settings.beta]
        weights = np.isin(np.arange(len(rollouts)), learned)
        filler = [min(range(len(rollouts)), key=lambda at: len(rollouts[at]))]
        shares = self.shares(rollouts, learned or filler)
        references = self._references([[rollouts[at] for at in share or filler] for share in shares])

        def collate(share: list[int], reference: Tensor | None) -> Batch:
            return self._batch([rollouts[at] for at in share], advantages[share], weights[share], reference)

        self._updates, self._sums = number, []
        tokens = sum(len(rollouts[at].answer) for at in counted)
        skipped = tokens - sum(len(rollouts[at].answer) for at in learned)
        return Step(
            [
                MicroBatch(partial(collate, share or filler, reference), sum(len(rollouts[at]) for at in share))
                for share, reference in zip(shares, references, strict=True)
            ],
            max(1, tokens),
            sum(map(len, rollouts)),
            partial(self.places, rows),
            partial(self._conclude, number, rollouts, scored, advantages, skipped),
        )

    def _references(self, shares: Sequence[Sequence[Rollout]]) -> Sequence[Tensor | None]:
        """Before the step's first backward pass, which a sharded model must not be interrupted in."""
        if (model := self._reference) is None:
            return [None] * len(shares)
        found = []
        with model.strategy.evaluating(), adapter_off(self.network):
            for share in shares:
                self.beat()
                batch = model.batch_of([each.sequence for each in share])
                found.append(model.strategy.forward(partial(model.log_probabilities, batch)))
        return found

    def rollout_batch(self, rollouts: Sequence[Rollout]) -> Batch:
        ones = np.ones(len(rollouts))
        return self._batch(rollouts, ones, ones, None)

    def _batch(
        self, rollouts: Sequence[Rollout], advantages: NDArray[Any], weights: NDArray[Any], reference: Tensor | None
    ) -> Batch:
        batch = self.with_sampled(self.batch_of([each.sequence for each in rollouts]), rollouts)
        lengths = [len(each.answer) for each in rollouts]
        by_token = {
            name: np.repeat(values, lengths).astype(np.float32)
            for name, values in (("advantages", advantages), ("weights", weights))
        }
        extras = batch.extras | self.group.upload_all(**by_token)
        return replace(batch, extras=extras if reference is None else extras | {"reference": reference})

    def trial_pass(self) -> Tensor:
        if (model := self._reference) and model is not self:
            with model.strategy.evaluating():
                model.log_probabilities(model.batch_of([self.stand_ins(self.data, [self.example])[0].sequence]))
        return super().trial_pass()

    def loss(self, batch: Batch, weight: float) -> Tensor:
        own, extras = self.log_probabilities(batch), batch.extras
        losses, kl = -extras["advantages"], torch.zeros_like(own)
        if "reference" in extras:
            # Schulman's k3. Under the ratio below, its gradient is that of the KL divergence itself.
            kl = torch.expm1(extras["reference"] - own) - (extras["reference"] - own)
            losses = losses + self._settings.beta * kl
        if weight:
            self.note_gap(batch, own)
            count = extras["weights"].sum()
            self._sums.append(torch.stack([count, weight * count, (kl.detach() * extras["weights"]).sum()]))
        return weight * (torch.exp(own - own.detach()) * losses * extras["weights"]).sum()

    def _conclude(
        self, number: int, rollouts: list[Rollout], scored: Scored, advantages: NDArray[Any], skipped: int, scale: float
    ) -> Conclusion:
        """`skipped` are the tokens that count, but took no pass."""
        passed, weighed, kl = self.group.sum(torch.stack(self._sums).sum(0) if self._sums else torch.zeros(3))
        if passed and not math.isclose(denominator := scale * passed / weighed, passed + skipped, rel_tol=1e-4):
            raise BetweenStepsError(
                f"The loss was divided by {denominator:,.0f}, but the step has {passed + skipped:,.0f} answer tokens "
                "that count. No update was made. Please report this."
            )
        found, groups = self.conclude(rollouts), scored.totals.reshape(len(scored.groups), -1)
        assert found.sampling
        found.sampling.reward = float(groups.mean())
        found.sampling.reward_std = float(groups.std(1, ddof=1).mean())
        found.sampling.rewards = {name: _mean(values) for name, values in scored.each.items()}
        found.sampling.flat_share, found.sampling.logged = float(_is_flat(groups).mean()), scored.logged
        if self._settings.beta:
            found.sampling.kl = finite(kl / max(1, passed))
        if passed and not self._has_divided:
            self._has_divided = True
            note = f"in step {number:,}, over all micro-batches and processes; it is checked before every update"
            tokens = round(passed + skipped)
            found.observed["loss_denominator"] = Observation(
                asked=tokens, ran=round(denominator), note=f"answer tokens {note}"
            )

        def shown(at: int) -> Sample:
            group, sample = scored.samples[at]
            return Sample(
                place=group.place,
                prompt=_end_of(group.row.request),
                answer=_without_middle(sample.text),
                reference=_end_of(" | ".join(group.row.references)) or None,
                tokens=len(sample.ids),
                cut_off=sample.cut_off,
                reward=scored.totals[at],
                rewards={name: finite(values[at]) for name, values in scored.each.items()},
                advantage=advantages[at],
            )

        # Among equal rewards, the sample that the step learns most from.
        worst, *_, best = np.lexsort((advantages, scored.totals)).tolist()
        return replace(found, samples=StepSamples(step=number, best=shown(best), worst=shown(worst)))

    def judge(self, data: TokenRows, rows: Rows) -> list[RowResult]:
        """Of greedy answers. The rewards get as many at a time as in a step, which their time limit is for."""
        answers, size = self.answer_greedily(data, rows), self.spec.config.train.batch_size * self.sampling.generations
        parts = (self._rewards.score(data, answers[at : at + size], self._updates) for at in range(0, len(rows), size))
        return [
            RowResult(
                answer=sample.text.strip(),
                cut_off=sample.cut_off,
                means={REWARD.name: (scored.totals[at], 1)}
                | {
                    reward_metric(name).name: (0, 0) if np.isnan(values[at]) else (values[at], 1)
                    for name, values in scored.each.items()
                },
            )
            for scored in parts
            for at, (_, sample) in enumerate(scored.samples)
        ]


def _mean(values: NDArray[np.float64]) -> float | None:
    return None if np.isnan(values).all() else float(np.nanmean(values))


def _end_of(text: str) -> str:
    return text if len(text) <= _MOST_CHARACTERS else f"…{text[-_MOST_CHARACTERS:]}"


def _without_middle(text: str) -> str:
    half = _MOST_CHARACTERS // 2
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:half]}\n…\n{text[-half:]}"
