"""Which files of a model folder a loader would read, and whether they are whole."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainwright.backend.checkpoints.tensors import Stored, stored_tensors
from trainwright.backend.checkpoints.verify.verdict import Findings, Mend
from trainwright.backend.units import counted

CONFIG_FILE = "config.json"
GENERATION_FILE = "generation_config.json"
ADAPTER_CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "model.safetensors"
ADAPTER_FILE = "adapter_model.safetensors"
INDEX_FILE = "model.safetensors.index.json"

Settings = dict[str, Any]

_SHARD = re.compile(r"model-(\d{5})-of-(\d{5})\.safetensors")
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|_forward_module)\.")
# An architecture may have a part called "module", but not as its outermost one.
_PARALLEL = re.compile(r"^(module\.)*(base_model\.model\.)?(module\.)*")
_ADAPTER_NAME = re.compile(r"(\.lora_\w+)\.default(?![^.])")
_REINDEX = Mend("the shard index was written anew")
_RESTORE = "Restore it from a copy."
_COPY_AGAIN = "Copy or download it again."


@dataclass(frozen=True)
class ModelFiles:
    folder: Path
    is_adapter: bool
    config: Settings | None
    """The adapter's or the model's."""
    files: dict[Path, Stored]
    """The files of weights that could be opened."""
    complete: bool
    """Whether those are all that there should be."""

    @property
    def is_sharded(self) -> bool:
        return len(self.files) > 1 or any(_SHARD.fullmatch(file.name) for file in self.files)

    @property
    def tensors(self) -> Stored:
        """By the names that they would have without any wrapper."""
        return {plain_name(name): tensor for tensors in self.files.values() for name, tensor in tensors.items()}


def plain_name(name: str) -> str:
    """Without what torch.compile, DDP, FSDP, DeepSpeed or a live peft model adds to it."""
    return _ADAPTER_NAME.sub(r"\1", _PARALLEL.sub(r"\2", _WRAPPERS.sub("", name)))


def read_settings(file: Path) -> Settings | None:
    return settings if isinstance(settings := _settings_or_fault(file), dict) else None


def settings_fault(file: Path) -> str | None:
    """Why it cannot be read."""
    return fault if isinstance(fault := _settings_or_fault(file), str) else None


def _settings_or_fault(file: Path) -> Settings | str:
    try:
        if not file.is_file():
            return "it is missing"
        # As transformers and peft read it, which take neither UTF-16 nor a byte order mark.
        text = file.read_text(encoding="utf-8")
        if text.startswith("\ufeff"):
            return "it begins with a byte order mark; save it as plain UTF-8"
        settings = json.loads(text)
    except UnicodeError:
        return "it is not UTF-8"
    except (OSError, ValueError, RecursionError) as error:
        return error.strerror or str(error) if isinstance(error, OSError) else f"it is not JSON: {error}"
    return settings if isinstance(settings, dict) else "it is not a JSON object"


def read_model_files(folder: Path, found: Findings, as_model: bool = False) -> ModelFiles:
    """`as_model` passes over an adapter that lies beside the model."""
    has_model = any(folder.glob("model*.safetensors*"))
    adapter_files = [(folder / name).exists() for name in (ADAPTER_FILE, ADAPTER_CONFIG_FILE)]
    is_adapter = not as_model and (all(adapter_files) if has_model else any(adapter_files))
    config_file = ADAPTER_CONFIG_FILE if is_adapter else CONFIG_FILE
    config = read_settings(folder / config_file)
    if config is None:
        cause = settings_fault(folder / config_file)
        found.fault(f"There is no readable {config_file} ({cause}), so nothing can load this folder. {_RESTORE}")

    names, listed, index_fault = ([ADAPTER_FILE], {}, None) if is_adapter else _weight_files(folder, config or {})
    files = {folder / name: tensors for name in names if (tensors := _opened(folder / name, found)) is not None}
    complete = bool(files) and len(files) == len(names)
    stored = [name for tensors in files.values() for name in tensors]
    if index_fault:
        found.fault(index_fault, _REINDEX if complete else None)
    if not stored:
        empty = "The adapter is empty, as when ZeRO-3 saves without gathering. " if complete and is_adapter else ""
        found.fault(f"No weights could be read. {empty}Save the model again, or restore it from a copy.")
    elif complete:
        found.seen.append(f"{counted(len(files), 'file')} of weights, each as long as its header says")
        absent = set(map(plain_name, listed)) - set(map(plain_name, stored))
        found.blame(absent, f"in {INDEX_FILE} but in no shard", "The shards may come from different saves.")
    if others := sorted(file.name for file in folder.glob("*.safetensors") if file.name not in names):
        found.unseen.append(f"{', '.join(others)}, which a loader passes over")
    return ModelFiles(folder, is_adapter, config, files, complete and bool(stored))


def _weight_files(folder: Path, config: Settings) -> tuple[list[str], Settings, str | None]:
    """In transformers' own order of preference: the files, the index's entries, and what is wrong with the index."""
    single = config.get("transformers_weights")
    if not (isinstance(single, str) and _is_beside(single)):
        single = WEIGHTS_FILE
    if (folder / single).exists():
        return [single], {}, None
    index = read_settings(folder / INDEX_FILE) or {}
    listed = index.get("weight_map")
    if isinstance(listed, dict) and listed and all(isinstance(n, str) and _is_beside(n) for n in listed.values()):
        is_whole = isinstance(index.get("metadata"), dict)
        return (
            sorted(set(listed.values())),
            listed,
            None if is_whole else f"{INDEX_FILE} lacks its metadata, without which transformers refuses it.",
        )
    totals = sorted({int(match[2]) for file in folder.iterdir() if (match := _SHARD.fullmatch(file.name))})
    if not totals:
        return [single], {}, None
    shards = [f"model-{number:05d}-of-{total:05d}.safetensors" for total in totals for number in range(1, total + 1)]
    state = "damaged" if (folder / INDEX_FILE).exists() else "missing"
    return shards, {}, f"The weights are in shards, but their index, {INDEX_FILE}, is {state}."


def _is_beside(name: str) -> bool:
    return Path(name).name == name and name.endswith(".safetensors")


def _opened(file: Path, found: Findings) -> Stored | None:
    if not file.is_file():
        found.fault(f"{file.name} is missing. {_COPY_AGAIN}")
        return None
    try:
        return stored_tensors(file)
    except ValueError as error:
        if file.stat().st_size < 1000 and file.read_bytes().startswith(b"version https://git-lfs"):
            found.fault(f"{file.name} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
        else:
            found.fault(f"{file.name} is truncated or damaged ({error}). {_COPY_AGAIN}")
        return None
