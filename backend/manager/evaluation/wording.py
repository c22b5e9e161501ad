"""An evaluation's verdict and warnings, in words."""

from collections.abc import Iterator
from pathlib import Path

from trainwright.backend.config.tasks import is_text_score
from trainwright.backend.scoring.intervals import FEWEST_GROUPS, rounding_of
from trainwright.backend.store.evaluations import Candidate, CutOff, FileScores, Judgement, Overlap, Score
from trainwright.backend.units import change, counted, listed, scored, span


def _value(score: Score, value: float | None) -> str:
    return "not a number" if value is None else scored(value, score.is_share)


def _other(beside: Candidate) -> str:
    return "its base" if beside.is_base else beside.name


def file_sentence(file: FileScores, name: str, beside: Candidate | None, finished: Judgement) -> str:
    """`finished` is the verdict on the rows in which no answer was cut off."""
    score = file.scores[file.metric]
    found, place = f"{score.title} is {_value(score, score.model)}", f"on {name}"
    if beside is None:
        return f"Unclear, with no model to compare it with: {place}, {found}."
    found += f" against {_value(score, score.base)}"
    if score.difference is not None and score.interval:
        found += f" ({change(score.difference, score.is_share)}, 95% interval {span(score.interval, score.is_share)})"
    if file.verdict != "unclear":
        opening = f"{file.verdict.capitalize()} than {_other(beside)} {place}: {found}"
    else:
        opening = f"Unclear whether it is better than {_other(beside)} {place}: {found}{_why_unclear(file, score)}"
    doubts = ", and ".join(_doubts(file, finished))
    return f"{opening}, but {doubts}." if doubts else f"{opening}."


def _doubts(file: FileScores, finished: Judgement) -> Iterator[str]:
    if file.overlap and file.overlap.prompts == file.rows:
        yield f"{'every row' if file.overlap.rows == file.rows else 'every prompt'} was trained on"
    elif file.overlap and (unseen := file.unseen_scores.get(file.metric)) and unseen.verdict != file.verdict:
        yield f"on the {counted(file.rows - file.overlap.prompts, 'unseen row')} it is {unseen.verdict}"
    most = max(file.cut_off.model, file.cut_off.base or 0) if file.cut_off else 0
    if finished != file.verdict:
        yield f"without the rows in which an answer was cut off it is {finished}"
    elif 2 * most > file.rows and is_text_score(file.metric):
        yield f"an answer was cut off in {'every row' if most == file.rows else 'most rows'}"


def _why_unclear(file: FileScores, score: Score) -> str:
    if score.difference is None:
        return ""
    if file.distinct_prompts < FEWEST_GROUPS:
        return f", and a verdict needs {FEWEST_GROUPS} distinct prompts, not {file.distinct_prompts}"
    if score.interval is None:
        return ", and the rows are too few for an interval"
    is_same = max(map(abs, score.interval)) <= rounding_of(score)
    return ", so the two score the same" if is_same else ", which could be noise"


def whole_sentence(files: list[FileScores]) -> str:
    worse = [Path(each.path).name for each in files[1:] if each.verdict == "worse"]
    untold = [Path(each.path).name for each in files[1:] if _only_looks_worse(each.scores[each.metric])]
    clauses = [f"it is {'also ' * (files[0].verdict == 'worse')}worse on {listed(worse)}"] if worse else []
    clauses += [f"it may be worse on {listed(untold)}, with too few rows to tell"] if untold else []
    return f"{'; '.join([files[0].summary[:-1], *clauses])}."


def _only_looks_worse(score: Score) -> bool:
    loss = (score.difference or 0) * (1 if score.lower_is_better else -1)
    return score.interval is None and loss > rounding_of(score)


def overlap_warning(file: FileScores, overlap: Overlap) -> str | None:
    if not overlap.prompts:
        return None
    found = f"The training data has {overlap.rows:,} of its {counted(file.rows, 'row')}"
    if not overlap.rows:
        found = f"The training data has the prompt of {overlap.prompts:,} of its {counted(file.rows, 'row')}"
    elif overlap.prompts > overlap.rows:
        found += f", and the prompt of {overlap.prompts - overlap.rows:,} more"
    advice = "Go by the scores of the unseen rows" if file.unseen_scores else "Use rows that it was not trained on"
    return f"{found}, so the scores also reward memorizing. {advice}."


def cut_off_warning(file: FileScores, cut_off: CutOff, beside: Candidate | None, limit: int) -> str | None:
    if not (cut_off.model or cut_off.base):
        return None
    theirs = f", and {cut_off.base:,} from {_other(beside)}," if beside else ""
    return (
        f"{cut_off.model:,} of its {counted(file.rows, 'answer')}{theirs} reached {counted(limit, 'new token')}, or "
        "the model's last position, before they ended. Such an answer never counts as a match or as valid JSON. "
        "Unless they only repeat themselves, raise the max new tokens."
    )


def disagreement(file: FileScores) -> str | None:
    opposite = "better" if file.verdict == "worse" else "worse"
    titles = [each.title for each in file.scores.values() if each.verdict == opposite]
    return f"By {listed(titles)}, it is {opposite}. Check which metric matters to you." if titles else None
