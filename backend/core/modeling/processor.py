"""A model's processor, which turns an image into tensors and its placeholder into tokens.

Nothing here knows an architecture: what a processor does is found by calling it.
"""

import inspect
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
from PIL import Image
from transformers import AutoProcessor, ProcessorMixin, processing_utils
from transformers.utils import IMAGE_PROCESSOR_NAME, PROCESSOR_NAME
from transformers.utils.import_utils import is_torchvision_available

from trainwright.backend.errors import TrainwrightError
from trainwright.backend.units import listed

Images = Sequence[Image.Image]

# The tokens depend on an image's size alone, so a blank one is spared the arithmetic.
_LEAST_WORK = {"do_rescale": False, "do_normalize": False}
_BETWEEN = " and then "
_NOT_SETTINGS = {
    "image_processor_type",
    "processor_class",
    "auto_map",
    "return_tensors",
    "device",
    "data_format",
    "input_data_format",
}


class SettingError(TrainwrightError):
    """`model.processor_kwargs` cannot be applied. The message is the end of a sentence."""


def load_processor(folder: Path | str, trust_remote_code: bool, **options: Any) -> Any:
    with nullcontext() if is_torchvision_available() else _without_video():
        return AutoProcessor.from_pretrained(folder, trust_remote_code=trust_remote_code, **options)


class _NoVideoProcessor(dict[str, Any]):
    """A mapping, since a processor writes its parts out as JSON."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"{name} is a setting of the video processor, which needs torchvision")


@contextmanager
def _without_video() -> Iterator[None]:
    """Image processors have a PIL backend. Video processors have none, and no video is ever read."""
    known: Any = processing_utils.MODALITY_TO_AUTOPROCESSOR_MAPPING
    check: Any = ProcessorMixin.check_argument_for_proper_class
    nothing = SimpleNamespace(from_pretrained=lambda *_, **__: _NoVideoProcessor())
    loaders = {name: nothing if name == "video_processor" else known[name] for name in known.keys()}  # noqa: SIM118

    def check_all_but_video(processor: Any, name: str, part: Any) -> Any:
        return None if "video_processor" in name else check(processor, name, part)

    with (
        patch.object(processing_utils, "MODALITY_TO_AUTOPROCESSOR_MAPPING", loaders),
        patch.object(ProcessorMixin, "check_argument_for_proper_class", check_all_but_video),
    ):
        yield


def process(processor: Any, texts: Sequence[str], images: Sequence[Images], **options: Any) -> dict[str, Any]:
    """The model's inputs for texts that hold a placeholder for each of their images, padded on the right."""
    usual: dict[str, Any] = {"add_special_tokens": False, "return_tensors": "pt"}
    usual |= {"padding": True, "padding_side": "right"} if len(texts) > 1 else {}
    return dict(processor(text=list(texts), images=[list(each) for each in images], **usual | options))


def expanded(processor: Any, text: str, images: Images, **options: Any) -> str:
    """The text that the processor hands to its tokenizer. Decoding the ids would not give its spaces back."""
    with _calls_of(type(processor.tokenizer), "__call__") as calls:
        process(processor, [text], [images], **options)
    arguments, keywords = calls[-1]
    given = arguments[0] if arguments else keywords["text"]
    return str(given if isinstance(given, str) else given[0])


def expansions(processor: Any, placeholder: str, sizes: Sequence[tuple[int, int]]) -> list[str]:
    """What takes each placeholder's place in a row with images of these widths and heights."""
    text = _BETWEEN.join([placeholder] * len(sizes))
    return expanded(processor, text, [blank(size) for size in sizes], **_LEAST_WORK).split(_BETWEEN)


def blank(size: tuple[int, int]) -> Image.Image:
    return Image.new("RGB", size, (200, 180, 160))


def noise(size: tuple[int, int], seed: int) -> Image.Image:
    """Coarse, so that scaling does not turn it grey."""
    pixels = np.random.RandomState(seed).randint(0, 256, (6, 6, 3), dtype=np.uint8)
    return Image.fromarray(pixels).resize(size, Image.Resampling.NEAREST)


def keep_settings(folder: Path, processor: Any, settings: Mapping[str, Any]) -> None:
    """Write them into the processor's files, which checkpoints copy, so that they treat images as training did."""
    own = set(inspect.signature(type(processor).__init__).parameters) - {*processor.get_attributes(), "chat_template"}
    own = {name for name in own if hasattr(processor, name)}
    stored = processor.image_processor.to_dict()
    of_images = {*processor.image_processor.valid_kwargs.__annotations__, *stored} - _NOT_SETTINGS
    if unknown := sorted(settings.keys() - own - of_images):
        known = ", ".join(sorted(name for name in own | of_images if name in own or name in stored))
        raise SettingError(f"its processor has no setting {listed(unknown)}. It has {known}")
    path = folder / PROCESSOR_NAME
    content = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
    for_images = {name: value for name, value in settings.items() if name in of_images}
    if isinstance(content.get("image_processor"), dict):
        content["image_processor"] |= for_images
    if (older := folder / IMAGE_PROCESSOR_NAME).exists():
        _replace(older, json.loads(older.read_text(encoding="utf-8")) | for_images)
    if content := content | {name: value for name, value in settings.items() if name in own}:
        _replace(path, content)


def _replace(path: Path, content: dict[str, Any]) -> None:
    path.unlink(missing_ok=True)  # It may be a link to the base model's own file.
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def require_settings_in_effect(processor: Any, placeholder: str, settings: Mapping[str, Any]) -> None:
    """Some processors pass values of their own to each call, which win over those in their files."""
    try:
        with _calls_of(type(processor.image_processor), "__call__") as calls:
            process(processor, [placeholder], [[blank((96, 64))]])
    except Exception as error:
        raise SettingError(f"its processor fails with them ({first_line(error)})") from None
    passed = {name: value for _, keywords in calls for name, value in keywords.items()}
    ignored = [name for name, value in settings.items() if passed.get(name, value) != value]
    if ignored := [name for name in ignored if getattr(processor, name, None) != settings[name]]:
        raise SettingError(
            f"its processor sets {listed(ignored)} anew at each call, so a checkpoint could not keep another value"
        )
    loaded = json.loads(processor.image_processor.to_json_string())
    for name, value in settings.items():
        kept = loaded.get(name, value)
        if isinstance(value, dict) and isinstance(kept, dict) and kept | value != kept:
            raise SettingError(f"its processor reads {name} as {json.dumps(kept)}, since another of its settings wins")


def first_line(error: Exception) -> str:
    return f"{str(error).strip().partition(chr(10))[0].rstrip('.') or type(error).__name__:.200}"


@contextmanager
def _calls_of(kind: type, method: str) -> Iterator[list[tuple[tuple[Any, ...], dict[str, Any]]]]:
    calls, original = [], getattr(kind, method)

    def recorded(owner: Any, *arguments: Any, **keywords: Any) -> Any:
        calls.append((arguments, keywords))
        return original(owner, *arguments, **keywords)

    with patch.object(kind, method, recorded):
        yield calls
