"""The checkpoints of one run: their verdicts, which is best, and which are kept."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from trainwright.backend.checkpoints.disk_use import checkpoint_bytes
from trainwright.backend.checkpoints.manifest import MODEL_FOLDER, STATE_FOLDER, read_manifest
from trainwright.backend.checkpoints.side_files import (
    behaviour_file,
    kept_verdict,
    pin_file,
    pin_lock,
    verdict_file,
    verify_and_record,
    was_touched,
)
from trainwright.backend.config.tasks import stored_metric
from trainwright.backend.errors import InputError
from trainwright.backend.store.drafts import remove_folder
from trainwright.backend.store.files import sync
from trainwright.backend.store.records import RunSpec
from trainwright.backend.store.run_folder import RunFolder
from trainwright.backend.store.summaries import CheckpointInfo

__all__ = ["best_of", "discard", "list_checkpoints", "prune", "publish", "surplus", "verify_and_record"]


def list_checkpoints(run: RunFolder, spec: RunSpec, settle: bool = False) -> list[CheckpointInfo]:
    """Oldest first. With `settle`, any whose files were touched since its verdict is verified again."""
    found = [info for step in run.checkpoint_steps() if (info := _describe(run, spec, step, settle))]
    if best := best_of(found, spec):
        best.best = True
    return found


def best_of(found: Sequence[CheckpointInfo], spec: RunSpec) -> CheckpointInfo | None:
    metric = stored_metric(spec.recipe.metric)
    scored = [
        (metric.cost(score), -info.step, info)
        for info in found
        if info.ok is not False and (score := info.scores.get(metric.name)) is not None
    ]
    return min(scored, key=lambda entry: entry[:2])[2] if scored else None


def _describe(run: RunFolder, spec: RunSpec, step: int, settle: bool) -> CheckpointInfo | None:
    folder = run.checkpoint(step)
    info = CheckpointInfo(
        run_id=run.id,
        run_name=spec.name,
        step=step,
        created_at=spec.created_at,
        size_bytes=0,
        scores={},
        best=False,
        dir=str(folder),
        model_dir=str(folder / MODEL_FOLDER),
        ok=None,
        problems=[],
        verified_at=None,
        pinned=pin_file(folder).exists(),
    )
    if verdict := verify_and_record(folder) if settle and was_touched(folder) else kept_verdict(folder):
        info.levels, info.warnings = verdict.levels, verdict.warnings
        info.ok, info.problems, info.verified_at = verdict.model_ok, verdict.model_problems, verdict.verified_at
        info.state_problems, info.unchecked = verdict.state_problems, verdict.unchecked
    info.disk_bytes, info.freed_bytes = checkpoint_bytes(folder)
    try:
        manifest = read_manifest(folder)
    except InputError as error:
        info.ok, info.problems = False, [str(error)]
        return info if folder.exists() else None
    info.created_at, info.scores = manifest.created_at, manifest.scores
    info.size_bytes = sum(entry.size for entry in manifest.model_files.values())
    has_state = (folder / STATE_FOLDER).exists()
    info.resumable = has_state and info.ok is not False and not info.state_problems
    return info


def surplus(checkpoints: Sequence[CheckpointInfo], keep: int) -> list[CheckpointInfo]:
    """Those to delete. Only verified ones count, so that a good checkpoint never makes way for a bad one."""
    good = sorted((info for info in checkpoints if info.ok), key=lambda info: info.step, reverse=True)
    # After a resume from an earlier step, the last one saved is not the one furthest on.
    last_saved = max(good, key=lambda info: info.created_at, default=None)
    resume_point = next((info for info in good if info.resumable), None)
    protected = [info for info in good if info in (good[0], last_saved, resume_point) or info.best]
    others = [info for info in good if info not in protected and not info.pinned]
    return others[max(0, keep - len(protected)) :]


def prune(run: RunFolder, spec: RunSpec) -> None:
    with pin_lock(run):
        for info in surplus(list_checkpoints(run, spec), spec.config.checkpoint.keep):
            discard(Path(info.dir))


def discard(checkpoint: Path) -> None:
    """Under the pin lock, for one that has no pin."""
    if checkpoint.exists():
        remove_folder(checkpoint)
    _forget_verdicts(checkpoint)


def _forget_verdicts(checkpoint: Path) -> None:
    for file in (verdict_file(checkpoint), behaviour_file(checkpoint)):
        file.unlink(missing_ok=True)


@dataclass(frozen=True)
class Published:
    saved: bool
    alert: str | None = None


def publish(run: RunFolder, draft: Path, step: int) -> Published:
    """Gives a whole draft its name. A run that passes a step again replaces that step's checkpoint, unless pinned."""
    checkpoint, alert = run.checkpoint(step), None
    is_whole: bool | None = None
    while True:
        with pin_lock(run):
            if not (checkpoint.exists() and pin_file(checkpoint).exists()):
                discard(checkpoint)
            elif is_whole:
                break
            elif is_whole is False:
                alert = _set_aside(checkpoint)
            if not checkpoint.exists():
                draft.rename(checkpoint)
                sync(checkpoint.parent)
                return Published(True, alert)
        # Hashing takes too long to hold the lock. The resume that passed it over has mostly done that already.
        kept = None if was_touched(checkpoint) else kept_verdict(checkpoint)
        is_whole = (kept or verify_and_record(checkpoint)).model_ok
    remove_folder(draft)
    return Published(False, "This step was not saved again, since its earlier checkpoint is pinned. That is unchanged.")


def _set_aside(checkpoint: Path) -> str:
    """Its weights may be whole, and the run cannot finish on a damaged checkpoint."""
    names = (checkpoint.with_name(f"{checkpoint.name}-damaged-{number}") for number in itertools.count(1))
    place = checkpoint.rename(next(name for name in names if not name.exists()))
    _forget_verdicts(checkpoint)
    return (
        "The pinned checkpoint of this step was damaged, so the step was saved and pinned again. The earlier files are "
        f"kept in {place.parent.name}/{place.name}."
    )
