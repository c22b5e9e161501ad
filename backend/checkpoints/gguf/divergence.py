"""How far a file's next-token distributions in llama.cpp lie from the trained model's, and from its base's."""

import contextlib
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from trainwright.backend.checkpoints.gguf.programs import LlamaCppError
from trainwright.backend.checkpoints.gguf.report import Divergence
from trainwright.backend.checkpoints.gguf.server import Server
from trainwright.backend.checkpoints.outputs import Passage, Probe
from trainwright.backend.data.tokenize.encoding import EncodedRow
from trainwright.backend.data.tokenize.tokens import TokenRows, selected_lengths, spread
from trainwright.backend.errors import InputError
from trainwright.backend.store.run_folder import RunFolder
from trainwright.backend.units import counted, listed

POSITIONS = 384
_ROWS = 16
_PROMPT_START, _PROMPT_END, _REPLY_TOKENS = 64, 192, 128
"""A long prompt loses its middle, and a long reply its end, since a CPU runs all of this."""
_TOP_TOKENS = 256
_FLOOR = 1e-4
"""The server sums probabilities in fp32, so what is left over for all other tokens is known no better than this."""

LogProbs = NDArray[np.float32]
"""As (positions, vocabulary)."""


@dataclass(frozen=True)
class Sample:
    passages: list[Passage]
    rows: list[list[int]]
    """The run's rows that they come from, whole."""
    words: str


def sample_of(run: RunFolder, probe: Probe) -> Sample:
    """The run's trained tokens, where training changed most. Without its rows, the checkpoint's fixed text."""
    rows: list[EncodedRow] = []
    words = []
    for folder, title in ((run.data("eval"), "validation row"), (run.data("train"), "training row")):
        with contextlib.suppress(OSError, ValueError, IndexError, EOFError, InputError):
            some = TokenRows.excerpt(folder, spread(len(selected_lengths(folder)), _ROWS - len(rows)))
            sequences = [some[at].sequences()[0] for at in range(len(some))]
            usable = [row for row in sequences if row.learned[1:].any() and not row.images]
            rows += usable
            words += [counted(len(usable), title)] if usable else []
    if not rows:
        fixed = [Passage(ids=ids[:-1], positions=[*range(len(ids) - 1)]) for ids in probe.rows]
        return Sample(fixed, [], "a fixed text")
    passages = [_passage(row, POSITIONS // len(rows)) for row in rows]
    return Sample(passages, [row.ids.tolist() for row in rows], listed(words))


def _passage(row: EncodedRow, most: int) -> Passage:
    first = 1 + int(row.learned[1:].argmax())
    kept = np.ones(len(row.ids), np.bool_)
    kept[_PROMPT_START : max(0, first - _PROMPT_END)] = kept[first + _REPLY_TOKENS :] = False
    before_targets = np.flatnonzero(row.learned[kept][1:])
    positions = before_targets[spread(len(before_targets), most)].tolist()
    return Passage(ids=row.ids[kept][: positions[-1] + 1].tolist(), positions=positions)


@dataclass(frozen=True)
class Answers:
    """The likeliest tokens at each position, the likeliest first."""

    ids: NDArray[np.int64]
    log_probs: NDArray[np.float64]

    def divergence_from(self, reference: LogProbs) -> Divergence:
        """All other tokens count as one, which can only lower the KL divergence."""
        if self.ids.max() >= reference.shape[1]:
            raise LlamaCppError("llama.cpp answers with tokens that the trained model does not have.")
        log_p = np.take_along_axis(reference, self.ids, 1).astype(np.float64)
        p, q = np.exp(log_p), np.exp(self.log_probs)
        # With `- p + q`, no term is negative, and an error in the server's total cancels.
        of_top = (p * (log_p - self.log_probs) - p + q).sum(1)
        p_rest, q_rest = (np.maximum(1 - each.sum(1), 0) + _FLOOR for each in (p, q))
        of_rest = p_rest * np.log(p_rest / q_rest) - p_rest + q_rest
        agrees = reference.argmax(1) == self.ids[:, 0]
        return Divergence(kl=max(0, float((of_top + of_rest).mean())), top_token=float(agrees.mean()))


def answers_of(server: Server, passages: list[Passage]) -> Answers:
    tops = [
        server.next_token(each.ids[: at + 1], _TOP_TOKENS, extends=at != each.positions[0])
        for each in passages
        for at in each.positions
    ]
    log_probs = np.array([list(top.values()) for top in tops], np.float64)
    if np.isnan(log_probs).any():
        raise LlamaCppError("In llama.cpp, the model's outputs are NaN.")
    # A probability below fp32's smallest is reported as the most negative float.
    return Answers(np.array([list(top) for top in tops]), np.maximum(log_probs, -100))


def exact_divergence(reference: LogProbs, other: LogProbs) -> Divergence:
    kl = [float(np.exp(p) @ (p.astype(np.float64) - q)) for p, q in zip(reference, other, strict=True)]
    return Divergence(kl=max(0, float(np.mean(kl))), top_token=float(np.mean(reference.argmax(1) == other.argmax(1))))
