"""A model's answers to rows: the prompt as training has it, the reference, and what the model writes in its place."""

import hashlib
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from trainwright.backend.core.batching.collators import Ids
from trainwright.backend.core.tasks.base import Task
from trainwright.backend.core.tasks.generation.batches import Prompt, generate, positions_of, stop_tokens
from trainwright.backend.data.images import RowImage
from trainwright.backend.data.tokenize.tokens import TokenRows
from trainwright.backend.scoring.reasoning import is_marker

_TEXT_TOKENS = 48
"""Of a plain text, the most that make its prompt, and its reference."""
_SPARE_TOKENS = 64


@dataclass(frozen=True)
class Written:
    prompt: str
    reference: str
    answer: str
    cut_off: bool
    """Whether it reached the limit before a token that ends it."""
    new_tokens: int
    """With that token."""


def write_answers(
    task: Task,
    data: TokenRows,
    rows: Sequence[int],
    most_tokens: int | None,
    on_batch: Callable[[int], None] = lambda _rows: None,
    reply: int = -1,
) -> list[Written]:
    """Every rank must call this together, and gets them all. `on_batch` is told how many more rows are answered."""
    most_tokens = most_tokens or auto_new_tokens(task, data, rows)
    positions, has_encoder = positions_of(task.network), task.network.config.is_encoder_decoder
    numbers: dict[Hashable, int] = {}
    prompts: list[Prompt] = []
    asked = []
    for row in rows:
        ids = prompt_and_reference(task, data, row, reply)[0]
        images = prompt_images(data, row, ids)
        key = (ids.tobytes(), *(hashlib.sha256(image.data).digest() for image in images))
        if key not in numbers:
            numbers[key] = len(prompts)
            room = min(most_tokens, positions - (1 if has_encoder else len(ids)))
            prompts.append(Prompt(ids, max(1, int(room)), images))
        asked.append(numbers[key])
    copies, stops = Counter(asked), stop_tokens(task)
    written = generate(task, prompts, lambda done: on_batch(sum(copies[number] for number in done)))
    answers = []
    for row, number in zip(rows, asked, strict=True):
        (prompt, reference), new = prompt_and_reference_text(task, data, row, reply), written[number]
        cut_off = new[-1] not in stops
        answers.append(Written(prompt, reference, _text(task, new if cut_off else new[:-1]), cut_off, len(new)))
    return answers


def auto_new_tokens(task: Task, data: TokenRows, rows: Sequence[int]) -> int:
    """Half as many again as the longest reference has, and some more for those that are short."""
    longest = max((len(prompt_and_reference(task, data, row)[1]) for row in rows), default=0)
    return int(min(longest + max(longest // 2, _SPARE_TOKENS), positions_of(task.network) - 1))


def prompt_and_reference(task: Task, data: TokenRows, row: int, reply: int = -1) -> tuple[Ids, Ids]:
    """Of a chat: all of training's tokens before a reply, and that reply without the token that ends it.

    `reply` is an index into the trained ones. Of a pair, the chosen chat is taken.
    """
    first, *others = data[row].sequences()
    if task.spec.config.task_spec.samples:
        answers = " | ".join(data.prompt(row).references)
        return first.ids, np.array(task.tokenizer.encode(answers, add_special_tokens=False), np.int32)
    if task.spec.config.task_spec.rows == "text":
        start = min(_TEXT_TOKENS, len(first.ids) // 2)
        return first.ids[:start], first.ids[start : start + _TEXT_TOKENS]
    if task.spec.config.task_spec.rows == "source and target":
        prompt, reference = first.ids, others[0].ids
    else:
        start, end = first.replies()[reply]
        prompt, reference = first.ids[:start], first.ids[start:end]
    return prompt, reference[:-1] if int(reference[-1]) in stop_tokens(task) else reference


def prompt_and_reference_text(task: Task, data: TokenRows, row: int, reply: int = -1) -> tuple[str, str]:
    """The prompt is as the model sees it, since a chat's roles make no sense without their marks."""
    prompt, reference = prompt_and_reference(task, data, row, reply)
    edges = [edge for image in prompt_images(data, row, prompt) for edge in (image.start, image.end)]
    shown = "[image]".join(task.tokenizer.decode(piece.tolist()) for piece in np.split(prompt, edges)[::2])
    return shown.strip(), _text(task, reference.tolist())


def prompt_images(data: TokenRows, row: int, prompt: Ids) -> list[RowImage]:
    return [image for image in data[row].sequences()[0].images if image.end <= len(prompt)]


@lru_cache(maxsize=1)
def _hidden_tokens(tokenizer: Any) -> set[int]:
    """The special ones, but for those that mark reasoning."""
    added = tokenizer.added_tokens_decoder
    special = {*tokenizer.all_special_ids, *(number for number, token in added.items() if token.special)}
    return {number for number in special if number not in added or not is_marker(added[number].content)}


def decoded(task: Task, ids: list[int]) -> str:
    hidden = _hidden_tokens(task.tokenizer)
    return str(task.tokenizer.decode([each for each in ids if each not in hidden]))


def _text(task: Task, ids: list[int]) -> str:
    return decoded(task, ids).strip()
