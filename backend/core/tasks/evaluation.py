"""Validation: the task's scores, and answers to a few prompts so that a person can read how the model changes."""

from functools import partial
from typing import Any

import numpy as np

from trainwright.backend.core.batching.collators import Ids, padded_inputs
from trainwright.backend.core.tasks.base import Task
from trainwright.backend.core.tasks.generation import generating, greedy
from trainwright.backend.data.images import RowImage
from trainwright.backend.data.tokenize.encoding import EncodedRow
from trainwright.backend.data.tokenize.tokens import TokenRows
from trainwright.backend.errors import TrainwrightError
from trainwright.backend.store.events import Answer, Evaluation
from trainwright.backend.units import finite, listed

_MOST_TOKENS = 48
_MOST_CHARACTERS = 2000
_THUMBNAIL_SIDE = 160
_EPOCH = 2**32 - 1
"""No training epoch has this number, and every evaluation does: they all see the same masks."""


def evaluate(task: Task, data: TokenRows, step: int) -> Evaluation:
    found, spec = task.validate(data, _EPOCH), task.spec
    if (scores := found.scores).keys() != set(
        declared := spec.config.task_spec.given(spec.data.multi_label).score_names
    ):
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


def _sample_answers(task: Task, data: TokenRows) -> list[Answer]:
    """Every rank writes them all, since a sharded model needs each rank for each token."""
    spec, network = task.spec, task.network
    if not spec.config.task_spec.generates:
        return []
    # Rows from the shorter half, which are quick to answer and to read.
    shorter = np.argsort(data.lengths, kind="stable")[: max(spec.config.eval.samples, len(data) // 2)]
    places = np.unique(np.linspace(0, len(shorter) - 1, spec.config.eval.samples).round().astype(int))
    answers = []
    for row in shorter[places]:
        prompt, wanted = _prompt_and_reply(task, data, row)
        inputs, _ = padded_inputs([prompt], task.group)
        images = [image for image in data[row].sequences()[0].images if image.end <= len(prompt)]
        if task.images:
            inputs |= task.images.inputs([EncodedRow(prompt, np.zeros(len(prompt), np.bool_), images=images)])
        limit = spec.recipe.max_length + sum(image.tokens for image in images)
        room = max(1, min(_MOST_TOKENS, limit - len(prompt)))
        with task.strategy.evaluating(), generating(network):
            ids = task.strategy.forward(partial(greedy, network, task.strategy, inputs, room, task.beat))[0].tolist()
        written = ids if network.config.is_encoder_decoder else ids[len(prompt) :]
        shown = _prompt_text(task, prompt, images)
        small = [image.thumbnail(_THUMBNAIL_SIDE, quality=70) for image in images]
        answers.append(Answer(prompt=shown, wanted=_text(task, wanted), written=_text(task, written), images=small))
    return answers


def _prompt_and_reply(task: Task, data: TokenRows, row: int) -> tuple[Ids, Ids]:
    first, *others = data[row].sequences()
    if task.spec.config.task_spec.rows == "source and target":
        return first.ids, others[0].ids
    if task.spec.config.task_spec.rows == "text":
        start = min(_MOST_TOKENS, len(first.ids) // 2)
        return first.ids[:start], first.ids[start : start + _MOST_TOKENS]
    start = int(first.learned.argmax())
    return first.ids[:start], first.ids[start : start + int(np.append(first.learned[start:], False).argmin())]


def _prompt_text(task: Task, ids: Ids, images: list[RowImage]) -> str:
    """As the model sees it, since a chat's roles make no sense without their marks. A long one loses its start."""
    pieces = np.split(ids, [edge for image in images for edge in (image.start, image.end)])[::2]
    text = "[image]".join(task.tokenizer.decode(piece.tolist()) for piece in pieces).strip()
    return text if len(text) <= _MOST_CHARACTERS else f"…{text[-_MOST_CHARACTERS:]}"


def _text(task: Task, ids: Any) -> str:
    text = str(task.tokenizer.decode(list(map(int, ids)), skip_special_tokens=True)).strip()
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]}…"
