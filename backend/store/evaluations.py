"""A kept evaluation: its report, and every row's answers and scores."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from trainwright.backend.store.files import Versioned, read_record

EVALUATIONS_FOLDER = "evaluations"
"""In the run's folder for a checkpoint, and in the workspace's for any other model."""

Judgement = Literal["better", "worse", "unclear"]


class Candidate(BaseModel):
    """One of the two models."""

    name: str
    """For people, such as "lighthouse, step 40" or "HuggingFaceTB/SmolLM2-135M-Instruct"."""
    folder: str
    run_id: str | None = None
    step: int | None = None
    is_base: bool = False
    """Whether it is what the evaluated model was trained from."""


class Score(BaseModel):
    title: str
    lower_is_better: bool
    is_share: bool
    model: float | None
    """None where it is not defined, or not finite."""
    base: float | None = None
    """That of the model beside it, which may also be another checkpoint."""
    difference: float | None = None
    """`model` minus `base`."""
    interval: tuple[float, float] | None = None
    """The difference's paired 95% interval. None if there are too few distinct prompts for one."""
    verdict: Judgement = "unclear"


class Overlap(BaseModel):
    """Of a file's rows with the training data of either model."""

    rows: int
    """Those that were trained on as they stand."""
    prompts: int
    """Those whose prompt or text was trained on, with whatever answer. `rows` are among them."""
    warning: str | None = None
    """The same in words, which is among the file's warnings too."""


class CutOff(BaseModel):
    """Answers that reached the limit of new tokens before they ended."""

    model: int
    base: int | None
    warning: str | None = None
    """As an overlap's."""


class FileScores(BaseModel):
    path: str
    sha256: str
    rows: int
    distinct_prompts: int
    """Rows that share a prompt count as one in the intervals."""
    metric: str
    """The one that decides the verdict."""
    verdict: Judgement
    summary: str
    """One sentence."""
    scores: dict[str, Score]
    overlap: Overlap | None = None
    """None if the training data is not known."""
    unseen_scores: dict[str, Score] = {}
    """Of the rows outside `overlap.prompts`, if some are in it and some are not."""
    cut_off: CutOff | None = None
    """None if no text was generated."""
    warnings: list[str] = []


class Options(BaseModel):
    """The arguments that nothing else in a report tells, so that the same can be asked again."""

    data: list[str] = []
    """Empty for the run's validation rows."""
    metrics: list[str] = []
    max_new_tokens: int | None = None
    max_rows: int | None = None
    overrides: list[str] = []


class EvaluationReport(Versioned):
    id: str
    """That of the job that made it."""
    created_at: float
    task: str
    model: Candidate
    base: Candidate | None
    """None if there is nothing to compare with, and `warnings` then says why."""
    metric: str
    verdict: Judgement
    scores: dict[str, Score]
    """As `metric` and `verdict`, those of the first file."""
    summary: str
    """One sentence, which also names any later file that came out worse."""
    files: list[FileScores]
    warnings: list[str] = []
    """Those that concern no single file."""
    device: str
    precision: str
    max_new_tokens: int | None = None
    seconds: float
    generated_tokens: int = 0
    generation_seconds: float = 0
    asked: Options = Options()


class RowOutcome(BaseModel):
    answer: str | None = None
    """The generated text with any reasoning, or the predicted label, score or tags. None if there is only a loss."""
    cut_off: bool = False
    scores: dict[str, float | None]
    """Without those that only a whole file has, such as macro F1."""


class EvaluatedRow(BaseModel):
    number: int
    """From 1, in the file's order."""
    place: str
    """Such as "valid.jsonl line 12"."""
    prompt: str
    reference: str
    seen: Literal["row", "prompt"] | None = None
    """What of it was in the training data."""
    model: RowOutcome
    base: RowOutcome | None = None


@dataclass(frozen=True)
class EvaluationFolder:
    """It is published whole, by a rename, and never changes."""

    path: Path

    @property
    def id(self) -> str:
        return self.path.name

    @property
    def report_file(self) -> Path:
        return self.path / "report.json"

    def rows_file(self, file: int) -> Path:
        """`file` is an index into the report's `files`."""
        return self.path / f"rows-{file}.jsonl"

    def report(self) -> EvaluationReport:
        return read_record(self.report_file, EvaluationReport)

    def rows(self, file: int) -> Iterator[EvaluatedRow]:
        with self.rows_file(file).open("rb") as lines:
            yield from map(EvaluatedRow.model_validate_json, lines)
