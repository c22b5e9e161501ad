"""The collator for rows with images. It owns the model's processor."""

import hashlib
from collections import deque
from collections.abc import Hashable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trainwright.backend.core.batching.collators import Ids
from trainwright.backend.core.modeling.processor import Images, process
from trainwright.backend.data.tokenize.encoding import EncodedRow
from trainwright.backend.errors import TrainwrightError
from trainwright.backend.store.image_input import ImageInput

Inputs = dict[str, Any]

_TEXT = "a"
_MOST_AHEAD = 2


class ImageCollator:
    """The stored ids already hold each image's tokens, so the processor is given only the images and their markers."""

    def __init__(self, processor: Any, images: ImageInput) -> None:
        self._processor, self._marker, self._marks = processor, images.marker, np.array(images.token_ids)

    def tokens_of(self, image: Any) -> Ids:
        """As a chat holds them."""
        ids: Ids = process(self._processor, [self._marker], [[image]])["input_ids"][0].numpy().astype(np.int32)
        return ids

    def inputs(self, rows: Sequence[Ids], images: Sequence[Images]) -> Inputs:
        """What the model takes beside the ids and their mask, for rows that are padded on the right.

        Positions are left to the model, which derives those of M-RoPE from the token types and the grids.
        """
        having = [number for number, each in enumerate(images) if each]
        if not having:
            return {}
        texts = [_TEXT + (self._marker + _TEXT) * len(images[number]) for number in having]
        found = process(self._processor, texts, [images[number] for number in having])
        own = found.pop("input_ids")
        found.pop("attention_mask", None)
        for number, ids in zip(having, own.numpy(), strict=True):
            stored, needed = rows[number][self._is_image(rows[number])], ids[self._is_image(ids)]
            if not np.array_equal(stored, needed):
                raise TrainwrightError(
                    f"A row's {len(stored):,} image tokens are not the {len(needed):,} that the model's processor now "
                    "gives it. transformers or its image backend has changed since the run was made. Install the "
                    "versions that it began with, or start a new run."
                )
        return {
            name: self._spread(value, own, rows, having) if _is_by_token(name, value, own) else value
            for name, value in found.items()
        }

    def _is_image(self, ids: NDArray[Any]) -> NDArray[np.bool_]:
        return np.isin(ids, self._marks)

    def _spread(self, values: Tensor, own: Tensor, rows: Sequence[Ids], having: list[int]) -> Tensor:
        """Image tokens take the processor's values for them, and all others its value for text."""
        spread = torch.full((len(rows), max(map(len, rows))), int(values[0, 0]), dtype=values.dtype)
        for number, ids, each in zip(having, own.numpy(), values, strict=True):
            spread[number, np.flatnonzero(self._is_image(rows[number]))] = each[np.flatnonzero(self._is_image(ids))]
        return spread


def _is_by_token(name: str, value: Any, ids: Tensor) -> bool:
    """By its name too, since a grid or a list of sizes may have the ids' shape by chance."""
    return isinstance(value, Tensor) and value.shape == ids.shape and ("token" in name or "mask" in name)


class ImageLoader:
    """Decodes and processes the images of the next micro-batches while the device works on this one.

    One thread does it all, since a tokenizer may not be called from two.
    """

    def __init__(self, collator: ImageCollator) -> None:
        self._collator, self._thread = collator, ThreadPoolExecutor(1, "images")
        self._upcoming: deque[Sequence[EncodedRow]] = deque()
        self._begun: dict[Hashable, Future[Inputs]] = {}

    def expect(self, batches: Iterable[Sequence[EncodedRow]]) -> None:
        """In their order. It only saves time: `inputs` gives the same for a batch that was not expected."""
        keyed = {_key(batch): batch for batch in batches}
        self._begun = {key: future for key, future in self._begun.items() if key in keyed}
        self._upcoming = deque(batch for key, batch in keyed.items() if key not in self._begun)
        self._begin_next()

    def inputs(self, batch: Sequence[EncodedRow]) -> Inputs:
        future = self._begun.pop(_key(batch), None) or self._thread.submit(self._load, batch)
        self._begin_next()
        return future.result()

    def _begin_next(self) -> None:
        while self._upcoming and len(self._begun) < _MOST_AHEAD:
            batch = self._upcoming.popleft()
            self._begun[_key(batch)] = self._thread.submit(self._load, batch)

    def _load(self, batch: Sequence[EncodedRow]) -> Inputs:
        images = [[image.open() for image in row.images] for row in batch]
        return self._collator.inputs([row.ids for row in batch], images)


def _key(batch: Sequence[EncodedRow]) -> Hashable:
    return tuple((row.ids.tobytes(), *(hashlib.sha256(image.data).digest() for image in row.images)) for row in batch)
