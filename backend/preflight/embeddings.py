"""Finding tokens that a model has never learned, from a few rows of its embeddings. No weights are downloaded."""

import functools
import json
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from trainwright.backend.checkpoints.tensors import parse_header, read_head, values_of
from trainwright.backend.store.model_description import ModelDescription, ModelSource

_ORDINARY_ROWS = 128
_NEIGHBOURS = 8
_ALIKE = 0.05
"""As a share of the distance between ordinary tokens. SmolLM2's chat tokens lie 0.02 from its unused ones in the base
model, and 0.12 to 0.14 once they have been tuned."""


def untrained_tokens(
    source: ModelSource, model: ModelDescription, used: Collection[int], added: Collection[int]
) -> list[int]:
    """Those of `used` that lie past the stored rows, are all but zero, or cannot be told from two unused tokens.

    Training pushes every token that it never meets the same way, so such tokens end up alike. With a head of its own,
    a model writes by the head's rows, and a token that ends a text can be learned there alone.
    """
    spare = sorted(set(added) - set(used), key=lambda token: min(abs(token - each) for each in used)) if used else []
    tokens = (tuple(sorted(used)), tuple(spare[:_NEIGHBOURS]))
    judge = functools.partial(_judge, source.name, source.revision, source.fingerprint)
    if not (blank := judge(model.embedding_name, *tokens) if used else None):
        return []
    in_head = judge(f"{model.head_modules[0]}.weight", *tokens) if model.head_modules else None
    return [token for token in blank if in_head is None or token in in_head]


@functools.lru_cache(maxsize=32)
def _judge(
    name: str,
    revision: str | None,
    _fingerprint: str | None,
    tensor: str,
    used: tuple[int, ...],
    spare: tuple[int, ...],
) -> list[int] | None:
    try:
        table = _Table(name, revision, tensor)
        known, others = ([token for token in tokens if token < table.rows] for tokens in (used, spare))
        ordinary = table.read(table.rows // 8, min(_ORDINARY_ROWS, table.rows // 2))
        rows, unused = table.some(known), table.some(others)
    except (OSError, ValueError, KeyError, StopIteration):
        return None  # No such tensor, pickled weights, or no network: nothing can be said.
    size = np.median(np.linalg.norm(ordinary, axis=1))
    spread = np.median(np.linalg.norm(ordinary - np.roll(ordinary, 1, axis=0), axis=1))
    twins = (np.linalg.norm(rows[:, None] - unused[None], axis=2) < _ALIKE * spread).sum(1)
    blank = (np.linalg.norm(rows, axis=1) < 0.02 * size) | (twins >= 2)
    return [token for token in used if token not in known or blank[known.index(token)]]


class _Table:
    """One tensor of a safetensors file, here or on the hub."""

    def __init__(self, name: str, revision: str | None, tensor: str) -> None:
        self._name, self._revision = name, revision

        def among(names: Collection[str]) -> str:  # Older files leave out the body's prefix.
            return next(each for each in names if each == tensor or tensor.endswith(f".{each}"))

        try:
            homes = json.loads(self._bytes("model.safetensors.index.json", 0, 1 << 26))["weight_map"]
            self._file = homes[among(homes)]
        except OSError:
            self._file = "model.safetensors"
        stored = parse_header(Path(self._file), read_head(functools.partial(self._bytes, self._file, 0)))
        self._tensor = stored[among(stored)]
        self.rows, self._width = self._tensor.shape

    def read(self, first: int, count: int) -> NDArray[np.float32]:
        size = self._width * self._tensor.value_bytes
        block = self._bytes(self._file, self._tensor.start + first * size, count * size)
        return values_of(block, self._tensor.dtype).astype(np.float32).reshape(count, self._width)

    def some(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        if tokens and max(tokens) - min(tokens) < 512:
            span = self.read(min(tokens), max(tokens) - min(tokens) + 1)
            return np.array([span[token - min(tokens)] for token in tokens], dtype=np.float32)
        return np.array([self.read(token, 1) for token in tokens], dtype=np.float32).reshape(-1, self._width)

    def _bytes(self, file: str, start: int, count: int) -> bytes:
        from huggingface_hub import get_session, hf_hub_url, try_to_load_from_cache
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        on_hub = self._revision is not None
        path = try_to_load_from_cache(self._name, file, revision=self._revision) if on_hub else f"{self._name}/{file}"
        if isinstance(path, str):
            with Path(path).open("rb") as content:
                content.seek(start)
                return content.read(count)
        if path is not None:  # The cache knows that there is no such file.
            raise FileNotFoundError(file)
        address = hf_hub_url(self._name, file, revision=self._revision)
        headers = build_hf_headers() | {"Range": f"bytes={start}-{start + count - 1}"}
        try:
            with get_session().stream("GET", address, headers=headers, follow_redirects=True, timeout=5) as response:
                if response.status_code != 206 and not (response.status_code == 200 and file.endswith(".json")):
                    raise OSError(f"{file}: status {response.status_code}")
                return response.read()
        except Exception as error:  # The HTTP client, and so its errors, differ between versions of the hub library.
            raise OSError(str(error)) from None
