"""From what both models made of each row to a file's scores, verdict and warnings."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from trainwright.backend.config.tasks import LOSS, PERPLEXITY, MetricSpec, is_custom_metric, is_text_score
from trainwright.backend.data.tokenize.tokens import TokenRows
from trainwright.backend.data.tokenize.vocabulary import Tokens
from trainwright.backend.errors import InputError, TrainwrightError, refusal
from trainwright.backend.manager.evaluation import wording
from trainwright.backend.manager.evaluation.overlap import Repeats, Seen
from trainwright.backend.manager.evaluation.pairing import Paired
from trainwright.backend.scoring.intervals import compare
from trainwright.backend.scoring.messages import Measured, RowResult
from trainwright.backend.scoring.statistics import row_scores, statistic
from trainwright.backend.scoring.text import is_text_metric, suited_metrics, text_metric
from trainwright.backend.store.evaluations import (
    Candidate,
    CutOff,
    EvaluatedRow,
    FileScores,
    Judgement,
    Overlap,
    RowOutcome,
    Score,
)
from trainwright.backend.units import finite

_WITHOUT_A_LOSS = "chrf"
"""It decides between models with different tokenizers. It works in any script, and gives partial credit."""


@dataclass(frozen=True)
class Choice:
    """Of metrics, each as a user names it."""

    asked: list[str]
    default: str
    """It decides if none was asked for."""

    def generates(self, file: Paired) -> bool:
        needs_text = any(map(is_text_metric, self.asked)) or not self.asked or not file.compares(LOSS.name)
        return file.own.task.takes_text_metrics and needs_text

    def deciding(self, file: Paired) -> str:
        choices = [*(self.asked or [self.default]), file.own.task.best_by.name, _WITHOUT_A_LOSS]
        return next(each for each in choices if file.gives(each) and file.compares(each))


def judge_file(
    file: Paired,
    own: Measured,
    other: Measured | None,
    choice: Choice,
    beside: Candidate | None,
    repeats: Repeats,
) -> tuple[FileScores, Iterator[EvaluatedRow]]:
    sides = [each.rows for each in (own, other) if each]
    metrics = {each.name: each for each in file.own_metrics}
    if choice.generates(file):
        metrics |= _add_text_scores(file, choice, sides)
    if not file.compares(LOSS.name) and other:
        for row in other.rows:
            row.means = {name: each for name, each in row.means.items() if name not in (LOSS.name, PERPLEXITY.name)}
    deciding = choice.deciding(file)
    deciding = text_metric(deciding).spec.name if is_text_metric(deciding) else deciding
    metrics = {deciding: metrics[deciding]} | metrics
    groups, seen = repeats.groups, repeats.seen
    unseen = [at for at, each in enumerate(seen or ()) if not each]
    scores = _scores(metrics, sides, groups, range(len(groups)))
    found = FileScores(
        path=file.own.file.path or file.name,
        sha256=file.own.file.sha256,
        rows=len(groups),
        distinct_prompts=len(np.unique(groups)),
        metric=deciding,
        verdict=scores[deciding].verdict,
        summary="",
        scores=scores,
        overlap=None if seen is None else Overlap(rows=seen.count("row"), prompts=len(seen) - len(unseen)),
        unseen_scores=_scores(metrics, sides, groups, unseen) if 0 < len(unseen) < len(groups) else {},
    )
    if choice.generates(file) or file.own.task.samples:
        counts = [sum(row.cut_off for row in rows) for rows in sides]
        found.cut_off = cut_off = CutOff(model=counts[0], base=counts[1] if other else None)
        cut_off.warning = wording.cut_off_warning(found, cut_off, beside, own.max_new_tokens or 0)
    if found.overlap:
        found.overlap.warning = wording.overlap_warning(found, found.overlap)
    found.summary = wording.file_sentence(found, file.name, beside, _if_finished(found, metrics, sides, groups))
    first = [*(each.warning for each in (found.overlap, found.cut_off) if each), wording.disagreement(found)]
    found.warnings = [*filter(None, first), *file.warnings]
    return found, _rows(file.own.rows, sides, list(metrics), seen)


def _if_finished(
    file: FileScores, metrics: dict[str, MetricSpec], sides: list[list[RowResult]], groups: np.ndarray
) -> Judgement:
    """The verdict on the rows that both models finished, if the limit of new tokens may have cost the loser."""
    if file.verdict == "unclear" or not is_text_score(file.metric):
        return file.verdict
    if not any(row.cut_off for row in sides[file.verdict == "better"]):
        return file.verdict
    finished = [at for at, rows in enumerate(zip(*sides, strict=True)) if not any(row.cut_off for row in rows)]
    deciding = {file.metric: metrics[file.metric]}
    return _scores(deciding, sides, groups, finished)[file.metric].verdict if finished else "unclear"


def _add_text_scores(file: Paired, choice: Choice, sides: list[list[RowResult]]) -> dict[str, MetricSpec]:
    """Both models are held to the evaluated one's reference, which another tokenizer may spell a little differently."""
    references = [row.reference for row in sides[0]]
    names = [choice.deciding(file), *choice.asked, *suited_metrics(references)]
    metrics = [text_metric(name) for name in dict.fromkeys(names) if is_text_metric(name)]
    with _blamed_on_metric():
        for rows in sides:
            for row, reference in zip(rows, references, strict=True):
                answered = row.answer or "", reference, row.prompt, row.cut_off
                row.means |= {metric.spec.name: (metric.score(*answered), 1) for metric in metrics}
    return {metric.spec.name: metric.spec for metric in metrics}


def try_custom_metrics(file: Paired, choice: Choice) -> None:
    """On one row, so that a fault in a user's function shows before the answers are generated and not after."""
    names = [name for name in (choice.deciding(file), *choice.asked) if is_custom_metric(name) and is_text_metric(name)]
    if not (names and choice.generates(file)):
        return
    sequences, tokenizer = file.own.rows[0].sequences(), cast(Tokens, file.own.encoder.vocabulary).tokenizer
    reply = next(each for each in sequences if each.learned.any())
    start, end = reply.replies()[-1]
    before = reply.ids[:start] if reply is sequences[0] else sequences[0].ids
    reference = tokenizer.decode(reply.ids[start:end].tolist()).strip()
    prompt = tokenizer.decode(before.tolist(), skip_special_tokens=False).strip()
    with _blamed_on_metric():
        for name in names:
            text_metric(name).score(reference, reference, prompt)


@contextlib.contextmanager
def _blamed_on_metric() -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except TrainwrightError as error:
        raise refusal("metric", str(error)) from None


def _scores(
    metrics: dict[str, MetricSpec], sides: list[list[RowResult]], groups: np.ndarray, chosen: Sequence[int]
) -> dict[str, Score]:
    own, *other = ([rows[at] for at in chosen] for rows in sides)
    return {
        name: compare(metric, found, statistic(name, other[0]) if other else None, groups[chosen])
        for name, metric in metrics.items()
        if (found := statistic(name, own))
    }


def _rows(
    tokens: TokenRows, sides: list[list[RowResult]], metrics: list[str], seen: list[Seen] | None
) -> Iterator[EvaluatedRow]:
    for at, results in enumerate(zip(*sides, strict=True)):
        own, *other = (
            RowOutcome(
                answer=each.answer,
                cut_off=each.cut_off,
                scores={name: finite(score) for name, score in row_scores(each, metrics).items()},
            )
            for each in results
        )
        yield EvaluatedRow(
            number=at + 1,
            place=tokens.place(at),
            prompt=results[0].prompt,
            reference=results[0].reference,
            seen=seen[at] if seen else None,
            model=own,
            base=other[0] if other else None,
        )
