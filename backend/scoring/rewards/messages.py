"""What passes between a run and the process of its rewards."""

from pydantic import BaseModel, ConfigDict

from trainwright.backend.config.schema import GrpoConfig
from trainwright.backend.store.prompts import PromptRow


class Completion(BaseModel):
    text: str
    ids: list[int]
    """With the token that ended it, if one did."""
    cut_off: bool


class SampleGroup(BaseModel):
    """A prompt with its samples."""

    model_config = ConfigDict(ser_json_inf_nan="constants")

    place: str
    row: PromptRow
    prompt_end: str
    """As the model sees it. A template may open the reasoning there."""
    completions: list[Completion]


class TrainerState(BaseModel):
    """The part of transformers' class of that name which rewards use."""

    global_step: int
    max_steps: int
    epoch: float


class Question(BaseModel):
    """With no groups, it only has the reward loaded."""

    model_config = ConfigDict(ser_json_inf_nan="constants")

    reward: str
    """A built-in name, or the run's copy of a user's function."""
    code: str
    """The same for functions of one file, which then share its module."""
    settings: GrpoConfig
    fields: list[str]
    """Those of all rows. A row that lacks one gives None."""
    groups: list[SampleGroup]
    state: TrainerState
    seed: int


class Fault(BaseModel):
    cause: str
    """The end of a sentence that begins with the reward."""
    advice: str
    sample: int | None = None
    """Its place among those that were asked about, if that is known."""
    fix: list[str] = []


class Scores(BaseModel):
    values: list[float | None] = []
    logged: dict[str, float] = {}
    fault: Fault | None = None
