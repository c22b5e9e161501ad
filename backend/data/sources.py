"""From what `data.train` and `data.eval` name to files on this machine."""

import difflib
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from trainwright.backend.config.loading import is_hub_data
from trainwright.backend.config.schema import DataSource, Split
from trainwright.backend.data.archives import in_archive, unpacked
from trainwright.backend.data.folders import Listing
from trainwright.backend.data.hub import download_folders, fetch_data_set
from trainwright.backend.data.image_files import ImageFiles
from trainwright.backend.data.rows import DataError
from trainwright.backend.errors import Problem, not_utf8, spelt_out

UPLOADS = "uploads"
"""The folder of a workspace that keeps uploaded files."""
AnyProblem = TypeVar("AnyProblem", bound=Problem)

SPLITS: dict[Split, tuple[str, ...]] = {"train": ("train",), "eval": ("validation", "valid", "dev", "eval", "test")}


@dataclass(frozen=True)
class Found:
    """An item of `data.train` or `data.eval`, with its files."""

    item: DataSource
    files: list[Path]
    columns: dict[str, str]
    """Its own, or else `data.columns`."""
    is_one_of_several: bool = False
    archive: Path | None = None
    """That which its files were unpacked from."""
    within: Sequence[Path] = ()
    """For data that came as a whole, the folders that its rows' paths may not leave."""
    images_beside: Sequence[Path] = ()
    """The images in its folder."""
    uploads: Path | None = None
    """A file in this folder may be a stranger's, and must not bring this machine's images into a preview or a model."""

    def images_of(self, file: Path) -> ImageFiles:
        is_upload = self.uploads and file.resolve().is_relative_to(self.uploads.resolve())
        return ImageFiles(file.parent, self.within or ([file.resolve().parent] if is_upload else ()))

    def fitted(self, problem: AnyProblem) -> AnyProblem:
        """Advice to set `data.columns` could not be followed for a source that has its own."""
        if self.item.columns is None:
            alone = self.is_one_of_several and "data.columns" in problem.message
            own = " To map one source alone, list it as {path: …, columns: {…}}."
            return replace(problem, message=problem.message + own * alone)
        message = problem.message.replace("data.columns", "this source's columns")
        fixes = tuple(fix for fix in problem.fix if not fix.startswith("data.columns"))
        return replace(problem, message=message, fix=fixes)

    @contextmanager
    def advised(self) -> Iterator[None]:
        try:
            yield
        except DataError as error:
            problem = self.fitted(Problem("", str(error), error.fix))
            raise DataError(problem.message, *problem.fix) from None


Files = dict[Split, list[Found]]


def files_of(sources: Sequence[Found]) -> list[Path]:
    return [file for source in sources for file in source.files]


def find_source(
    item: DataSource, columns: dict[str, str], split: Split, cache: Path, excerpt: bool, listing: Listing
) -> tuple[Found, list[str]]:
    """With a sentence for each cause for which files were passed over."""
    if not (packed := in_archive(item.path)):
        files = find_files(item.path, split, cache, excerpt, listing)
        within = download_folders() if is_hub_data(item.path) else ()
        return Found(item, files, columns, within=within, images_beside=listing.images), listing.passed_over
    archive, inner = packed
    if spelt_out(str(archive)) != str(archive):
        raise DataError(not_utf8(str(archive)))
    folder = unpacked(archive, cache)

    def as_named(text: str) -> str:
        return text.replace(str(folder), str(archive))

    try:
        files = find_files(str(folder / inner if inner.parts else _top_of(folder)), split, cache, listing=listing)
    except DataError as error:
        raise DataError(as_named(str(error)), *error.fix) from None
    if not all(file.resolve().is_relative_to(folder.resolve()) for file in files):  # A saved data set lists its own.
        raise DataError(f"{archive} lists a data file that lies outside it. Pack it again with all of its files.")
    found = Found(item, files, columns, archive=archive, within=[folder], images_beside=listing.images)
    return found, [*map(as_named, listing.passed_over)]


def _top_of(unpacked_folder: Path) -> Path:
    """An archive is most often made of one folder."""
    entries = [entry for entry in unpacked_folder.iterdir() if not entry.name.startswith(".")]
    return entries[0] if len(entries) == 1 and entries[0].is_dir() else unpacked_folder


def find_files(
    pattern: str, split: Split, cache: Path, excerpt: bool = False, listing: Listing | None = None
) -> list[Path]:
    """With `excerpt`, only the first rows of a data set on the hub are fetched."""
    if is_hub_data(pattern):
        return fetch_data_set(pattern, SPLITS[split], cache, excerpt)
    path, listing = Path(pattern), listing or Listing()
    try:
        if path.is_dir():
            found = _saved_data_set(path, split) or listing.data_in(path)
        else:
            found = [path] if path.is_file() else [] if path.exists() else listing.matches(pattern)
    except DataError:
        raise
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise DataError(f"{pattern:.200} cannot be read ({error}). Check the path.") from None
    if not found:
        raise DataError(_why_none(path, listing))
    if odd := [str(file) for file in found if spelt_out(str(file)) != str(file)]:
        raise DataError(not_utf8(odd[0]))
    return found


def _why_none(path: Path, listing: Listing) -> str:
    if link := next((each for each in (path, *path.parents) if each.is_symlink() and not each.exists()), None):
        return f"{link} is a link to {link.readlink()}, which does not exist. Mend the link."
    if listing.images:
        return (
            f"{path} holds images, but no rows that say what to learn from them. Add a file such as train.jsonl, "
            'with chats and an "images" field.'
        )
    if listing.passed_over:
        return f"{path} holds no data files: {' It also '.join(listing.passed_over)}"
    cause = "holds no data files" if path.is_dir() else "does not exist"
    if not path.exists() and (meant := _likeliest(path)):
        return f"{path} {cause}. Did you mean {meant}?"
    return f"{path} {cause}. Give a path on this machine; in a config file it is relative to that file."


def _likeliest(path: Path) -> Path | None:
    """The path that exists, if each part that does not is a slip of the keys."""
    meant = Path()
    with suppress(OSError, IndexError):
        for part in path.parts:
            known = os.path.lexists(meant / part)
            meant /= part if known else difflib.get_close_matches(part, os.listdir(meant), 1, 0.8)[0]  # noqa: PTH208
        return meant
    return None


def without_repeats(sources: Sequence[Found]) -> tuple[list[Found], list[str]]:
    """Each file once for each column mapping, under the first of its names; and a note on those that came again."""
    owners: dict[tuple[str, str], tuple[Path, DataSource]] = {}
    kept, repeats, remapped = [], [], []
    has_columns: dict[str, bool] = {}
    for source in sources:
        files, item = [], source.item
        for file in source.files:
            key = os.path.realpath(file), json.dumps(source.columns, sort_keys=True)
            if key not in owners:
                owners[key] = file, item
                # Two mappings that are both spelled out are meant to differ. One that is detected may not.
                if key[0] in has_columns and not (has_columns[key[0]] and source.columns):
                    remapped.append(
                        f"{file} is listed twice, and read for each column mapping. If they agree, list it once."
                    )
                has_columns[key[0]] = bool(source.columns)
                files.append(file)
                continue
            first, owner = owners[key]
            twice = f"{first} is listed twice" + (f", the second time as {file}" if file != first else "")
            if (owner.weight, owner.max_rows) != (item.weight, item.max_rows):
                raise DataError(f"{twice}, with another weight or max_rows. List it once, outside any listed folder.")
            repeats.append(twice)
        if files:
            kept.append(replace(source, files=files, is_one_of_several=len(sources) > 1))
    others = f" So it is with {len(repeats) - 1:,} more." * (len(repeats) > 1)
    advice = "To train on rows twice an epoch, list them as {path: …, weight: 2}."
    return kept, [f"{twice}, and is read once.{others} {advice}" for twice in repeats[:1]] + remapped[:1]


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
