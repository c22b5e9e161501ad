"""A peft adapter that a run trains further: the files that it takes of it, and what its tensors are."""

import fnmatch
import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from trainwright.backend.checkpoints.base.lineage import LINEAGE_FILE
from trainwright.backend.checkpoints.outputs import OUTPUTS_FILE
from trainwright.backend.checkpoints.tensors import stored_tensors
from trainwright.backend.checkpoints.verify.model_files import ADAPTER_CONFIG_FILE, ADAPTER_FILE

ADAPTER_FOLDER = "adapter"
"""In a model's description, and so in a run's `base/`: a copy of the adapter."""
LABELS_FILE = "labels.json"
PROCESSOR_FILES = "*processor_config.json"
_TOKENIZER_FILES = ("tokenizer.json", "vocab.*", "merges.txt", "*.model")
TAKEN_FILES = (
    *(ADAPTER_CONFIG_FILE, ADAPTER_FILE, LABELS_FILE, LINEAGE_FILE, OUTPUTS_FILE, PROCESSOR_FILES, *_TOKENIZER_FILES),
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja"),
)

PREFIX = "base_model.model."
_LORA = re.compile(r"(.+?)(?:\.base_layer)*\.(lora_[AB]\.weight|lora_magnitude_vector(?:\.weight)?)")
_COPY = re.compile(r".*\.(original_module|modules_to_save)\..*")


def taken_files(folder: Path) -> list[Path]:
    files = (file for file in sorted(folder.iterdir()) if file.is_file())
    return [file for file in files if any(fnmatch.fnmatchcase(file.name, pattern) for pattern in TAKEN_FILES)]


def copy_adapter(folder: Path, target: Path) -> None:
    """Not as links, since another tool may write its next save into the same files."""
    target.mkdir()
    for file in taken_files(folder):
        shutil.copyfile(file, target / file.name)


def has_tokenizer(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in _TOKENIZER_FILES)


def is_spare_copy(name: str) -> bool:
    """peft can store a module that was trained whole a second time, under its wrapper's names, and loads neither."""
    return bool(_COPY.fullmatch(name))


@dataclass(frozen=True)
class AdapterTensors:
    """Their shapes, by the names that the base model has for their layers."""

    lora: dict[str, dict[str, list[int]]]
    """For each adapted layer, by part, such as `lora_A.weight`."""
    whole: dict[str, list[int]]
    """Those that replace the base model's own."""

    @classmethod
    def of(cls, folder: Path) -> Self:
        """Raises ValueError if the file cannot be read."""
        found = cls({}, {})
        for name, tensor in stored_tensors(folder / ADAPTER_FILE).items():
            if match := _LORA.fullmatch(plain := name.removeprefix(PREFIX)):
                found.lora.setdefault(match[1], {})[match[2]] = tensor.shape
            elif not is_spare_copy(name):
                found.whole[plain.replace(".base_layer.", ".")] = tensor.shape
        return found


def head_labels(folder: Path, outputs: int) -> list[str]:
    """peft stores no names for a head's outputs, so only an adapter of ours has them."""
    try:
        labels = json.loads((folder / LABELS_FILE).read_bytes())
    except (OSError, ValueError):
        labels = None
    is_sound = isinstance(labels, list) and len(labels) == outputs
    return [*map(str, labels)] if is_sound else [f"LABEL_{number}" for number in range(outputs)]
