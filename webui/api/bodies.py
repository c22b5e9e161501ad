"""What requests send as JSON."""

import base64
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from trainwright.backend.config.schema import Precision
from trainwright.backend.errors import refusal
from trainwright.backend.manager.results import DEFAULT_FORMAT


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)


class Overrides(Body):
    overrides: list[str] = []
    """Each is `key=value`, as on the command line."""


class Submission(Overrides):
    config: dict[str, Any] | str
    """The config itself, or the path of its file on the console's machine."""


class Check(Submission):
    rehearse: bool = False
    """Also do a dry run: three steps, one on the longest rows, then a verified save. Slow."""


class DataRequest(Overrides):
    data: str | list[str | dict[str, Any]] = Field(min_length=1)
    """A file, folder or glob on the console's machine, a dataset on the Hub, or a list as `data.train` takes."""
    row: int | None = Field(None, ge=1)
    """Show this row instead of the first three."""
    whole: bool = False
    """Read every row of a large file, not only its start."""


class LoadsModel(Body):
    cpu: bool = False
    """Load the model on the CPU, without waiting for a GPU."""


class FolderCheck(LoadsModel):
    folder: str = Field(min_length=1)
    """A model folder from any tool, on the console's machine."""
    base: str | None = None
    """The folder of its base model, if that is unknown or has moved."""
    behaviour: bool = False
    """Also wait for a device, and reload the model in a fresh process."""


class Repair(Body):
    folder: str = Field(min_length=1)
    to: str = Field(min_length=1)
    """A new folder for the repaired copy."""


class ExportRequest(LoadsModel):
    step: int | Literal["best"] | None = None
    """Default: the newest checkpoint that is not damaged."""
    to: str | None = Field(None, min_length=1)
    """A new folder on the console's machine. Without one, the export stays in the workspace, to be downloaded."""
    format: str = DEFAULT_FORMAT
    """`hf` is a Hugging Face model folder, and `gguf` is for llama.cpp and Ollama."""
    quantize: str | list[str] = []
    """For `gguf`: a file for each, as a list or as `q4_k_m,q8_0`. Default: `f16`."""
    merge: bool = False
    """Merge an adapter into its base model."""
    dtype: Precision | None = None
    push: str | None = None
    """A repository on the Hub, as `owner/name`. The console's own Hub token is used."""
    public: bool = False
    base: str | None = Field(None, min_length=1)
    """The folder of an adapter's base model, if that has moved."""


class EarlierTurn(Body):
    prompt: str
    answer: str | None
    """The checkpoint's. A model does not see a turn in which its answer is null."""
    base_answer: str | None = None
    """If it is left out, the base model is taken to have said `answer`."""
    images: list[str] = []


class Prompt(LoadsModel):
    prompt: str
    max_tokens: int = 128
    temperature: float = 0
    """0 is greedy decoding."""
    images: list[str] = []
    """Shown before the prompt. Each is a file's contents in base64, or a `data:` URL."""
    system: str | None = None
    """A system prompt, for a chat model."""
    history: list[EarlierTurn] = []
    """The conversation so far, oldest first. Each model continues its own side."""

    def image_files(self) -> list[bytes]:
        return _decoded(self.images)

    def turns(self) -> list[dict[str, Any]]:
        return [each.model_dump(exclude_unset=True) | {"images": _decoded(each.images)} for each in self.history]


def _decoded(images: list[str]) -> list[bytes]:
    encoded = [each.partition(",")[2] if each.startswith("data:") else each for each in images]
    try:
        return [base64.b64decode("".join(each.split()), validate=True) for each in encoded]
    except ValueError:
        message = "each must be a file's contents in base64, or a data: URL. Paths and addresses are not read."
        raise refusal("images", message) from None
