"""Validation: the task's scores, those of its generated answers, and a few answers for a person to read."""

import math
from statistics import fmean

import numpy as np

from trainwright.backend.config.tasks import TEXT_METRICS, is_reward_score
from trainwright.backend.core.tasks.base import Task
from trainwright.backend.core.tasks.generation.answers import (
    Written,
    auto_new_tokens,
    prompt_and_reference,
    prompt_images,
    write_answers,
)
from trainwright.backend.data.tokenize.tokens import TokenRows, spread
from trainwright.backend.errors import TrainwrightError
from trainwright.backend.scoring.text import TextMetric
from trainwright.backend.store.events import Answer, Evaluation, Generated
from trainwright.backend.store.records import SAMPLE_TOKENS
from trainwright.backend.units import finite, listed

_MOST_CHARACTERS = 2000
_THUMBNAIL_SIDE = 160
VALIDATION_EPOCH = 2**32 - 1
"""No training epoch has this number, and every evaluation does: they all see the same masks."""


def evaluate(task: Task, data: TokenRows, step: int) -> Evaluation:
    found, spec = task.validate(data, VALIDATION_EPOCH), task.spec
    declared = spec.config.task_spec.given(spec.data.multi_label).score_names
    if {name for name in found.scores if not is_reward_score(name)} != set(declared) - TEXT_METRICS.keys():
        raise TrainwrightError(
            f"The task returned the scores {listed(list(found.scores))}, but its TaskSpec declares {listed(declared)}. "
            "Use the same names in both."
        )
    of_text, generated = _text_scores(task, data, step) if task.text_metrics else ({}, found.generated)
    return Evaluation(
        step=step,
        scores={name: score and finite(score) for name, score in (found.scores | of_text).items()},
        rows=len(data),
        confusion=found.confusion,
        tallies=found.tallies,
        generated=generated,
        samples=_sample_answers(task, data) if spec.writes_samples_at(step) else [],
    )


def _text_scores(task: Task, data: TokenRows, step: int) -> tuple[dict[str, float], Generated]:
    """One rank scores for all, since they must agree even if a user's function does not repeat itself."""
    asked, means, failure = task.spec.config.eval, dict.fromkeys(task.text_metrics, 0.0), None
    rows = spread(len(data), asked.max_generated_rows)
    limit = _new_tokens(task, data, rows) if asked.max_new_tokens == "auto" else asked.max_new_tokens
    answers = write_answers(task, data, rows, limit)

    def score(metric: TextMetric, each: Written) -> float:
        task.beat()
        return metric.score(each.answer, each.reference, each.prompt, each.cut_off)

    for name, metric in task.text_metrics.items() if task.group.rank == 0 else ():
        try:
            means[name] = fmean(score(metric, each) for each in answers)
        except TrainwrightError as error:
            if not step:  # Later, stopping would lose the steps since the last checkpoint.
                raise
            means[name], failure = math.nan, str(error)
    cut_off = sum(each.cut_off for each in answers)
    generated = Generated(rows=len(rows), cut_off=cut_off, max_new_tokens=limit, failure=failure)
    return dict(zip(means, task.group.sum(*means.values()), strict=True)), generated


def _new_tokens(task: Task, data: TokenRows, rows: list[int]) -> int:
    """A metric that the task reports unasked gets no more time than its references need."""
    is_unasked = task.spec.recipe.metric in task.spec.config.task_spec.score_names
    return int(data.targets[rows].max()) if is_unasked else auto_new_tokens(task, data, rows)


def _sample_answers(task: Task, data: TokenRows) -> list[Answer]:
    spec = task.spec
    if not spec.config.task_spec.generates:
        return []
    # The first replies of rows from the shorter half, which are quick to answer and to read.
    shorter = np.argsort(data.lengths, kind="stable")[: max(spec.config.eval.samples, len(data) // 2)]
    rows = shorter[spread(len(shorter), spec.config.eval.samples)].tolist()
    return [
        Answer(
            prompt=each.prompt if len(each.prompt) <= _MOST_CHARACTERS else f"…{each.prompt[-_MOST_CHARACTERS:]}",
            wanted=_shortened(each.reference),
            written=_shortened(each.answer),
            images=[
                image.thumbnail(_THUMBNAIL_SIDE, quality=70)
                for image in prompt_images(data, row, prompt_and_reference(task, data, row, 0)[0])
            ],
        )
        for row, each in zip(rows, write_answers(task, data, rows, SAMPLE_TOKENS, reply=0), strict=True)
    ]


def _shortened(text: str) -> str:
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]}…"
