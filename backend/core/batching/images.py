"""The collator for rows with images. It owns the model's processor."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trainwright.backend.core.batching.collators import Ids
from trainwright.backend.core.modeling.processor import Images, process
from trainwright.backend.errors import TrainwrightError
from trainwright.backend.store.image_input import ImageInput

_TEXT = "a"


class ImageMismatchError(TrainwrightError):
    def __init__(self, sequence: int, stored: int, needed: int) -> None:
        self.sequence = sequence
        super().__init__(
            f"it holds {stored:,} image tokens, where the model's processor now gives {needed:,}, or others. "
            "transformers or its image backend may have changed since the run was made. Start a new run."
        )


class ImageCollator:
    """The stored ids already hold each image's tokens, so the processor is given only the images and their markers."""

    def __init__(self, processor: Any, images: ImageInput) -> None:
        self.processor, self.marker, self._marks = processor, images.marker, np.array(images.token_ids)

    def tokens_of(self, image: Any) -> Ids:
        """As a chat holds them."""
        ids: Ids = process(self.processor, [self.marker], [[image]])["input_ids"][0].numpy().astype(np.int32)
        return ids

    def is_image(self, ids: NDArray[Any]) -> NDArray[np.bool_]:
        return np.isin(ids, self._marks)

    def inputs(self, rows: Sequence[Ids], images: Sequence[Images]) -> dict[str, Any]:
        """What the model takes beside the ids and their mask, for rows that are padded on the right.

        Positions are left to the model, which derives those of M-RoPE from the token types and the grids.
        """
        having = [number for number, each in enumerate(images) if each]
        if not having:
            return {}
        texts = [_TEXT + (self.marker + _TEXT) * len(images[number]) for number in having]
        found = process(self.processor, texts, [images[number] for number in having])
        own = found.pop("input_ids")
        found.pop("attention_mask", None)
        for number, ids in zip(having, own.numpy(), strict=True):
            stored, needed = rows[number][self.is_image(rows[number])], ids[self.is_image(ids)]
            if not np.array_equal(stored, needed):
                raise ImageMismatchError(number, len(stored), len(needed))
        return {
            name: self._spread(value, own, rows, having) if _is_by_token(name, value, own) else value
            for name, value in found.items()
        }

    def _spread(self, values: Tensor, own: Tensor, rows: Sequence[Ids], having: list[int]) -> Tensor:
        """Image tokens take the processor's values for them, and all others its value for text."""
        spread = torch.full((len(rows), max(map(len, rows))), int(values[0, 0]), dtype=values.dtype)
        for number, ids, each in zip(having, own.numpy(), values, strict=True):
            spread[number, np.flatnonzero(self.is_image(rows[number]))] = each[np.flatnonzero(self.is_image(ids))]
        return spread


def _is_by_token(name: str, value: Any, ids: Tensor) -> bool:
    """By its name too, since a grid or a list of sizes may have the ids' shape by chance."""
    return isinstance(value, Tensor) and value.shape == ids.shape and ("token" in name or "mask" in name)
