"""What passes between the playground and its core process."""

from collections.abc import Sequence
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ConfigDict, model_validator

from trainwright.backend.store.image_input import ImageInput


class Turn(BaseModel):
    """An earlier message, and what each model answered. A model does not see a turn in which its answer is None."""

    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)

    prompt: str
    answer: str | None
    """The checkpoint's."""
    base_answer: str | None = None
    """If it is left out, the base model is taken to have said `answer`."""
    images: list[bytes | str | Path] = []

    @model_validator(mode="after")
    def _share_the_answer(self) -> Self:
        if "base_answer" not in self.model_fields_set:
            self.base_answer = self.answer
        return self


class CheckedTurn(BaseModel):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    prompt: str
    answer: str | None
    base_answer: str | None
    images: list[bytes]


class Question(BaseModel):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    model: Path
    identity: str
    """Changes when the same step is saved again."""
    base: Path | None
    no_base: str
    """Shown in place of the base model's answer, if there is none."""
    trust_code: bool
    prompt: str
    max_tokens: int
    temperature: float
    images: list[bytes] = []
    """PNG files, upright and scaled as the run's own were. They come before the prompt."""
    image_input: ImageInput | None = None
    system: str = ""
    history: list[CheckedTurn] = []


class Update(BaseModel):
    """Each holds all that has been written so far, so any but the last may be dropped."""

    status: str
    answer: str = ""
    """The checkpoint's."""
    base_answer: str = ""
    done: bool = False
    failed: bool = False
    """If so, `status` says why."""
    has_answer: bool = False
    has_base_answer: bool = False
    """Whether that model has begun to answer. If not, `base_answer` may say why it cannot."""
    notes: list[str] = []
    """What must be known to read the answers, such as that one was cut short."""

    def as_turn(self, prompt: str, images: Sequence[bytes | str | Path] = ()) -> Turn:
        """For the `history` of the next question."""
        return Turn(
            prompt=prompt,
            answer=self.answer if self.has_answer else None,
            base_answer=self.base_answer if self.has_base_answer else None,
            images=list(images),
        )
