"""What the tasks share that train on the model's own answers: sampling them, batching them, and the proofs of both."""

import re
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from statistics import fmean
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import PreTrainedModel

from trainwright.backend.core.batching.collators import Batch, Ids
from trainwright.backend.core.batching.plan import Rows, micro_batches
from trainwright.backend.core.strategies.base import Strategy
from trainwright.backend.core.tasks.base import BetweenStepsError, Conclusion, Task
from trainwright.backend.core.tasks.causal import CausalTask
from trainwright.backend.core.tasks.generation.answers import decoded
from trainwright.backend.core.tasks.generation.batches import Prompt, generate, stop_tokens
from trainwright.backend.core.tasks.generation.sampler import Sampler, Seed
from trainwright.backend.data.tokenize.encoding import EncodedRow
from trainwright.backend.data.tokenize.tokens import TokenRows, spread
from trainwright.backend.scoring.messages import RowResult
from trainwright.backend.store.events import Generated, Observation, Sampling, Validation
from trainwright.backend.store.records import RunSpec
from trainwright.backend.units import listed, number

_NOISE = re.compile("drop|jitter", re.IGNORECASE)
_OWN_SETTINGS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "no_repeat_ngram_size", "num_beams")
_GAP_LIMITS = {"fp32": (1e-3, 0.05), "fp16": (0.05, 1.0), "bf16": (0.25, 2.0), "8bit": (0.5, 2.0)}
"""For each token, and once more for a step, since rounding can send one token to another expert.

That for bf16 is three times what rounding alone does to SmolLM2-135M. In 8 bits, a row's rounding depends on its batch.
"""
_NO_NUMBER = 1e6
_SIGMAS = 6
_BRIEF_TOKENS, _BRIEF_ANSWER = 24, 4


@dataclass(frozen=True)
class Rollout:
    """One answer to a prompt."""

    row: int
    prompt: Ids
    answer: Ids
    """With the token that ended it, if one did."""
    log_probabilities: NDArray[np.float32]
    """The sampler's, of each of those."""
    cut_off: bool

    @property
    def sequence(self) -> EncodedRow:
        return EncodedRow(np.append(self.prompt, self.answer), np.arange(len(self)) >= len(self.prompt))

    def text(self, task: Task) -> str:
        return decoded(task, self.answer[: len(self.answer) - (not self.cut_off)].tolist())

    def __len__(self) -> int:
        return len(self.prompt) + len(self.answer)


class OnPolicy(CausalTask):
    """Its rows are prompts."""

    vocabulary: int | None = None
    """If set, no id from there on is sampled."""

    def __init__(self, spec: RunSpec, network: PreTrainedModel, strategy: Strategy, tokenizer: Any) -> None:
        _without_noise(network)
        super().__init__(spec, network, strategy, tokenizer)
        assert spec.config.sampling
        self.sampling = spec.config.sampling
        self.temperature = self.sampling.temperature
        self._is_observed, self._widest_gap = False, 0.0
        self._gaps: list[Tensor] = []
        self._sampler: Sampler | None = None
        note = "the model stays in evaluation mode, so that the one that is trained is the one that sampled"
        self.observations["dropout"] = Observation(asked="auto", ran=False, note=note)
        if self.rope_limit:
            self.observations["rope"].note += "; a sample is cut off there, unless its prompt is longer already"

    def _prompt(self, ids: Ids, seed: Seed = ()) -> Prompt:
        """A sample that crossed LongRoPE's limit would be drawn under one set of factors, and trained under another."""
        room, limit = self.sampling.max_new_tokens, self.rope_limit
        return Prompt(ids, max(1, min(room, limit - len(ids))) if limit and len(ids) <= limit else room, seed=seed)

    def sample(self, data: TokenRows, rows: Rows, step: int, is_watched: bool = False) -> list[Rollout]:
        """Each row's group in turn, on every rank."""
        settings, seed = self.sampling, self.spec.config.seed
        sampler = self._sampler = Sampler(settings, self.group, self.vocabulary, is_watched)
        places = [(row, place) for row in rows for place in range(settings.generations)]
        ids = {row: data[row].ids for row in rows}
        prompts = [self._prompt(ids[row], (seed, step, row, place)) for row, place in places]
        answers = generate(self, prompts, lambda _: None, sampler)
        table = np.zeros((len(answers), max(map(len, answers))), np.float32)
        for at, values in sampler.log_probabilities.items():
            table[at, : len(answers[at])] = values[: len(answers[at])]
        if self.group.size > 1:
            table = self.group.sum_in_place(self.group.upload(table)).cpu().numpy()
        return self._rollouts([row for row, _ in places], prompts, answers, table)

    def answer_greedily(self, data: TokenRows, rows: Rows) -> list[Rollout]:
        prompts = [self._prompt(data[row].ids) for row in rows]
        answers = generate(self, prompts, lambda _: None)
        return self._rollouts(rows, prompts, answers, np.zeros((len(rows), max(map(len, answers))), np.float32))

    def _rollouts(
        self, rows: Rows, prompts: Sequence[Prompt], answers: Sequence[list[int]], table: NDArray[np.float32]
    ) -> list[Rollout]:
        stops = stop_tokens(self)
        return [
            Rollout(row, prompt.ids, np.array(answer, np.int32), line[: len(answer)], answer[-1] not in stops)
            for row, prompt, answer, line in zip(rows, prompts, answers, table, strict=True)
        ]

    def sample_step(self, number: int) -> tuple[Rows, list[Rollout]]:
        self._gaps, rows = [], self.rows_of_step(number)[1]
        return rows, self.sample(self.data, rows, number, is_watched=not self._is_observed)

    def shares(self, rollouts: Sequence[Rollout], chosen: Sequence[int]) -> list[list[int]]:
        """This rank's micro-batches of the `chosen`. A group stays together where its prompt is then computed once."""
        budget, ranks = self.spec.compute.micro_batch_tokens, self.group.size
        most = min(budget, sum(len(rollouts[at]) for at in chosen) / ranks) * self.shares_prefixes
        parts: list[list[int]] = []
        for _, group in groupby(chosen, lambda at: rollouts[at].row):
            room = 0.0
            for at in group:
                if len(rollouts[at]) > room:
                    parts.append([])
                    room = most
                parts[-1].append(at)
                room -= len(rollouts[at])
        lengths = np.array([sum(len(rollouts[at]) for at in part) for part in parts], np.int32)
        plan = micro_batches(list(range(len(parts))), lengths, ranks, budget, self.padded)[self.group.rank]
        return [[at for part in share for at in parts[part]] for share in plan]

    @abstractmethod
    def rollout_batch(self, rollouts: Sequence[Rollout]) -> Batch: ...

    def with_sampled(self, batch: Batch, rollouts: Sequence[Rollout]) -> Batch:
        sampled = self.group.upload(np.concatenate([each.log_probabilities for each in rollouts]))
        return replace(batch, extras=batch.extras | {"sampled": sampled})

    def note_gap(self, batch: Batch, trained: Tensor) -> None:
        """`trained` are the log-probabilities of the batch's targets in the pass that is learned from."""
        # If the trainer's is not finite, the step makes no update anyway. If only the sampler's is not, they differ.
        gaps = (trained.detach() - batch.extras["sampled"]).abs().nan_to_num(_NO_NUMBER, _NO_NUMBER)
        gaps = gaps.where(trained.isfinite(), 0)
        self._gaps.append(torch.stack([gaps.sum(), torch.ones_like(gaps).sum()]))

    def stand_ins(self, data: TokenRows, rows: Rows) -> list[Rollout]:
        """For the passes that only show what a step runs: each prompt's end is its answer too."""
        count = min(_BRIEF_ANSWER, self.sampling.max_new_tokens)
        prompts = [data[row].ids[-_BRIEF_TOKENS - at :] for at, row in enumerate(rows)]
        return [Rollout(0, ids, ids[-count:], np.zeros(len(ids[-count:]), np.float32), False) for ids in prompts]

    def batch(self, data: TokenRows, rows: Rows, epoch: int) -> Batch:
        return self.rollout_batch(self.stand_ins(data, rows))

    def brief_batch(self, rows: Rows) -> Batch:
        return self.batch(self.data, rows, 0)

    def trial_pass(self) -> Tensor:
        return self.loss(self.brief_batch([self.example]), 0.0)

    def conclude(self, rollouts: Sequence[Rollout]) -> Conclusion:
        """It stops a run whose samples do not come from the model that it trains, with the settings asked for."""
        total, tokens = self.group.sum(torch.stack(self._gaps).sum(0) if self._gaps else torch.zeros(2))
        gap = total / max(1, tokens)
        observed = {} if self._is_observed else {"sampling": self._observe_sampling()}
        rounding = "8bit" if self.spec.config.model.quantize == "8bit" else self.spec.compute.precision
        limit, spare = (each / min(1, self.temperature) for each in _GAP_LIMITS[rounding])
        if total > limit * tokens + spare:
            raise BetweenStepsError(
                f"The samples do not come from the model that is being trained: the sampler's and the trainer's "
                f"log-probabilities differ by {number(gap)} a token, where rounding explains {number(limit)}. No "
                "update was made from them. Resume with compute.precision=fp32 and compute.kernels=none; if the gap "
                "stays, this model generates with other code than it trains with, so choose another.",
                *("compute.precision=fp32", "compute.kernels=none"),
            )
        if not self._is_observed or gap > 1.25 * self._widest_gap:
            note = (
                "the mean difference between the sampler's and the trainer's log-probability of a sampled token, in "
                "about the worst step so far; it is checked before every update"
            )
            observed["logprob_gap"] = Observation(asked=f"under {number(limit)}", ran=float(f"{gap:.2g}"), note=note)
            self._is_observed, self._widest_gap = True, gap
        sampling = Sampling(
            samples=len(rollouts),
            answer_tokens=fmean(len(each.answer) for each in rollouts),
            cut_off_share=fmean(each.cut_off for each in rollouts),
            logprob_gap=gap,
        )
        return Conclusion(sampling, observed)

    def _observe_sampling(self) -> Observation:
        """Tokens that are drawn fairly are, on average, as surprising as their distributions promise."""
        assert self._sampler and self._sampler.watched is not None
        draws, found, expected, variance, altered = self.group.sum(self._sampler.watched, len(self._sampler.unasked))
        settings = self.sampling
        words = [
            f"temperature {settings.temperature:g}",
            f"top-p {settings.top_p:g}",
            f"top-k {settings.top_k or 'off'}",
        ]
        asked = ", ".join([*words, f"{settings.generations:,} a prompt", f"up to {settings.max_new_tokens:,} tokens"])
        note = (
            f"{draws:,.0f} drawn tokens had a mean negative log-probability of {number(found / draws)}, and these "
            f"settings predict {number(expected / draws)} ± {number(variance**0.5 / draws)}"
        )
        if altered:
            raise BetweenStepsError(
                f"Sampling applied {listed(sorted(self._sampler.unasked) or ['a processor'])}, which was not asked for "
                f"({asked}). No update was made. This model's own generation code adds it, so choose another."
            )
        if found < expected - _SIGMAS * variance**0.5 - 1e-3 * draws:
            raise BetweenStepsError(
                f"Sampling is greedier than was asked for ({asked}): {note}. No update was made. Check the versions "
                "of torch and transformers with `trainwright doctor`."
            )
        own = self.network.generation_config.to_diff_dict()
        if unused := [f"{name} {own[name]}" for name in _OWN_SETTINGS if own.get(name) is not None]:
            note += f"; the model's own {listed(unused)} did not apply"
        return Observation(asked=asked, ran=asked, note=note)

    @abstractmethod
    def judge(self, data: TokenRows, rows: Rows) -> list[RowResult]:
        """Each row's answer and scores, for validation and for `evaluate`. Every rank calls it, and gets them all."""

    def validate(self, data: TokenRows, epoch: int) -> Validation:
        results = self.judge(data, spread(len(data), self.spec.config.eval.max_generated_rows))
        sums = {name: np.sum([each.means[name] for each in results], 0) for name in results[0].means}
        cut_off, limit = sum(each.cut_off for each in results), self.sampling.max_new_tokens
        return Validation(
            scores={name: float(total / count) if count else None for name, (total, count) in sums.items()},
            generated=Generated(rows=len(results), cut_off=cut_off, max_new_tokens=limit),
        )


def _without_noise(network: PreTrainedModel) -> None:
    """It stays in evaluation mode, as it samples. Zeroing rates would miss some, and PhiMoE routes by its jitter.

    Code that comes with a model may give no gradient in that mode, so there only the layers with noise stay in it.
    """

    def has_noise(module: nn.Module) -> bool:
        return any(_NOISE.search(name) for name in (type(module).__name__, *vars(module)))

    quiet = [each for each in network.modules() if not network.is_remote_code() or has_noise(each)]

    def train(mode: bool = True) -> nn.Module:
        type(network).train(network, mode)
        for each in quiet:
            each.training = False
        return network

    vars(network)["train"] = train
    train()
