"""What each task makes of each row. The batches are the task's own, so a file scores as it would in training.

A task that has no function here takes that of the task which it subclasses.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import singledispatch
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, logsigmoid

from trainwright.backend.config.tasks import PERPLEXITY
from trainwright.backend.core.batching.collators import Batch
from trainwright.backend.core.batching.plan import Rows
from trainwright.backend.core.tasks.base import Task
from trainwright.backend.core.tasks.causal import CausalTask
from trainwright.backend.core.tasks.classify import ClassifyTask, row_logits
from trainwright.backend.core.tasks.distill import DistillTask
from trainwright.backend.core.tasks.evaluation import VALIDATION_EPOCH
from trainwright.backend.core.tasks.masked import MaskedTask
from trainwright.backend.core.tasks.preference import DpoTask, KtoTask, OrpoTask
from trainwright.backend.core.tasks.regress import RegressTask
from trainwright.backend.core.tasks.replies import Referenced
from trainwright.backend.core.tasks.reward import RewardTask
from trainwright.backend.core.tasks.seq2seq import Seq2SeqTask
from trainwright.backend.core.tasks.tag import TagTask
from trainwright.backend.data.tokenize.encoding import WANTED
from trainwright.backend.errors import TrainwrightError
from trainwright.backend.scoring.messages import RowResult
from trainwright.backend.scoring.statistics import UNWANTED_REWARD, WANTED_REWARD
from trainwright.backend.units import number


@singledispatch
def score_rows(task: Task, rows: Rows) -> list[RowResult]:
    """`rows` are one micro-batch of the task's data."""
    raise TrainwrightError(f"{task.spec.config.task} has no scores for single rows, so it cannot be evaluated.")


def _batch(task: Task, rows: Rows) -> Batch:
    return task.batch(task.data, rows, VALIDATION_EPOCH)


def _by_row(values: Tensor, counts: Iterable[int]) -> list[tuple[float, float]]:
    """Each row's sum and count, from the values of all targets in the rows' order."""
    return [(float(each.sum()), len(each)) for each in values.double().cpu().split([*map(int, counts)])]


def _of_language_model(losses: Tensor, counts: Iterable[int]) -> list[RowResult]:
    return [RowResult(means={"loss": each, PERPLEXITY.name: each}) for each in _by_row(losses, counts)]


def _tallies(predicted: Sequence[Any], true: Sequence[Any], kind: Callable[[Any], str]) -> dict[str, Any]:
    counts = [Counter(map(kind, each)) for each in (predicted, true, set(predicted) & set(true))]
    return {name: tuple(each[name] for each in counts) for name in counts[0] | counts[1]}


@score_rows.register
def _causal(task: CausalTask, rows: Rows) -> list[RowResult]:
    return _of_language_model(-task.log_probabilities(_batch(task, rows)), task.data.targets[rows])


@score_rows.register
def _distill(task: DistillTask, rows: Rows) -> list[RowResult]:
    """The loss is the divergence from the teacher, and the perplexity that of the data's replies."""
    batch, counts = _batch(task, rows), task.data.targets[rows]
    losses = _by_row(task.divergences(batch, None), counts)
    temperature, task.temperature = task.temperature, 1.0
    try:
        surprises = _by_row(-task.log_probabilities(batch), counts)
    finally:
        task.temperature = temperature
    return [
        RowResult(means={"loss": one, PERPLEXITY.name: other}) for one, other in zip(losses, surprises, strict=True)
    ]


@score_rows.register
def _masked_or_seq2seq(task: MaskedTask | Seq2SeqTask, rows: Rows) -> list[RowResult]:
    batch = _batch(task, rows)
    losses = cross_entropy(
        row_logits(task.network, batch).flatten(0, 1)[batch.positions], batch.targets, reduction="none"
    )
    return _of_language_model(losses, (task.count(task.data, [row], VALIDATION_EPOCH) for row in rows))


@score_rows.register
def _classify(task: ClassifyTask, rows: Rows) -> list[RowResult]:
    batch, labels = _batch(task, rows), np.array(task.spec.data.labels, dtype=object)
    logits = row_logits(task.network, batch)
    sides = (logits > 0, batch.targets > 0) if task.spec.data.multi_label else (logits.argmax(1), batch.targets)
    predicted, true = ([np.atleast_1d(labels[each]).tolist() for each in side.cpu().numpy()] for side in sides)
    return [
        RowResult(
            reference=", ".join(wanted),
            answer=", ".join(found),
            means={"loss": (loss, 1), "accuracy": (found == wanted, 1)},
            tallies=_tallies(found, wanted, str),
        )
        for loss, found, wanted in zip(task.losses(logits, batch.targets).tolist(), predicted, true, strict=True)
    ]


@score_rows.register
def _regress(task: RegressTask, rows: Rows) -> list[RowResult]:
    predicted = row_logits(task.network, _batch(task, rows))[:, 0].tolist()
    return [
        RowResult(
            reference=f"{true:g}",
            answer=number(found),
            means={"loss": ((found - true) ** 2, 1), "mae": (abs(found - true), 1)},
            values=(found, true),
        )
        for found, true in zip(predicted, (task.data[row].score or 0.0 for row in rows), strict=True)
    ]


@score_rows.register
def _tag(task: TagTask, rows: Rows) -> list[RowResult]:
    batch, counts, labels = _batch(task, rows), task.data.targets[rows].tolist(), task.spec.data.labels
    logits = task.logits(batch)
    losses = _by_row(cross_entropy(logits, batch.targets, reduction="none"), counts)
    predicted, true = (
        [each.tolist() for each in side.cpu().split(counts)] for side in (logits.argmax(1), batch.targets)
    )
    results = []
    for loss, found, wanted in zip(losses, predicted, true, strict=True):
        entities = ([*task.entities([0] * len(tags), tags)] for tags in (found, wanted))
        results.append(
            RowResult(
                reference=" ".join(labels[tag] for tag in wanted),
                answer=" ".join(labels[tag] for tag in found),
                means={"loss": loss, "accuracy": (int(np.equal(found, wanted).sum()), len(wanted))},
                tallies=_tallies(next(entities), next(entities), lambda entity: entity[0]),
            )
        )
    return results


def _ranked(losses: Tensor, margins: Tensor) -> list[RowResult]:
    """A tie is half right. The reference model ties in every row, and at 0% any other model would beat it."""
    return [
        RowResult(
            means={"loss": (loss, 1), "reward_margin": (margin, 1), "reward_accuracy": ((1 + np.sign(margin)) / 2, 1)}
        )
        for loss, margin in zip(losses.tolist(), margins.tolist(), strict=True)
    ]


@score_rows.register
def _reward(task: RewardTask, rows: Rows) -> list[RowResult]:
    return _ranked(*task.losses_and_margins(_batch(task, rows)))


@score_rows.register
def _orpo(task: OrpoTask, rows: Rows) -> list[RowResult]:
    results = _ranked(*task.losses_and_margins(_batch(task, rows)))
    return _with_perplexity(task, rows, results, task.both_sums(task.data, rows)[:, 0])


@score_rows.register
def _referenced(task: Referenced, rows: Rows) -> list[RowResult]:
    """The log-probabilities of both replies, from which `against_reference` makes the scores."""
    return [RowResult(values=pair) for pair in task.both_sums(task.data, rows).tolist()]


def against_reference(task: Referenced, own: Tensor, reference: Tensor) -> list[RowResult]:
    """Of all rows, since KTO's baseline spans them."""
    rewards, rows = task.beta * (own - reference), list(range(len(own)))
    if isinstance(task, DpoTask):
        margins = rewards[:, 0] - rewards[:, 1]
        return _with_perplexity(task, rows, _ranked(-logsigmoid(margins), margins), own[:, 0])
    assert isinstance(task, KtoTask)
    are_wanted = [task.data[row].label == WANTED for row in rows]
    signs, baseline = 2 * torch.tensor(are_wanted) - 1, rewards[:, 1].mean().clamp(min=0)
    results = _ranked(torch.sigmoid(signs * (baseline - rewards[:, 0])), signs * rewards[:, 0])
    for result, reward, is_wanted in zip(results, rewards[:, 0].tolist(), are_wanted, strict=True):
        result.means[WANTED_REWARD] = reward * is_wanted, float(is_wanted)
        result.means[UNWANTED_REWARD] = reward * (not is_wanted), float(not is_wanted)
    return results


def _with_perplexity(task: Task, rows: Rows, results: list[RowResult], chosen: Tensor) -> list[RowResult]:
    """That of the chosen reply."""
    for result, row, likelihood in zip(results, rows, chosen.tolist(), strict=True):
        result.means[PERPLEXITY.name] = -likelihood, float(task.data[row].sequences()[0].targets)
    return results
