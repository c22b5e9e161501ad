"""What passes between an evaluation and its core process."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict

from trainwright.backend.config.schema import Precision


class RowResult(BaseModel):
    """What one model made of one row. Every score of a file follows from sums of these."""

    model_config = ConfigDict(ser_json_inf_nan="constants")

    prompt: str = ""
    reference: str = ""
    answer: str | None = None
    cut_off: bool = False
    means: dict[str, tuple[float, float]] = {}
    """By metric: the row's part of a sum, and of the count that divides it."""
    tallies: dict[str, tuple[int, int, int]] = {}
    """By label or type of entity: how often it was predicted, was true, and was both."""
    values: tuple[float, float] | None = None
    """A predicted score, and the true one."""


class Measured(BaseModel):
    """One model on one file."""

    model_config = ConfigDict(ser_json_inf_nan="constants")

    rows: list[RowResult]
    device: str
    precision: Precision
    max_new_tokens: int | None = None
    generated_tokens: int = 0
    generation_seconds: float = 0


class Weights(BaseModel):
    folder: Path
    base: Path | None = None
    """If `folder` holds an adapter."""
    recorded_in: Path | None = None
    """The folder of ours that says how to load it. For a base model, that is the trained model's."""
    quantize: Literal["none", "4bit", "8bit"] = "none"


class Part(BaseModel):
    """One model on one file. A part whose `results` exist is passed over, if they were computed in the same way."""

    folder: Path
    """Laid out as a run's, with the rows as its training data."""
    results: Path
    generates: bool = False
    max_new_tokens: int | None = None
    """None for as many as the references need."""
    reference: Path | None = None
    """The replies' log-probabilities under the reference model, which the first part that names the file writes."""


class Side(BaseModel):
    name: str
    weights: Weights
    parts: list[Part]


class Request(BaseModel):
    sides: list[Side]
    cpu_precision: Precision
    gpu_precision: Precision
    is_precision_asked: bool
    """If not, a GPU that lacks bf16 takes fp16."""


class Progress(BaseModel):
    status: str
    share: float
    done: bool = False
    failed: bool = False
    """If so, `status` says why."""
