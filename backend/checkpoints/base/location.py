"""Finding the model that a run began from, also after the run, its workspace or that model has moved."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from trainwright.backend.checkpoints.base.identity import Identity, change_in
from trainwright.backend.checkpoints.manifest import MANIFEST_FILE, MODEL_FOLDER
from trainwright.backend.checkpoints.verify.base_model import base_folder
from trainwright.backend.checkpoints.verify.model_files import CONFIG_FILE
from trainwright.backend.data.holds import STARTING_POINTS
from trainwright.backend.errors import InputError, TrainwrightError, refusal
from trainwright.backend.store.files import read_record
from trainwright.backend.store.model_description import ModelSource
from trainwright.backend.store.records import RunSpec
from trainwright.backend.store.run_folder import RunFolder, is_run

PARENT_MODEL = "parent-model"
"""In the folder of a run that began from another run's result: that model, as hard links."""


class NoBaseError(TrainwrightError):
    """Its message is the end of a sentence."""


def identity_file(run: RunFolder) -> Path:
    return run.base_model / "tensors" / "identity.json"


def find_base(source: ModelSource | None, place: Path, given: Path | None = None) -> Path:
    """The folder that now holds `source`. `place` is a run's folder, or the trained model's wherever that is.

    A `given` folder is the only one tried, and is refused if it holds another model.
    """
    if source is None:
        raise NoBaseError("it was trained from scratch")
    run, identity = run_around(place), None
    with contextlib.suppress(InputError):  # Runs of earlier releases have none.
        identity = read_record(identity_file(run), Identity) if run else None
    if given:
        return _checked(given, source, identity)
    if not Path(source.name).is_absolute():
        if folder := base_folder(source.name, source.revision):
            return folder
        step = f"run `hf download {source.name} --revision {source.revision}`" if source.revision else "put it back"
        raise NoBaseError(f"its base model, {source.name}, is not on this machine; {step}")
    first_fault = None
    for folder in _candidates(source, run, run.path.parent if run else _workspace_around(place)):
        with contextlib.suppress(OSError):  # It is unreadable, or is being deleted.
            if (folder / CONFIG_FILE).is_file():
                if (change := change_in(source, folder, identity)) is None:
                    return folder
                if folder == Path(source.name) or (run and folder == run.path / PARENT_MODEL):
                    first_fault = first_fault or f"its base model, {folder}, {change}; restore it"
    raise NoBaseError(first_fault or f"its base model, {source.name}, is not on this machine; put it back")


def require_base(source: ModelSource | None, place: Path, given: Path | None) -> Path:
    """As `find_base`, for work that can be told where the base is."""
    try:
        return find_base(source, place, given)
    except NoBaseError as error:
        raise refusal("base", f"the adapter cannot be used, since {error}, or give its folder as --base.") from None


def base_at_hand(source: ModelSource | None, place: Path) -> Path | None:
    """As `find_base`, for work that can do without it."""
    try:
        return find_base(source, place)
    except NoBaseError:
        return None


def located(run: RunFolder) -> RunSpec:
    """The run's spec, with its base model under the name that it has now. It is for loading, never for storing."""
    spec = run.spec()
    folder = None if spec.model.revision else base_at_hand(spec.model, run.path)
    return spec.model_copy(update={"model": spec.model.model_copy(update={"name": str(folder)})}) if folder else spec


def starting_points_of(source: ModelSource | None, root: Path) -> list[Path]:
    """Those of the workspace that hold `source`, or have its name."""
    if source is None or source.revision:
        return []
    named = Path(source.name).parts[-3:]
    return [
        folder
        for folder in _starting_points(root)
        if folder.parts[-3:] == named or (named[-1] == PARENT_MODEL and not change_in(source, folder))
    ]


def run_around(place: Path) -> RunFolder | None:
    """The run that `place` is the folder of, or a checkpoint of, or a checkpoint's model folder of."""
    checkpoint = place.parent if place.name == MODEL_FOLDER else place
    run = RunFolder(checkpoint.parent.parent)
    candidates = [RunFolder(place), *([run] if checkpoint.parent == run.checkpoints else [])]
    return next((each for each in candidates if is_run(each.path)), None)


def moved_into(folder: Path, path: Path) -> list[Path]:
    """Where `path` may be now, if it lay somewhere inside `folder` before that was moved or copied."""
    return [folder.joinpath(*path.parts[start:]) for start in range(1, len(path.parts))]


def _checked(given: Path, source: ModelSource, identity: Identity | None) -> Path:
    advice = f"Give the folder of the model that the run began from, which was {source.name}."
    if not (given / CONFIG_FILE).is_file():
        raise refusal(str(given), f"{'has no config.json' if given.is_dir() else 'is not a folder'}. {advice}")
    if identity is None and source.revision and (cached := base_folder(source.name, source.revision)):
        identity = Identity.of(cached)
    if change := change_in(source, given, identity):
        raise refusal(str(given), f"is another model, or {change}. {advice}")
    return given


def _candidates(source: ModelSource, run: RunFolder | None, root: Path | None) -> Iterator[Path]:
    """Checkpoints will name the first that fits, so what the workspace may prune or clean comes after the run's own."""
    named, own = Path(source.name), [run.path / PARENT_MODEL] if run else []
    is_passing = STARTING_POINTS in named.parts or named.name == PARENT_MODEL or _is_checkpoints_model(named)
    yield from [*own, named] if is_passing else [named, *own]
    if root and source.fingerprint:
        yield from moved_into(root, named)
        parent, _, step = named.name.rpartition("-step-")
        if STARTING_POINTS in named.parts and step.isdecimal():  # That of a full model is its checkpoint.
            yield RunFolder(root / parent).checkpoint(int(step)) / MODEL_FOLDER
        if named.name == PARENT_MODEL:  # An export outlives the run whose folder it names.
            yield from _starting_points(root)


def _is_checkpoints_model(folder: Path) -> bool:
    """A kept export is laid out in the same way."""
    with contextlib.suppress(OSError):
        return folder.name == MODEL_FOLDER and (folder.parent / MANIFEST_FILE).exists()
    return False


def _starting_points(root: Path) -> list[Path]:
    return sorted(filter(Path.is_dir, (root / STARTING_POINTS).glob("*/[!.]*")))


def _workspace_around(model: Path) -> Path | None:
    """Of a kept export or a starting point."""
    return next((each.parent for each in list(model.parents)[:2] if each.name in ("exports", STARTING_POINTS)), None)
