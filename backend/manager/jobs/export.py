"""The export job: what all formats share. The target folder appears only once the export has passed verification."""

import shutil
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from trainwright.backend.checkpoints.archive import checksums
from trainwright.backend.checkpoints.base.renewal import renew
from trainwright.backend.checkpoints.exporters import DEFAULT_FORMAT, RejectedError, exporter_for
from trainwright.backend.checkpoints.manifest import (
    CHECKSUMS_FILE,
    DOWNLOAD_MANIFEST,
    MODEL_FOLDER,
    Manifest,
    file_entry,
    read_manifest,
)
from trainwright.backend.checkpoints.outputs import Finding, Job, read_recorded
from trainwright.backend.checkpoints.side_files import verify_and_record
from trainwright.backend.config.schema import Precision
from trainwright.backend.errors import refusal
from trainwright.backend.manager.jobs import side_process
from trainwright.backend.manager.jobs.reload_check import NoBaseError, base_of
from trainwright.backend.manager.scheduling.leases import Say
from trainwright.backend.manager.scheduling.needs import need_to_convert
from trainwright.backend.manager.scratch import scratch_folder, tie_to
from trainwright.backend.preflight.hardware.machine import cache_of
from trainwright.backend.store.files import building, link_tree, sync, write_record
from trainwright.backend.store.run_folder import RunFolder
from trainwright.backend.store.summaries import Level
from trainwright.backend.units import size


class ExportReport(BaseModel):
    ok: bool
    run_id: str
    step: int
    format: str
    kind: Literal["adapter", "merged", "model"]
    dtype: Precision
    dir: str | None = None
    """None unless it passed, since nothing is kept otherwise."""
    name: str | None = None
    """Under `exports/`, if it is kept in the workspace."""
    size_bytes: int = 0
    drift: float | None = None
    """The largest difference from a logit of the model as it was trained, as a share of the largest logit."""
    bound: float | None = None
    base_drift: float | None = None
    """The same for the base model with the adapter off."""
    problems: list[str] = []
    levels: list[Level] = []
    pushed_to: str | None = None
    """Its address on the Hub."""


def export(
    root: Path,
    run: RunFolder,
    step: int,
    target: Path,
    merge: bool,
    dtype: Precision | None,
    say: Say,
    cpu: bool,
    format: str = DEFAULT_FORMAT,
) -> ExportReport:
    spec, checkpoint, exporter_type = run.spec(), run.checkpoint(step), exporter_for(format)
    _require_free(target)
    if target.is_mount() or target == Path.cwd():  # The finished draft takes its place.
        raise refusal(str(target), "is a mount point or the current folder. Name a new folder inside it.")
    if target.is_relative_to(run.checkpoints):
        raise refusal(str(target), "is among the run's checkpoints, which get pruned. Choose a folder outside them.")
    merge = merge and spec.recipe.adapter is not None
    report = ExportReport(
        ok=False,
        run_id=run.id,
        step=step,
        format=format,
        kind="merged" if merge else "adapter" if spec.recipe.adapter else "model",
        dtype=dtype or (spec.compute.precision if merge else "fp32"),
    )
    say("Verifying the checkpoint.")
    if not (verdict := verify_and_record(checkpoint)).ok:
        return report.model_copy(update={"problems": verdict.problems, "levels": verdict.levels})
    manifest = read_manifest(checkpoint)
    try:
        with scratch_folder(root) as scratch, building(target) as draft:
            tie_to(scratch, draft)
            # Links of its own, since a running run may prune the checkpoint while the export waits its turn.
            source = scratch / MODEL_FOLDER
            link_tree(checkpoint / MODEL_FOLDER, source)
            manifest = renew(source, manifest, spec, cache_of(root), say)
            recorded = read_recorded(source)
            base = base_of(recorded) if spec.recipe.adapter else None
            need = need_to_convert("the export", checkpoint / MODEL_FOLDER, recorded, cpu)

            def run_job(job: Job) -> Finding:
                found = side_process.do_when_free(root, job, need, say, lambda: not draft.exists())
                return found or Finding(obstacle="its draft was removed")

            exporter = exporter_type(spec, manifest, recorded, source, base, draft, merge, report.dtype, run_job)
            if (needed := exporter.size()) > (free := shutil.disk_usage(draft).free):
                message = f"has {size(free)} free, but the export needs {size(needed)}. Free some disk space."
                raise refusal(str(draft.parent), message)
            written = exporter.write()
            say("Writing the checksums and verifying the export.")
            size_bytes = _seal(draft, written)
            if not (verdict := exporter.verify()).ok:
                raise RejectedError(*verdict.problems, levels=verdict.levels)
            _require_free(target)
    except NoBaseError as error:
        raise refusal(run.id, f"cannot be exported, since {error}.") from None
    except RejectedError as error:
        report.problems, report.levels = list(error.args), error.levels
    else:
        report.ok, report.dir, report.size_bytes, report.levels = True, str(target), size_bytes, verdict.levels
    measured = exporter.measured
    report.drift, report.bound, report.base_drift = measured.difference, measured.bound, measured.base_difference
    return report


def _require_free(target: Path) -> None:
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise refusal(str(target), "is not empty, and nothing is overwritten. Name a new folder.")


def _seal(draft: Path, manifest: Manifest) -> int:
    """Adds the checksums and the manifest, and returns the size of the files that they list."""
    paths = sorted(path for path in draft.rglob("*") if path.is_file())
    files = {path.relative_to(draft).as_posix(): file_entry(path) for path in paths}
    (draft / CHECKSUMS_FILE).write_text(checksums(files), encoding="utf-8")
    write_record(draft / DOWNLOAD_MANIFEST, manifest.model_copy(update={"files": files}))
    for path in paths:  # safetensors writes files that only their owner can read.
        shutil.copymode(draft / CHECKSUMS_FILE, path)
    for path in (*draft.rglob("*"), draft):
        sync(path)
    return sum(entry.size for entry in files.values())
