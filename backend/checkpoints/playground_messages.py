"""What passes between the playground and its core process."""

from pathlib import Path

from pydantic import BaseModel, ConfigDict

from trainwright.backend.store.image_input import ImageInput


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


class Update(BaseModel):
    """Each holds all that has been written so far, so any but the last may be dropped."""

    status: str
    answer: str = ""
    """The checkpoint's."""
    base_answer: str = ""
    done: bool = False
    failed: bool = False
    """If so, `status` says why."""
