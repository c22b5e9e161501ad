"""Validation: the task's scores, those of its generated answers, and a few answers for a person to read."""

from statistics import fmean

import numpy as np

from trainwright.backend.config.tasks import TEXT_METRICS
from trainwright.backend.core.tasks.answers import prompt_and_reference, prompt_images, write_answers
from trainwright.backend.core.tasks.base import Task
from trainwright.backend.data.tokenize.tokens import TokenRows
from trainwright.backend.errors import TrainwrightError
from trainwright.backend.scoring.text import text_metric
from trainwright.backend.store.events import Answer, Evaluation
from trainwright.backend.units import finite, listed

_SAMPLE_TOKENS = 48
_MOST_CHARACTERS = 2000
_THUMBNAIL_SIDE = 160
_EPOCH = 2**32 - 1
"""No training epoch has this number, and every evaluation does: they all see the same masks."""


def evaluate(task: Task, data: TokenRows, step: int) -> Evaluation:
    found, spec = task.validate(data, _EPOCH), task.spec
    declared = spec.config.task_spec.given(spec.data.multi_label).score_names
    if (scores := found.scores | _text_scores(task, data, declared)).keys() != set(declared):
        raise TrainwrightError(
            f"The task returned the scores {listed(list(scores))}, but its TaskSpec declares {listed(declared)}. "
            "Use the same names in both."
        )
    return Evaluation(
        step=step,
        scores={name: score and finite(score) for name, score in scores.items()},
        rows=len(data),
        confusion=found.confusion,
        tallies=found.tallies,
        samples=_sample_answers(task, data),
    )


def _text_scores(task: Task, data: TokenRows, declared: list[str]) -> dict[str, float]:
    if not (metrics := [text_metric(name) for name in declared if name in TEXT_METRICS]):
        return {}
    rows = _spread(len(data), 128)
    answers = write_answers(task, data, rows, int(data.targets[rows].max()))
    return {
        metric.spec.name: fmean(
            metric.score(each.answer, each.reference, each.prompt, each.cut_off) for each in answers
        )
        for metric in metrics
    }


def _spread(count: int, most: int) -> list[int]:
    return sorted({*np.linspace(0, count - 1, most).round().astype(int).tolist()})


def _sample_answers(task: Task, data: TokenRows) -> list[Answer]:
    spec = task.spec
    if not spec.config.task_spec.generates:
        return []
    # The first replies of rows from the shorter half, which are quick to answer and to read.
    shorter = np.argsort(data.lengths, kind="stable")[: max(spec.config.eval.samples, len(data) // 2)]
    rows = shorter[_spread(len(shorter), spec.config.eval.samples)].tolist()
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
        for row, each in zip(rows, write_answers(task, data, rows, _SAMPLE_TOKENS, reply=0), strict=True)
    ]


def _shortened(text: str) -> str:
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]}…"
