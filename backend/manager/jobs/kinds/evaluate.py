"""The job that scores a model beside another, and keeps the outcome."""

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainwright.backend.checkpoints.manifest import MANIFEST_FILE, MODEL_FOLDER
from trainwright.backend.checkpoints.verify.verification import verify_folder
from trainwright.backend.data.holds import Hold
from trainwright.backend.errors import InputError, Problem, RunNotFoundError
from trainwright.backend.manager.evaluation.arguments import Arguments, Target
from trainwright.backend.manager.evaluation.judging import judge_file
from trainwright.backend.manager.evaluation.measuring import measure
from trainwright.backend.manager.evaluation.overlap import repeats_in
from trainwright.backend.manager.evaluation.planning import Plan, plan_evaluation
from trainwright.backend.manager.evaluation.subjects import Subject, subject_of
from trainwright.backend.manager.evaluation.wording import whole_sentence
from trainwright.backend.manager.jobs.context import JobContext
from trainwright.backend.manager.jobs.kinds.export import verify_held
from trainwright.backend.manager.scheduling.needs import need_to_evaluate
from trainwright.backend.manager.scratch import scratch_folder
from trainwright.backend.preflight.hardware.machine import cache_of
from trainwright.backend.scoring.messages import Measured
from trainwright.backend.store.evaluations import (
    EVALUATIONS_FOLDER,
    EvaluatedRow,
    EvaluationFolder,
    EvaluationReport,
    Options,
)
from trainwright.backend.store.files import building, link_tree, sync, write_record
from trainwright.backend.store.run_folder import RunFolder, is_run
from trainwright.backend.store.work_dir import work_dir


def work(job: JobContext, **arguments: Any) -> EvaluationReport:
    asked, root, began = Arguments.model_validate(arguments), job.root, time.time()
    if (kept := EvaluationFolder(_home(root, asked.target) / job.folder.id)).report_file.exists():
        return kept.report()  # Its process was killed at the very end.
    with scratch_folder(root) as scratch:
        job.say("Verifying the model's files.")
        model = _verified(root, asked.target, "target", job.folder.held, base := asked.settings.model.base)
        base = base if asked.against and asked.against.name == asked.target.name else None
        against = _verified(root, asked.against, "against", scratch / "against", base) if asked.against else None
        job.say("Reading the rows.")
        with Hold.on_inputs(root, cache := cache_of(root)):
            plan = plan_evaluation(asked, model, against, root, cache, scratch)
        need = need_to_evaluate([each.whole for each in (model, plan.other) if each], asked.cpu)
        need.job, need.model_dir = job.folder.path, Path(model.candidate.folder)
        device = measure(root, plan.request, need, job.say, job.show_progress)
        job.say("Comparing the scores.")
        report, rows = _judged(plan, model, job.folder.id, device)
    report.seconds, report.asked = time.time() - began, Options.model_validate(arguments)
    with building(_home(root, asked.target) / job.folder.id) as path:
        draft = EvaluationFolder(path)
        for at, lines in enumerate(rows):
            with draft.rows_file(at).open("w", encoding="utf-8") as file:
                file.writelines(f"{row.model_dump_json()}\n" for row in lines)
            sync(draft.rows_file(at))
        write_record(draft.report_file, report)
        job.begin_part(can_stop=False)
    return report


def _home(root: Path, target: Target) -> Path:
    run, spare = Path(target.name), work_dir(root)
    is_writable_run = target.step is not None and spare == root and is_run(run) and os.access(run, os.W_OK)
    return (run if is_writable_run else spare) / EVALUATIONS_FOLDER


def _verified(root: Path, target: Target, key: str, held: Path, base: str | None = None) -> Subject:
    """A damaged model would score badly, and be taken for a badly trained one."""
    if target.step is None:
        subject = subject_of(root, target, key, base=base)
        is_local = Path(target.name).is_absolute()  # The hub checks its own files, and is not asked for all of them.
        problems = verify_folder(subject.weights.folder).model_problems if subject.recorded and is_local else []
    else:
        checkpoint = RunFolder(Path(target.name)).checkpoint(target.step)
        if not held.exists():
            with contextlib.suppress(OSError):  # It is gone or damaged, which is said below.
                link_tree(checkpoint / MODEL_FOLDER, held / MODEL_FOLDER, otherwise=os.symlink)
                os.link(checkpoint / MANIFEST_FILE, held / MANIFEST_FILE)
        if not is_run(Path(target.name)) or not (checkpoint.exists() or held.exists()):
            raise RunNotFoundError(Problem(key, "was pruned or removed while the job waited. Choose another."))
        problems = verify_held(checkpoint, held).model_problems
    if problems:
        raise InputError(*(Problem(key, f"is damaged, and was not scored. {each}") for each in problems))
    return subject if target.step is None else subject_of(root, target, key, held, base)


def _judged(
    plan: Plan, model: Subject, name: str, device: str
) -> tuple[EvaluationReport, list[Iterator[EvaluatedRow]]]:
    beside = plan.other.candidate if plan.other else None
    makers = [*dict.fromkeys([*model.makers, *(plan.other.makers if plan.other else ())])]
    files, rows, measured = [], [], []
    for file, results in zip(plan.files, plan.results, strict=True):
        own, *other = (Measured.model_validate_json(each.read_bytes()) for each in results)
        repeats = repeats_in(file.own, makers)
        scores, lines = judge_file(file, own, other[0] if other else None, plan.choice, beside, repeats)
        files.append(scores)
        rows.append(lines)
        measured += [own, *other]
    is_known = bool(model.makers and files[0].overlap)
    unknown = f"{'Some of what' if is_known else 'What'} it was trained on is not in this workspace"
    unchecked = [f"{unknown}, so no row was checked against that."] * (model.has_lost_makers or not is_known)
    report = EvaluationReport(
        id=name,
        created_at=time.time(),
        task=plan.files[0].own.config.task,
        model=model.candidate,
        base=beside,
        metric=files[0].metric,
        verdict=files[0].verdict,
        scores=files[0].scores,
        summary=whole_sentence(files),
        files=files,
        warnings=plan.warnings + unchecked,
        device=device,
        precision=" and ".join(dict.fromkeys(each.precision for each in measured)),
        max_new_tokens=max((each.max_new_tokens or 0 for each in measured), default=0) or None,
        seconds=0,
        generated_tokens=sum(each.generated_tokens for each in measured),
        generation_seconds=sum(each.generation_seconds for each in measured),
    )
    return report, rows
