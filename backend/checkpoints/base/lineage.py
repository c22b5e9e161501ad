"""The runs that a model went through since the original one.

A run's folder records those before it. A saved model records them and its own run, so the chain travels with every
copy. For what an earlier release made, it is worked out from the records that are still there.
"""

import contextlib
import re
import shutil
import time
from collections.abc import Callable
from pathlib import Path

from trainwright.backend.checkpoints.base.location import PARENT_MODEL, base_at_hand
from trainwright.backend.checkpoints.manifest import (
    DOWNLOAD_MANIFEST,
    MODEL_FOLDER,
    Manifest,
    is_inside,
    read_manifest,
)
from trainwright.backend.checkpoints.outputs import OUTPUTS_FILE, read_recorded
from trainwright.backend.checkpoints.salvage import StandInSpec
from trainwright.backend.data.holds import STARTING_POINTS
from trainwright.backend.errors import InputError
from trainwright.backend.store.files import Versioned, building, read_record, sync, write_record
from trainwright.backend.store.model_description import ModelSource
from trainwright.backend.store.records import RunSpec
from trainwright.backend.store.run_folder import RunFolder
from trainwright.backend.store.summaries import Stage

LINEAGE_FILE = "trainwright-lineage.json"
"""In a model's folder."""
_RUNS_FILE = "lineage.json"
_EXPORT_NAME = re.compile(r"(.+)-step-(\d{1,18})(?:-\w+)*")
_RUN_ID = re.compile(r"\d{6}-\d{4}-[0-9a-f]{6}")
_HUB_CACHE = re.compile(r".*/models--([^/]+)/snapshots/([0-9a-f]{40})")
_MOST_UNRECORDED = 20
"""A model that was exported over its own base would lead round in a circle."""


class Lineage(Versioned):
    original: str | None
    """The hub id or folder of the model that the first stage began from. None if that can no longer be told."""
    revision: str | None = None
    from_scratch: bool = False
    """Whether the first stage took only its architecture."""
    stages: list[Stage] = []
    """Oldest first."""

    @property
    def parent(self) -> Stage | None:
        return self.stages[-1] if self.stages else None

    @property
    def of_base(self) -> "Lineage":
        """That of the base model. The runs that came after it trained the same weights, or the same adapter on it."""
        kept = max((count for count, stage in enumerate(self.stages, 1) if not stage.continued), default=0)
        return self.model_copy(update={"stages": self.stages[:kept]})

    def continued(self) -> "Lineage":
        """For a run that goes on with the last stage's weights or adapter."""
        last = [stage.model_copy(update={"continued": True}) for stage in self.stages[-1:]]
        return self.model_copy(update={"stages": self.stages[:-1] + last})

    def then(self, stage: Stage) -> "Lineage":
        return self.model_copy(update={"stages": [*self.stages, stage]})


def lineage_before(run: RunFolder, spec: RunSpec, depth: int = 0) -> Lineage:
    """That of the model which the run began from."""
    with contextlib.suppress(InputError):
        return read_record(run.path / _RUNS_FILE, Lineage)
    if spec.config.model.from_scratch or spec.model.revision:
        return _original(spec.model, spec.config.model.from_scratch)
    named = Path(spec.model.name)
    # Most runs began from no other, and a list of them should not read the weights of each.
    may_be_ours = named.name == MODEL_FOLDER or _named_in(named) or _has(named / OUTPUTS_FILE)
    folder = base_at_hand(spec.model, run.path) if may_be_ours else None
    return _lineage_of(spec.model, folder, run.path.parent, depth)


def lineage_at(run: RunFolder, spec: RunSpec, step: int, depth: int = 0) -> Lineage:
    """That of the run's own model."""
    if step <= spec.inherited_steps and (inherited := _up_to(lineage_before(run, spec, depth), step)):
        return inherited
    files = [each.path for each in spec.config.data.by_split["train"]]
    stage = Stage(
        run_id=run.id,
        name=spec.name,
        step=step,
        total_steps=spec.recipe.steps,
        task=spec.config.task,
        method="lora" if spec.recipe.adapter else "full",
        # Cards get published, so a path gives only its last part.
        data=[Path(each).name if Path(each).is_absolute() else each for each in files],
        created_at=spec.created_at,
        inherited_steps=spec.inherited_steps,
    )
    if isinstance(spec, StandInSpec):
        stage.total_steps, stage.data = None, []
    return lineage_before(run, spec, depth).then(stage)


def _up_to(before: Lineage, step: int) -> Lineage | None:
    """For a checkpoint that an extension has of the runs before it."""
    stages = before.stages[:]
    while len(stages) > 1 and stages[-1].inherited_steps >= step:
        stages.pop()
    if not (stages and stages[-1].continued):
        return None
    stages[-1] = stages[-1].model_copy(update={"step": step, "continued": False})
    return before.model_copy(update={"stages": stages})


def adopt_adapter(run: RunFolder, adapter: Path) -> None:
    """Before `adopt_parent`, for a run that trains this adapter further. Only one of ours tells its lineage."""
    with contextlib.suppress(InputError):
        record_lineage(run, read_record(adapter / LINEAGE_FILE, Lineage).continued())


def record_lineage(run: RunFolder, before: Lineage) -> None:
    write_record(run.path / _RUNS_FILE, before)


def adopt_parent(run: RunFolder, spec: RunSpec, base: Path | None, may_copy: bool) -> None:
    """Give the run's folder its lineage and, if it has a parent, that run's model, which is now in `base`.

    Then neither goes with the parent, and the folder can be handed over by itself. Where hard links fail, the model is
    copied if it `may_copy` and that leaves room for the checkpoints. Otherwise it is needed where it is.
    """
    if not (run.path / _RUNS_FILE).exists():
        is_loaded = not (spec.config.model.from_scratch or spec.model.revision)
        found = _lineage_of(spec.model, base, run.path.parent, 0) if is_loaded else lineage_before(run, spec)
        record_lineage(run, found)
    if base and lineage_before(run, spec).of_base.parent and not (run.path / PARENT_MODEL).exists():
        # Full fine-tuning soon does without its base, and would take a copy only so as not to name a hidden path.
        is_worth_it = may_copy and (spec.recipe.adapter or STARTING_POINTS in base.parts)
        room = shutil.disk_usage(run.path).free - spec.estimate.disk_bytes if is_worth_it else 0
        with contextlib.suppress(OSError), building(run.path / PARENT_MODEL) as draft:
            _link_model(base, draft, room)


def _link_model(model: Path, target: Path, room: int) -> None:
    manifest = _manifest_of(model)
    names = {*(manifest.files if manifest else ()), *(path.name for path in model.glob("[!.]*"))}
    files = {name: model / name for name in names if (model / name).is_file() and is_inside(target / name, target)}
    fits = sum(file.stat().st_size for file in files.values()) < room
    for name, file in files.items():
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            (target / name).hardlink_to(file.resolve())
        except OSError:
            if not fits:
                raise
            shutil.copyfile(file, target / name)
            sync(target / name)
    if manifest and DOWNLOAD_MANIFEST not in names:
        write_record(target / DOWNLOAD_MANIFEST, manifest)
    model.stat()  # If it was pruned meanwhile, files may be missing.


def _lineage_of(source: ModelSource, folder: Path | None, root: Path, depth: int) -> Lineage:
    """Of a model that is now in `folder`, if anywhere."""
    if depth > _MOST_UNRECORDED:
        return Lineage(original=None)
    named = Path(source.name)
    if folder and folder.name == PARENT_MODEL:
        with contextlib.suppress(InputError):
            return read_record(folder.parent / _RUNS_FILE, Lineage).of_base
    with contextlib.suppress(InputError):
        if folder and (travelled := read_record(folder / LINEAGE_FILE, Lineage)).parent:
            *earlier, last = travelled.stages
            if maker := _maker(root, [last.run_id, *_ids_in(folder)], last.created_at):  # It may have been renamed.
                last = last.model_copy(update={"run_id": maker[0].id, "name": maker[1].name})
            return travelled.model_copy(update={"stages": [*earlier, last]})
    manifest = _manifest_of(folder) if folder else None
    run_id, step = _named_in(named) or (None, None)
    step, began_at = (manifest.progress.step, manifest.live.began_at) if manifest else (step, None)
    if step is not None and (maker := _maker(root, [run_id], began_at)):
        return lineage_at(*maker, step, depth + 1)
    stage = Stage(run_id=run_id, name=None, step=step, created_at=began_at)
    with contextlib.suppress(InputError):
        if folder:
            recorded = read_recorded(folder)
            stage.task, stage.method = recorded.task, "lora" if recorded.merged else "full"
            if (base := recorded.base) is None:
                return Lineage(original=None, from_scratch=True, stages=[stage])
            earlier_folder = None if base.revision else base_at_hand(base, folder)
            return _lineage_of(base, earlier_folder, root, depth + 1).then(stage)
    # Other tools have folders such as checkpoints/step-100/model too.
    is_ours = STARTING_POINTS in named.parts or _RUN_ID.fullmatch(run_id or "")
    return Lineage(original=None, stages=[stage]) if is_ours else _original(source)


def _original(source: ModelSource, from_scratch: bool = False) -> Lineage:
    name, revision = source.name, source.revision
    if cached := _HUB_CACHE.fullmatch(name):
        name, revision = cached[1].replace("--", "/"), cached[2]
    elif is_hidden(name):
        name = Path(name).name
    return Lineage(original=name, revision=revision, from_scratch=from_scratch)


def in_words(stage: Stage, quoted: Callable[[str], str] = str) -> str:
    """Such as "run support (261225-0934-684823) at step 600"."""
    first, *others = [quoted(each) for each in (stage.name, stage.run_id) if each] or [""]
    run = f"run {first}" + "".join(f" ({each})" for each in others) if first else "an earlier run"
    return run + (f" at step {stage.step:,}" if stage.step is not None else "")


def is_hidden(name: str) -> bool:
    return any(part.startswith(".") for part in Path(name).parts)


def _named_in(model: Path) -> tuple[str, int] | None:
    """The run and step in the path of a starting point, a kept export or a checkpoint's model."""
    if len(model.parts) < 4:
        return None
    *_, outer, kind, middle, last = model.parts
    if kind == STARTING_POINTS or (kind == "exports" and last == MODEL_FOLDER):
        found = _EXPORT_NAME.fullmatch(middle if kind == "exports" else last)
    else:
        found = _EXPORT_NAME.fullmatch(f"{outer}-{middle}") if (kind, last) == ("checkpoints", MODEL_FOLDER) else None
    return (found[1], int(found[2])) if found else None


def _ids_in(model: Path) -> list[str]:
    return [named[0]] if (named := _named_in(model)) else []


def _maker(root: Path, ids: list[str | None], began_at: float | None) -> tuple[RunFolder, RunSpec] | None:
    """The run of this workspace that began then. An id begins with the hour."""
    paths = [root / each for each in ids if each and Path(each).name == each]
    with contextlib.suppress(OSError, OverflowError, ValueError):
        paths += root.glob(time.strftime("%y%m%d-%H*", time.localtime(began_at))) if began_at else []
    for run in map(RunFolder, paths):
        with contextlib.suppress(InputError, ValueError):
            if (spec := run.spec()).created_at == began_at or began_at is None:
                return run, spec
    return None


def _manifest_of(model: Path) -> Manifest | None:
    """With its files by their path inside `model`."""
    with contextlib.suppress(InputError):
        return read_manifest(model, DOWNLOAD_MANIFEST)
    with contextlib.suppress(InputError):
        if model.name == MODEL_FOLDER:
            manifest = read_manifest(model.parent)
            return manifest.model_copy(update={"files": manifest.model_files})
    return None


def _has(file: Path) -> bool:
    with contextlib.suppress(OSError):
        return file.exists()
    return False
