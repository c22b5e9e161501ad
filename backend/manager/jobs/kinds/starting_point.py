"""Making a model folder to start a new run from, which is a job if it is of an adapter or nobody waits for it."""

from pathlib import Path

from filelock import FileLock
from pydantic import BaseModel

from trainwright.backend.checkpoints.archive import travelling
from trainwright.backend.checkpoints.manifest import DOWNLOAD_MANIFEST, MODEL_FOLDER, read_manifest
from trainwright.backend.checkpoints.verify.verification import folder_caveats, verify_folder
from trainwright.backend.data.holds import Hold, mark_for_form
from trainwright.backend.errors import InputError, Problem
from trainwright.backend.manager.jobs.context import JobContext
from trainwright.backend.manager.jobs.kinds.export import ExportReport, export, verify_held
from trainwright.backend.store.drafts import remove_folder
from trainwright.backend.store.files import building, link_tree, write_record


class StartingPoint(BaseModel):
    model: str
    """A folder for a new run's `model.name`."""
    warnings: list[str] = []


def work(job: JobContext, target: str, merge: bool, cpu: bool, for_form: bool) -> StartingPoint:
    checkpoint = Path(str(job.spec.model_dir)).parent
    made = make_starting_point(checkpoint, job.folder.held, Path(target), job if merge else None, cpu)
    if for_form:  # Nobody waits for it, so `clean` must leave it until its form is opened.
        mark_for_form(job.root, target)
    return made


def make_starting_point(
    checkpoint: Path, held: Path, target: Path, merging: JobContext | None = None, cpu: bool = False
) -> StartingPoint:
    target.parent.mkdir(parents=True, exist_ok=True)
    with Hold(target.parent.parent), FileLock(target.parent / ".lock"):
        if target.exists():
            problems, warnings = verify_folder(target).problems, [each.words for each in folder_caveats(target)]
        elif merging:
            report = _merge(merging, target, cpu)
            problems, warnings = report.problems, report.warnings
        else:
            verdict = verify_held(checkpoint, held)
            problems, warnings = verdict.model_problems, verdict.warnings
            if not problems:
                with building(target) as draft:
                    draft.rmdir()
                    link_tree(held / MODEL_FOLDER, draft)
                    write_record(draft / DOWNLOAD_MANIFEST, travelling(read_manifest(held)))
    if problems:
        where, step = str(target) if target.exists() else checkpoint.parent.parent.name, int(checkpoint.name[5:])
        raise InputError(*(Problem(where, f"cannot start a run from step {step}. {each}") for each in problems))
    return StartingPoint(model=str(target), warnings=warnings)


def _merge(job: JobContext, target: Path, cpu: bool) -> ExportReport:
    """In the run's precision, unless rounding to that undoes the training that the new run is to build on."""
    first = export(job, target, True, None, cpu)
    if not (wider := first.fix_dtype):
        return first
    remove_folder(target)
    job.begin_part(can_stop=True)
    report = export(job, target, True, wider, cpu)
    report.warnings.append(
        f"It was merged in {wider}, since {first.dtype} lost what training changed. A LoRA run in {first.dtype} would "
        f"round it again, so set compute.precision={wider}."
    )
    return report
