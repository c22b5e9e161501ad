"""The export job: what all formats share. The target folder appears only once the export has passed verification."""

import os
import shutil
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from trainwright.backend.checkpoints.archive import checksums
from trainwright.backend.checkpoints.base.location import require_base
from trainwright.backend.checkpoints.base.provenance import with_provenance
from trainwright.backend.checkpoints.base.renewal import renew
from trainwright.backend.checkpoints.exporters import DEFAULT_FORMAT, RejectedError, exporter_for
from trainwright.backend.checkpoints.gguf.report import GgufReport, Quantization
from trainwright.backend.checkpoints.manifest import (
    CHECKSUMS_FILE,
    DOWNLOAD_MANIFEST,
    MODEL_FOLDER,
    Manifest,
    file_entry,
    read_manifest,
)
from trainwright.backend.checkpoints.outputs import Finding, Job, read_recorded
from trainwright.backend.checkpoints.salvage import spec_or_stand_in
from trainwright.backend.checkpoints.side_files import identity_of, verify_and_record
from trainwright.backend.checkpoints.verify.verdict import Verdict
from trainwright.backend.checkpoints.verify.verification import verify_checkpoint, verify_folder
from trainwright.backend.config.schema import Precision
from trainwright.backend.errors import Problem, RunNotFoundError, refusal
from trainwright.backend.manager.evaluation.kept import reports_of_checkpoint
from trainwright.backend.manager.jobs import side_process
from trainwright.backend.manager.jobs.context import JobContext
from trainwright.backend.manager.jobs.kinds.hub_push import push_folder
from trainwright.backend.manager.jobs.line import leave_line
from trainwright.backend.manager.kept_exports import keeping
from trainwright.backend.manager.scheduling.needs import need_to_convert
from trainwright.backend.manager.scratch import scratch_folder, tie_to
from trainwright.backend.preflight.hardware.machine import cache_of
from trainwright.backend.store.files import building, link_tree, sync, write_record
from trainwright.backend.store.run_folder import RunFolder
from trainwright.backend.store.summaries import Level
from trainwright.backend.telemetry.limits import usable_cores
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
    warnings: list[str] = []
    """What is no damage, but must be known to whoever uses the export."""
    fix_dtype: Precision | None = None
    """The dtype to export in instead, if rounding to this one lost what training changed."""
    pushed_to: str | None = None
    """Its address on the Hub."""
    gguf: GgufReport | None = None
    """Each GGUF file's size beside its divergence, also if the export failed."""


def work(
    job: JobContext, target: str, name: str | None, push: str | None, public: bool, **options: Any
) -> ExportReport:
    """`name` is that of an export to keep in the workspace."""
    if job.state.result:  # It was made by an earlier try, whose push failed.
        report = ExportReport.model_validate(job.state.result)
        report.dir = str(Path(target, MODEL_FOLDER)) if name else target  # The workspace may have moved.
        if problems := verify_folder(Path(report.dir)).problems:
            raise refusal(report.dir, f"has changed since it was exported. {problems[0]} Export it again.")
    else:
        with keeping(job.root, name) if name else nullcontext(Path(target)) as folder:
            report = export(job, folder, **options)
        report.name = name if report.ok else None
    if push and report.ok:
        job.keep(report)
        job.begin_part(can_stop=True)
        leave_line(job.folder.path)  # A slow upload needs no device.
        job.say(f"Pushing to {push}.")
        message = f"Add step {report.step} of run {report.run_id}"
        report.pushed_to = push_folder(Path(str(report.dir)), push, public, message)
    return report


def require_target(target: Path, run: RunFolder) -> None:
    _require_free(target)
    if target.is_mount() or target == Path.cwd():  # The finished draft takes its place.
        raise refusal(str(target), "is a mount point or the current folder. Name a new folder inside it.")
    if target.is_relative_to(run.checkpoints):
        raise refusal(str(target), "is among the run's checkpoints, which get pruned. Choose a folder outside them.")


def export(
    job: JobContext,
    target: Path,
    merge: bool,
    dtype: Precision | None,
    cpu: bool,
    base: str | None = None,
    format: str = DEFAULT_FORMAT,
    quantize: Sequence[Quantization] = (),
) -> ExportReport:
    """Of the checkpoint that the job holds. Once it has succeeded, the job can no longer be cancelled."""
    root, say, held, step = job.root, job.say, job.folder.held, job.spec.step or 0
    checkpoint = Path(str(job.spec.model_dir)).parent
    run = RunFolder(checkpoint.parent.parent)
    spec, exporter_type = spec_or_stand_in(run), exporter_for(format)
    require_target(target, run)
    merge = merge and spec.recipe.adapter is not None
    report = ExportReport(
        ok=False,
        run_id=run.id,
        step=step,
        format=format,
        kind="merged" if merge else "adapter" if spec.recipe.adapter else "model",
        dtype=dtype or _default_dtype(spec.compute.precision, merge, quantize),
    )
    say("Verifying the checkpoint.")
    if problems := (verdict := verify_held(checkpoint, held)).model_problems:
        return report.model_copy(update={"problems": problems, "levels": verdict.levels})
    try:
        with scratch_folder(root) as scratch, building(target) as draft:
            tie_to(scratch, draft)
            source = scratch / MODEL_FOLDER  # Links of its own, which `renew` may replace.
            is_worth_a_copy = scratch.parent == root and run.is_supervised()  # It may prune the checkpoint.
            link_tree(held / MODEL_FOLDER, source, shutil.copyfile if is_worth_a_copy else os.symlink)
            manifest, given = read_manifest(held), Path(base) if base else None
            base_folder = (
                require_base(manifest.live.base or spec.model, run.path, given) if spec.recipe.adapter else None
            )
            manifest = renew(source, with_provenance(source, manifest, run, base_folder), spec, cache_of(root), say)
            recorded = read_recorded(source)
            need = need_to_convert("the export", checkpoint / MODEL_FOLDER, recorded, cpu)
            need.job = job.folder.path

            def run_job(task: Job) -> Finding:
                found = side_process.do_when_free(root, task, need, say, lambda: not draft.exists())
                return found or Finding(obstacle="its draft was removed")

            checked = spec, manifest, recorded, source, base_folder
            exporter = exporter_type(*checked, draft, merge, report.dtype, run_job, run, quantize, usable_cores(), say)
            exporter.evaluations = reports_of_checkpoint(root, run, step, manifest.created_at)
            if (needed := exporter.size()) > (free := shutil.disk_usage(draft).free):
                message = f"has {size(free)} free, but the export needs {size(needed)}. Free some disk space."
                raise refusal(str(draft.parent), message)
            written = exporter.write()
            say("Writing the checksums and verifying the export.")
            size_bytes = _seal(draft, written)
            if not (verdict := exporter.verify()).ok:
                raise RejectedError(*verdict.problems, levels=verdict.levels)
            _require_free(target)
            job.begin_part(can_stop=False)
    except RejectedError as error:
        report.problems, report.levels = list(error.args), error.levels
    else:
        report.ok, report.dir, report.size_bytes, report.levels = True, str(target), size_bytes, verdict.levels
        report.warnings = verdict.warnings
        report.fix_dtype = written.coarse_merge.fix_dtype if written.coarse_merge else None
    measured, report.gguf = exporter.measured, exporter.gguf
    report.drift, report.bound, report.base_drift = measured.difference, measured.bound, measured.base_difference
    return report


def _default_dtype(trained_in: Precision, merge: bool, quantize: Sequence[Quantization]) -> Precision:
    """Of GGUF files, the one that they are quantized from."""
    if quantize:
        return "bf16" if quantize[0] == "bf16" else "fp16"
    return trained_in if merge else "fp32"


def verify_held(checkpoint: Path, held: Path) -> Verdict:
    """The checkpoint itself, so that the verdict is recorded; or the job's links, if it was pruned or saved anew."""
    if not checkpoint.exists() and not all(map(Path.exists, held.rglob("*"))):  # It could hold no hard links.
        raise RunNotFoundError(Problem(str(checkpoint), "was pruned or deleted while the job waited. Choose another."))
    verdict = verify_and_record(checkpoint)
    return verdict if identity_of(held) in (None, identity_of(checkpoint)) else verify_checkpoint(held)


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
