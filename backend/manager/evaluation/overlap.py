"""Which of a file's rows share a prompt with one another, and with the training data."""

import contextlib
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from trainwright.backend.data.tokenize.tokens import TokenRows
from trainwright.backend.errors import InputError
from trainwright.backend.manager.evaluation.reading import Tokenized
from trainwright.backend.store.run_folder import RunFolder

Seen = Literal["row", "prompt"] | None


@dataclass(frozen=True)
class Repeats:
    groups: NDArray[np.int64]
    """Rows with the same prompt have the same number."""
    seen: list[Seen] | None
    """What of each row was trained on. None if no run can tell."""


def repeats_in(file: Tokenized, runs: Sequence[RunFolder]) -> Repeats:
    """Chats and labelled texts are matched by their content, and plain text by its tokens."""
    rows, greeting = file.rows, _greeting(file.rows) if file.task.uses_chat_template else None
    prompts, trained = _prompts(rows, greeting), []
    for run in runs:
        with contextlib.suppress(InputError, OSError, ValueError):  # It has been removed, or is damaged.
            theirs = TokenRows.open(run.data("train"))
            trained.append([theirs.table["digest"], _prompts(theirs, greeting)])
    if not trained:
        return Repeats(prompts.view(np.int64), None)
    found = zip(*map(np.isin, (rows.table["digest"], prompts), np.concatenate(trained, axis=1)), strict=True)
    return Repeats(prompts.view(np.int64), ["row" if whole else "prompt" if has else None for whole, has in found])


def _greeting(rows: TokenRows) -> np.uint64 | None:
    """A first prompt that most of the chats have."""
    digests, counts = np.unique(rows.table["prompt_digest"], return_counts=True)
    return digests[counts.argmax()] if 2 * counts.max() > len(rows) else None


def _prompts(rows: TokenRows, greeting: np.uint64 | None) -> NDArray[np.uint64]:
    """A chat's is all before its first reply or, if that is the `greeting`, before its second."""
    digests: NDArray[np.uint64] = rows.table["prompt_digest"].copy()
    for at in () if greeting is None else np.flatnonzero(digests == greeting).tolist():
        if len(replies := (chat := rows[at].sequences()[0]).replies()) > 1:
            digests[at] = int.from_bytes(hashlib.blake2b(chat.ids[: replies[1, 0]].tobytes(), digest_size=8).digest())
    return digests
