"""Telling whether a folder holds the model that a run began with. It goes by content, since copies lose all else."""

import hashlib
import json
from pathlib import Path

from trainwright.backend.checkpoints.base.tensors import base_tensors
from trainwright.backend.checkpoints.verify.model_files import CONFIG_FILE, Settings, read_settings
from trainwright.backend.store.files import Versioned
from trainwright.backend.store.model_description import ModelSource
from trainwright.backend.units import first_listed

# Saving a model again can change these, and no output depends on them.
_IDLE = {"transformers_version", "_name_or_path", "_commit_hash", "use_cache"}
_LONGEST_VALUE, _MOST_ENTRIES, _CHANGES_SHOWN = 60, 16, 3
_SAMPLE_BYTES = 4096
_OTHER_WEIGHTS = "no longer has the weights that this run began with"


class Identity(Versioned):
    """Of a base model as it was loaded. Unlike a `ModelSource`, it also knows the files of a hub model."""

    tensors: str | None
    settings: dict[str, str]

    @classmethod
    def of(cls, folder: Path) -> "Identity":
        return cls(tensors=_tensors_fingerprint(folder), settings=settings_of(folder))


def weights_fingerprint(folder: Path) -> str:
    """From samples throughout each file, which is quick at any size and tells two trainings of a model apart."""
    digest = hashlib.sha256()
    for path in sorted([*folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin")]):
        with path.open("rb") as file:
            for offset in range(0, path.stat().st_size, 1 + path.stat().st_size // 64):
                file.seek(offset)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()


def _tensors_fingerprint(folder: Path) -> str | None:
    """From a sample of every tensor, so that it tells apart two models of which only a head or one layer differs."""
    if (tensors := base_tensors(folder)) is None:
        return None
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        with tensor.file.open("rb") as file:
            file.seek(tensor.start)
            digest.update(f"{name} {tensor.dtype} {tensor.shape}".encode())
            digest.update(file.read(min(_SAMPLE_BYTES, tensor.end - tensor.start)))
    return digest.hexdigest()


def settings_of(folder: Path) -> dict[str, str]:
    """Those of its config.json by dotted key, so that a change can be named. A long value is cut, and hashed."""
    return _flattened(read_settings(folder / CONFIG_FILE) or {}, "")


def _flattened(settings: Settings, prefix: str) -> dict[str, str]:
    flat: dict[str, str] = {}
    for key, value in settings.items():
        if isinstance(value, dict) and (key.endswith("_config") or len(value) <= _MOST_ENTRIES):
            flat |= _flattened(value, f"{prefix}{key}.")
        elif key not in _IDLE:
            text = json.dumps(value, sort_keys=True)
            digest = hashlib.sha256(text.encode()).hexdigest()
            flat[prefix + key] = text if len(text) <= _LONGEST_VALUE else f"{text:.30}… #{digest:.12}"
    return flat


def change_in(source: ModelSource, folder: Path | None = None, identity: Identity | None = None) -> str | None:
    """What is no longer as it was, as the end of a sentence that begins with the folder. By default, the source's."""
    folder = folder or Path(source.name)
    if source.fingerprint and source.fingerprint != weights_fingerprint(folder):
        return _OTHER_WEIGHTS
    if identity and identity.tensors and identity.tensors != _tensors_fingerprint(folder):
        return _OTHER_WEIGHTS
    then = identity.settings if identity else source.settings
    if then is None or then == (now := settings_of(folder)):
        return None
    if not now:
        return f"no longer has a readable {CONFIG_FILE}"
    changes = [
        f"{key} was {then.get(key, 'not set')} and is {now.get(key, 'not set')}"
        for key in sorted(then.keys() | now.keys())
        if then.get(key) != now.get(key)
    ]
    return f"no longer has the {CONFIG_FILE} that this run began with ({first_listed(changes, _CHANGES_SHOWN)})"
