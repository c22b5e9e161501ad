"""Data sets on the Hugging Face hub. `datasets` is optional and large, so it runs in a process of its own.

It is asked only which files make up a split. Those are read here like any others, since its own loaders read the word
"null" as a missing value, stop at a column of mixed types, and give each tool call the arguments of all the others.
"""

import hashlib
import importlib.util
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock
from pydantic import BaseModel, Field

from trainwright.backend.data.rows import DataError, kind_of
from trainwright.backend.errors import how_to_install
from trainwright.backend.store.files import building
from trainwright.backend.workers import WorkerError, encoded, send, worker

EXCERPT_ROWS = 500

_PREVIEWS = "hub-previews"
_ANSWER = "answer.json"
_SMALL_BYTES = 16 << 20
"""A split of up to this size is fetched whole, even for a preview."""
_READ_HERE = (".jsonl", ".json", ".ndjson", ".csv", ".tsv", ".parquet", ".arrow")
_READING_OPTIONS = ("field", "names", "column_names", "columns", "filters", "usecols", "skiprows", "encoding")


class _Answer(BaseModel):
    files: list[str] = []
    rows: int | None = None
    """Of the whole split, where `files` is an excerpt."""
    cause: str | None = Field(None, exclude_if=lambda cause: cause is None)  # Earlier releases look for the key.
    unreachable: bool = False


def is_excerpt(file: Path) -> bool:
    return file.parent.parent.name == _PREVIEWS


def rows_on_hub(excerpt: Path) -> int | None:
    """Those of the whole split, if its card states them."""
    return _Answer.model_validate_json(excerpt.with_name(_ANSWER).read_bytes()).rows


def download_folders() -> list[Path]:
    """Where the hub's libraries put a data set's files, its images among them."""
    from huggingface_hub.constants import HF_HOME, HF_HUB_CACHE

    return [Path(HF_HUB_CACHE), Path(os.environ.get("HF_DATASETS_CACHE") or Path(HF_HOME, "datasets"))]


def remembered_file(name: str, splits: Sequence[str], cache: Path) -> Path:
    """It lists what was fetched last, which keeps previews quick and lets a run start with no network."""
    key = hashlib.sha256(f"{name} {splits}".encode()).hexdigest()[:32]
    return cache / _PREVIEWS / f"{key}.json"


def fetch_data_set(name: str, splits: Sequence[str], cache: Path, excerpt: bool) -> list[Path]:
    """`name` is `owner/name[:config][#split]`. Without a split, the first of `splits` that exists is taken."""
    if importlib.util.find_spec("datasets") is None:
        raise DataError(f"{name} is no file here. If it is a data set on the hub, run {how_to_install('datasets')}.")
    latest = remembered_file(name, splits, cache)
    folder = latest.with_suffix("")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if excerpt and not _remembered(latest) and not folder.exists():
            with building(folder) as draft:
                (draft / _ANSWER).write_bytes(encoded(_ask(name, splits, str(draft))))
        if excerpt and (files := _remembered(latest) or _remembered(folder / _ANSWER)):
            return files
        try:
            latest.write_bytes(encoded(_ask(name, splits, "")))
        except _UnreachableError:
            if not _remembered(latest):
                raise
        return _remembered(latest)


class _UnreachableError(DataError):
    pass


def _remembered(answer: Path) -> list[Path]:
    try:
        files = [answer.parent / file for file in _Answer.model_validate_json(answer.read_bytes()).files]
    except (OSError, ValueError):
        return []
    return files if all(file.exists() for file in files) else []


def _ask(name: str, splits: Sequence[str], excerpt_folder: str) -> _Answer:
    try:
        with worker("hub-data", name, excerpt_folder, *splits, quiet=False) as download:  # So that its progress shows.
            answer = download.answer(_Answer)
    except WorkerError:
        answer = _Answer(cause="the download crashed")
    if answer.cause is not None:
        raise (_UnreachableError if answer.unreachable else DataError)(
            f"{name} is no file here, and the hub did not provide it: {answer.cause}. A data set is named as "
            "owner/name[:config][#split]; for a private one, run `hf auth login`."
        )
    return answer


def _download(name: str, excerpt_folder: str, splits: Sequence[str]) -> _Answer:
    import datasets
    from huggingface_hub import HfFileSystem, hf_hub_download

    # Each of these would call a host other than the hub.
    datasets.config.USE_PARQUET_EXPORT = datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    name, _, asked = name.partition("#")
    name, _, config = name.partition(":")
    builder: Any = datasets.load_dataset_builder(name, config or None)
    offered = {str(split): files for split, files in (builder.config.data_files or {}).items()}
    if not offered:  # It fell back on its own cache.
        raise ConnectionError("it cannot be reached")
    if not (split := next((each for each in ([asked] if asked else splits) if each in offered), None)):
        raise ValueError(f"its splits are {', '.join(offered)}")
    hub, addresses = HfFileSystem(), offered[split]
    read_here = not any(getattr(builder.config, option, None) for option in _READING_OPTIONS) and all(
        address.startswith("hf://datasets/") and kind_of(Path(address)) in _READ_HERE for address in addresses
    )
    if excerpt_folder and not (read_here and len(addresses) <= 8 and sum(map(hub.size, addresses)) <= _SMALL_BYTES):
        rows = builder.as_streaming_dataset(split)
        file = f"{Path(name).name}-{split}.parquet"
        first = datasets.Dataset.from_list(list(rows.take(EXCERPT_ROWS)), features=rows.features)
        first.to_parquet(f"{excerpt_folder}/{file}")
        stated = (builder.info.splits or {}).get(split)
        return _Answer(files=[file], rows=len(first) if len(first) < EXCERPT_ROWS else stated and stated.num_examples)
    if not read_here:
        builder.download_and_prepare()
        return _Answer(files=[entry["filename"] for entry in builder.as_dataset(split).cache_files])
    parts: list[Any] = [hub.resolve_path(address) for address in addresses]
    files = [
        hf_hub_download(each.repo_id, each.path_in_repo, repo_type="dataset", revision=each.revision) for each in parts
    ]
    return _Answer(files=files)


def main(name: str, excerpt_folder: str, *splits: str) -> None:
    try:
        send(_download(name, excerpt_folder, splits))
    except Exception as error:
        cause = f"{' '.join(str(error).split()).rstrip('.'):.300}"
        send(_Answer(cause=cause, unreachable=isinstance(error, ConnectionError)))
    os._exit(0)  # A stream that was left unfinished can keep the interpreter from ending.
