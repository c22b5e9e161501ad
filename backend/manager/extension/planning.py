"""What an extension would be: its checkpoint, config, recipe and schedule. It is quick, and changes nothing."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from trainwright.backend.checkpoints.manifest import TrainerState, read_manifest
from trainwright.backend.config.keys import KEYS, SECTIONS
from trainwright.backend.config.loading import load_config
from trainwright.backend.config.schema import RunConfig
from trainwright.backend.config.tasks import is_text_score, stored_metric
from trainwright.backend.errors import InputError, Problem, refusal
from trainwright.backend.manager.extension.rates import rates_in_words, some_steps, with_rates
from trainwright.backend.manager.run_info import RunDetails
from trainwright.backend.preflight.pacing.spacing import Spacer
from trainwright.backend.preflight.recipe import best_by, intervals, metric_function, rate_warnings, total_steps
from trainwright.backend.store.records import ACTIVE, Extension, Recipe, RunSpec
from trainwright.backend.store.summaries import CheckpointInfo
from trainwright.backend.units import counted, listed

_TOTALS = {"train.epochs", "train.steps"}
_RATES = {"train.learning_rate", "train.schedule", "train.warmup_steps"}
_INTERVALS = {"eval.every_steps", "checkpoint.every_steps", "checkpoint.every_epochs"}
_FREE_SECTIONS = ("compute", "eval", "checkpoint", "recovery", "report")
_WHY_FIXED = {
    "data": "the run goes on with the same tokens and validation rows",
    "seed": "it decides the order of the rows",
    "train.batch_size": "it decides the order of the rows",
    "task": "the weights and the optimizer state were trained for that task",
    "model": "the weights and the optimizer state belong to that model",
    "lora": "the weights and the optimizer state belong to the run's own method and adapter",
    "preference": "it scales the loss, so the curves would not join",
    "grpo": "it decides the samples and their rewards, so the curves would not join",
    "distill": "it decides the loss, so the curves would not join",
    "train": "the optimizer goes on as it was",
}
_NAME_ENDING = re.compile(r" \(to [\d.,e+-]+ (epoch|step)s?\)$")


class ExtensionPreview(BaseModel):
    parent_id: str
    step: int
    """That of the parent's checkpoint."""
    total_steps: int
    name: str
    schedule: str
    """The learning rate of the added steps, in words."""
    equals_longer_run: bool
    """Whether every step has the rate that it would have in one run of the new total, with the parent's warm-up."""
    rates: list[tuple[int, float]]
    """The added steps with their learning rates; of many, enough to draw them."""
    warnings: list[Problem]


@dataclass(frozen=True)
class ExtensionPlan:
    parent: RunDetails
    spec: RunSpec
    """Still with the parent's `compute`."""
    compute_overrides: list[str]
    preview: ExtensionPreview


def plan_extension(parent: RunDetails, overrides: Sequence[str], chosen: CheckpointInfo | None) -> ExtensionPlan:
    """Without a `chosen` checkpoint, from the newest that has its optimizer state."""
    start, old = _start(parent, chosen), parent.spec
    given = {override.partition("=")[0] for override in overrides}
    config = _config(old, overrides, given)
    recipe, spacing = _recipe(old, start.step, config, given), None
    if spacer := old.spacing and Spacer(config, recipe, old.spacing.costs, old.compute.device):
        recipe, spacing = spacer.spaced() if _is_spaced_anew(config, given) else spacer.kept()
    name = config.name if "name" in given and config.name else _name(old, config)
    # `auto`, or a share, would mean another warm-up under the new total.
    train = config.train.model_copy(update={"warmup_steps": recipe.warmup_steps})
    config = config.model_copy(update={"name": name, "train": train})
    progress, warnings = _patience(parent, start, config, recipe)
    warnings += rate_warnings(config) if "train.learning_rate" in given else []
    warnings += spacer.warnings() if spacer and _is_spaced_anew(config, given) else []
    if chosen is None and (newer := parent.checkpoints[-1].step) > start.step:
        message = f"step {newer:,} has no whole optimizer state, so the run goes on from step {start.step:,}."
        warnings.append(Problem("step", message))
    extension = Extension(
        parent_id=parent.info.id,
        step=start.step,
        schedule=rates_in_words(recipe, train.schedule, start.step),
        overrides=[each for each in overrides if each.partition("=")[0] in {*_TOTALS, *_RATES, "eval.patience"}],
        best_score=progress.best_score,
        evaluations_since_best=progress.evaluations_since_best,
    )
    spec = RunSpec(
        name=name,
        created_at=old.created_at,
        config=config,
        model=old.model,
        data=old.data,
        recipe=recipe,
        compute=old.compute,
        estimate=old.estimate,
        warnings=warnings,
        extension=extension,
        spacing=spacing,
    )
    preview = ExtensionPreview(
        parent_id=parent.info.id,
        step=start.step,
        total_steps=recipe.steps,
        name=name,
        schedule=extension.schedule,
        rates=[(step, recipe.rate(step, train.schedule)) for step in some_steps(recipe, start.step)],
        equals_longer_run=recipe.ramp is None,
        warnings=warnings,
    )
    return ExtensionPlan(parent, spec, [each for each in overrides if each.startswith("compute.")], preview)


def _start(parent: RunDetails, chosen: CheckpointInfo | None) -> CheckpointInfo:
    run = parent.info
    if run.status in ACTIVE:
        raise refusal(run.id, f"is {run.status}. Let it finish, or stop it, and then extend it.")
    if run.status == "damaged":
        raise refusal(run.id, f"is damaged, and cannot be extended as it is. {run.diagnosis}")
    with_state = [info for info in parent.checkpoints if info.resumable]
    if chosen.resumable if chosen else with_state:
        return chosen or with_state[-1]
    whole = [info for info in ([chosen] if chosen else parent.checkpoints) if info.ok is not False]
    steps = listed([f"{info.step:,}" for info in with_state], "or") if with_state else ""
    others = f" Extend it from step {steps}." if steps else ""
    if chosen and not whole:
        raise refusal(run.id, f"has a damaged checkpoint at step {chosen.step:,}. {chosen.problems[0]}{others}")
    if not whole:
        raise refusal(run.id, "has no whole checkpoint to go on from. Resume it, or start a new run.")
    newest = whole[-1]
    fate = "is damaged" if newest.state_problems else "was deleted"
    lack = f"cannot be extended from step {newest.step:,}, whose optimizer state {fate}.{others}"
    if run.method == "lora":
        what, start = "that adapter", shlex.quote(f"model.name={newest.model_dir}") + " model.revision=null"
    else:
        what, start = "that model", f"--from {shlex.quote(run.id)}:{newest.step}"
    command = f"trainwright config {shlex.quote(run.id)} > more.yaml && trainwright train more.yaml {start}"
    raise refusal(run.id, f"{lack} A new run can train {what} further, with a fresh optimizer: `{command}`.")


def _may_change(key: str) -> bool:
    section, dot, _ = key.partition(".")
    return key in {"name", *_TOTALS, *_RATES} or bool(dot and section in _FREE_SECTIONS)


def _config(old: RunSpec, overrides: Sequence[str], given: set[str]) -> RunConfig:
    """With the parent's `compute` section, which is resolved when the run is created."""
    problems, passed = [], []
    for override in overrides:
        key, equals, _ = override.partition("=")
        reason = _WHY_FIXED.get(key) or _WHY_FIXED.get(key.partition(".")[0])
        is_known = key in SECTIONS or any(f"{key}.".startswith(f"{each}.") for each in KEYS)  # A mapping has entries.
        if equals and key in ("train", *_FREE_SECTIONS):
            problems.append(Problem(key, f"is a section. Give each of its keys by itself, as {key}.KEY=VALUE."))
        elif equals and is_known and reason and not _may_change(key):
            message = f"cannot change in an extension, since {reason}. Start a new run from a checkpoint to change it."
            problems.append(Problem(key, message))
        else:
            passed.append(override)  # Loading explains what is misspelt.
    loaded = load_config(old.config.model_dump(), passed)
    config, problems = loaded.config, problems + loaded.problems
    if not problems and not any(getattr(config.train, key.partition(".")[2]) for key in given & _TOTALS):
        more = f"train.epochs={-(-old.recipe.steps // old.recipe.steps_per_epoch) + 1}"
        problems.append(Problem("train.epochs", "is missing. Give the new total, in epochs or train.steps.", (more,)))
    if "eval.patience" in given and config.eval.patience and not old.data.eval_rows and loaded.usable("eval.patience"):
        problems.append(Problem("eval.patience", "needs validation rows, and the run has none. Leave it out."))
    if problems:
        raise InputError(*problems)
    changed = ("name", "train", *(section for section in _FREE_SECTIONS if section != "compute"))
    return old.config.model_copy(update={section: getattr(config, section) for section in changed})


def _is_spaced_anew(config: RunConfig, given: set[str]) -> bool:
    """Patience counts evaluations, so a longer interval would change what it means."""
    return bool(given & _INTERVALS or not config.eval.patience)


def _recipe(old: RunSpec, step: int, config: RunConfig, given: set[str]) -> Recipe:
    per_epoch = old.recipe.steps_per_epoch
    if (steps := total_steps(config, per_epoch)) <= step:
        key, least = ("train.steps", 2 * step) if config.train.steps else ("train.epochs", step // per_epoch + 1)
        done = f"{counted(step, 'step')} ({_epochs(step / per_epoch)})"
        message = f"is the new total, and the checkpoint already has {done}. Give more than that."
        raise refusal(key, message, f"{key}={least}")
    changes: dict[str, object] = {"steps": steps}
    if _is_spaced_anew(config, given):
        changes["eval_every_steps"], changes["save_every_steps"] = intervals(config, steps, per_epoch)
    if "eval.metric" in given:
        metric, function = best_by(config, old.data), metric_function(config)
        changes |= {"metric": metric, "metric_sha256": function.sha256 if function else None}
        if metric == old.recipe.metric and changes["metric_sha256"] != old.recipe.metric_sha256:
            message = "has other code than the run was scored with, so the scores would not join. Rename the function."
            raise refusal("eval.metric", message)
        if not is_text_score(metric) and metric not in config.task_spec.given(old.data.multi_label).score_names:
            raise refusal("eval.metric", f"{config.eval.metric} is no score of this run. Use auto.", "eval.metric=auto")
        if is_text_score(metric) and not old.data.eval_rows:
            raise refusal("eval.metric", "needs validation rows, and the run has none. Leave it out.")
    recipe = old.recipe.model_copy(update=changes)
    _require_same_answers(old, config, recipe.metric)
    return with_rates(old, step, config, recipe, given)


def _require_same_answers(old: RunSpec, config: RunConfig, metric: str) -> None:
    """The best checkpoint and early stopping compare the new scores with the parent's."""
    if not (config.sampling or (is_text_score(metric) and metric in [each.name for each in old.metrics])):
        return
    before, after = (
        {
            "eval.max_new_tokens": each.max_new_tokens,
            "eval.max_generated_rows": min(each.max_generated_rows, old.data.eval_rows),
        }
        for each in (old.config.eval, config.eval)
    )
    message = (
        f"cannot change in an extension, since its {stored_metric(metric).title} would not compare with the earlier "
        "steps'. Leave it out, and evaluate the checkpoints afterwards."
    )
    if problems := [Problem(key, message) for key in before if before[key] != after[key]]:
        raise InputError(*problems)


def _epochs(count: float) -> str:
    return f"{count:.4g} epoch{'s' * (count != 1)}"


def _name(old: RunSpec, config: RunConfig) -> str:
    total = counted(config.train.steps, "step") if config.train.steps else _epochs(config.train.epochs or 1)
    return f"{_NAME_ENDING.sub('', old.name):.160} (to {total})"


def _patience(
    parent: RunDetails, start: CheckpointInfo, config: RunConfig, recipe: Recipe
) -> tuple[TrainerState, list[Problem]]:
    """Early stopping's count as one longer run would have it, unless that would end the run before its first step."""
    progress, old, metric = read_manifest(Path(start.dir)).progress, parent.spec, stored_metric(recipe.metric)
    if old.extension and old.extension.step == start.step:  # The checkpoint is still its own parent's.
        progress.take_over(old.extension)
    if recipe.metric != old.recipe.metric:
        progress = TrainerState()
        for evaluation in (each for each in parent.history.evaluations if each.step <= start.step):
            progress.count(evaluation.scores.get(metric.name), metric)
        progress.evaluations_since_best = 0
    elif start.scores and start.step == old.recipe.steps and not start.step % recipe.eval_every_steps:
        progress.count(start.scores.get(metric.name), metric)  # A run's last evaluation is not counted.
    if not (patience := config.eval.patience) or progress.evaluations_since_best < patience:
        return progress, []
    progress.evaluations_since_best = 0
    message = (
        f"had run out at step {start.step:,}, and is counted anew. The run ends early unless the validation "
        f"{metric.title} beats its best within {counted(patience, 'evaluation')}."
    )
    return progress, [Problem("eval.patience", message, ("eval.patience=null",))]
