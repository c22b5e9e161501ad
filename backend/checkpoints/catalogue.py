"""The checkpoints of one run: their verdicts, which is best, and which are kept."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from trainwright.backend.checkpoints.manifest import MODEL_FOLDER, read_manifest
from trainwright.backend.checkpoints.verification import Verdict, verify_checkpoint
from trainwright.backend.errors import InputError
from trainwright.backend.store.files import read_record, remove_folder, write_record
from trainwright.backend.store.records import RunSpec
from trainwright.backend.store.run_folder import RunFolder
from trainwright.backend.store.summaries import CheckpointInfo


def verdict_file(checkpoint: Path) -> Path:
    """Beside the checkpoint, which never changes once it is published."""
    return checkpoint.with_name(f"{checkpoint.name}.verdict.json")


def verify_and_record(checkpoint: Path) -> Verdict:
    verdict = verify_checkpoint(checkpoint)
    with contextlib.suppress(OSError):  # A read-only or full disk does not change the answer.
        if checkpoint.exists():
            write_record(verdict_file(checkpoint), verdict)
    return verdict


def list_checkpoints(run: RunFolder, spec: RunSpec) -> list[CheckpointInfo]:
    """Oldest first."""
    found = [info for step in run.checkpoint_steps() if (info := _describe(run, spec, step))]
    metric = spec.recipe.metric
    sign = 1 if metric == "loss" else -1
    scored = [
        (sign * score, -info.step, info)
        for info in found
        if info.ok is not False and (score := info.scores.get(metric)) is not None
    ]
    if scored:
        min(scored, key=lambda entry: entry[:2])[2].best = True
    return found


def _describe(run: RunFolder, spec: RunSpec, step: int) -> CheckpointInfo | None:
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
    )
    with contextlib.suppress(InputError):
        verdict = read_record(verdict_file(folder), Verdict)
        info.ok, info.problems, info.verified_at = verdict.ok, verdict.problems, verdict.verified_at
    try:
        manifest = read_manifest(folder)
    except InputError as error:
        info.ok, info.problems = False, [str(error)]
        return info if folder.exists() else None
    info.created_at, info.scores = manifest.created_at, manifest.scores
    info.size_bytes = sum(entry.size for entry in manifest.model_files.values())
    return info


def surplus(checkpoints: Sequence[CheckpointInfo], keep: int) -> list[CheckpointInfo]:
    """Those to delete. Only verified ones count, so that a good checkpoint never makes way for a bad one."""
    good = sorted((info for info in checkpoints if info.ok), key=lambda info: info.step, reverse=True)
    # After a resume from an earlier step, the last one saved is not the one furthest on.
    last_saved = max(good, key=lambda info: info.created_at, default=None)
    protected = [info for info in good if info is good[0] or info is last_saved or info.best]
    others = [info for info in good if info not in protected]
    return others[max(0, keep - len(protected)) :]


def discard(checkpoint: Path) -> None:
    if checkpoint.exists():
        remove_folder(checkpoint)
    verdict_file(checkpoint).unlink(missing_ok=True)
