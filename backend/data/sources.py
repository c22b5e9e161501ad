"""From what `data.train` and `data.eval` name to files on this machine."""

import glob
import json
import re
from pathlib import Path

from trainwright.backend.config.loading import is_hub_data
from trainwright.backend.config.schema import Split
from trainwright.backend.data.formats import SUFFIXES
from trainwright.backend.data.hub import fetch_data_set
from trainwright.backend.data.rows import DataError, kind_of

Files = dict[Split, list[Path]]

SPLITS: dict[Split, tuple[str, ...]] = {"train": ("train",), "eval": ("validation", "valid", "dev", "eval", "test")}

_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e|changelog)\.(md|markdown|txt)|dataset_infos?\.json|~\$.*", re.IGNORECASE
)


def find_files(pattern: str, split: Split, cache: Path, excerpt: bool = False) -> list[Path]:
    """With `excerpt`, only the first rows of a data set on the hub are fetched."""
    if is_hub_data(pattern):
        return fetch_data_set(pattern, SPLITS[split], cache, excerpt)
    path = Path(pattern)
    try:
        if path.is_dir():
            found = _saved_data_set(path, split) or _data_in(path)
        else:
            found = [path] if path.exists() else sorted(map(Path, glob.glob(pattern, recursive=True)))  # noqa: PTH207
        found = [file for file in found if file.is_file()]
    except DataError:
        raise
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise DataError(f"{pattern:.200} cannot be read ({error}). Check the path.") from None
    if not found:
        cause = "holds no data files" if path.is_dir() else "does not exist"
        raise DataError(
            f"{pattern} {cause}. Give a path on this machine; in a config file it is relative to that file."
        )
    return found


def _data_in(folder: Path) -> list[Path]:
    return sorted(
        file
        for file in folder.rglob("*")
        if kind_of(file) in SUFFIXES
        and "/." not in f"/{file.relative_to(folder)}"
        and not _ABOUT_THE_DATA.fullmatch(file.name)
    )


def _saved_data_set(folder: Path, split: Split) -> list[Path]:
    """The files of what `save_to_disk` wrote, if it did."""
    if (folder / "dataset_dict.json").exists():
        saved = json.loads((folder / "dataset_dict.json").read_bytes())["splits"]
        if not (chosen := [name for name in SPLITS[split] if name in saved]):
            raise DataError(f"{folder} has the splits {', '.join(saved)}. Name the folder of the one to use.")
        folder /= chosen[0]
    if not ((folder / "state.json").exists() and (folder / "dataset_info.json").exists()):
        return []
    files = [folder / entry["filename"] for entry in json.loads((folder / "state.json").read_bytes())["_data_files"]]
    if missing := [file.name for file in files if not file.is_file()]:
        raise DataError(f"{folder} lacks {missing[0]}, a part of the data set. Copy or save it again.")
    return files
