"""Making an extension's folder: what one longer run's would hold at the parent's checkpoint, as hard links.

From there on it is an ordinary run that resumes, and needs nothing of its parent.
"""

import contextlib
import shutil
import time
from pathlib import Path

from trainwright.backend.checkpoints.base.lineage import adopt_parent, lineage_at, record_lineage
from trainwright.backend.checkpoints.base.location import PARENT_MODEL, base_at_hand
from trainwright.backend.checkpoints.catalogue import best_of
from trainwright.backend.checkpoints.manifest import STATE_FOLDER, read_manifest
from trainwright.backend.checkpoints.side_files import behaviour_file, verdict_file
from trainwright.backend.errors import InputError, Problem, refusal
from trainwright.backend.manager.extension.planning import ExtensionPlan
from trainwright.backend.manager.scheduling.submission import (
    compute_changes,
    missing_base,
    new_run,
    queued_state,
    respecified,
)
from trainwright.backend.preflight.check import disk_problems, missing_trackers
from trainwright.backend.preflight.memory import Workload, estimate_memory
from trainwright.backend.preflight.models import fetch_models
from trainwright.backend.preflight.sources import changed_files
from trainwright.backend.scoring.custom import CustomFunction, kept_metric
from trainwright.backend.store.events import BaseEvent, Observed
from trainwright.backend.store.files import building, link_tree, sync, write_record
from trainwright.backend.store.history import History, as_steps
from trainwright.backend.store.model_description import read_description
from trainwright.backend.store.records import RunSpec
from trainwright.backend.store.run_folder import RunFolder
from trainwright.backend.store.run_folder.samples import read_samples
from trainwright.backend.telemetry.host import free_disk_bytes

_SEEN_ONLY_AT_STEP_0 = ("head", "cached_generation", "adapter")
_STILL_TRUE = ("data", "model", "lora")
"""The sections whose warnings from the parent's check hold for its extension too."""


def create_extension(plan: ExtensionPlan, cache: Path) -> RunFolder:
    parent, step = RunFolder(Path(plan.parent.info.dir)), plan.preview.step
    spec, run = _checked(parent, plan, cache), new_run(parent.path.parent)
    with building(run.path) as path:
        draft = RunFolder(path)
        try:
            _link_inputs(parent, plan.parent.spec, draft, spec)
            _link_checkpoint(parent.checkpoint(step), draft.checkpoint(step), with_state=True)
            best = best_of([info for info in plan.parent.checkpoints if info.step <= step], spec)
            if best and best.step < step:  # Unless an added step beats it, it is this run's best too.
                _link_checkpoint(Path(best.dir), draft.checkpoint(best.step), with_state=False)
        except (FileNotFoundError, shutil.Error) as error:
            message = f"changed, or the disk filled, while it was being read ({error!s:.200}). Try again."
            raise refusal(parent.id, message) from None
        record_lineage(draft, lineage_at(parent, plan.parent.spec, step).continued())
        adopt_parent(draft, spec, None if spec.model.revision else base_at_hand(spec.model, parent.path), may_copy=True)
        _write_history(draft, plan.parent.history, step)
        _copy_samples(parent, draft, plan.parent.history, step)
        write_record(draft.spec_file, spec)
        draft.write_state(queued_state(run, spec).model_copy(update={"resume_step": step}))
        draft.note("began", step, f"Extends the run “{plan.parent.info.name}”. {plan.preview.schedule}")
        if changes := compute_changes(plan.parent.spec, spec):
            draft.note("changed", step, f"The extension changed {changes}.")
        if len(plan.parent.history.table) < plan.parent.info.step:
            draft.update_state(metrics_lost_to=step)
    return run


def _checked(parent: RunFolder, plan: ExtensionPlan, cache: Path) -> RunSpec:
    """Placed on this machine, with all that takes longer to find out."""
    old, spec = plan.parent.spec, respecified(parent, plan.compute_overrides, spec=plan.spec)
    work = Workload(spec.config, read_description(parent.base_model), spec.data, spec.recipe)
    estimate = estimate_memory(work, spec.compute, spec.estimate.available_bytes)
    errors, warnings = disk_problems(estimate, free_disk_bytes(parent.path), parent.path.parent)
    if parent.reference.exists() and _needs_more_reference(old, spec):
        errors += missing_base(parent, spec, has_checkpoint=False)
    if errors:
        raise InputError(*errors)
    if spec.config.compute.launcher == "slurm":
        fetch_models(spec.config, spec.model, spec.recipe)
    warnings += missing_trackers(spec.config) + [
        Problem(key, f"{file} {change} since the first run began. This run goes on with the old rows.")
        for key, file, change in changed_files(parent, spec, cache)
    ]
    kept = [each for each in old.warnings if each.key.partition(".")[0] in _STILL_TRUE]
    warnings = list(dict.fromkeys([*spec.warnings, *warnings, *kept]))
    return spec.model_copy(update={"created_at": time.time(), "estimate": estimate, "warnings": warnings})


def _needs_more_reference(old: RunSpec, new: RunSpec) -> bool:
    """A run of less than an epoch keeps reference log-probabilities only for the rows that it reaches."""
    return old.recipe.steps < min(new.recipe.steps, new.recipe.steps_per_epoch)


def _link_inputs(parent: RunFolder, old: RunSpec, draft: RunFolder, spec: RunSpec) -> None:
    folders = [parent.base_model, parent.data("train").parent, parent.kernels, parent.path / PARENT_MODEL]
    folders += [parent.reward_code(0).parent, parent.frozen_model]
    folders += [] if _needs_more_reference(old, spec) else [parent.reference]
    for folder in filter(Path.is_dir, folders):
        link_tree(folder, draft.path / folder.name)
    if spec.recipe.metric_sha256:
        is_same = spec.recipe.metric_sha256 == old.recipe.metric_sha256 and spec.recipe.metric == old.recipe.metric
        named = kept_metric(parent, old) if is_same else spec.config.eval.metric
        CustomFunction(named, "eval.metric").copy_to(draft.metric_code)


def _link_checkpoint(source: Path, target: Path, with_state: bool) -> None:
    for part in source.iterdir():
        target.mkdir(parents=True, exist_ok=True)
        if part.is_file():
            shutil.copy2(part, target / part.name)
        elif with_state or part.name != STATE_FOLDER:
            link_tree(part, target / part.name, otherwise=shutil.copy2)
    for name in read_manifest(target).files:  # It may have been deleted meanwhile.
        if with_state or not name.startswith(f"{STATE_FOLDER}/"):
            (target / name).stat()
    for side_file in (verdict_file, behaviour_file):
        with contextlib.suppress(FileNotFoundError):
            shutil.copyfile(side_file(source), side_file(target))


def _copy_samples(parent: RunFolder, draft: RunFolder, history: History, step: int) -> None:
    kept = [each for number in history.sampled if number <= step and (each := read_samples(parent, number))]
    if kept:
        draft.samples_file.write_text("".join(f"{each.model_dump_json()}\n" for each in kept), encoding="utf-8")


def _write_history(draft: RunFolder, history: History, step: int) -> None:
    """The parent's steps and evaluations up to `step`, as they were recorded."""
    events: list[BaseEvent] = [*as_steps(history.table[history.column("step") <= step], history.sampled)]
    events += (each for each in history.evaluations if each.step <= step)
    if seen := {key: entry for key, entry in history.observed.items() if key in _SEEN_ONLY_AT_STEP_0}:
        events.append(Observed(step=0, entries=seen))
    with draft.events_file.open("w", encoding="utf-8") as file:
        file.writelines(f"{event.model_dump_json()}\n" for event in sorted(events, key=lambda event: event.step))
    sync(draft.events_file)
