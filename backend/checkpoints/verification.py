"""Whether a checkpoint, or any tool's model folder, is whole. No code in the folder is run and nothing is unpickled."""

import json
import time
from collections.abc import Collection
from pathlib import Path

from trainwright.backend.checkpoints.manifest import (
    DOWNLOAD_MANIFEST,
    MANIFEST_FILE,
    MODEL_FOLDER,
    STATE_FOLDER,
    FileEntry,
    file_entry,
    is_inside,
    read_manifest,
)
from trainwright.backend.checkpoints.tensors import StoredTensor, stored_tensors
from trainwright.backend.errors import InputError, refusal
from trainwright.backend.store.files import Versioned
from trainwright.backend.units import counted

_WRAPPER_NAMES = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")


class Verdict(Versioned):
    ok: bool
    problems: list[str]
    checked: list[str]
    """What was looked at, and what could not be, in words."""
    verified_at: float


def verify_folder(folder: Path) -> Verdict:
    """`folder` is a checkpoint, the model folder of one, an unpacked download, or a model folder from elsewhere."""
    if folder.name == MODEL_FOLDER and (folder.parent / MANIFEST_FILE).exists():
        return verify_checkpoint(folder.parent)
    if (folder / MANIFEST_FILE).exists() and (folder / MODEL_FOLDER).is_dir():
        return verify_checkpoint(folder)
    if (folder / DOWNLOAD_MANIFEST).exists():
        return _verify_against(folder, DOWNLOAD_MANIFEST, folder)
    if not any(folder.glob("*.safetensors*")) and any(folder.glob("*.bin")):
        raise refusal(str(folder), "holds pickled weights, which are never opened. Save the model as safetensors.")
    if not any(folder.glob("*config.json")) and not any(folder.glob("*.safetensors")):
        raise refusal(str(folder), "holds no model. Give a run, a checkpoint's folder or a model's.")
    tensors, problems = _check_model(folder)
    checked = [
        f"{counted(len(tensors), 'tensor')} read in full",
        "no manifest, so neither checksums nor the list of tensors could be compared",
    ]
    return _verdict(problems, checked)


def verify_checkpoint(checkpoint: Path) -> Verdict:
    return _verify_against(checkpoint, MANIFEST_FILE, checkpoint / MODEL_FOLDER)


def _verify_against(folder: Path, manifest_name: str, model: Path) -> Verdict:
    try:
        manifest = read_manifest(folder, manifest_name)
    except InputError as error:
        return _verdict([str(error)], [])
    # Resume state may be deleted to save room; the model is whole without it.
    pruned = not (folder / STATE_FOLDER).exists()
    files = {
        name: entry for name, entry in manifest.files.items() if not (pruned and name.startswith(f"{STATE_FOLDER}/"))
    }
    problems = [problem for name, entry in files.items() if (problem := _check_file(folder, name, entry))]
    try:
        tensors, faults = _check_model(model)
    except OSError as error:  # A running run can prune it meanwhile.
        return _verdict([f"It could not be read to its end ({error.strerror})."], [])
    missing = [name for name in manifest.tensors if name not in tensors]
    changed = [name for name, tensor in tensors.items() if tensor.shape != manifest.tensors.get(name)]
    problems += faults + _named(missing, "missing") + _named(changed, "not in the manifest, or not at its shape")
    checked = [
        f"{counted(len(files), 'file')} compared with the manifest by size and SHA-256",
        f"{counted(len(manifest.tensors), 'tensor')} checked for name, shape and finite values",
    ]
    return _verdict(problems, checked)


def _verdict(problems: list[str], checked: list[str]) -> Verdict:
    return Verdict(ok=not problems, problems=problems, checked=checked, verified_at=time.time())


def _check_file(folder: Path, name: str, expected: FileEntry) -> str | None:
    path = folder / name
    if not is_inside(path, folder):
        return f"{name} leads outside the checkpoint."
    try:
        found = file_entry(path)
    except OSError as error:
        return f"{name} is missing or unreadable ({error.strerror})."
    if found.size != expected.size:
        return f"{name} has {found.size:,} bytes, but {expected.size:,} were saved."
    return None if found == expected else f"{name} has changed since it was saved: its SHA-256 differs."


def _holds_settings(file: Path) -> bool:
    try:
        return isinstance(json.loads(file.read_bytes()), dict)
    except (OSError, ValueError):
        return False


def _check_model(folder: Path) -> tuple[dict[str, StoredTensor], list[str]]:
    problems = []
    if not any(_holds_settings(folder / name) for name in ("config.json", "adapter_config.json")):
        problems.append("There is no readable config.json or adapter_config.json, so nothing can load this folder.")
    if any(folder.glob("*-of-*.safetensors")) and not any(folder.glob("*.safetensors.index.json")):
        problems.append("The weights are in shards, but their index file is missing.")
    tensors: dict[str, StoredTensor] = {}
    for file in sorted(folder.glob("*.safetensors")):
        try:
            tensors |= stored_tensors(file)
        except ValueError as error:
            problems.append(f"{file.name} is truncated or damaged ({error}).")
    if not tensors:
        problems.append("No weights could be read.")
    for index in folder.glob("*.safetensors.index.json"):
        try:
            listed = json.loads(index.read_bytes())["weight_map"]
            problems += _named([name for name in listed if name not in tensors], f"in {index.name} but in no shard")
        except (ValueError, KeyError, TypeError):
            problems.append(f"{index.name} is damaged.")
    wrapped = [name for name in tensors if name.startswith("module.") or any(part in name for part in _WRAPPER_NAMES)]
    problems += _named(wrapped, "named with a wrapper's prefix, which a plain model will not load")
    problems += _named([name for name, tensor in tensors.items() if 0 in tensor.shape], "empty")
    problems += _named([name for name, tensor in tensors.items() if not tensor.is_finite()], "NaN or infinite")
    return tensors, problems


def _named(names: Collection[str], fault: str) -> list[str]:
    if not names:
        return []
    shown = ", ".join(sorted(names)[:3]) + (", …" if len(names) > 3 else "")
    return [f"{counted(len(names), 'tensor')} {'is' if len(names) == 1 else 'are'} {fault}: {shown}"]
