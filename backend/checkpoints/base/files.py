"""A base model's side files: all that is not weights, such as its processor's settings, its licence and its code.

They join the tokenizer in the description's folder, which is copied into the run and into each checkpoint.
"""

import contextlib
import os
import re
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath

from pydantic import BaseModel

from trainwright.backend.checkpoints.base.agreement import agree_with_tokenizer
from trainwright.backend.checkpoints.card import CARD_FILE
from trainwright.backend.checkpoints.outputs import OUTPUTS_FILE
from trainwright.backend.checkpoints.verify.base_model import base_folder
from trainwright.backend.store.drafts import replace_file

BASE_CARD_FILE = "README.base.md"
"""The base model's own card, which often holds the terms of its use."""

_MOST_BYTES, _MOST_FILES = 256 << 20, 1000
_SEARCHED_BYTES = 1 << 20


def _names(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.IGNORECASE)


_WRITTEN_ANEW = _names(
    r"(generation_)?config\.json|(pytorch_)?model((\.safetensors)?[-_.]\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
)
_WEIGHTS = _names(
    r".*\.(safetensors|bin|pth?|ckpt|h5|keras|msgpack|ot|onnx|onnx_data|gguf|ggml|llamafile|tflite|litertlm|task|"
    r"mlmodel|npz|nemo|engine|pb|distcp)(\.index.*\.json|\.data.*|_\d+)?"
)
_OTHER_WEIGHTS, _PRIVATE = "weights in another form", "hidden or private"
_LEFT_OUT = {
    _PRIVATE: _names(
        r"\..*|__pycache__|(.*[-_.])?(secrets?|credentials?|passwords?|api[-_]?keys?)([-_.].*)?|.*\.(env|pem|key|p12|pfx)"
        r"|((hf|hub|access|auth|api)[-_])?token(\.\w+)?|stored_tokens|id_(rsa|dsa|ecdsa|ed25519).*"
    ),
    "of an earlier training": _names(
        r"trainwright-.*|SHA256SUMS|.*\.(sha256|md5|chk)|manifest\.json|labels\.json|adapter_(config|model)\..*|latest|"
        r"trainer_(state|log)\..*|training_args\..*|(optimizer|scheduler|scaler|rng_state).*\.(pth?|bin)|zero_to_fp32\.py|"
        r"(all|train|eval|predict)_results\.json|checkpoint-\d+|global_step\d+|runs|wandb|mlruns|events\.out\..*|.*\.log"
    ),
    # A server that found one of these would take our weights for that form.
    _OTHER_WEIGHTS: _names(rf"{_WEIGHTS.pattern}|params\.json|(hf_)?quant(ize|ization)?_config\.json"),
    "data": _names(
        r".*\.(jsonl|parquet|arrow|csv|tsv|xlsx|zip|tar|tgz|gz|pkl|db|sqlite)|data(sets?)?|"
        r"(.*[-_.])?(train|eval|test|val|valid|validation|dev|data|dataset)([-_.].*)?\.(json|txt)"
    ),
}
_SECRET = re.compile(rb"\bhf_(?=\w*[a-z])(?=\w*[A-Z])[A-Za-z0-9]{34}\b|-----BEGIN [A-Z ]*PRIVATE KEY-----")


class SideFiles(BaseModel):
    left_out: dict[str, list[str]] = {}
    """Files and folders, by the reason."""
    complete: bool = True
    """False if the hub did not answer, so that only the files in its cache are known."""


def carry_side_files(name: str, revision: str | None, target: Path) -> SideFiles:
    """Copy them to `target`, which holds the tokenizer. A file that is already there stays as it is."""
    found, on_hub = SideFiles(), not Path(name).is_absolute()
    sizes = hub_listing(name, revision) if on_hub else None
    if sizes is not None:
        wanted = _choose(sizes, found)
        found.complete = _download(name, revision, [file for file in wanted if not (target / file).exists()])
    if (folder := base_folder(name, revision)) is None:
        return SideFiles(complete=False)
    if sizes is None:
        wanted, found.complete = _choose(_listing(folder), found), not on_hub
    is_ours = any(OUTPUTS_FILE in files for files in found.left_out.values())
    for file in wanted:
        if file == CARD_FILE and is_ours:  # It describes the run that made the base.
            continue
        copy = target / (BASE_CARD_FILE if file == CARD_FILE else file)
        if copy.exists() or not (found.complete or (folder / file).exists()):
            continue
        try:
            content = (folder / file).read_bytes()
        except OSError:
            found.left_out.setdefault("unreadable", []).append(file)
            continue
        if not on_hub and (_leads_away(folder / file, folder) or _SECRET.search(content[:_SEARCHED_BYTES])):
            found.left_out.setdefault(_PRIVATE, []).append(file)
            continue
        copy.parent.mkdir(parents=True, exist_ok=True)
        replace_file(copy, content, False)
    agree_with_tokenizer(target)
    return found


def _choose(sizes: Mapping[str, int], found: SideFiles) -> list[str]:
    """The files to carry. The others are noted in `found`; a folder that goes as a whole, by its own name."""
    paths = {file: PurePosixPath(file).parts for file in sizes if not _WRITTEN_ANEW.fullmatch(file)}
    with_weights = {parts[0] for parts in paths.values() if len(parts) > 1 and _WEIGHTS.fullmatch(parts[-1])}
    wanted: list[str] = []
    left_out: dict[str, str] = {}
    room = _MOST_BYTES
    for file, parts in sorted(paths.items(), key=lambda each: (len(each[1]), sizes[each[0]], each[0])):
        if found_out := _reason_to_leave(parts, with_weights):
            left_out.setdefault(*found_out)
        elif sizes[file] > room or len(wanted) == _MOST_FILES:
            left_out[file] = "too much to copy into each checkpoint"
        else:
            wanted.append(file)
            room -= sizes[file]
    for file, reason in sorted(left_out.items()):
        found.left_out.setdefault(reason, []).append(file)
    return wanted


def _reason_to_leave(parts: tuple[str, ...], with_weights: Collection[str]) -> tuple[str, str] | None:
    for depth, part in enumerate(parts, 1):
        shown = "/".join(parts[:depth]) + "/" * (depth < len(parts))
        if not part.isprintable() or "\\" in part:  # No list of checksums could name it.
            return ascii(shown), "oddly named"
        for reason, pattern in _LEFT_OUT.items():
            if pattern.fullmatch(part):
                return shown, reason
        if depth < len(parts) and part in with_weights:
            return shown, _OTHER_WEIGHTS
    return None


def _listing(folder: Path) -> dict[str, int]:
    sizes = {}
    for parent, folders, files in os.walk(folder):
        inside = Path(parent).relative_to(folder)
        for passed in [name for name in folders if _reason_to_leave((name,), ())]:
            folders.remove(passed)
            sizes[(inside / passed / "*").as_posix()] = 0
        for name in [*files, *(name for name in folders if Path(parent, name).is_symlink())]:
            path = Path(parent, name)
            if path.is_file() or path.is_symlink():  # Not a pipe or a socket.
                sizes[(inside / name).as_posix()] = path.stat().st_size if path.is_file() else 0
    return sizes


def _leads_away(file: Path, folder: Path) -> bool:
    """A link could pass off any file of this machine as a licence. One into a model's folder or blobs cannot."""
    real = file.resolve()
    in_a_model = real.name == file.name and (real.parent / "config.json").is_file()
    in_the_cache = real.match("models--*/blobs/*")
    return not (real.is_relative_to(folder.resolve()) or in_a_model or in_the_cache)


def hub_listing(name: str, revision: str | None) -> dict[str, int] | None:
    from huggingface_hub import HfApi, RepoFile  # Imported on use, since it is slow.

    # The HTTP client, and so its errors, differ between versions of the hub library.
    with contextlib.suppress(Exception):
        entries = HfApi().list_repo_tree(name, revision=revision, recursive=True)
        return {entry.path: entry.size for entry in entries if isinstance(entry, RepoFile)}
    return None


def _download(name: str, revision: str | None, files: list[str]) -> bool:
    """Into the hub's cache. Returns whether all came."""
    from huggingface_hub import hf_hub_download

    with ThreadPoolExecutor(8) as pool:
        downloads = [pool.submit(hf_hub_download, name, file, revision=revision) for file in files]
    return not any(download.exception() for download in downloads)
