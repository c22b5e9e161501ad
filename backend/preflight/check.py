"""Everything that can be known about a run before it starts, with all of its problems at once."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel

from trainwright.backend.checkpoints.base.contents import left_out
from trainwright.backend.config.loading import NEEDS_LORA, ConfigSource, LoadedConfig, load_config
from trainwright.backend.config.schema import RunConfig
from trainwright.backend.data.holds import Hold
from trainwright.backend.data.rows import blamed_on
from trainwright.backend.data.sources import Files
from trainwright.backend.data.tokenize.encoding import Encoder
from trainwright.backend.data.tokenize.ingestion import OnProgress
from trainwright.backend.data.tokenize.vocabulary import Tokens
from trainwright.backend.errors import InputError, Problem, disk_problem, not_utf8, refusal, spelt_out
from trainwright.backend.preflight.activations import activation_warnings
from trainwright.backend.preflight.compute import Placement, place, quantization_problems, resolve_compute
from trainwright.backend.preflight.data import (
    PreparedData,
    layout_of,
    make_encoder,
    prepare_data,
    read_template,
    row_problems,
)
from trainwright.backend.preflight.data_warnings import data_warnings, metric_warnings
from trainwright.backend.preflight.embeddings import untrained_tokens
from trainwright.backend.preflight.feedback.frozen import find_frozen, length_problems
from trainwright.backend.preflight.feedback.rewards import check_rewards
from trainwright.backend.preflight.fitting import memory_warnings
from trainwright.backend.preflight.hardware.cards import occupancy
from trainwright.backend.preflight.hardware.kernels import kernels_in_words
from trainwright.backend.preflight.hardware.machine import Machine, machine_for, with_torch
from trainwright.backend.preflight.hardware.versions import version_problems
from trainwright.backend.preflight.lora.continuing import continued_adapter, continuing_warnings, with_own_settings
from trainwright.backend.preflight.lora.locating import locate
from trainwright.backend.preflight.lora.targets import adapter_warnings, resolve_adapter
from trainwright.backend.preflight.memory import Workload, estimate_memory
from trainwright.backend.preflight.models import (
    describe_into,
    description_folder,
    model_warnings,
    scratch_problems,
)
from trainwright.backend.preflight.pacing.batch import batch_warnings
from trainwright.backend.preflight.pacing.costs import likely_costs
from trainwright.backend.preflight.pacing.spacing import Spacer
from trainwright.backend.preflight.published import as_published, published_problems, published_warnings
from trainwright.backend.preflight.recipe import metric_function, rate_warnings, resolve_recipe
from trainwright.backend.preflight.sources import epoch_warnings, find_data, shared_files
from trainwright.backend.scoring.rewards.functions import reward_functions
from trainwright.backend.store.model_description import ModelDescription, ModelSource, read_description
from trainwright.backend.store.records import Adapter, Compute, DataSummary, Estimate, Recipe, Rehearsal, Spacing
from trainwright.backend.telemetry.host import free_disk_bytes
from trainwright.backend.units import size

OnPlaced = Callable[[RunConfig, Placement, Machine], None]
"""Told of the devices before the model and the data are looked at."""


class CheckReport(BaseModel):
    ok: bool = False
    errors: list[Problem] = []
    warnings: list[Problem] = []
    data: DataSummary | None = None
    recipe: Recipe | None = None
    compute: Compute | None = None
    kernels: str | None = None
    """In words."""
    left_out: list[str] = []
    """What the base model has and checkpoints will not, in words."""
    estimate: Estimate | None = None
    free_disk_bytes: int | None = None
    rehearsal: Rehearsal | None = None
    spacing: Spacing | None = None


@dataclass(frozen=True)
class Plan:
    """A run that is ready to be created."""

    config: RunConfig
    source: ModelSource
    model_folder: Path
    files: Files
    encoder: Encoder
    data: PreparedData
    recipe: Recipe
    compute: Compute
    estimate: Estimate
    warnings: list[Problem]
    """All of the report's."""
    hold: Hold | None = None
    """Keeps `clean` from its tokens, uploads and starting point until it is submitted or dropped."""
    spacing: Spacing | None = None


@contextmanager
def _collected(report: CheckReport) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        report.errors += error.problems
    except OSError as error:
        report.errors.append(disk_problem(error))


def preflight(
    source: ConfigSource,
    overrides: Sequence[str],
    runs_dir: Path,
    cache: Path,
    glance: bool = False,
    progress: OnProgress | None = None,
    in_sweep: bool = False,
    on_placed: OnPlaced | None = None,
) -> tuple[CheckReport, Plan | None]:
    """A `glance` reads only the start of large files, and its plan must not be started."""
    report = CheckReport()
    with _collected(report), ExitStack() as unless_planned:
        hold = unless_planned.enter_context(Hold.on_inputs(runs_dir, cache))
        plan = _plan(source, overrides, runs_dir, cache, glance, progress, report, in_sweep, on_placed)
        report.kernels = kernels_in_words(plan.config.compute, plan.compute) if plan else None
        free = report.free_disk_bytes = free_disk_bytes(runs_dir)
        errors, warnings = disk_problems(plan.estimate, free, runs_dir) if plan else ([], [])
        report.errors += errors
        report.warnings += warnings
        report.ok = not report.errors
        if plan and report.ok:
            unless_planned.pop_all()
            return report, replace(plan, warnings=list(report.warnings), hold=hold)
    return report, None


def disk_problems(estimate: Estimate, free: int, runs_dir: Path) -> tuple[list[Problem], list[Problem]]:
    """Errors and warnings."""
    if free < estimate.checkpoint_bytes:
        needed = size(estimate.checkpoint_bytes)
        message = f"one takes {needed}, but the disk of {runs_dir} has {size(free)} free. Make room there."
        return [Problem("checkpoint", message)], []
    message = (
        f"those that are kept take {size(estimate.disk_bytes)} with the next one, but the disk has "
        f"{size(free)} free, so the run would stop on the way. Make room, or keep fewer."
    )
    return [], [Problem("checkpoint", message)] * (free < estimate.disk_bytes)


def _plan(
    source: ConfigSource,
    overrides: Sequence[str],
    runs_dir: Path,
    cache: Path,
    glance: bool,
    progress: OnProgress | None,
    report: CheckReport,
    in_sweep: bool = False,
    on_placed: OnPlaced | None = None,
) -> Plan | None:
    for path in map(str, (runs_dir, cache)):
        if spelt_out(path) != path:
            raise refusal("workspace", not_utf8(path))
    loaded = load_config(source, overrides)
    config = loaded.config
    machine = machine_for(config.compute)
    if config.compute.devices != "cpu":
        with _collected(report):
            machine = with_torch(machine, cache)
        if config.compute.launcher == "local" and not config.compute.share_devices:
            machine = replace(machine, taken=occupancy(runs_dir, machine.gpus))
    placement = place(config.compute, machine)
    report.errors += loaded.problems + placement.errors
    report.errors += version_problems(config.compute.strategy in ("zero2", "zero3"))
    report.errors += quantization_problems(config, machine)
    report.warnings += placement.warnings + missing_trackers(config)
    with _collected(report):
        metric_function(config)
    with _collected(report):
        reward_functions(config)
    if on_placed and not report.errors:
        on_placed(config, placement, machine)

    files = _find_data(loaded, runs_dir, cache, glance, report)
    known = None
    with _collected(report):
        known = _know_model(loaded, machine, cache, report)
    if not known or "train" not in files:
        report.errors += row_problems(config, files, cache) if loaded.usable("task", "data.encoding") else []
        return None
    config, model_source, folder, model, adapter, encoder = known
    frozen = None
    with _collected(report):
        if not report.errors:
            frozen, warnings = find_frozen(config, folder, runs_dir, cache)
            report.warnings += warnings
    data = prepare_data(config, files, encoder, cache, glance or bool(report.errors), progress)
    if not report.errors:
        report.errors += _vision_problems(config, model, data)
    if report.errors:
        return None
    rewards = check_rewards(config, data.read.values())
    report.errors += rewards.errors
    report.warnings += rewards.warnings
    too_long = length_problems(config, frozen, data.summary.longest_row)
    (report.errors if config.distill.teacher else report.warnings).extend(too_long)
    if report.errors:
        return None

    recipe = resolve_recipe(config, model, adapter, encoder, data.summary)
    recipe.frozen_model, recipe.reward_fields = frozen, rewards.fields
    work = Workload(config, model, data.summary, recipe)
    compute, estimate = resolve_compute(work, placement, machine)
    costs = likely_costs(work, compute, placement.gpus, data.held_out, estimate.checkpoint_bytes)
    spacer = Spacer(config, recipe, costs, compute.device, in_sweep)
    recipe, report.spacing = spacer.spaced()
    work = replace(work, recipe=recipe)
    estimate = estimate_memory(work, compute, estimate.available_bytes)  # Fewer saves may take less disk.
    report.data, report.recipe, report.compute, report.estimate = data.summary, recipe, compute, estimate
    report.warnings += published_warnings(work, compute)
    report.warnings += model_warnings(model) + adapter_warnings(adapter, model)
    report.left_out, warnings = left_out(folder, config.model.from_scratch)
    report.warnings += warnings + data_warnings(config, data, encoder.max_length)
    report.warnings += metric_warnings(config, data, encoder)
    report.warnings += epoch_warnings(config, data.summary, encoder.max_length)
    report.warnings += memory_warnings(work, encoder, machine, estimate)
    report.warnings += activation_warnings(work, compute, machine.memory_bytes)
    if not (adapter and adapter.embedding_rows):  # Or the base's embeddings are not the ones in use.
        report.warnings += _frozen_blank_tokens(config, model_source, model, encoder, data)
    report.warnings += rate_warnings(config) + batch_warnings(work, compute, data.partial)
    report.warnings += [] if data.partial else spacer.warnings()
    if recipe.warmup_steps >= recipe.steps and not data.partial:
        message = f"the run ends after {recipe.steps:,} steps, before the rate reaches its peak. Shorten the warm-up."
        report.warnings.append(Problem("train.warmup_steps", message))
    plan = Plan(config, model_source, folder, files, encoder, data, recipe, compute, estimate, report.warnings)
    return replace(plan, spacing=report.spacing)


class _KnownModel(NamedTuple):
    config: RunConfig
    """With what the way in which the model was published implies."""
    source: ModelSource
    folder: Path
    description: ModelDescription
    adapter: Adapter | None
    encoder: Encoder


def _know_model(loaded: LoadedConfig, machine: Machine, cache: Path, report: CheckReport) -> _KnownModel | None:
    """None if an error in the report leaves no way to tokenize."""
    config = loaded.config
    with _collected(report):
        read_template(config)
    if not loaded.usable("model.name"):
        return None
    source, start = locate(config.model)
    if start:
        config = with_own_settings(config, start)
        report.errors = [error for error in report.errors if error != NEEDS_LORA]
    errors, warnings = scratch_problems(config.model)
    report.errors += errors
    report.warnings += warnings

    # Describing a model takes seconds, for which a mistyped setting should not wait. Mending data takes longer.
    folder = description_folder(source, config, cache, start.folder if start else None)
    is_mistyped = any(error in loaded.problems or not error.key.startswith("data.") for error in report.errors)
    if is_mistyped and not folder.exists():
        return None
    describe_into(folder, source, config, start.folder if start else None)
    model = read_description(folder)
    config = as_published(config, model)
    found = published_problems(config, model) or quantization_problems(config, machine)
    report.errors += [problem for problem in found if problem not in report.errors]
    adapter = None
    with _collected(report):
        if start:
            config, adapter = continued_adapter(config, start, model, folder)
            report.warnings += continuing_warnings(config, folder)
        else:
            adapter = resolve_adapter(config, model)
    if not loaded.usable("task") or any(error.key == "model.chat_template" for error in report.errors):
        return None
    return _KnownModel(config, source, folder, model, adapter, make_encoder(config, folder, model))


def _vision_problems(config: RunConfig, model: ModelDescription, data: PreparedData) -> list[Problem]:
    if not config.model.train_vision or (model.vision_towers and (data.summary.rows_with_images or data.partial)):
        return []
    cause = "no training row has an image" if model.vision_towers else f"{model.architecture} has no vision tower"
    message = f"{cause}, so there is nothing for it to train. Turn it off."
    return [Problem("model.train_vision", message, ("model.train_vision=false",))]


def missing_trackers(config: RunConfig) -> list[Problem]:
    installed = [name for name in config.report.trackers if find_spec(name)]
    return [
        Problem(
            "report.trackers",
            f"{name} is not installed, so the run would go on without it. Run `pip install {name}`.",
            (f"report.trackers=[{', '.join(installed)}]",),
        )
        for name in config.report.trackers
        if name not in installed
    ]


def _find_data(loaded: LoadedConfig, runs_dir: Path, cache: Path, glance: bool, report: CheckReport) -> Files:
    config = loaded.config
    splits = [split for split in config.data.by_split if loaded.usable(f"data.{split}")]
    search = find_data(config.data, splits, runs_dir, cache, excerpt=glance)
    report.errors += search.errors
    report.warnings += search.warnings
    files: Files = {}
    for split, sources in search.files.items():
        for source in sources:
            with _collected(report), blamed_on(f"data.{split}"):
                if loaded.usable("task") and (question := layout_of(source, config.variant, config).question):
                    with source.advised():
                        raise question
                files.setdefault(split, []).append(source)
    report.errors += shared_files(files)
    return files


def _frozen_blank_tokens(
    config: RunConfig, source: ModelSource, model: ModelDescription, encoder: Encoder, data: PreparedData
) -> list[Problem]:
    tokens = encoder.vocabulary
    if not (config.lora and encoder.chat and isinstance(tokens, Tokens)) or config.lora.train_embeddings:
        return []
    used = tokens.added.keys() & set(np.unique(data.train.ids[: 1 << 20]).tolist())
    if not (blank := untrained_tokens(source, model, used, tokens.added)):
        return []
    message = (
        f"this model has never learned {', '.join(tokens.added[token] for token in blank):.200}, which the chats use, "
        "and LoRA leaves embeddings frozen, so it may not learn to write them. Train them too, or set "
        "model.chat_template to plain."
    )
    return [Problem("lora.train_embeddings", message, ("lora.train_embeddings=true",))]
