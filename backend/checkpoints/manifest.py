"""What a checkpoint says about itself."""

import hashlib
from pathlib import Path

from pydantic import BaseModel

from trainwright.backend.store.files import Versioned, read_record
from trainwright.backend.store.model_description import ModelSource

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


class Manifest(Versioned):
    created_at: float
    progress: TrainerState
    scores: dict[str, float | None]
    files: dict[str, FileEntry]
    """By path inside the checkpoint."""
    tensors: dict[str, list[int]]
    """The shape of each tensor in the model folder."""
    live: LiveModel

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
    return path.resolve().is_relative_to(folder.resolve())
