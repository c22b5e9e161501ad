"""Putting each image's tokens where the chat template wrote its placeholder, as the model's processor does."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from trainwright.backend.config.tasks import TASKS, VARIANTS, TaskName
from trainwright.backend.data.image_files import ImageFiles
from trainwright.backend.data.images import RowImage, Size
from trainwright.backend.data.rows import DataError, UnfitDataError
from trainwright.backend.data.schemas.chats import Chat
from trainwright.backend.data.schemas.image_slots import IMAGE, TEXT_ALONE
from trainwright.backend.data.tokenize.chat import Span
from trainwright.backend.data.tokenize.vocabulary import Characters, Flags, Ids
from trainwright.backend.store.image_input import ImageInput
from trainwright.backend.units import counted, listed

_ALONE = "To train on the text alone, set data.columns.images to none."


class Processor(Protocol):
    """What is needed of a model's processor, which runs in another process."""

    @property
    def fingerprint(self) -> object: ...

    def __call__(self, sizes: Sequence[Size]) -> list[str]:
        """The text that replaces each placeholder of a row. Raises DataError for a size that it does not take."""

    def close(self) -> None:
        """It may be used again afterwards."""


@dataclass(frozen=True)
class Expanded:
    """A chat's text with its images' tokens written out."""

    text: str
    replies: list[Span]
    images: list[tuple[RowImage, Span]]


class ImageTokenizer:
    """With no `processor`, as when no model has been named, an image is one character."""

    def __init__(
        self,
        vocabulary: Characters,
        max_pixels: int,
        processor: Processor | None = None,
        obstacle: str | None = None,
    ) -> None:
        """`obstacle` says why the model cannot be trained on images."""
        self._vocabulary, self._max_pixels = vocabulary, max_pixels
        self._processor, self._obstacle = processor, obstacle
        self._input: ImageInput | None = vocabulary.model.images if vocabulary.model else None
        marks = [vocabulary.decode(np.array([each])) for each in self._input.token_ids] if self._input else []
        marks = [self._input.placeholder, *filter(None, marks)] if self._input else []
        self._reserved = re.compile("|".join(map(re.escape, marks))) if marks else None
        self.has_frame = bool(self._input and any(self._input.frame))

    @property
    def fingerprint(self) -> list[object]:
        described = self._input and self._input.model_dump()
        return [self._max_pixels, described, self._processor and self._processor.fingerprint]

    def close(self) -> None:
        if self._processor:
            self._processor.close()

    def load(self, chat: Chat, task: TaskName, files: ImageFiles) -> list[RowImage]:
        if self._reserved and VARIANTS[task].uses_chat_template:
            self._refuse_typed_tokens(chat, self._reserved)
        if not chat.images:
            return []
        if not VARIANTS[task].takes_images:
            tasks = listed([each.name for each in TASKS.values() if each.takes_images])
            raise UnfitDataError(f"it has images, which {task} does not take, though {tasks} do. {_ALONE}", TEXT_ALONE)
        if self._obstacle:
            message = f"it has images, and this model cannot be trained on them: {self._obstacle} {_ALONE}"
            raise UnfitDataError(message, TEXT_ALONE)
        if self._input and not self._input.several and len(chat.images) > 1:
            raise DataError(f"it has {len(chat.images):,} images, and this model takes one in a row. Split the row.")
        return [files.load(given, number, self._max_pixels) for number, given in enumerate(chat.images, 1)]

    def _refuse_typed_tokens(self, chat: Chat, reserved: re.Pattern[str]) -> None:
        written = json.dumps([chat.messages, chat.tools, chat.template_kwargs], ensure_ascii=False, default=str)
        if found := reserved.search(written):
            raise DataError(
                f"its text spells out {found[0]}, which this model keeps for images, and no image is given for it. "
                "Write it otherwise, or give the row its image, in a field that data.columns.images names."
            )

    def expand(self, text: str, replies: Iterable[Span], images: Sequence[RowImage]) -> Expanded:
        placeholder = self._input.placeholder if self._input else IMAGE
        first, *rest = text.split(placeholder)
        if len(rest) != len(images):
            raise DataError(
                f"the chat template writes {counted(len(rest), 'placeholder')} for {counted(len(images), 'image')}. "
                "Most show only the images of user turns: move them there, or set model.chat_template to another."
            )
        sizes = [(image.width, image.height) for image in images]
        expansions = self._processor(sizes) if self._processor else ["\ufffc"] * len(images)
        expanded, places, growth = first, [], []
        old = len(first)
        for expansion, after in zip(expansions, rest, strict=True):
            places.append((len(expanded), len(expanded) + len(expansion)))
            growth.append((old, len(expansion) - len(placeholder)))
            expanded, old = expanded + expansion + after, old + len(placeholder) + len(after)

        def moved(at: int) -> int:
            return at + sum(more for start, more in growth if start < at)

        spans = [(moved(start), moved(end)) for start, end in replies]
        return Expanded(expanded, spans, list(zip(images, places, strict=True)))

    def located(self, expanded: Expanded, learned: Flags) -> tuple[Flags, list[RowImage]]:
        """`learned` without the images' tokens, and each image with those that are its own."""
        starts, ends = self._vocabulary.offsets(expanded.text).T
        learned, images, taken = learned.copy(), [], 0
        for image, (start, end) in expanded.images:
            own = np.flatnonzero((ends > start) & (starts < end))
            # Line breaks after one image and before the next can be a single token.
            first, taken = max(taken, int(own[0])), int(own[-1]) + 1
            learned[first:taken] = False
            images.append(replace(image, start=first, end=taken))
        return learned, images

    def framed(self, ids: Ids, learned: Flags, images: list[RowImage]) -> tuple[Ids, Flags, list[RowImage]]:
        """Where a template writes no BOS, a processor lets its tokenizer add its own tokens."""
        bos = self._vocabulary.bos
        if not (self._input and self.has_frame) or (bos and ids[:1].tolist() == bos):
            return ids, learned, images
        opening, closing = self._input.frame
        return (
            np.array([*opening, *ids.tolist(), *closing], np.int32),
            np.pad(learned, (len(opening), len(closing))),
            [image.moved(len(opening)) for image in images],
        )
