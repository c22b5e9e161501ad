"""What passes between the playground and its core process."""

from pathlib import Path

from pydantic import BaseModel


class Question(BaseModel):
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


class Update(BaseModel):
    """Each holds all that has been written so far, so any but the last may be dropped."""

    status: str
    answer: str = ""
    """The checkpoint's."""
    base_answer: str = ""
    done: bool = False
    failed: bool = False
    """If so, `status` says why."""
