"""Everything that can be known about a run before it starts, with all of its problems at once."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from trainwright.backend.config.loading import ConfigSource, load_config
from trainwright.backend.config.schema import RunConfig
from trainwright.backend.data.encoding import Encoder
from trainwright.backend.data.rows import find_files
from trainwright.backend.errors import InputError, Problem, disk_problem
from trainwright.backend.preflight.compute import memory_warnings, place, resolve_compute
from trainwright.backend.preflight.data import (
    PreparedData,
    blamed_on,
    check_first_row,
    data_warnings,
    prepare_data,
    read_template,
)
from trainwright.backend.preflight.machine import machine_for
from trainwright.backend.preflight.memory import Workload
from trainwright.backend.preflight.models import describe_into, description_folder, locate_model
from trainwright.backend.preflight.recipe import resolve_adapter, resolve_max_length, resolve_recipe
from trainwright.backend.preflight.versions import version_problems
from trainwright.backend.store.model_description import ModelSource, read_description
from trainwright.backend.store.records import Compute, DataSummary, Estimate, Recipe
from trainwright.backend.telemetry.host import free_disk_bytes
from trainwright.backend.units import size


class CheckReport(BaseModel):
    ok: bool = False
    errors: list[Problem] = []
    warnings: list[Problem] = []
    data: DataSummary | None = None
    recipe: Recipe | None = None
    compute: Compute | None = None
    estimate: Estimate | None = None


@dataclass(frozen=True)
class Plan:
    """A run that is ready to be created."""

    config: RunConfig
    source: ModelSource
    model_folder: Path
    encoder: Encoder
    data: PreparedData
    recipe: Recipe
    compute: Compute
    estimate: Estimate


@contextmanager
def _collected(report: CheckReport) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        report.errors += error.problems
    except OSError as error:
        report.errors.append(disk_problem(error))


def preflight(
    source: ConfigSource, overrides: Sequence[str], runs_dir: Path, cache: Path, glance: bool = False
) -> tuple[CheckReport, Plan | None]:
    """A `glance` reads only the start of large files, and its plan must not be started."""
    report = CheckReport()
    with _collected(report):
        plan = _plan(source, overrides, cache, glance, report)
        if plan and (free := free_disk_bytes(runs_dir)) < plan.estimate.checkpoint_bytes:
            needed = size(plan.estimate.checkpoint_bytes)
            message = (
                f"one takes {needed}, but the disk of {runs_dir} has {size(free)} free. Make room, or use --runs-dir."
            )
            report.errors.append(Problem("checkpoint", message))
        report.ok = not report.errors
        return report, plan if report.ok else None
    return report, None


def _plan(
    source: ConfigSource, overrides: Sequence[str], cache: Path, glance: bool, report: CheckReport
) -> Plan | None:
    loaded = load_config(source, overrides)
    config = loaded.config
    machine = machine_for(config.compute)
    placement = place(config.compute, machine)
    report.errors += (
        loaded.problems + placement.errors + version_problems(config.compute.strategy in ("zero2", "zero3"))
    )
    report.warnings += placement.warnings

    files: dict[str, list[Path]] = {}
    for key, patterns in (("data.train", config.data.train), ("data.eval", config.data.eval)):
        for pattern in patterns if patterns and loaded.usable(key) else ():
            with _collected(report), blamed_on(key):
                found = find_files([pattern])
                if loaded.usable("task"):
                    check_first_row(found[0], config.task)
                files[key] = list(dict.fromkeys([*files.get(key, ()), *found]))
    for shared in sorted(set(files.get("data.train", ())) & set(files.get("data.eval", ())))[:1]:
        message = f"{shared} is training data too, so its score would mean nothing. Keep it out of data.train."
        report.errors.append(Problem("data.eval", message))
    template = None
    with _collected(report):
        template = read_template(config)
    if not loaded.usable("model.name"):
        return None
    model_source = locate_model(config.model)

    # Describing a model takes seconds, for which mistakes that are already known should not wait.
    folder = description_folder(model_source, config, cache)
    if report.errors and not folder.exists():
        return None
    describe_into(folder, model_source, config)
    model = read_description(folder)
    adapter = None
    with _collected(report):
        adapter = resolve_adapter(config.lora, model, config.task) if config.lora else None
    max_length = resolve_max_length(config, model)
    if "data.train" not in files or not loaded.usable("task"):
        return None
    with blamed_on("model.chat_template"):
        encoder = Encoder(folder, model, config.task, max_length, template)
    data = prepare_data(config, files, encoder, cache, glance or bool(report.errors))
    if report.errors:
        return None

    recipe = resolve_recipe(config, model, adapter, encoder, data.summary)
    compute, estimate = resolve_compute(Workload(config, model, data.summary, recipe), placement, machine)
    report.data, report.recipe, report.compute, report.estimate = data.summary, recipe, compute, estimate
    report.warnings += data_warnings(config, data, max_length) + memory_warnings(estimate)
    if not recipe.learning_rate or (recipe.learning_rate > 0.05 and config.train.optimizer == "adamw"):
        message = (
            f"{recipe.learning_rate:g} will "
            f"{'most likely diverge' if recipe.learning_rate else 'learn nothing'}. Try auto."
        )
        report.warnings.append(Problem("train.learning_rate", message))
    if recipe.warmup_steps >= recipe.steps and not data.partial:
        message = f"the run ends after {recipe.steps:,} steps, before the rate reaches its peak. Shorten the warm-up."
        report.warnings.append(Problem("train.warmup_steps", message))
    return Plan(config, model_source, folder, encoder, data, recipe, compute, estimate)
