"""What the workspace's runs, kept exports and jobs need outside their own folders.

A run needs its base model to start, and with LoRA also to resume, export and answer. To be trained again from its
config, it needs its base, data files, images and chat template. Its tokens and tokenizer are its own.
"""

# ruff: noqa: PTH113, PTH114  # pathlib's tests raise in a folder that cannot be read.

import contextlib
import functools
import json
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, get_args

import numpy as np

from trainwright.backend.checkpoints.base.location import base_at_hand, starting_points_of
from trainwright.backend.checkpoints.leftovers import ANY_ID
from trainwright.backend.checkpoints.manifest import MANIFEST_FILE, MODEL_FOLDER
from trainwright.backend.checkpoints.outputs import OUTPUTS_FILE, read_recorded
from trainwright.backend.checkpoints.verify.model_files import ADAPTER_CONFIG_FILE, ADAPTER_FILE, CONFIG_FILE
from trainwright.backend.config.schema import Split
from trainwright.backend.data.holds import inputs_named
from trainwright.backend.data.tokenize.tokens import IMAGE_ENTRY, IMAGE_TABLE
from trainwright.backend.errors import InputError, spelt_out
from trainwright.backend.manager.jobs.folder import JobFolder, JobSpec, job_folders
from trainwright.backend.manager.jobs.listing import settled_state
from trainwright.backend.manager.jobs.names import RunNames
from trainwright.backend.manager.kept_exports import title_of
from trainwright.backend.manager.tidying.labels import name_of
from trainwright.backend.store.model_description import ModelSource
from trainwright.backend.store.records import RunSpec
from trainwright.backend.store.run_folder import RunFolder, run_folders

EXPORTS = "exports"


@dataclass
class Dependent:
    kind: Literal["run", "export", "job"]
    folder: Path
    title: str
    """Such as "the export NAME"."""
    paths: set[str] = field(default_factory=set)
    """As they were recorded, and so perhaps where the workspace used to be."""
    is_known: bool = True
    """If not, its record is damaged, and it may need more than could be read from it."""
    spec: RunSpec | None = None
    job: JobSpec | None = None
    has_ended: bool = False
    """Of a job, which then needs its paths only to be retried."""

    def image_sizes(self) -> set[int]:
        """In bytes. A run keeps the images that its rows showed, but not their paths."""
        sizes = set()
        for split in get_args(Split):
            with contextlib.suppress(OSError, ValueError):
                table = np.fromfile(RunFolder(self.folder).data(split) / IMAGE_TABLE, IMAGE_ENTRY)
                sizes |= set(table["size"].tolist())
        return sizes


class Dependents:
    """One reading of the workspace."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._passed = functools.cache(_places_passed)
        self._models: dict[tuple[str, str | None], set[str]] = {}
        self.all = [*self._runs(), *self._exports(), *self._jobs()]

    def places(self, dependent: Dependent) -> set[Path]:
        """Every folder, file and link that its paths lead through."""
        return set().union(*map(self._passed, dependent.paths))

    def inputs(self, dependent: Dependent) -> set[Path]:
        """As `places`, with the uploads and starting points of this workspace that have the names of its own."""
        named = inputs_named("\n".join(dependent.paths))
        return self.places(dependent) | {place_of(self._root / each) for each in named}

    def on_run(self, run: RunFolder) -> list[Dependent]:
        place = place_of(run.path)

        def needs(dependent: Dependent) -> bool:
            if dependent.folder == run.path or dependent.has_ended:
                return False
            moved = (path.partition(f"/{run.id}/")[2] for path in dependent.paths)
            is_inside = any(rest and os.path.lexists(run.path / rest) for rest in moved)
            is_its_job = dependent.job is not None and dependent.job.run_id == run.id
            return is_its_job or is_inside or place in self.places(dependent)

        return [*filter(needs, self.all)]

    def _runs(self) -> Iterator[Dependent]:
        runs = run_folders(self._root)
        for run in runs:
            try:
                spec = run.spec()
            except InputError:
                saved = [run.checkpoint(step) / MANIFEST_FILE for step in run.checkpoint_steps()]
                yield Dependent("run", run.path, f"the run “{name_of(run)}”", _salvaged(run.spec_file, *saved), False)
                continue
            named = spec.model_dump(
                include={"config": True, "data": {"train_files", "eval_files"}}, exclude={"config": {"name", "report"}}
            )
            frozen, paths = spec.recipe.frozen_model, self._model(spec.model, run.path)
            if frozen and frozen.is_kept:  # The run has its own links to it.
                named["config"]["distill"]["teacher"] = named["config"]["grpo"]["reward_model"] = None
            if frozen and (frozen.adapter or not frozen.is_kept):
                paths = paths | self._model(frozen.source, self._root)
            paths = {*_paths_in(named), *paths}
            yield Dependent("run", run.path, f"the run “{spec.name}”", paths, spec=spec)
        # Such as a link to a disk that is not mounted, or a folder of another user's.
        listed = {os.path.realpath(run.path) for run in runs}
        for path in entries_of(self._root):
            if path.match(ANY_ID) and os.path.realpath(path) not in listed and _may_be_a_run(path):
                yield Dependent("run", path, f"the run {path.name}", is_known=False)

    def _exports(self) -> Iterator[Dependent]:
        for folder in entries_of(self._root / EXPORTS):
            model = folder / MODEL_FOLDER
            is_adapter = any(file.name in (ADAPTER_FILE, ADAPTER_CONFIG_FILE) for file in entries_of(model))
            is_closed = "-step-" in folder.name and not os.access(folder, os.R_OK | os.X_OK)
            if folder.name[0] == "." or not (is_adapter or is_closed):
                continue
            title = title_of(folder.name, RunNames(self._root))
            export = Dependent("export", folder, f"the export “{spelt_out(title)}”")
            try:
                base = read_recorded(model).base
            except InputError:
                export.paths = _salvaged(model / OUTPUTS_FILE, model / ADAPTER_CONFIG_FILE, folder / MANIFEST_FILE)
                export.is_known = False
            else:
                export.paths = self._model(base, model) if base else set()
            yield export

    def _jobs(self) -> Iterator[Dependent]:
        for job in job_folders(self._root):
            if (status := settled_state(job).status) != "done":
                yield _of_job(job, has_ended=status in ("failed", "cancelled"))

    def _model(self, source: ModelSource, place: Path) -> set[str]:
        """Where it was, and where it would be found if it is no longer there."""
        if not Path(source.name).is_absolute():
            return set()
        key = source.name, source.fingerprint
        if key not in self._models:
            # A folder may be made of links to another model's files.
            links = [each for each in entries_of(Path(source.name)) if os.path.islink(each)]
            self._models[key] = {source.name, *map(str, [*links, *starting_points_of(source, self._root)])}
        found = None if os.path.isfile(f"{source.name}/{CONFIG_FILE}") else base_at_hand(source, place)
        return self._models[key] | ({str(found)} if found else set())


def _of_job(job: JobFolder, has_ended: bool) -> Dependent:
    dependent = Dependent("job", job.path, f"the job {job.id}", _salvaged(job.arguments_file), has_ended=has_ended)
    try:
        spec = job.spec()
    except InputError:
        dependent.paths |= _salvaged(job.spec_file)
        dependent.is_known = has_ended
    else:
        dependent.paths |= {os.path.join(spec.cwd, path) for path in filter(None, [*spec.uses, spec.target])}  # noqa: PTH118
        run = RunNames(Path(spec.root)).of(spec.run_id)
        dependent.title, dependent.job = f"the job “{spec.title}”" + (f" of “{run}”" if run else ""), spec
    return dependent


def _paths_in(value: object) -> Iterator[str]:
    """Under any key, so that one which a later change adds is not forgotten here."""
    if isinstance(value, str) and value.startswith("/"):
        yield value
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _paths_in(each)


def _salvaged(*files: Path) -> set[str]:
    """The paths in JSON that may be cut or garbled, also as the values of overrides."""
    paths = set()
    for file in files:
        with contextlib.suppress(OSError):
            for text in re.findall(r'["=](/(?:[^"\\]|\\.)*)', file.read_text("utf-8", "replace")):
                with contextlib.suppress(ValueError):
                    paths.add(json.loads(f'"{text}"'))
    return paths


def place_of(path: Path) -> Path:
    """Its one name, whichever links lead to its folder. A link stays itself."""
    return Path(os.path.realpath(path.parent), path.name)


def _places_passed(path: str) -> set[Path]:
    places: set[Path] = set()
    waiting = [Path(path)]
    while waiting:
        each = waiting.pop()
        with contextlib.suppress(OSError, ValueError):  # It is text that only looks like a path.
            if (place := place_of(each)) not in places:
                places.add(place)
                waiting.append(each.parent)
                waiting += [place.parent / place.readlink()] if place.is_symlink() else []
    return places


def entries_of(folder: Path) -> list[Path]:
    """None if it is gone, or cannot be read."""
    try:
        return sorted(folder.iterdir())
    except (OSError, ValueError):
        return []


def _may_be_a_run(folder: Path) -> bool:
    run = RunFolder(folder)
    try:
        return bool({run.spec_file, run.checkpoints} & {*folder.iterdir()})
    except OSError as error:
        return not isinstance(error, NotADirectoryError) and os.path.lexists(folder)


def titles(dependents: Iterable[Dependent]) -> list[str]:
    return list(dict.fromkeys(each.title for each in dependents))
