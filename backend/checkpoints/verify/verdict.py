"""What a verification found, level by level, in words."""

import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from pydantic import BaseModel, computed_field, field_validator, model_validator

from trainwright.backend.checkpoints.gguf.report import GgufReport
from trainwright.backend.checkpoints.manifest import STATE_FOLDER
from trainwright.backend.errors import spelt_out
from trainwright.backend.store.files import Versioned
from trainwright.backend.store.summaries import Level, Outcome
from trainwright.backend.units import counted, listed

RELOAD_CHECK = "how it behaves when loaded"
MENDABLE = "`verify --repair` can mend this."
"""It ends each problem that a repair would mend."""
_UNSEEN = "not checked: "


class Change(BaseModel):
    """One way in which a repaired copy differs from its original."""

    file: str
    kind: Literal["tensor renamed", "tensor added", "setting changed", "file written", "file left out"]
    name: str | None = None
    """Of the tensor, as it is in the copy, or of the setting."""
    before: str | None = None
    """The tensor's former name, the tensor that it is a copy of, or the setting's former value as JSON."""
    after: str | None = None
    """The setting's value as JSON."""
    words: str


class Verdict(Versioned):
    ok: bool
    """Whether nothing is damaged, the resume state included. Supervisors of every release resume and prune by it."""
    problems: list[str]
    checked: list[str]
    """What was looked at, and what could not be, in words."""
    verified_at: float
    levels: list[Level] = []
    mended: list[str] = []
    """The faults that a repair mended."""
    changes: list[Change] = []
    """All that it changed, file by file and tensor by tensor."""
    warnings: list[str] = []
    """What is no damage, but must be known to whoever uses the model."""
    state_problems: list[str] = []
    """Those of `problems` that lie in a checkpoint's resume state, and leave its model whole."""
    unchecked: list[str] = []
    """What could not be checked, and why."""
    gguf: GgufReport | None = None
    """Of a GGUF export whose files are whole: its proof as it was recorded, which is not run again."""

    @field_validator("problems", "checked", "mended", "warnings", "state_problems", "unchecked")
    @classmethod
    def _spell_out(cls, lines: list[str]) -> list[str]:
        """A line may name a file whose name is not UTF-8."""
        return [*map(spelt_out, lines)]

    @model_validator(mode="after")
    def _complete_an_earlier_record(self) -> Self:
        """Earlier releases kept these two only in words."""
        if "state_problems" not in self.model_fields_set:
            self.state_problems = [line for line in self.problems if line.startswith(f"{STATE_FOLDER}/")]
        if "unchecked" not in self.model_fields_set:
            self.unchecked = [line.removeprefix(_UNSEEN) for line in self.checked if line.startswith(_UNSEEN)]
        return self

    @computed_field  # type: ignore[prop-decorator]
    @property
    def model_ok(self) -> bool:
        """Whether the model can be used, even if no run can resume from it."""
        return self.ok or (bool(self.state_problems) and not self.model_problems)

    @property
    def model_problems(self) -> list[str]:
        return [line for line in self.problems if line not in self.state_problems]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def outcome(self) -> Outcome:
        return "failed" if not self.ok else "passed in part" if self.unchecked else "passed"

    @computed_field  # type: ignore[prop-decorator]
    @property
    def headline(self) -> str:
        """The answer, for someone who reads nothing else."""
        if not self.model_ok:
            return "Verification failed."
        if not self.ok:
            words = "Only the resume state is damaged: the model can be used, but no run can resume from it."
        elif self.unchecked:
            words = "Verified only in part."
        else:
            words = f"Verified, with {counted(len(self.warnings), 'warning')}." if self.warnings else "Verified."
        topics = list(dict.fromkeys(gap.partition(", since ")[0] for gap in self.unchecked))
        if topics:
            words += f" Could not be checked: {'; '.join(topics)}."
        if RELOAD_CHECK not in topics and any(each.number == 3 and each.outcome == "not run" for each in self.levels):
            words += " The reload check has not been run."
        if self.gguf:
            words += " The files are as they were exported. The proof is the one recorded then."
        return words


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
    in_state: bool = False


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
        self.faults.append(Defect(words + (f" {MENDABLE}" if mend else ""), mend))

    def blame(self, tensors: Collection[str], fault: str, advice: str, mend: Mend | None = None) -> None:
        """One fault for all of these tensors, if there are any."""
        if tensors:
            self.fault(f"{named(tensors, fault)}. {advice}", mend)

    def level(self) -> Level:
        if self.stopped and not self.faults:
            return Level(number=self.number, name=self.name, outcome="not run", summary=self.stopped)
        outcome: Outcome = "failed" if self.faults else "passed in part" if self.unseen else "passed"
        sentences = [f"{counted(len(self.faults), 'problem')} found."] if self.faults else []
        if self.faults and all(fault.in_state for fault in self.faults):
            sentences.append("Only the resume state is affected, and none of the model's files.")
        sentences += [f"Checked: {'; '.join(self.seen)}."] if self.seen else []
        sentences += [f"Not checked: {'; '.join(self.unseen)}."] if self.unseen else []
        return Level(number=self.number, name=self.name, outcome=outcome, summary=spelt_out(" ".join(sentences)))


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
            state_problems=[fault.words for fault in self.faults if fault.in_state],
            checked=[line for level in levels for line in (*level.seen, *(_UNSEEN + gap for gap in level.unseen))],
            unchecked=[gap for level in levels for gap in level.unseen],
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
        state_problems=[f"step {step}: {line}" for step, each in verdicts.items() for line in each.state_problems],
        unchecked=list(dict.fromkeys(gap for verdict in verdicts.values() for gap in verdict.unchecked)),
        checked=[f"step {step}: {line}" for step, verdict in verdicts.items() for line in verdict.checked],
        verified_at=time.time(),
        levels=[_over_steps(each) for each in levels.values()],
        warnings=list(dict.fromkeys(line for verdict in verdicts.values() for line in verdict.warnings)),
    )
