"""The checkpoints of one run: their verdicts, which is best, and which are kept."""

from collections.abc import Sequence
from pathlib import Path

from trainwright.backend.checkpoints.manifest import MODEL_FOLDER, STATE_FOLDER, read_manifest
from trainwright.backend.checkpoints.side_files import (
    behaviour_file,
    kept_verdict,
    pin_file,
    verdict_file,
    verify_and_record,
    was_touched,
)
from trainwright.backend.config.tasks import METRICS
from trainwright.backend.errors import InputError
from trainwright.backend.store.drafts import remove_folder
from trainwright.backend.store.records import RunSpec
from trainwright.backend.store.run_folder import RunFolder
from trainwright.backend.store.summaries import CheckpointInfo

__all__ = ["discard", "list_checkpoints", "surplus", "verify_and_record"]


def list_checkpoints(run: RunFolder, spec: RunSpec, settle: bool = False) -> list[CheckpointInfo]:
    """Oldest first. With `settle`, any whose files were touched since its verdict is verified again."""
    found = [info for step in run.checkpoint_steps() if (info := _describe(run, spec, step, settle))]
    metric = METRICS[spec.recipe.metric]
    scored = [
        (metric.cost(score), -info.step, info)
        for info in found
        if info.ok is not False and (score := info.scores.get(metric.name)) is not None
    ]
    if scored:
        min(scored, key=lambda entry: entry[:2])[2].best = True
    return found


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
        info.ok, info.problems, info.verified_at = verdict.ok, verdict.problems, verdict.verified_at
    try:
        manifest = read_manifest(folder)
    except InputError as error:
        info.ok, info.problems = False, [str(error)]
        return info if folder.exists() else None
    info.created_at, info.scores = manifest.created_at, manifest.scores
    info.size_bytes = sum(entry.size for entry in manifest.model_files.values())
    resumable = (folder / STATE_FOLDER).exists()
    info.disk_bytes = sum(entry.size for entry in manifest.files.values()) if resumable else info.size_bytes
    return info


def surplus(checkpoints: Sequence[CheckpointInfo], keep: int) -> list[CheckpointInfo]:
    """Those to delete. Only verified ones count, so that a good checkpoint never makes way for a bad one."""
    good = sorted((info for info in checkpoints if info.ok), key=lambda info: info.step, reverse=True)
    # After a resume from an earlier step, the last one saved is not the one furthest on.
    last_saved = max(good, key=lambda info: info.created_at, default=None)
    protected = [info for info in good if info is good[0] or info is last_saved or info.best]
    others = [info for info in good if info not in protected and not info.pinned]
    return others[max(0, keep - len(protected)) :]


def discard(checkpoint: Path, keep_pin: bool = False) -> None:
    if checkpoint.exists():
        remove_folder(checkpoint)
    for file in (verdict_file(checkpoint), behaviour_file(checkpoint), *([] if keep_pin else [pin_file(checkpoint)])):
        file.unlink(missing_ok=True)
