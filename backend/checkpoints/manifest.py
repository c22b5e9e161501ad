"""What a checkpoint says about itself."""

import hashlib
import os
from pathlib import Path

from pydantic import BaseModel

from trainwright.backend.checkpoints.gguf.report import GgufReport
from trainwright.backend.config.schema import Precision
from trainwright.backend.config.tasks import MetricSpec
from trainwright.backend.store.files import Versioned, read_record
from trainwright.backend.store.model_description import ModelSource
from trainwright.backend.store.records import Extension
from trainwright.backend.units import number

MANIFEST_FILE = "manifest.json"
DOWNLOAD_MANIFEST = "trainwright-manifest.json"
"""The manifest inside a downloaded model folder."""
CHECKSUMS_FILE = "SHA256SUMS"
MODEL_FOLDER = "model"
STATE_FOLDER = "state"


class FileEntry(BaseModel):
    size: int
    sha256: str


class TrainerState(BaseModel):
    """All that a resume needs besides weights and optimizer state. Data order and dropout follow from the step."""

    step: int = 0
    tokens_seen: int = 0
    loss_scale: float = 1.0
    steps_at_scale: int = 0
    best_score: float | None = None
    evaluations_since_best: int = 0
    ended_early: bool = False
    owes_evaluation: bool = False
    """That of this step failed, and a resume begins with it."""

    def count(self, score: float | None, metric: MetricSpec) -> None:
        """An evaluation, towards `eval.patience`."""
        if score is not None and (self.best_score is None or metric.cost(score) < metric.cost(self.best_score)):
            self.best_score, self.evaluations_since_best = score, 0
        else:
            self.evaluations_since_best += 1

    def take_over(self, extension: Extension) -> None:
        """For the state of the parent's checkpoint."""
        self.best_score, self.evaluations_since_best = extension.best_score, extension.evaluations_since_best
        self.ended_early = False


class LiveModel(BaseModel):
    """What was true of the model in memory, so that its files can be checked without building it again."""

    embedding_rows: int
    tied: bool | None
    """Whether the embeddings and the output head were one tensor. None without such a head."""
    stop_token_id: int | None
    updated: bool
    """Whether any step so far could move a weight. The first of a warm-up cannot, nor can a skipped one."""
    base: ModelSource | None
    """None from scratch."""
    began_at: float
    keeps_base: bool | None = None
    """Whether a full model, saved or merged, is to hold each of the base's tensors. Earlier releases kept no record."""
    renamed: list[str] = []
    """The base's tensors that it holds under other names, since transformers could not convert them back."""
    may_be_infinite: list[str] = []
    """Buffers that were so before the first step, and tensors that are only carried over."""


class CoarseMerge(BaseModel):
    """A merge that lies about as far from the trained model as its base does, or further."""

    dtype: Precision
    drift: float
    base_drift: float
    trained_in: Precision = "fp32"

    @property
    def fix_dtype(self) -> Precision | None:
        """The type that the merge was computed and proved in. Any narrower one may lose the adapter too."""
        return None if self.dtype == "fp32" else "fp32"

    @property
    def words(self) -> str:
        how_far = (
            "further from the trained model than"
            if self.drift > self.base_drift
            else "nearly as far from the trained model as"
        )
        found = (
            f"This merge is {how_far} the untrained base is: its drift is {number(self.drift)}, and the base's is "
            f"{number(self.base_drift)}."
        )
        if self.fix_dtype is None:
            return (
                f"{found} It does equal the base plus the adapter, so no dtype would do better: the adapter moves the "
                "outputs less than rounding did during training. Train for longer, or at a higher learning rate."
            )
        rest = f" Training computed in {self.trained_in}, so some drift will remain." * (self.trained_in != "fp32")
        return (
            f"{found} Rounding to {self.dtype} moves the outputs about as much as training did, or more, and may have "
            f"undone it. Export with dtype {self.fix_dtype} to keep all of it, or use the adapter unmerged.{rest}"
        )


class Manifest(Versioned):
    created_at: float
    progress: TrainerState
    scores: dict[str, float | None]
    files: dict[str, FileEntry]
    """By path inside the checkpoint."""
    tensors: dict[str, list[int]]
    """The shape of each tensor in the model folder."""
    live: LiveModel
    coarse_merge: CoarseMerge | None = None
    gguf: GgufReport | None = None
    """Only a GGUF export has it, and then no `tensors`."""

    @property
    def model_files(self) -> dict[str, FileEntry]:
        """By path inside the model folder."""
        prefix = f"{MODEL_FOLDER}/"
        return {name.removeprefix(prefix): entry for name, entry in self.files.items() if name.startswith(prefix)}


def read_manifest(folder: Path, name: str = MANIFEST_FILE) -> Manifest:
    return read_record(folder / name, Manifest)


def file_entry(path: Path) -> FileEntry:
    with path.open("rb") as content:
        return FileEntry(size=path.stat().st_size, sha256=hashlib.file_digest(content, "sha256").hexdigest())


def is_inside(path: Path, folder: Path) -> bool:
    """Whether `path` really lies in `folder`, once links and `..` are followed."""
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder))  # `resolve` raises at a loop.
