"""Verifying a run's checkpoints or a model folder, which is a job if it loads the model or nobody waits for it."""

import time
from pathlib import Path

from trainwright.backend.checkpoints.leftovers import sweep_run
from trainwright.backend.checkpoints.manifest import MODEL_FOLDER
from trainwright.backend.checkpoints.outputs import OUTPUTS_FILE, read_recorded
from trainwright.backend.checkpoints.side_files import verify_and_record
from trainwright.backend.checkpoints.verify.caveats import with_caveats
from trainwright.backend.checkpoints.verify.gguf_folder import with_recorded_proof
from trainwright.backend.checkpoints.verify.reloading import joined, not_run
from trainwright.backend.checkpoints.verify.verdict import Verdict, combined
from trainwright.backend.checkpoints.verify.verification import folder_caveats, gguf_manifest, locate, verify_folder
from trainwright.backend.errors import InputError, Problem, RunNotFoundError
from trainwright.backend.manager.jobs.context import JobContext
from trainwright.backend.manager.jobs.control import submit
from trainwright.backend.manager.jobs.folder import JobFolder, JobSpec
from trainwright.backend.manager.jobs.reload_check import check_folder, check_when_free, note_asked
from trainwright.backend.manager.scheduling.leases import Say, silent
from trainwright.backend.manager.scheduling.needs import need_to_load
from trainwright.backend.preflight.hardware.machine import cache_of
from trainwright.backend.store.run_folder import RunFolder, is_run


def verify_target(
    root: Path,
    target: Path,
    step: int | None,
    base: Path | None,
    behaviour: bool = False,
    cpu: bool = False,
    say: Say = silent,
    job: Path | None = None,
) -> Verdict:
    """`target` is a run's folder or a model's."""
    if not is_run(target):
        files = verify_folder(target, cache_of(root), base)
        if manifest := gguf_manifest(target):
            return with_recorded_proof(files, manifest)
        reloads = behaviour and files.model_ok
        third = check_folder(root, locate(target).model, base, say, cpu=cpu, job=job) if reloads else None
        if not (third or (locate(target).model / OUTPUTS_FILE).exists()):
            third = not_run("It needs outputs recorded from the live model, which only Trainwright's own folders hold.")
        return with_caveats(joined(files, third), folder_caveats(target, cache_of(root), base))
    sweep_run(run := RunFolder(target))
    verdicts = {}
    for each in run.checkpoint_steps() if step is None else [step]:
        checkpoint = run.checkpoint(each)
        verdict = verify_and_record(checkpoint)
        if behaviour:
            verdict = check_when_free(root, checkpoint, base, say, cpu, job=job)
        if checkpoint.exists():  # A running run may have pruned it while it was being read.
            verdicts[each] = verdict
    if not verdicts:
        lack = "has saved no checkpoint, or has none left." if step is None else "has no such checkpoint."
        raise RunNotFoundError(Problem(run.id, f"{lack} See `trainwright checkpoints`."))
    return combined(verdicts)


def start_verifying(
    root: Path, target: Path, step: int | None, base: Path | None, behaviour: bool, cpu: bool, share: bool
) -> JobFolder:
    spec = JobSpec(kind="verify", title="", created_at=time.time(), step=step, work="the reload check")
    spec.uses = [str(each) for each in (target, base) if each]
    if is_run(target):
        run = RunFolder(target)
        spec.run_id, subject = run.id, "every checkpoint" if step is None else f"step {step:,}"
        model = run.checkpoint(max(run.checkpoint_steps(), default=0) if step is None else step) / MODEL_FOLDER
    else:
        subject, model = str(target), locate(target).model
    spec.title = f"Reload check of {subject}" if behaviour else f"Verify {subject}"
    if behaviour:
        spec.model_dir = str(model)
        try:
            spec.device = need_to_load(spec.work, model, base, read_recorded(model), cpu).device
        except (InputError, OSError):  # Then there is nothing to load, and the verdict says why.
            spec.device = None
    arguments = {"target": target, "step": step, "base": base, "behaviour": behaviour, "cpu": cpu}
    return submit(root, spec, arguments, share)


def work(job: JobContext, target: str, step: int | None, base: str | None, behaviour: bool, cpu: bool) -> Verdict:
    given = Path(base) if base else None
    return verify_target(job.root, Path(target), step, given, behaviour, cpu, job.say, job.folder.path)


def check_later(root: Path, checkpoint: Path, cpu: bool = False) -> JobFolder:
    """All three levels. The verdict shows with the checkpoint."""
    note_asked(checkpoint, time.time(), "It has no answer yet.")
    step = int(checkpoint.name.rpartition("-")[2])
    return start_verifying(root, checkpoint.parent.parent, step, None, behaviour=True, cpu=cpu, share=True)


def main(root: str, checkpoint: str, device: str = "") -> None:
    """As the supervisors and consoles of earlier releases ask for it."""
    check_later(Path(root), Path(checkpoint), device == "cpu")
