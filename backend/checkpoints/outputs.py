"""What the live model answered when it was saved, and what a fresh process is asked to do with that."""

from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel

from trainwright.backend.config.schema import Precision
from trainwright.backend.config.tasks import TASKS, TaskName
from trainwright.backend.store.files import Versioned, read_record
from trainwright.backend.store.model_description import AutoClass, ModelSource, Published

OUTPUTS_FILE = "trainwright-outputs.json"

BOUNDS: dict[Precision, float] = {"fp32": 1e-4, "fp16": 0.0125, "bf16": 0.1}
"""The most that a logit may differ, as a share of the largest one.

Those for 16 bits are three times what that arithmetic alone does to an unchanged SmolLM2-135M.
"""
_MERGED_8BIT_BOUND = 0.25
_EARLIER_PROBLEM_TYPES = {"classifier": "single_label_classification", "scorer": "regression"}


class Loading(BaseModel):
    """What the code that loads the model must know, beyond the folder's own configs."""

    auto_class: AutoClass
    generates: bool
    grown_rows: int | None
    """The embeddings' rows, if the base model has fewer."""
    labels: list[str]
    """The outputs of the head that an adapter brings."""
    new_modules: list[str]
    pad_token_id: int | None
    problem_type: str | None = None
    takes_pairs: bool = False
    published: Published | None = None
    """The base model's form, if it was published quantised."""
    base_class: str | None = None
    """The class that the base's config names, if it does the run's task. The reload check then loads no other."""
    unused: list[str] | None = None
    """The base's tensors that loading drops, by the names that it reports. Earlier releases kept no record."""
    has_processor: bool = False
    trained_on_images: bool = False
    unquantized: list[str] = []

    @classmethod
    def plain(cls, auto_class: AutoClass, embedding_rows: int | None) -> Self:
        return cls(
            auto_class=auto_class,
            generates=False,
            grown_rows=embedding_rows,
            labels=[],
            new_modules=[],
            pad_token_id=None,
        )

    @property
    def left_whole(self) -> list[str]:
        """What quantizing the base must leave out. If it is empty, transformers chooses."""
        return self.unquantized or self.new_modules

    def problem_of(self, task: TaskName) -> str | None:
        """`problem_type`, also for checkpoints of releases that did not record it."""
        return self.problem_type or _EARLIER_PROBLEM_TYPES.get(TASKS[task].head)


class ImageProbe(BaseModel):
    """The same for an image that is drawn by code, since text does not pass through the towers."""

    text: str
    """With the image's placeholder."""
    columns: list[list[int]]
    values: list[list[float]]


class Probe(BaseModel):
    """The input is one fixed text, so none of a user's rows travels with a download."""

    text: str
    text_ids: list[int]
    rows: list[list[int]]
    columns: list[list[int]]
    """Which logits were kept, at each position."""
    values: list[list[float]]
    """Those logits, then the log of the summed exponentials of all."""
    image: ImageProbe | None = None


class Recorded(Versioned):
    task: TaskName
    base: ModelSource | None
    loading: Loading
    precision: Precision
    quantize: Literal["none", "4bit", "8bit"]
    device: str
    attention: Literal["eager", "sdpa"] | None
    """None leaves it to transformers."""
    own_code: bool
    probe: Probe | None
    obstacle: str | None = None
    """Why there is no probe, as the end of a sentence."""
    exported_as: Precision | None = None
    merged: bool = False

    @classmethod
    def stand_in(cls, task: TaskName, loading: Loading, precision: Precision) -> Self:
        """For a model from elsewhere, which has no record."""
        return cls(
            task=task,
            base=None,
            loading=loading,
            precision=precision,
            quantize="none",
            device="",
            attention=None,
            own_code=False,
            probe=None,
        )

    def bound(self, device: str) -> float:
        """For a check on this kind of device."""
        if self.quantize == "8bit" and self.merged:  # The trained model also rounded its activations to 8 bits.
            return _MERGED_8BIT_BOUND
        # Rounding to 8 bits magnifies any difference, and two kinds of device quantise to 4 bits a little differently.
        if self.quantize == "8bit" or (self.quantize == "4bit" and device != self.device):
            return BOUNDS["bf16"]
        return max(BOUNDS[self.precision], BOUNDS[self.exported_as or "fp32"])


def read_recorded(model: Path) -> Recorded:
    return read_record(model / OUTPUTS_FILE, Recorded)


def write_recorded(model: Path, recorded: Recorded) -> None:
    (model / OUTPUTS_FILE).write_text(recorded.model_dump_json() + "\n", encoding="utf-8")


class Conversion(BaseModel):
    to: Path
    merge: bool
    dtype: Precision


class Passage(BaseModel):
    ids: list[int]
    positions: list[int]
    """Those whose next token is asked for, in order."""


class LogProbsRequest(BaseModel):
    """Each file gets a NumPy array of (positions, vocabulary)."""

    passages: list[Passage]
    base: Path | None
    """What a full model was trained from. If there is none that loads, `base_file` is not written."""
    trained_file: Path
    base_file: Path


class Job(Versioned):
    """Reload `model` and compare its outputs; or write its weights in another form, or its log-probabilities."""

    model: Path
    base: Path | None
    trust_code: bool = False
    conversion: Conversion | None = None
    log_probs: LogProbsRequest | None = None


class Finding(Versioned):
    obstacle: str | None = None
    """Why nothing could be said, as the end of a sentence."""
    faults: list[str] = []
    difference: float | None = None
    """The largest difference of a logit, as a share of the largest logit, or of 1 if that is more."""
    bound: float | None = None
    loaded_as: str | None = None
    """The class, if it is the one that the base's config names."""
    saw_image: bool = False
    base_difference: float | None = None
    """The same with the adapter off, which shows how much there was to lose."""
    merge_difference: float | None = None
    """Of a merged model from its base plus adapter, both in fp32, before any rounding."""
    tied: bool | None = None
    """Whether a merged model's embeddings and head are one tensor."""
