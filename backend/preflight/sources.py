"""Finding a run's data, each source's share of it, and whether it is still as it was when a run began."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from trainwright.backend.config.loading import can_pack, is_hub_data
from trainwright.backend.config.schema import DataConfig, RunConfig, Split
from trainwright.backend.data.archives import in_archive
from trainwright.backend.data.folders import Listing
from trainwright.backend.data.mixing import Indices
from trainwright.backend.data.rows import DataError, blamed_on
from trainwright.backend.data.sources import UPLOADS, Files, Found, files_of, find_files, find_source, without_repeats
from trainwright.backend.data.tokenize.cache import fingerprint, source_counts
from trainwright.backend.data.tokenize.tokens import TokenRows
from trainwright.backend.errors import InputError, Problem
from trainwright.backend.store.records import DataSummary, RunSpec, SourceShare
from trainwright.backend.store.run_folder import RunFolder
from trainwright.backend.store.seals import damaged_tokens


@dataclass
class Search:
    files: Files = field(default_factory=dict)
    errors: list[Problem] = field(default_factory=list)
    warnings: list[Problem] = field(default_factory=list)


def find_data(data: DataConfig, splits: Sequence[Split], runs_dir: Path, cache: Path, excerpt: bool) -> Search:
    """With `excerpt`, only the first rows of a data set on the hub are fetched."""
    search = Search()
    for split in splits:
        key, found = f"data.{split}", []
        for item in data.by_split[split]:
            listing = Listing((runs_dir, cache))
            columns = data.columns.model_dump(exclude_none=True) if item.columns is None else item.columns
            try:
                with blamed_on(key):
                    source, passed_over = find_source(item, columns, split, cache, excerpt, listing)
                found.append(replace(source, uploads=runs_dir / UPLOADS))
                search.warnings += [Problem(key, note) for note in passed_over]
            except InputError as error:
                search.errors += error.problems
        try:
            kept, notes = without_repeats(found)
        except DataError as error:
            search.errors.append(Problem(key, str(error)))
        else:
            search.warnings += [Problem(key, note) for note in notes]
            search.files |= {split: kept} if kept else {}
    return search


def shared_files(files: Files) -> list[Problem]:
    trained = set(map(os.path.realpath, files_of(files.get("train", ()))))
    shared = [file for file in files_of(files.get("eval", ())) if os.path.realpath(file) in trained]
    message = "is training data too, so its score would mean nothing. Keep it out of data.train."
    return [Problem("data.eval", f"{file} {message}") for file in shared[:1]]


def owners(sources: Sequence[Found], rows: TokenRows) -> Indices:
    """The source of each row."""
    return np.searchsorted(np.cumsum([len(source.files) for source in sources]), rows.table["file"], "right")


def shares(sources: Sequence[Found], epoch: TokenRows, scales: Sequence[float] | float = 1) -> list[SourceShare]:
    """`scales` make up for sources of which only the start was read."""
    owner = owners(sources, epoch)
    rows, tokens, trained = (
        np.bincount(owner, each, len(sources)) * np.array(scales) for each in (None, epoch.lengths, epoch.targets)
    )
    return [
        SourceShare(
            path=source.item.path,
            weight=source.item.weight,
            max_rows=source.item.max_rows,
            columns=count.columns,
            rows=round(rows[number]),
            tokens=round(tokens[number]),
            trained_tokens=round(trained[number]),
            row_share=rows[number] / rows.sum(),
            trained_share=trained[number] / trained.sum(),
        )
        for number, (source, count) in enumerate(zip(sources, source_counts(epoch), strict=True))
    ]


def epoch_warnings(config: RunConfig, data: DataSummary, max_length: int) -> list[Problem]:
    warnings = [
        Problem("data.train", f"{source.path} gives no row to train on. Check its rows, or remove it.")
        for source in data.sources
        if not source.rows
    ]
    typical, size = data.train_tokens / data.train_rows, config.train.batch_size
    if can_pack(config.task_spec) and not config.data.packing and typical < max_length / 2:
        message = (
            f"the documents are short, so a step has about {round(typical * min(size, data.train_rows)):,} tokens "
            f"where {size:,} × {max_length:,} = {size * max_length:,} would fit. Packing fills each step, in fewer "
            "steps an epoch."
        )
        warnings.append(Problem("data.packing", message, ("data.packing=true",)))
    return warnings


def changed_data(run: RunFolder, spec: RunSpec, cache: Path) -> list[Problem]:
    """A file that is gone is no obstacle, as the run has its own tokens. One edited or added would be ignored.

    An extension was asked for with its parent's rows, whatever became of the files.
    """
    advice = "since the run began. Start a new run to use it, or move it away to go on with the old rows."
    changes = () if spec.extension else changed_files(run, spec, cache)
    problems = [Problem(key, f"{file} {change} {advice}") for key, file, change in changes]
    return problems + damaged_tokens(run)


def changed_files(run: RunFolder, spec: RunSpec, cache: Path) -> Iterator[tuple[str, Path, str]]:
    """The key, the file, and what became of it.

    Images are not looked at: the run has its own, and hashing them all again would hold up each resume.
    """
    for split, items in spec.config.data.by_split.items():
        known = {file.path: file for file in (spec.data.train_files if split == "train" else spec.data.eval_files)}
        under_any_name = set(map(os.path.realpath, known))
        for item in items:
            with suppress(DataError):
                listing = Listing((run.path.parent, cache))
                path = str(packed[0]) if (packed := in_archive(item.path)) else item.path
                for file in () if is_hub_data(path) else find_files(path, split, cache, listing=listing):
                    if str(file) in known:
                        change = "has changed" if fingerprint(file) != known[str(file)] else None
                    elif not spec.data.sources and _is_in_linked_folder(file, Path(item.path)):
                        change = None  # The releases that recorded no sources did not enter those.
                    else:
                        change = None if os.path.realpath(file) in under_any_name else "was added"
                    if change:
                        yield f"data.{split}", file, change


def _is_in_linked_folder(file: Path, root: Path) -> bool:
    return any(folder.is_symlink() for folder in file.parents if root in folder.parents)
