"""A run's own tokens, opened to look rows up in. What is slow to find out is kept until a file changes."""

import functools
import threading
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from trainwright.backend.data.steps import StepOrder
from trainwright.backend.data.tokenize.spelling import Spelling
from trainwright.backend.data.tokenize.tokens import read_spans, selected_lengths, some_rows
from trainwright.backend.errors import InputError, refusal
from trainwright.backend.store.model_description import TOKENIZER_FOLDER, read_description
from trainwright.backend.store.run_folder import RunFolder
from trainwright.backend.store.seals import damaged_tokens, sha256_of
from trainwright.backend.workers import WorkerError

_MOST_HASHED_BYTES = 32 << 20
_SAMPLED_ROWS, _SAMPLED_TOKENS = 1000, 2048

_opening = threading.Lock()
"""A pointer that crosses a chart asks for many steps at once, and the first does the slow work for all."""


@dataclass(frozen=True)
class RunTokens:
    order: StepOrder
    spelling: Spelling
    common: NDArray[np.int32]
    """The ids that occur in more than one row of a sample. All others are rare."""


def run_tokens(run: RunFolder) -> RunTokens:
    try:
        files = [run.spec_file, *sorted(run.data("train").iterdir()), _tokenizer_file(run)]
        with _opening:
            return _opened(run, tuple(map(_stamp, files)))
    except FileNotFoundError as error:
        raise cannot_tell(Path(error.filename), "is missing") from None
    except (ValueError, IndexError, EOFError):  # Its selection has no seal, nor has anything in an early run.
        raise cannot_tell(run.data("train"), "is damaged") from None


def cannot_tell(path: Path, fault: str) -> InputError:
    return refusal(str(path), f"{fault}, so a step's rows cannot be shown. Restore it from a copy.")


def _stamp(file: Path) -> tuple[int, ...]:
    status = file.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _tokenizer_file(run: RunFolder) -> Path:
    return run.base_model / TOKENIZER_FOLDER / "tokenizer.json"


@functools.lru_cache(maxsize=2)
def _opened(run: RunFolder, _stamps: object) -> RunTokens:
    spec, folder = run.spec(), run.data("train")
    is_small = sum(file.stat().st_size for file in folder.iterdir()) <= _MOST_HASHED_BYTES
    for problem in damaged_tokens(run, hashes=is_small, splits=["train"]):
        raise cannot_tell(Path(problem.key), "is damaged" if Path(problem.key).exists() else "is missing")
    lengths = selected_lengths(folder)
    tokens, sampling = int(lengths.sum()), spec.config.sampling
    tokens = sampling.most_tokens(len(lengths), tokens) if sampling else tokens
    if (len(lengths), tokens) != (spec.data.train_rows, spec.data.train_tokens):
        raise cannot_tell(folder, "does not hold the rows that the run began with")
    try:
        mask_token = read_description(run.base_model).special_tokens.get("mask_token", "")
        spelling = _spelling(_Tokenizer(_tokenizer_file(run), sha256_of(_tokenizer_file(run)), mask_token))
    except WorkerError as error:
        raise cannot_tell(_tokenizer_file(run), f"could not be read, since {error}") from None
    return RunTokens(StepOrder.of(spec, lengths), spelling, _common_ids(folder, len(lengths)))


@dataclass(frozen=True)
class _Tokenizer:
    file: Path = field(compare=False)
    sha256: str
    mask_token: str


@functools.lru_cache(maxsize=2)
def _spelling(tokenizer: _Tokenizer) -> Spelling:
    """It takes seconds, and runs that are compared mostly share a tokenizer."""
    return Spelling.of(tokenizer.file, tokenizer.mask_token)


def _common_ids(folder: Path, count: int) -> NDArray[np.int32]:
    sample, _ = some_rows(folder, np.linspace(0, count - 1, min(count, _SAMPLED_ROWS), dtype=int).tolist())
    # A row that a weight repeats counts once.
    spans = {(offset, min(length, _SAMPLED_TOKENS)) for offset, length in sample[["offset", "length"]].tolist()}
    rows = read_spans(folder / "ids.bin", "<i4", spans)
    ids, counts = np.unique(np.concatenate([np.unique(row) for row in rows]), return_counts=True)
    return ids[counts > 1]


def change_since(file: Path, sha256: str, began: float) -> str | None:
    """What has become of a data file since a run began, as the middle of a sentence."""
    try:
        status = file.stat()
        if status.st_size > _MOST_HASHED_BYTES:
            return "may have changed" if status.st_ctime > began else None
        return "has changed" if _hash(file, (*_stamp(file), status.st_ctime_ns)) != sha256 else None
    except OSError:
        return "has been moved or deleted"


@functools.lru_cache(maxsize=1024)
def _hash(file: Path, _stamp: object) -> str:
    return sha256_of(file)
