"""An evaluation's verdict and warnings, in words."""

from collections.abc import Iterator
from pathlib import Path

from trainwright.backend.scoring.intervals import FEWEST_GROUPS, rounding_of
from trainwright.backend.store.evaluations import Candidate, FileScores, Score
from trainwright.backend.units import counted, listed, number, percent


def _value(score: Score, value: float | None) -> str:
    return "not a number" if value is None else percent(value) if score.is_share else number(value)


def _signed(score: Score, value: float) -> str:
    return f"{100 * value:+.1f}" if score.is_share else f"{'+' * (value > 0)}{number(value)}"


def _other(beside: Candidate) -> str:
    return "its base" if beside.is_base else beside.name


def file_sentence(file: FileScores, name: str, beside: Candidate | None) -> str:
    score = file.scores[file.metric]
    found, place = f"{score.title} is {_value(score, score.model)}", f"on {name}"
    if beside is None:
        return f"Unclear, with no model to compare it with: {place}, {found}."
    found += f" against {_value(score, score.base)}"
    if score.difference is not None and score.interval:
        low, high = (_signed(score, each) for each in score.interval)
        found += f" ({_signed(score, score.difference)}{' points' * score.is_share}, 95% interval {low} to {high})"
    if file.verdict != "unclear":
        opening = f"{file.verdict.capitalize()} than {_other(beside)} {place}: {found}"
    else:
        opening = f"Unclear whether it is better than {_other(beside)} {place}: {found}{_why_unclear(file, score)}"
    if file.overlap and file.overlap.prompts == file.rows:
        return f"{opening}, but {'every row' if file.overlap.rows == file.rows else 'every prompt'} was trained on."
    if file.overlap and (unseen := file.unseen_scores.get(file.metric)) and unseen.verdict != file.verdict:
        return (
            f"{opening}, but on the {counted(file.rows - file.overlap.prompts, 'unseen row')} it is {unseen.verdict}."
        )
    return f"{opening}."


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
    if not worse:
        return files[0].summary
    return f"{files[0].summary[:-1]}; it is {'also ' * (files[0].verdict == 'worse')}worse on {listed(worse)}."


def file_warnings(file: FileScores, beside: Candidate | None, max_new_tokens: int | None) -> Iterator[str]:
    if (overlap := file.overlap) and overlap.prompts:
        whole = f"{overlap.rows:,} of its {counted(file.rows, 'row')} {'was' if overlap.rows == 1 else 'were'}"
        more = f", and {overlap.prompts - overlap.rows:,} more have a prompt that was" * (
            overlap.prompts > overlap.rows
        )
        found = f"{whole} in the training data{more}"
        if not overlap.rows:
            found = f"{overlap.prompts:,} of its {counted(file.rows, 'row')} had their prompt in the training data"
        advice = "Go by the scores of the unseen rows" if file.unseen_scores else "Use rows that it was not trained on"
        yield f"{found}, so the scores reward memory too. {advice}."
    if (cut_off := file.cut_off) and (cut_off.model or cut_off.base):
        theirs = f", and {cut_off.base:,} of those of {_other(beside)}," if beside else ""
        yield (
            f"{cut_off.model:,} of its {counted(file.rows, 'answer')}{theirs} reached the limit of "
            f"{counted(max_new_tokens or 0, 'new token')} or the model's own. A cut-off answer never counts as a match "
            "or as valid JSON. Raise the max new tokens if they were not just repeating themselves."
        )
    opposite = {"better": "worse", "worse": "better"}.get(file.verdict, "worse")
    if against := [each.title for each in file.scores.values() if each.verdict == opposite]:
        yield f"By {listed(against)}, it is {opposite}. Check which metric matters to you."
