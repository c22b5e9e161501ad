"""A check of a sweep that is quick enough to follow each edit of a form."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from trainwright.backend.errors import Problem
from trainwright.backend.manager.sweeps.planning import Candidate, Outline
from trainwright.backend.manager.sweeps.summaries import SweepCheck
from trainwright.backend.preflight.check import preflight

_MOST_EXAMINED = 6


@dataclass
class SweepPreview:
    check: SweepCheck
    """Of every combination's config, and of a few against the model and the start of the data."""
    examined: int = 0
    """How many those are."""
    steps: list[int] = field(default_factory=list)
    """The fewest and the most that a run has, or the one number; none unless all are known."""
    largest: str | None = None
    """The name of the examined run that needs the most memory."""
    overrides: list[str] = field(default_factory=list)
    """Those that make it."""
    culprits: dict[Problem, str] = field(default_factory=dict)
    """For a problem with just one value of a key that varies, that value."""


def previewed(found: Outline, root: Path, cache: Path) -> SweepPreview:
    every = found.checked().combinations
    examined = _spanning([each for each in found.candidates if not each.errors] or found.candidates[:1])
    peaks, steps, unscored = {}, [], False
    for at, each in enumerate(examined):
        report, plan = preflight(each.config, each.overrides, root, cache, glance=True, in_sweep=True)
        each.errors, each.warnings = report.errors, report.warnings
        peaks[at] = plan.estimate.peak_bytes if plan else 0
        if plan and not plan.data.partial:
            steps.append(plan.recipe.steps)
            unscored |= not plan.data.summary.eval_rows
    # A problem is laid to a value only by comparison with combinations that are known to be free of it.
    known = [each for each in found.candidates if each.errors or any(each is other for other in examined)]
    errors, warnings = (
        replace(found, candidates=known).checked().errors,
        replace(found, candidates=examined).checked().warnings,
    )
    if unscored:
        message = "the sweep can name no winner without validation rows. Set it, or raise data.eval_fraction."
        (errors if found.sweep.prune else warnings).append(Problem("data.eval", message))
    largest = examined[max(peaks, key=peaks.__getitem__)]
    # Neither a rate nor a seed changes the number of steps.
    lengths = {_without_rates(each) for each in examined} == {_without_rates(each) for each in found.candidates}
    return SweepPreview(
        SweepCheck(ok=not errors, errors=errors, warnings=warnings, varied=list(found.sweep.vary), combinations=every),
        len(examined),
        sorted({min(steps), max(steps)}) if lengths and len(steps) == len(examined) else [],
        largest.name,
        largest.overrides,
        {problem: text for problem in [*errors, *warnings] if (text := _culprit(problem, known))},
    )


def _culprit(told: Problem, candidates: Sequence[Candidate]) -> str | None:
    texts = {
        each.values[told.key].text
        for each in candidates
        for own in [*each.errors, *each.warnings]
        if own.key == told.key and told.key in each.values and told.message.startswith(own.message)
    }
    return texts.pop() if len(texts) == 1 else None


def _without_rates(candidate: Candidate) -> tuple[str, ...]:
    return tuple(each.text for key, each in candidate.values.items() if key not in ("seed", "train.learning_rate"))


def _spanning(candidates: Sequence[Candidate]) -> list[Candidate]:
    """All of a few. Of more, the first and the last, and then whichever brings the most values that are new."""
    if len(candidates) <= _MOST_EXAMINED:
        return list(candidates)
    pairs = [{(key, choice.text) for key, choice in each.values.items()} for each in candidates]
    chosen = [0, len(candidates) - 1]
    while len(chosen) < _MOST_EXAMINED:
        seen = set().union(*(pairs[at] for at in chosen))
        chosen.append(max((at for at in range(len(pairs)) if at not in chosen), key=lambda at: len(pairs[at] - seen)))
    return [candidates[at] for at in sorted(chosen)]
