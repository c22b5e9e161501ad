"""How a folder's tensors fit its architecture. A short core process answers, and the answer is cached."""

import contextlib
import hashlib
import subprocess
from importlib.metadata import version
from pathlib import Path

from pydantic import BaseModel, ConfigDict

from trainwright.backend.checkpoints.verify.model_files import Settings
from trainwright.backend.errors import InputError
from trainwright.backend.store.files import Versioned, read_record, write_record
from trainwright.backend.store.model_description import AutoClass
from trainwright.backend.workers import WorkerError, worker

_PATIENCE_SECONDS = 600
_FIT_VERSION = 3
"""Raised when an answer could change, so that those in the cache are asked for again."""


class FitRequest(Versioned):
    """All that the core process is given. It is never told where the folder is, so it can run nothing from it."""

    model_config = ConfigDict(ser_json_inf_nan="constants")  # Mamba's configs hold an infinity.

    config: Settings
    """The model's, or that of an adapter's base."""
    adapter: Settings | None
    shapes: dict[str, list[int]]
    generation: Settings | None = None


class Tie(BaseModel):
    """Names that the config makes one tensor."""

    stored: list[str]
    absent: list[str]


class Narrow(BaseModel):
    """Of an adapter that was made on the text part of its base, and has no effect on the whole."""

    fits: str
    base_class: str
    auto_class: AutoClass
    """What loads the whole."""
    names: dict[str, str]
    """The name that each stored tensor would need there."""
    settings: Settings
    """What its config would need."""


class Fit(Versioned):
    obstacle: str | None = None
    """Why nothing could be said, as the end of a sentence."""
    unbuildable: str | None = None
    """What transformers or peft said in refusing the config."""
    generation_fault: str | None = None
    """What transformers said in refusing the generation config."""
    architecture: str = ""
    missing: list[str] = []
    missing_head: list[str] = []
    misshapen: dict[str, tuple[list[int], list[int]]] = {}
    """The shape found and the shape needed."""
    unjoinable: list[str] = []
    """Tensors that loading joins from several stored ones, which do not fit together."""
    surplus: list[str] = []
    """Stored tensors that should have a place, but have none."""
    unused: list[str] = []
    """Stored tensors that the model does without, such as another task's head or an old mask."""
    buffers: list[str] = []
    """Stored tensors that training does not change, such as the bounds that a layer clips to."""
    narrow: Narrow | None = None
    ties: list[Tie] = []
    embedding_rows: int | None = None
    chats: bool = False
    """Whether it writes text that follows its chat template. An encoder-decoder's template shapes only its input."""


def fit_of(question: FitRequest, cache: Path | None) -> Fit:
    """Checkpoints of one run have the same config, names and shapes, and so share one answer."""
    text = question.model_dump_json()
    key = hashlib.sha256(f"{_FIT_VERSION} {version('transformers')} {version('peft')} {text}".encode()).hexdigest()[:32]
    file = cache / "architectures" / f"{key}.json" if cache else None
    if file:
        with contextlib.suppress(InputError):
            return read_record(file, Fit)
    fit = ask_core(question)
    # An obstacle may pass: a library gets installed, or memory comes free.
    if file and not fit.obstacle:
        with contextlib.suppress(OSError):  # A read-only or full disk does not change the answer.
            file.parent.mkdir(parents=True, exist_ok=True)
            write_record(file, fit, durable=False)
    return fit


def ask_core(question: FitRequest) -> Fit:
    try:
        with worker("dry-load") as core:
            return core.answer(Fit, question, _PATIENCE_SECONDS)
    except subprocess.TimeoutExpired:
        return Fit(obstacle=f"building it took over {_PATIENCE_SECONDS // 60} minutes")
    except WorkerError as error:
        return Fit(obstacle=str(error))
