"""The lines of `events.jsonl`."""

from typing import Literal

from pydantic import BaseModel

Value = str | bool | int | float | None


class Observation(BaseModel):
    asked: Value
    ran: Value
    note: str = ""


class BaseEvent(BaseModel):
    attempt: int = 0
    time: float = 0
    step: int


class Began(BaseEvent):
    """An attempt starts after `step`, and so supersedes all that earlier attempts recorded past it."""

    kind: Literal["began"] = "began"


class Sampling(BaseModel):
    """What the samples of a step came to, for a task that trains on the model's own answers."""

    samples: int
    answer_tokens: float
    """Their mean length."""
    cut_off_share: float
    logprob_gap: float | None
    """The mean absolute difference between the sampler's and the trainer's log-probability of a sampled token."""
    reward: float | None = None
    """The mean of the weighted sums. This and what follows are for `grpo`."""
    reward_std: float | None = None
    """Within a group, on average."""
    rewards: dict[str, float | None] = {}
    """The mean of each, before its weight. None if it applied to no sample."""
    flat_share: float | None = None
    """Of the groups, those whose samples all got the same reward, and so teach nothing."""
    kl: float | None = None
    """From the reference model, for each token. Only with `grpo.beta`."""
    logged: dict[str, float] = {}
    """What the user's functions gave to `log_metric`."""


class Sample(BaseModel):
    place: str
    """Of its row."""
    prompt: str
    answer: str
    reference: str | None
    tokens: int
    cut_off: bool
    reward: float
    rewards: dict[str, float | None]
    advantage: float


class StepSamples(BaseEvent):
    """A line of `samples.jsonl`, which is apart from the events so that those stay quick to read."""

    best: Sample
    worst: Sample


class StepMetrics(BaseEvent):
    kind: Literal["step"] = "step"
    loss: float | None
    """None where it was not finite; so too the gradient norm."""
    learning_rate: float
    grad_norm: float | None
    tokens: int
    tokens_seen: int
    step_seconds: float
    updated: bool = True
    loss_scale: float | None = None
    reward: float | None = None
    sampling: Sampling | None = None


class Pace(BaseEvent):
    """Where the time of the last few steps went."""

    kind: Literal["pace"] = "pace"
    parts: dict[str, float]
    """Seconds a step on rank 0: batching, forward, backward, waiting and update; and sampling, with its rewards."""
    rank_seconds: list[float]
    """What each rank takes to batch a token and pass it forward."""
    flops_per_second: float
    """Of the model's matmuls, on each device."""
    peak_flops_per_second: float
    """Of large matmuls in the run's precision, measured on rank 0's device."""

    @property
    def share_of_peak(self) -> float | None:
        """None if the run outdid the peak, which was then not measured fairly."""
        share = self.flops_per_second / self.peak_flops_per_second
        return share if share <= 1 else None


class Answer(BaseModel):
    prompt: str
    wanted: str
    written: str
    images: list[str] = []
    """Small copies of the prompt's, as data URLs."""


class Tally(BaseModel):
    """How often a label, or a type of entity, was predicted, was true, and was both."""

    predicted: int
    true: int
    right: int

    @property
    def precision(self) -> float:
        return self.right / max(1, self.predicted)

    @property
    def recall(self) -> float:
        return self.right / max(1, self.true)

    @property
    def f1(self) -> float:
        return 2 * self.right / max(1, self.predicted + self.true)


class Generated(BaseModel):
    """The answers behind the text metrics, or behind the scores of a task that samples."""

    rows: int
    cut_off: int
    max_new_tokens: int
    failure: str | None = None
    """Why a user's metric gave no score."""


class Validation(BaseModel):
    scores: dict[str, float | None]
    confusion: list[tuple[int, int, int]] = []
    """With one label a row: the true label, the predicted one and the count, wherever that is not 0."""
    tallies: dict[str, Tally] = {}
    """With several labels a row, or with tags: for each that was true or predicted at least once."""
    generated: Generated | None = None


class Evaluation(Validation, BaseEvent):
    kind: Literal["evaluation"] = "evaluation"
    rows: int
    samples: list[Answer] = []
    seconds: float | None = None
    """For which training was held up. Runs of earlier releases have none."""


class LoadingPeak(BaseModel):
    """The most that one rank held while a sharded model loaded."""

    own_bytes: int = 0
    """Of main memory, without mapped files."""
    before_bytes: int = 0
    """Its own when loading began."""
    mapped_bytes: int = 0
    device_bytes: int = 0
    """What torch reserved on a GPU."""


class Observed(BaseEvent):
    kind: Literal["observed"] = "observed"
    entries: dict[str, Observation]
    loading: list[LoadingPeak] = []
    """By rank: the figures behind the entry `loading_memory`."""


class Saved(BaseEvent):
    kind: Literal["saved"] = "saved"
    seconds: float
    """For which training was held up, with any wait for the checkpoint before."""
    background_seconds: float | None = None
    """From then until the checkpoint had its name. Earlier releases recorded none of what follows."""
    staged: bool = False
    """Whether the tensors were written from a copy in main memory while training went on."""
    obstacle: str | None = None
    """Why they were not."""
    rank_bytes: list[int] = []
    """Of the weights and the optimizer state that each rank wrote."""

    @property
    def words(self) -> str:
        """They follow "saved"."""
        if self.background_seconds is None:
            return f"in {self.seconds:.1f} s"
        pause, rest = f"with a pause of {self.seconds:.1f} s", f"in the background in {self.background_seconds:.1f} s"
        if self.staged:
            return f"{pause}: copied to main memory, and written {rest}"
        return f"{pause}: written straight to disk, since {self.obstacle}, and synced {rest}"


class Alert(BaseEvent):
    kind: Literal["alert"] = "alert"
    message: str


class LibraryWarning(BaseEvent):
    kind: Literal["warning"] = "warning"
    message: str
    explanation: str | None


Event = Began | StepMetrics | Pace | Evaluation | Observed | Saved | Alert | LibraryWarning
