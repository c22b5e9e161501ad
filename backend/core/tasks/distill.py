"""Distillation: the KL divergence between a teacher's and the student's next-token distributions, over the replies."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from trainwright.backend.config.tasks import LOSS
from trainwright.backend.core.batching.collators import Batch
from trainwright.backend.core.batching.plan import Rows
from trainwright.backend.core.kernels.ops import divergence
from trainwright.backend.core.kernels.ops.divergence import Divergence, Teaching
from trainwright.backend.core.tasks.base import MicroBatch, Step
from trainwright.backend.core.tasks.causal import CausalTask
from trainwright.backend.core.tasks.frozen import as_language_model, load_frozen
from trainwright.backend.core.tasks.generation.on_policy import OnPolicy, Rollout
from trainwright.backend.data.tokenize.encoding import EncodedRow
from trainwright.backend.data.tokenize.tokens import TokenRows
from trainwright.backend.scoring.messages import RowResult
from trainwright.backend.store.events import Observation
from trainwright.backend.store.run_folder import RunFolder

_VALIDATION_STEP = 0
"""No step has this number, so every evaluation draws with the same random numbers."""


class DistillTask(CausalTask):
    def open(self, run: RunFolder, beat: Callable[[], None]) -> None:
        super().open(run, beat)
        settings, frozen = self.spec.config.distill, self.spec.recipe.frozen_model
        assert frozen
        self.temperature, self._is_reverse = settings.temperature, settings.kl == "reverse"
        self._teacher = teacher = as_language_model(self, load_frozen(self, run, "sft"))
        if self.chunks_logits and not teacher.chunks_logits:
            note = f"in the teacher, {teacher.observations['logits'].note}"
            self.observations["logits"] = Observation(asked="auto", ran="full", note=note)
        held = sum(each.numel() for each in teacher.network.parameters())
        named = f"{frozen.name}: " * (frozen.name != settings.teacher)
        note = (
            f"{named}{held:,} parameters, frozen and whole in each process; {settings.kl} KL at temperature "
            f"{settings.temperature:g}, on {'the samples' if settings.on_policy else 'the replies in the data'}"
        )
        self.observations["teacher"] = Observation(asked=settings.teacher, ran=settings.teacher, note=note)

    def batch_of(self, sequences: Sequence[EncodedRow]) -> Batch:
        """The teacher may need its rows laid out in another way."""
        return replace(super().batch_of(sequences), teacher=self._teacher.batch_of(sequences))

    def loss(self, batch: Batch, weight: float) -> Tensor:
        return self.divergences(batch, weight)

    def divergences(self, batch: Batch, weight: float | None, own: Tensor | None = None) -> Tensor:
        """`weight` times their sum or, with none, that of each target.

        `own` is filled with the student's log-probability of each target.
        """
        teacher, theirs = self._teacher, batch.teacher
        assert theirs
        if not (self.chunks_logits and teacher.chunks_logits):
            with teacher.strategy.evaluating():
                wanted = teacher.logits(theirs)
            logits = self.logits(batch)
            if own is not None:
                own.copy_(divergence.log_probabilities_of(logits.detach(), batch.targets))
            each = divergence.between(logits, wanted, self._is_reverse)
            return each if weight is None else weight * each.sum()
        with teacher.strategy.evaluating():
            states = teacher.at_head(theirs, lambda states, _head: states)
        kind = Divergence(self.logit_transform, teacher.logit_transform, self._is_reverse)
        teaching = Teaching(states, teacher.network.get_output_embeddings(), batch.targets, own)
        # `evaluate` chooses no kernels.
        function = divergence.chunked_divergence if weight is None else divergence.head_divergence
        return self.at_head(batch, lambda hidden, head: function(hidden, head, teaching, kind, weight))


class OnPolicyDistillTask(OnPolicy, DistillTask):
    """The samples are taken as given: no gradient flows through their drawing."""

    def open(self, run: RunFolder, beat: Callable[[], None]) -> None:
        super().open(run, beat)
        self.vocabulary = len(self.tokenizer)  # The teacher may have no embedding for a row that only pads.

    def step(self, number: int) -> Step:
        rows, rollouts = self.sample_step(number)
        filler = [min(rollouts, key=len)]
        shares = [[rollouts[at] for at in share] for share in self.shares(rollouts, range(len(rollouts)))]
        return Step(
            [MicroBatch(partial(self.rollout_batch, share or filler), sum(map(len, share))) for share in shares],
            sum(len(each.answer) for each in rollouts),
            sum(map(len, rollouts)),
            partial(self.places, rows),
            lambda _scale: self.conclude(rollouts),
        )

    def rollout_batch(self, rollouts: Sequence[Rollout]) -> Batch:
        return self.with_sampled(self.batch_of([each.sequence for each in rollouts]), rollouts)

    def loss(self, batch: Batch, weight: float) -> Tensor:
        loss = self.divergences(batch, weight, own := torch.zeros_like(batch.extras["sampled"]))
        if weight:
            self.note_gap(batch, own)
        return loss

    def judge(self, data: TokenRows, rows: Rows) -> list[RowResult]:
        rollouts = self.sample(data, rows, _VALIDATION_STEP)
        sums = torch.zeros(len(rows), dtype=torch.float64, device=self.group.device)
        with self.strategy.evaluating():
            for share in self.shares(rollouts, range(len(rollouts))):
                self.beat()
                batch = self.rollout_batch([rollouts[at] for at in share or [0]])
                each = self.strategy.forward(partial(self.divergences, batch, None)).double()
                for at, own in zip(share, each.split([len(rollouts[at].answer) for at in share or [0]]), strict=False):
                    sums[at] = own.sum()
        return [
            RowResult(
                answer=each.text(self).strip(), cut_off=each.cut_off, means={LOSS.name: (total, len(each.answer))}
            )
            for each, total in zip(rollouts, self.group.sum_in_place(sums).tolist(), strict=True)
        ]
