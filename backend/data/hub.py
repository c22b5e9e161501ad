"""Data sets on the Hugging Face hub. `datasets` is optional and large, so it runs in a process of its own."""

import hashlib
import importlib.util
import json
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trainwright.backend.data.rows import DataError
from trainwright.backend.store.files import building

_EXCERPTS = "excerpts"
_EXCERPT_ROWS = 500


def is_excerpt(file: Path) -> bool:
    return file.parent.parent.name == _EXCERPTS and file.suffix == ".parquet"


def fetch_data_set(name: str, splits: Sequence[str], cache: Path, excerpt: bool) -> list[Path]:
    """`name` is `owner/name[:config][#split]`. Without a split, the first of `splits` that exists is taken."""
    if importlib.util.find_spec("datasets") is None:
        raise DataError(
            f"{name} is no file here. If it is a data set on the hub, run `pip install '.[datasets]'` in the checkout."
        )
    if not excerpt:
        return _fetch(name, splits, "")
    folder = cache / _EXCERPTS / hashlib.sha256(f"{name} {splits}".encode()).hexdigest()[:32]
    if not folder.exists():
        with building(folder) as draft:
            _fetch(name, splits, str(draft))
    return sorted(folder.iterdir())


def _fetch(name: str, splits: Sequence[str], excerpt_folder: str) -> list[Path]:
    command = [sys.executable, "-P", "-m", __name__, name, excerpt_folder, *splits]
    # Standard error is left alone, so that a download's progress shows.
    lines = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True).stdout.splitlines()
    answer = json.loads(lines[-1]) if lines and lines[-1].startswith("{") else {"cause": "the download crashed"}
    if "cause" in answer:
        raise DataError(
            f"{name} is no file here, and the hub did not provide it: {answer['cause']}. A data set is named as "
            "owner/name[:config][#split]; for a private one, run `hf auth login`."
        )
    return [*map(Path, answer["files"])]


def _download(name: str, excerpt_folder: str, splits: Sequence[str]) -> list[str]:
    import datasets

    name, _, asked = name.partition("#")
    name, _, config = name.partition(":")
    # Streamed first, since that lists the splits without fetching any.
    offered: Any = datasets.load_dataset(name, config or None, streaming=True)
    if not (chosen := [split for split in ([asked] if asked else splits) if split in offered]):
        raise ValueError(f"its splits are {', '.join(offered)}")
    if not excerpt_folder:
        return [entry["filename"] for entry in datasets.load_dataset(name, config or None, split=chosen[0]).cache_files]
    rows = offered[chosen[0]]
    file = f"{excerpt_folder}/{Path(name).name}-{chosen[0]}.parquet"
    datasets.Dataset.from_list(list(rows.take(_EXCERPT_ROWS)), features=rows.features).to_parquet(file)
    return [file]


if __name__ == "__main__":
    try:
        print(json.dumps({"files": _download(sys.argv[1], sys.argv[2], sys.argv[3:])}), flush=True)
    except Exception as error:
        print(json.dumps({"cause": f"{' '.join(str(error).split()).rstrip('.'):.300}"}), flush=True)
