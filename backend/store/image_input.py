"""How a model takes images, as part of its description."""

from pydantic import BaseModel


class TowerShape(BaseModel):
    """What the memory estimate needs of the vision tower, beside its linear layers."""

    pixel_values_per_token: float = 0
    patches_per_token: float = 1
    most_patches: int = 0
    """That attend to each other."""
    layers: int = 1
    width: int = 0
    heads: int = 0
    keeps_states: bool = False
    """Whether it returns every layer's output, for the model to pick from."""


class ImageInput(BaseModel):
    placeholder: str
    """What stands for one image in a chat's text. The processor expands it."""
    marker: str
    """What the model's chat template writes for an image: the placeholder, with any tokens around it."""
    token_ids: list[int]
    """The special tokens that a placeholder is expanded to. None of them is ever a target."""
    several: bool
    """Whether a row may hold more than one image."""
    frame: tuple[list[int], list[int]] = ([], [])
    """What the processor puts before and after a text, unless the text begins with its BOS."""
    tower: TowerShape = TowerShape()


class ImageSupport(BaseModel):
    """What a model's processor tells of it."""

    images: ImageInput | None = None
    obstacle: str | None = None
    """Why it cannot be trained on images, as sentences that say what to do next."""
    missing_package: str | None = None
    """Once it is installed, the description is made again."""
    chat_template: str | None = None
    """The processor's own, which may differ from the tokenizer's."""
