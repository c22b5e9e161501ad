"""What a verification found, level by level, in words."""

import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from trainwright.backend.store.files import Versioned
from trainwright.backend.store.summaries import Level, Outcome
from trainwright.backend.units import counted, listed


class Verdict(Versioned):
    ok: bool
    problems: list[str]
    checked: list[str]
    """What was looked at, and what could not be, in words."""
    verified_at: float
    levels: list[Level] = []
    mended: list[str] = []
    """What a repair changed."""
    warnings: list[str] = []
    """What is no damage, but must be known to whoever uses the model."""


@dataclass(frozen=True)
class Mend:
    """How a copy can be rid of a fault. Any copy also gets plain tensor names and a new index."""

    words: str
    settings: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Values to set, by the name of their JSON file."""
    copies: dict[str, str] = field(default_factory=dict)
    """Tensors to add, each with the name of the one that it is a copy of."""
    names: dict[str, str] = field(default_factory=dict)
    """New names of tensors."""


@dataclass(frozen=True)
class Defect:
    words: str
    mend: Mend | None


@dataclass
class Findings:
    """Of one level."""

    number: int
    name: str
    faults: list[Defect] = field(default_factory=list)
    seen: list[str] = field(default_factory=list)
    unseen: list[str] = field(default_factory=list)
    """What could not be checked, and why."""
    stopped: str | None = None
    """Why the level could not be run at all."""

    def fault(self, words: str, mend: Mend | None = None) -> None:
        self.faults.append(Defect(words + (" `verify --repair` can mend this." if mend else ""), mend))

    def blame(self, tensors: Collection[str], fault: str, advice: str, mend: Mend | None = None) -> None:
        """One fault for all of these tensors, if there are any."""
        if tensors:
            self.fault(f"{named(tensors, fault)}. {advice}", mend)

    def level(self) -> Level:
        if self.stopped and not self.faults:
            return Level(number=self.number, name=self.name, outcome="not run", summary=self.stopped)
        outcome: Outcome = "failed" if self.faults else "passed in part" if self.unseen else "passed"
        sentences = [f"{counted(len(self.faults), 'problem')} found."] if self.faults else []
        sentences += [f"Checked: {'; '.join(self.seen)}."] if self.seen else []
        sentences += [f"Not checked: {'; '.join(self.unseen)}."] if self.unseen else []
        return Level(number=self.number, name=self.name, outcome=outcome, summary=" ".join(sentences))


@dataclass
class Report:
    files: Findings = field(default_factory=lambda: Findings(1, "Files"))
    tensors: Findings = field(default_factory=lambda: Findings(2, "Tensors"))

    @property
    def faults(self) -> list[Defect]:
        return self.files.faults + self.tensors.faults

    def verdict(self) -> Verdict:
        levels = (self.files, self.tensors)
        return Verdict(
            ok=not self.faults,
            problems=[fault.words for fault in self.faults],
            checked=[
                line for level in levels for line in (*level.seen, *(f"not checked: {gap}" for gap in level.unseen))
            ],
            verified_at=time.time(),
            levels=[level.level() for level in levels],
        )


def named(tensors: Collection[str], state: str) -> str:
    shown = ", ".join(sorted(tensors)[:3]) + (f" and {len(tensors) - 3:,} more" if len(tensors) > 3 else "")
    return f"{counted(len(tensors), 'tensor')} {'is' if len(tensors) == 1 else 'are'} {state}: {shown}"


def _over_steps(levels: Mapping[int, Level]) -> Level:
    """Each step's outcome, then the words of the newest among those that say most."""
    telling: tuple[Outcome, ...] = ("not run", "passed", "passed in part", "failed")
    step, level = max(levels.items(), key=lambda each: (telling.index(each[1].outcome), each[0]))
    steps: dict[Outcome, list[str]] = {}
    for number, each in levels.items():
        steps.setdefault(each.outcome, []).append(str(number))
    overview = "".join(
        f"{outcome.capitalize()} at {'step' if len(numbers) == 1 else 'steps'} {listed(numbers)}. "
        for outcome, numbers in steps.items()
    )
    outcome = level.outcome if len(steps) == 1 or level.outcome == "failed" else "passed in part"
    summary = f"{overview if len(levels) > 1 else ''}Step {step}: {level.summary}"
    return level.model_copy(update={"outcome": outcome, "summary": summary})


def combined(verdicts: Mapping[int, Verdict]) -> Verdict:
    """One verdict for a run, from those of its checkpoints by step. A level fails if it does at any."""
    levels: dict[int, dict[int, Level]] = {}
    for step, verdict in verdicts.items():
        for level in verdict.levels:
            levels.setdefault(level.number, {})[step] = level
    return Verdict(
        ok=all(verdict.ok for verdict in verdicts.values()),
        problems=[f"step {step}: {line}" for step, verdict in verdicts.items() for line in verdict.problems],
        checked=[f"step {step}: {line}" for step, verdict in verdicts.items() for line in verdict.checked],
        verified_at=time.time(),
        levels=[_over_steps(each) for each in levels.values()],
        warnings=list(dict.fromkeys(line for verdict in verdicts.values() for line in verdict.warnings)),
    )
