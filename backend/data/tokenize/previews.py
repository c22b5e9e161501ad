"""A tokenised row as a person reads it: its text, with what is trained marked."""

from collections.abc import Iterator
from dataclasses import dataclass

from pydantic import BaseModel

from trainwright.backend.config.tasks import TaskSpec
from trainwright.backend.data.images import RowImage
from trainwright.backend.data.schemas.label_forms import labels_in
from trainwright.backend.data.tokenize.encoding import Decode, EncodedRow
from trainwright.backend.store.model_description import Outputs
from trainwright.backend.store.prompts import PromptRow
from trainwright.backend.units import counted

_THUMBNAIL_SIDE = 384
_REFERENCE_CHARACTERS = 200
"""Its last, where a worked solution has the answer."""


class ShownImage(BaseModel):
    width: int
    height: int
    """As the model's processor is given it."""
    tokens: int | None
    """Unknown until a model is named."""
    thumbnail: str
    """A data URI. Among a step's rows it is empty unless asked for."""


class Piece(BaseModel):
    text: str
    """For an image, its size and tokens in brackets."""
    learned: bool
    tag: str | None = None
    image: ShownImage | None = None


class Preview(BaseModel):
    """One sequence of a row. A pair has two, as has a source with its target."""

    place: str
    part: str | None
    label: str | None
    length: int
    learned: int
    cut: bool
    pieces: list[Piece]


def shown_label(row: EncodedRow, outputs: Outputs | None) -> str | None:
    if row.prompt:
        return " | ".join(PromptRow.model_validate_json(row.prompt).references)[-_REFERENCE_CHARACTERS:] or None
    if row.label is None:
        return None if row.score is None else f"{row.score:g}"
    return " + ".join(labels_in(row.label, outputs.label_form if outputs else "whole")) or "(none)"


@dataclass(frozen=True)
class Previewer:
    decode: Decode
    task: TaskSpec
    outputs: Outputs | None
    has_tokens: bool = True
    """If not, characters stand in for them."""
    thumbnails: bool = True
    most_characters: int | None = None
    """Of one piece."""

    def previews(self, where: str, row: EncodedRow) -> list[Preview]:
        sides = ("chosen", "rejected") if self.task.rows == "preference pair" else ("source", "target")
        parts, tags = sides if row.split else [None], iter(row.tags)
        return [
            Preview(
                place=where,
                part=part,
                label=shown_label(row, self.outputs),
                length=len(sequence.ids),
                learned=int(sequence.learned.sum()),
                cut=row.cut,
                pieces=list(self._pieces(sequence, tags)),
            )
            for part, sequence in zip(parts, row.sequences(), strict=True)
        ]

    def _pieces(self, sequence: EncodedRow, tags: Iterator[str]) -> Iterator[Piece]:
        images = {image.end: image for image in sequence.images}
        for end, (text, learned) in zip(sequence.run_ends(), sequence.pieces(self.decode), strict=True):
            if end in images:
                yield self._image_piece(images[end])
            else:
                kept = text[: self.most_characters]
                yield Piece(
                    text=kept + "…" * (kept != text), learned=learned, tag=next(tags, None) if learned else None
                )

    def _image_piece(self, image: RowImage) -> Piece:
        shown = ShownImage(
            width=image.width,
            height=image.height,
            tokens=image.tokens if self.has_tokens else None,
            thumbnail=image.thumbnail(_THUMBNAIL_SIDE, quality=85) if self.thumbnails else "",
        )
        tokens = f", {counted(image.tokens, 'token')}" * self.has_tokens
        return Piece(text=f"[image {image.width}×{image.height}{tokens}]", learned=False, image=shown)
