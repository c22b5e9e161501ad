"""Scoring samples with all of a run's rewards, alike on every rank."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from trainwright.backend.config.tasks import reward_name
from trainwright.backend.core.batching.collators import Batch, padded_inputs
from trainwright.backend.core.batching.plan import micro_batches
from trainwright.backend.core.tasks.base import BetweenStepsError, Task
from trainwright.backend.core.tasks.classify import give_pad_token, row_logits
from trainwright.backend.core.tasks.frozen import load_frozen, running_alone, tokenizer_of
from trainwright.backend.core.tasks.generation.on_policy import Rollout
from trainwright.backend.data.rows import DataError
from trainwright.backend.data.tokenize.dialect import Dialect
from trainwright.backend.data.tokenize.tokens import TokenRows
from trainwright.backend.scoring.rewards.client import RewardError, RewardProcess
from trainwright.backend.scoring.rewards.messages import Completion, SampleGroup, Scores, TrainerState
from trainwright.backend.store.run_folder import RunFolder

_MODEL = "reward_model"
_PROMPT_END_TOKENS = 16


@dataclass(frozen=True)
class Scored:
    groups: list[SampleGroup]
    each: dict[str, NDArray[np.float64]]
    """By reward, for each sample. NaN where a function did not apply."""
    totals: NDArray[np.float64]
    logged: dict[str, float]

    @property
    def samples(self) -> list[tuple[SampleGroup, Completion]]:
        return [(group, each) for group in self.groups for each in group.completions]


class Rewards:
    """Rank 0 runs the functions for all, so that they see the same lists with any number of ranks."""

    def __init__(self, task: Task, run: RunFolder) -> None:
        self._task, self._group, settings = task, task.group, task.spec.config.grpo
        self.weights = dict(zip(map(reward_name, settings.rewards), settings.weights, strict=True))
        self._process = task.resources.enter_context(RewardProcess(run, task.spec, task.beat))
        self._model = _RewardModel(task, run) if _MODEL in self.weights else None

    def score(self, data: TokenRows, rollouts: Sequence[Rollout], step: int) -> Scored:
        """`step` is the number of updates so far."""
        groups = [self._described(data, row, list(own)) for row, own in groupby(rollouts, lambda each: each.row)]
        recipe = self._task.spec.recipe
        state = TrainerState(global_step=step, max_steps=recipe.steps, epoch=step / recipe.steps_per_epoch)
        found = self._of_rank_0(groups, state)
        each = {name: np.array(scores.values, np.float64) for name, scores in found.items()}
        each |= {_MODEL: self._model.score(groups)} if self._model else {}
        table = np.stack([each[name] for name in self.weights])
        logged = {name: value for scores in found.values() for name, value in scores.logged.items()}
        totals = np.nansum(table * np.array([*self.weights.values()])[:, None], 0)
        scored = Scored(groups, {name: each[name] for name in self.weights}, totals, logged)
        for at in np.flatnonzero(np.isnan(table).all(0))[:1]:
            group, sample = scored.samples[at]
            raise BetweenStepsError(
                f"Every reward ({', '.join(self.weights)}) returned None for {group.place}, to the answer "
                f"{sample.text!r:.80}. Make one of them return a number there."
            )
        return scored

    def _described(self, data: TokenRows, row: int, rollouts: list[Rollout]) -> SampleGroup:
        return SampleGroup(
            place=data.place(row),
            row=data.prompt(row),
            prompt_end=self._task.tokenizer.decode(rollouts[0].prompt[-_PROMPT_END_TOKENS:].tolist()),
            completions=[
                Completion(text=each.text(self._task), ids=each.answer.tolist(), cut_off=each.cut_off)
                for each in rollouts
            ],
        )

    def _of_rank_0(self, groups: list[SampleGroup], state: TrainerState) -> dict[str, Scores]:
        shared: list[Any] = [None, None]
        if self._group.rank == 0:
            try:
                shared[0] = self._process.score(groups, state)
            except RewardError as error:
                shared[1] = str(error), *error.fix
        if self._group.size > 1:
            dist.broadcast_object_list(shared)
        if shared[1]:
            raise BetweenStepsError(*shared[1])
        return dict(shared[0])


class _RewardModel:
    """It reads each chat with its own template and tokenizer, as in its training."""

    def __init__(self, task: Task, run: RunFolder) -> None:
        self._task, self._network, self._tokenizer = task, load_frozen(task, run, "reward"), tokenizer_of(task, run)
        give_pad_token(self._network.config, self._tokenizer)
        self._strategy = running_alone(task, self._network)
        self._dialect = Dialect(self._tokenizer.get_chat_template(), self._tokenizer.special_tokens_map)

    def score(self, groups: Sequence[SampleGroup]) -> NDArray[np.float64]:
        group, places = self._task.group, [each.place for each in groups for _ in each.completions]
        ids = [self._encoded(each, sample) for each in groups for sample in each.completions]
        lengths, budget = np.array([*map(len, ids)], np.int32), self._task.spec.compute.micro_batch_tokens
        scores = torch.zeros(len(ids), dtype=torch.float64, device=group.device)
        pad = self._network.config.get_text_config().pad_token_id
        with self._strategy.evaluating():
            for share in filter(None, micro_batches([*range(len(ids))], lengths, group.size, budget, True)[group.rank]):
                self._task.beat()
                numbers = group.upload_indices(share)
                batch = Batch(padded_inputs([ids[at] for at in share], group, pad)[0], numbers, numbers)
                scores[numbers] = self._strategy.forward(partial(row_logits, self._network, batch))[:, 0].double()
        found = group.sum_in_place(scores).cpu().numpy()
        for at in np.flatnonzero(~np.isfinite(found))[:1]:
            raise BetweenStepsError(
                f"The reward {_MODEL} returned {found[at]} for {places[at]}. Use bf16 or fp32 instead of fp16, or "
                "verify the reward model."
            )
        return found

    def _encoded(self, group: SampleGroup, sample: Completion) -> NDArray[np.int32]:
        messages = [*group.row.messages, {"role": "assistant", "content": sample.text}]
        try:
            text = self._dialect.render([*map(self._dialect.adapted, messages)], group.row.tools)
        except DataError as error:
            raise BetweenStepsError(f"The reward {_MODEL} cannot read {group.place}: {error}") from None
        frozen = self._task.spec.recipe.frozen_model
        assert frozen
        return np.array(self._tokenizer.encode(text, add_special_tokens=False)[: frozen.max_positions], np.int32)
