"""Creating a run's folder from a plan, and readying an ended run to go on."""

import secrets
import time
from collections.abc import Sequence
from pathlib import Path

from trainwright.backend.checkpoints.base.adapter import ADAPTER_FOLDER
from trainwright.backend.checkpoints.base.lineage import adopt_adapter, adopt_parent, lineage_before
from trainwright.backend.checkpoints.base.location import PARENT_MODEL, NoBaseError, base_at_hand, find_base
from trainwright.backend.checkpoints.catalogue import list_checkpoints
from trainwright.backend.checkpoints.manifest import MODEL_FOLDER
from trainwright.backend.config.documents import flattened
from trainwright.backend.config.loading import load_config
from trainwright.backend.errors import InputError, Problem, refusal
from trainwright.backend.manager.scheduling.copies import home_of, original_of
from trainwright.backend.manager.scheduling.launcher import training_environment
from trainwright.backend.manager.scheduling.recount import keeps_its_count, with_lessons
from trainwright.backend.preflight.check import Plan
from trainwright.backend.preflight.compute import place, quantization_problems, resolve_compute
from trainwright.backend.preflight.feedback.keeping import keep_feedback
from trainwright.backend.preflight.hardware.machine import cache_of, machine_for, this_machine, with_torch
from trainwright.backend.preflight.memory import Workload
from trainwright.backend.preflight.recipe import metric_function
from trainwright.backend.preflight.sources import changed_data
from trainwright.backend.store.files import building, link_tree, write_record
from trainwright.backend.store.model_description import read_description
from trainwright.backend.store.records import Compute, RunSpec, RunState
from trainwright.backend.store.run_folder import RunFolder
from trainwright.backend.units import listed, word


def new_run(root: Path) -> RunFolder:
    return RunFolder(root / f"{time.strftime('%y%m%d-%H%M')}-{secrets.token_hex(3)}")


def queued_state(run: RunFolder, spec: RunSpec) -> RunState:
    return RunState(status="queued", queued_at=spec.created_at, home=home_of(run), environment=training_environment())


def spec_of(plan: Plan, name: str) -> RunSpec:
    return RunSpec(
        name=name,
        created_at=time.time(),
        config=plan.config,
        model=plan.source,
        data=plan.data.summary,
        recipe=plan.recipe,
        compute=plan.compute,
        estimate=plan.estimate,
        warnings=plan.warnings,
        spacing=plan.spacing,
    )


def create_run(root: Path, plan: Plan, inside: Path | None = None, run: RunFolder | None = None) -> RunFolder:
    """The folder holds its own tokens, tokenizer and parent's model, so it can be moved, and all else tidied away."""
    run = run or new_run(root)
    config = plan.config
    model, data = Path(config.model.name).name, Path(plan.data.summary.train_files[0].path).stem
    spec = spec_of(plan, config.name or f"{model} on {data}")
    with building(run.path, inside) as path:
        draft = RunFolder(path)
        link_tree(plan.model_folder, draft.base_model)
        plan.data.train.copy_to(draft.data("train"))
        if plan.data.held_out:
            plan.data.held_out.copy_to(draft.data("eval"))
        if function := metric_function(config):
            function.copy_to(draft.metric_code)
        spec.recipe = keep_feedback(draft, config, spec.recipe)
        base = None if plan.source.revision else base_at_hand(plan.source, run.path)
        adopt_adapter(draft, draft.base_model / ADAPTER_FOLDER)
        adopt_parent(draft, spec, base, may_copy=False)  # The queue is locked.
        if not config.name and model in (MODEL_FOLDER, PARENT_MODEL) and (parent := lineage_before(draft, spec).parent):
            spec.name = f"{parent.run_id or model}-step-{parent.step} on {data}"
        write_record(draft.spec_file, spec)
        write_record(draft.state_file, queued_state(run, spec))
    return run


def respecified(run: RunFolder, overrides: Sequence[str], in_job: bool = False, spec: RunSpec | None = None) -> RunSpec:
    """The run's spec with `compute` overrides applied, once it is known that the run can go on.

    Inside a Slurm job, `auto` is resolved again for the node that the job was given. An extension gives its own
    `spec`, with its parent's folder.
    """
    spec = spec or run.spec()
    allowed = [override for override in overrides if override.startswith("compute.")]
    message = "cannot change in a resume, which takes only compute keys. Start a new run to change it."
    problems = [Problem(override.partition("=")[0], message) for override in overrides if override not in allowed]
    loaded = load_config(spec.config.model_dump(), allowed)
    config = spec.config.model_copy(update={"compute": loaded.config.compute})
    # A precision that `auto` once chose stays, since another would change the numbers.
    keep_precision = bool(run.checkpoint_steps()) and config.compute.precision == spec.config.compute.precision
    asked = config.compute.model_copy(update={"precision": spec.compute.precision} if keep_precision else {})
    machine = this_machine() if in_job else machine_for(asked)
    if asked.devices != "cpu":
        machine = with_torch(machine, cache_of(run.path.parent))
    had_as_many = spec.compute.processes <= min(len(machine.gpus), len(spec.compute.gpus))
    if asked.processes == asked.devices == "auto" and had_as_many and keeps_its_count(run, spec):
        placement = place(asked.model_copy(update={"processes": spec.compute.processes}), machine)
        placement.reasons["processes"] = "as many as saved its checkpoints"
    else:
        placement = place(asked, machine)
    problems += (
        loaded.problems
        + placement.errors
        + quantization_problems(config, machine)
        + (lost_takeover(spec, _resumable_steps(run, spec)) if spec.extension else [])
        + ([] if in_job else changed_data(run, spec, cache_of(run.path.parent)))
        + ([] if in_job else missing_base(run, spec, has_checkpoint=bool(run.checkpoint_steps())))
    )
    if problems:
        raise InputError(*problems)
    if not allowed and not in_job and {gpu.uuid for gpu in placement.gpus} == set(spec.compute.gpus):
        return spec
    work = Workload(config, read_description(run.base_model), spec.data, spec.recipe)
    compute, estimate = resolve_compute(work, placement, machine)
    if not allowed:  # Or the user now says otherwise.
        compute = with_lessons(compute, spec.compute)
    elif not any(override.partition("=")[0] == "compute.kernels" for override in allowed):
        compute = compute.model_copy(update={"kernels_off": spec.compute.kernels_off})
    if run.checkpoint_steps():
        _require_reshardable(spec.compute, compute)
    return spec.model_copy(update={"config": config, "compute": compute, "estimate": estimate})


def ready_base(run: RunFolder, spec: RunSpec, has_checkpoint: bool) -> None:
    """Before each attempt, where copying the parent's model from another disk holds up no other run."""
    if problems := missing_base(run, spec, has_checkpoint):
        raise InputError(*problems)
    if not spec.model.revision:
        adopt_parent(run, spec, base_at_hand(spec.model, run.path), may_copy=True)


def missing_base(run: RunFolder, spec: RunSpec, has_checkpoint: bool) -> list[Problem]:
    """A full checkpoint is all that its run needs, and a hub model is downloaded again."""
    # An extension computes from the base the reference log-probabilities that it lacks.
    lacks_reference = spec.extension and spec.config.task_spec.has_reference and not run.reference.exists()
    is_needed = spec.recipe.adapter or lacks_reference or spec.config.grpo.beta or not has_checkpoint
    try:
        if Path(spec.model.name).is_absolute() and is_needed:
            find_base(spec.model, run.path)
    except NoBaseError as error:
        return [Problem("model.name", f"the run cannot go on, since {error}, or start a new run.")]
    return []


def _resumable_steps(run: RunFolder, spec: RunSpec) -> list[int]:
    return [info.step for info in list_checkpoints(run, spec) if info.resumable]


def lost_takeover(spec: RunSpec, resumable: Sequence[int]) -> list[Problem]:
    """Where another run would start again from its base, an extension would be another run than was asked for."""
    if not (extension := spec.extension) or max(resumable, default=0) >= extension.step:
        return []
    message = (
        f"the run extends {extension.parent_id} from step {extension.step:,}, and has no whole checkpoint with "
        "optimizer state from there on. Restore one from a copy, or extend that run again."
    )
    return [Problem("checkpoint", message)]


def compute_changes(before: RunSpec, after: RunSpec) -> str:
    """In words, if there are any."""
    old, new = (flattened(each.config.compute.model_dump(mode="json")) for each in (before, after))
    changed = [f"compute.{key} from {word(old[key])} to {word(new[key])}" for key in new if new[key] != old[key]]
    return listed(changed) if changed else ""


def requeue(run: RunFolder, spec: RunSpec, **changes: object) -> None:
    """Under the queue lock."""
    # Asked / ran speaks only of the latest attempt.
    if changed := compute_changes(run.spec(), spec):
        run.note("changed", max(run.checkpoint_steps(), default=0), f"The resume changed {changed}.")
    write_record(run.spec_file, spec)
    for request in (run.stop_file, run.pause_file, run.kill_file):
        request.unlink(missing_ok=True)
    unplaced = {"home": home_of(run), "waiting_for": None, "fewer_gpus": None}
    run.update_state(status="queued", ended_at=None, diagnosis=None, fix=[], slurm_job=None, **unplaced, **changes)


def revive(run: RunFolder) -> bool:
    """Under the queue lock. A Slurm job that ended early is left alone, since somebody most likely cancelled it."""
    try:
        state = run.state()
        if state.status != "interrupted" or state.slurm_job or restarts_left(run.spec(), state) <= 0:
            return False
        if original_of(run, state):  # A backup trains only when it is asked to.
            return False
    except InputError:
        return False
    try:
        spec = respecified(run, ())
    except InputError as error:
        run.update_state(diagnosis=f"It was interrupted, and could not be resumed. {error}")
        return False
    step = max(run.checkpoint_steps(), default=0)
    run.note("restart", step, "It had been interrupted, and was queued again when the console started.")
    requeue(run, spec, restarts=state.restarts + 1)
    return True


def _require_reshardable(old: Compute, new: Compute) -> None:
    if {old.strategy, new.strategy} & {"zero2", "zero3"} and (old.strategy, old.ranks) != (new.strategy, new.ranks):
        raise refusal(
            "compute.processes" if old.strategy == new.strategy else "compute.strategy",
            f"the optimizer state was saved by {old.ranks} under {old.strategy}, and DeepSpeed cannot reshard it for "
            f"{new.ranks} under {new.strategy}. Resume as it was, or start a new run from its model folder.",
        )


def restarts_left(spec: RunSpec, state: RunState) -> int:
    return spec.config.recovery.max_restarts - (state.restarts - state.restarts_forgiven)
