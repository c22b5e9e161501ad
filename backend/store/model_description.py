"""What the layers without torch know of a model. A short core process writes it, beside the model's tokenizer."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from trainwright.backend.store.files import Versioned, read_record
from trainwright.backend.store.image_input import ImageInput, ImageSupport

DESCRIPTION_FILE = "description.json"
TOKENIZER_FOLDER = "tokenizer"
DESCRIPTION_VERSION = 4
"""Raised when a description gains a fact, so that those in the cache are made again. A run's own stays as it is."""

LabelForm = Literal["whole", "lists", "commas", "multi-hot"]
"""How a row's label field gives its labels."""

Part = Literal["language", "router", "expert", "tower"]

AutoClass = Literal[
    "AutoModelForCausalLM",
    "AutoModelForImageTextToText",
    "AutoModelForMultimodalLM",
    "AutoModelForMaskedLM",
    "AutoModelForSeq2SeqLM",
    "AutoModelForSequenceClassification",
    "AutoModelForTokenClassification",
]


class ModelSource(BaseModel):
    name: str
    """A hub id, or the absolute path of a folder."""
    revision: str | None
    """The commit of a hub model."""
    fingerprint: str | None = None
    """Of a folder's weights."""
    settings: dict[str, str] | None = None
    """Those of a folder's config.json, in brief. Runs of earlier releases have none."""


class Linear(BaseModel):
    name: str
    inputs: int
    outputs: int
    is_head: bool
    """Whether it lies outside the body of the model."""
    transposed: bool
    """Whether it stores its matrix the other way round, as GPT-2's do."""
    part: Part = "language"
    bypassed: bool = False
    """Whether the model's code may use its weight without calling it, which would skip an adapter."""
    adaptable: bool = True


class Matrix(BaseModel):
    """A weight, or a stack of them, that belongs to no linear layer."""

    name: str
    part: Part
    shape: list[int]


class Routing(BaseModel):
    experts_per_token: int | None
    """None if neither the routers nor the config say."""
    balancing_loss: bool


class Published(BaseModel):
    """The form of a model that was published quantised."""

    name: str
    """In words, such as "MXFP4"."""
    packed: Literal["4bit", "8bit"] | None = None
    """Set if its weights are bitsandbytes', which stay packed. Any others are dequantised."""
    stock_config: Literal["FineGrainedFP8Config", "Mxfp4Config"] | None = None
    """The class with which transformers itself dequantises it, if one does so rightly."""
    obstacle: str | None = None
    """Why it cannot be trained, as the end of a sentence."""


class Outputs(BaseModel):
    """What the head of a model that labels or scores is to be in a run."""

    kept: bool
    """Whether it is the base model's own. If not, its last layer starts from random weights."""
    note: str
    """The same in words, with the reason."""
    multi_label: bool = False
    label_form: LabelForm = "whole"
    names: dict[str, str] = {}
    """The output's name for each label that the data spells otherwise."""


class ModelDescription(Versioned):
    architecture: str
    parameters: int
    layers: int
    hidden_size: int
    heads: int
    lean_norms: bool
    """Whether each block has just two norms of its width, which keep nothing of their own once fused."""
    activation: str
    hidden_dropout: bool
    attention_dropout: bool
    whole_scores: bool
    """Whether its attention makes the whole matrix of scores on any device."""
    stored_bytes: int
    """Of each weight in the files."""
    tokenizer_bytes: int
    embedding_rows: int
    """At least the tokenizer's length: a model with fewer is given more."""
    plain_embedding: bool
    """Whether it is torch's own layer, and no subclass."""
    embedding_name: str
    embedding_parameters: int
    """With those of an output head that is not tied to them."""
    head_modules: list[str]
    head_parameters: int
    parameters_per_label: int
    """A classifier is described with no labels; each adds this to it and to its head."""
    max_positions: int | None
    linears: list[Linear]
    fused_experts: bool
    """Whether the experts of a mixture are stacked in tensors that belong to no linear layer."""
    image_support: ImageSupport = ImageSupport()

    @property
    def images(self) -> ImageInput | None:
        """None if it cannot be trained on images, and `image_support` then says why."""
        return self.image_support.images

    chat_template: str | None
    special_tokens: dict[str, str]
    """By role, such as `bos_token`."""
    head_labels: list[str] = []
    """The outputs' names, if the model was saved with the kind of head that the task needs."""
    head_owner: str = "the base model"
    """Or the adapter that was described with it, if that holds a head."""
    token_types: bool = False
    """Whether the model is told which text of a pair each token belongs to."""
    truncates_left: bool = False
    target_frame: tuple[list[int], list[int]] | None = None
    """What the tokenizer puts before and after a target, such as the code of its language."""
    assumed_language: str | None = None
    """The language that targets are marked with, where the tokenizer has languages but names none for them."""
    auto_class: AutoClass | None = None
    """What loads the model. Runs of earlier releases have none, and take their task's."""
    towers: dict[str, int] = {}
    """The encoders and projectors of images and sound, by name, with the number of parameters in each."""
    matrices: list[Matrix] = []
    other_layers: list[str] = []
    """The short names that a linear layer shares with a module of another kind."""
    published: Published | None = None
    inner_norm_values: int = 0
    """What the blocks' norms take of each token, beyond two of the model's width a block: queries and keys, say."""
    routing: Routing | None = None
    """Of a mixture of experts. Runs of earlier releases have none."""

    @property
    def vision_towers(self) -> list[str]:
        """Those that `model.train_vision` trains."""
        return [name for name in self.towers if not re.search("audio|speech|sound", name)]

    def linears_named(self, *targets: str) -> list[Linear]:
        """The layers that LoRA targets match, by peft's rule."""
        endings = tuple(f".{target}" for target in targets)
        return [linear for linear in self.linears if f".{linear.name}".endswith(endings)]


def lies_in(name: str, modules: Iterable[str]) -> bool:
    return f"{name}.".startswith(tuple(f"{module}." for module in modules))


def read_description(folder: Path) -> ModelDescription:
    return read_record(folder / DESCRIPTION_FILE, ModelDescription)
