"""Finding out whether a model can be trained on images, and how it takes them, for its description."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers.utils import IMAGE_PROCESSOR_NAME, PROCESSOR_NAME

from trainwright.backend.config.schema import ModelConfig
from trainwright.backend.core.batching.images import ImageCollator
from trainwright.backend.core.modeling.processor import (
    Images,
    SettingError,
    expansions,
    first_line,
    keep_settings,
    load_processor,
    noise,
    process,
    require_settings_in_effect,
)
from trainwright.backend.core.workers.image_trial import trial_obstacle
from trainwright.backend.errors import TrainwrightError
from trainwright.backend.store.image_input import ImageInput, ImageSupport, TowerShape

_WIDE, _TALL, _LARGE = (112, 56), (84, 140), (1024, 1024)
_ANOTHER = "Choose another model, or train it on text alone."
_MISSING = re.compile(r"(?:requires the|No module named|Package) [`']?([\w-]+)|\b(torchvision)\b", re.IGNORECASE)


class _UnfitError(TrainwrightError):
    """The message is the end of a sentence."""


def describe_images(folder: Path, skeleton: Any, has_towers: bool, source: ModelConfig) -> ImageSupport:
    """`folder` holds the base's side files, and gets `model.processor_kwargs` written into them."""
    settings, template = source.processor_kwargs, None
    try:
        if not has_towers and "image" not in getattr(skeleton, "input_modalities", ()):
            raise _UnfitError("it takes text alone. Choose a vision-language model.")
        if not any((folder / name).exists() for name in (PROCESSOR_NAME, IMAGE_PROCESSOR_NAME)):
            raise _UnfitError(f"it has no {PROCESSOR_NAME} or {IMAGE_PROCESSOR_NAME}. Add its processor's files.")
        processor = load_processor(folder, source.trust_remote_code, config=skeleton.config)
        template = processor.chat_template
        template = template.get("default") if isinstance(template, dict) else template
        if not getattr(processor, "image_processor", None) or not getattr(processor, "image_token", None):
            raise _UnfitError(f"its processor has no placeholder for an image in a chat. {_ANOTHER}")
        changed = None
        if settings:
            keep_settings(folder, processor, settings)
            changed = _with_settings(folder, skeleton, source)
        images = _image_input(changed or processor, skeleton)
        if flaw := trial_obstacle(skeleton, images.marker, processor, changed):
            raise _UnfitError(f"{flaw}. {_ANOTHER}")
        return ImageSupport(images=images, chat_template=template)
    except SettingError:
        raise
    except Exception as error:  # Training on text needs no processor, whatever is wrong with it.
        missing = _MISSING.search(f"{error} {error.__cause__}")
        package = (missing[1] or missing[2]).lower() if missing else None
        if isinstance(error, _UnfitError):
            obstacle = str(error)
        elif package:
            obstacle = f"its processor needs {package}. Run `pip install {package}`."
        else:
            obstacle = f"its processor fails ({first_line(error)}). {_ANOTHER}"
        if settings:
            raise SettingError(obstacle.rstrip(".")) from None
        return ImageSupport(obstacle=obstacle, missing_package=package, chat_template=template)


def _with_settings(folder: Path, skeleton: Any, source: ModelConfig) -> Any:
    try:
        processor = load_processor(folder, source.trust_remote_code, config=skeleton.config)
    except Exception as error:
        raise SettingError(f"its processor cannot be loaded with them ({first_line(error)})") from None
    require_settings_in_effect(processor, str(processor.image_token), source.processor_kwargs)
    return processor


def _image_input(processor: Any, skeleton: Any) -> ImageInput:
    placeholder, tokenizer = str(processor.image_token), processor.tokenizer
    texts = [expansions(processor, placeholder, [size])[0] for size in (_WIDE, _TALL, _LARGE)]
    used = set(tokenizer("".join([placeholder, *texts]), add_special_tokens=False).input_ids)
    # Some tokenizers list runs of newlines among their added tokens.
    marks = sorted(
        number for number, token in tokenizer.added_tokens_decoder.items() if number in used and str(token).strip()
    )
    filled = getattr(skeleton.config, "image_token_id", None)
    if not marks or filled not in (None, *marks):
        raise _UnfitError("its processor and its config.json name different image tokens. Mend them.")
    images = ImageInput(
        placeholder=placeholder, marker=_marker(processor), token_ids=marks, several=True, frame=_frame(processor)
    )
    if difference := _difference(processor, images, [noise(_WIDE, 0)]):
        raise _UnfitError(f"its processor {difference}, which training cannot follow. {_ANOTHER}")
    try:
        images.several = not _difference(processor, images, [noise(_WIDE, 0), noise(_TALL, 1)])
    except ValueError:
        images.several = False
    images.tower = _tower_shape(processor, placeholder, skeleton.config)
    return images


def _tower_shape(processor: Any, placeholder: str, config: Any) -> TowerShape:
    """Configs have several names for each size, and one that is missing costs only accuracy."""
    vision = getattr(config, "vision_config", config)

    def setting(*names: str) -> int:
        values = (getattr(vision, name, None) for name in names)
        return next((int(np.max(each)) for each in values if isinstance(each, int | list | tuple) and each), 0)

    inputs = process(processor, [placeholder], [[noise(_LARGE, 0)]])
    values = max(each.numel() for each in inputs.values() if isinstance(each, torch.Tensor))
    side, tokens = setting("patch_size") or 14, inputs["input_ids"].numel()
    patches = values // (3 * side**2 * (setting("temporal_patch_size") or 1))
    return TowerShape(
        pixel_values_per_token=values / tokens,
        patches_per_token=patches / tokens,
        most_patches=min(patches, (setting("image_size") // side) ** 2 or patches),
        layers=setting("num_hidden_layers", "depth") or 1,
        width=setting("embed_dim", "hidden_size"),
        heads=setting("num_attention_heads", "num_heads"),
        keeps_states=hasattr(config, "vision_feature_layer"),
    )


def _frame(processor: Any) -> tuple[list[int], list[int]]:
    text, images = [f"a{processor.image_token}a"], [[noise(_WIDE, 0)]]
    bare = process(processor, text, images)["input_ids"][0].tolist()
    framed = list(map(int, processor(text=text, images=images)["input_ids"][0]))
    start = framed.index(bare[0])
    return framed[:start], framed[start + len(bare) :]


def _marker(processor: Any) -> str:
    """The placeholder, and the special tokens that the template puts right around it."""
    placeholder = str(processor.image_token)

    def rendered(*parts: dict[str, str]) -> str:
        content = [{"type": "text", "text": "a"}, *parts, {"type": "text", "text": "b"}]
        return str(processor.apply_chat_template([{"role": "user", "content": content}], tokenize=False))

    try:
        without, within = rendered(), rendered({"type": "image"})
    except Exception:  # It has no template, or one that knows no parts.
        return placeholder
    start = next((at for at, (one, other) in enumerate(zip(without, within, strict=False)) if one != other), 0)
    added = within[start : start + len(within) - len(without)].strip()
    return added if added.count(placeholder) == 1 else placeholder


def _difference(processor: Any, described: ImageInput, images: Images) -> str | None:
    """Between the processor's inputs for a whole text, and those of the stored ids with the collator."""
    pieces = ["Look at ", *[" and at "] * (len(images) - 1), " and say what you see.\nA stone."]
    expected = process(processor, [described.marker.join(pieces)], [images])
    text = pieces[0]
    texts = expansions(processor, described.placeholder, [image.size for image in images])
    for tokens, piece in zip(texts, pieces[1:], strict=True):
        text += described.marker.replace(described.placeholder, tokens) + piece
    ids = np.array(processor.tokenizer(text, add_special_tokens=False).input_ids, dtype=np.int32)
    if ids.tolist() != expected.pop("input_ids")[0].tolist():
        return "changes the text around an image"
    expected.pop("attention_mask", None)
    found = ImageCollator(processor, described).inputs([ids], [images])
    for name, value in expected.items():
        same = torch.equal(found[name], value) if isinstance(value, torch.Tensor) else str(found[name]) == str(value)
        if not same:
            return f"derives {name} from the text around an image"
    return None
