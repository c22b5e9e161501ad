"""Checking every combination of a sweep: at a glance, from the config alone, or as `train` would."""

import hashlib
import json
import os
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from trainwright.backend.checkpoints.verify.model_files import ADAPTER_CONFIG_FILE
from trainwright.backend.config.documents import Document, flattened
from trainwright.backend.config.loading import NEEDS_LORA, ConfigSource, auto_rate, load_config
from trainwright.backend.config.schema import LoraConfig, ModelConfig, RunConfig
from trainwright.backend.config.tasks import stored_metric
from trainwright.backend.data.tokenize.ingestion import OnProgress
from trainwright.backend.errors import InputError, Problem, refusal
from trainwright.backend.manager.comparison import Scored, settings_in_effect, unfairness, validation_in
from trainwright.backend.manager.scheduling.submission import spec_of
from trainwright.backend.manager.sweeps.grid import (
    MOST_RUNS,
    Axis,
    Values,
    Vary,
    draws,
    grid_size,
    in_words,
    labels_of,
    read_axes,
    run_name,
    whole_grid,
)
from trainwright.backend.manager.sweeps.summaries import Combination, SweepCheck
from trainwright.backend.preflight.check import Plan, preflight
from trainwright.backend.preflight.lora.locating import locate
from trainwright.backend.store.model_description import ModelSource
from trainwright.backend.store.records import RunSpec
from trainwright.backend.store.run_folder.membership import Sweep
from trainwright.backend.store.seals import hashing_once
from trainwright.backend.telemetry.host import free_disk_bytes
from trainwright.backend.units import counted, first_listed, listed, size

_NAMED = 4


@dataclass(frozen=True)
class Asked:
    config: ConfigSource
    vary: Vary
    overrides: Sequence[str] = ()
    random: int | None = None
    random_seed: int | None = None
    prune: bool = False


@dataclass
class Candidate:
    """A run that the sweep is to have."""

    values: Values
    config: ConfigSource
    overrides: list[str]
    name: str = ""
    fingerprint: str | None = None
    """The same for two that would be trained alike, as far as that is known yet."""
    errors: list[Problem] = field(default_factory=list)
    warnings: list[Problem] = field(default_factory=list)

    @property
    def words(self) -> str:
        return in_words(labels_of(self.values))


@dataclass
class Outline:
    sweep: Sweep
    candidates: list[Candidate]
    errors: list[Problem] = field(default_factory=list)
    """With `warnings`, those of the sweep as a whole."""
    warnings: list[Problem] = field(default_factory=list)
    beside: list[Scored] = field(default_factory=list)
    """Runs that the sweep has already, with which the new ones must be comparable."""

    def checked(self) -> SweepCheck:
        every = self.candidates
        errors = _told_once(every, [each.errors for each in every]) + self.errors
        return SweepCheck(
            ok=not errors,
            errors=errors,
            warnings=self.warnings + _told_once(every, [each.warnings for each in every]),
            varied=list(self.sweep.vary),
            combinations=[
                Combination(name=each.name, values=labels_of(each.values), overrides=_overrides(each.values))
                for each in every
            ],
        )

    def drop_repeats(self) -> None:
        """A value that only repeats another is a slip. Where two keys just meet, one run does for both."""
        first, kept, repeats = dict[str, Candidate](), [], []
        for each in self.candidates:
            if each.fingerprint and first.setdefault(each.fingerprint, each) is not each:
                repeats.append((each, first[each.fingerprint]))
            else:
                kept.append(each)
        self.candidates, used = kept, [each.values for each in kept]
        for each, other in repeats:
            differing = [key for key, choice in each.values.items() if choice != other.values[key]]
            idle = [key for key in differing if all(each.values[key] != values[key] for values in used)]
            if idle and not self.sweep.random:
                ours, theirs = each.values[idle[0]].label, other.values[idle[0]].label
                problem = Problem(idle[0], f"{theirs} and {ours} would train the same run. Keep one of the two.")
                self.errors += [problem] * (problem not in self.errors)
            else:
                self.warnings.append(Problem("vary", f"{each.words} is left out: it is the same as {other.words}."))


def _overrides(values: Values) -> list[str]:
    return [f"{key}={choice.text}" for key, choice in values.items()]


def outline(asked: Asked, sweep_id: str) -> Outline:
    """It reads nothing but the config. Raises what leaves no combinations to speak of."""
    config, axes = load_config(asked.config, asked.overrides).config, read_axes(asked.vary)
    _require_sense(asked, axes)
    grid, keys = whole_grid(axes) if asked.random is None else None, [axis.key for axis in axes]
    pin = [] if "data.split_seed" in keys else [f"data.split_seed={config.split_seed}"]

    def candidate(values: Values) -> Candidate:
        overrides = [*asked.overrides, *pin, *_overrides(values)]
        loaded = load_config(asked.config, overrides)
        refused = {key: values[key].text for key in keys for each in loaded.problems if _overlap(each.key, key)}
        fingerprint = _hashed(_as_asked(loaded.config) | refused)
        errors = [each for each in loaded.problems if each != NEEDS_LORA]  # The model may be an adapter.
        return Candidate(values, asked.config, overrides, fingerprint=fingerprint, errors=errors)

    seed = None if asked.random is None else config.seed if asked.random_seed is None else asked.random_seed
    candidates = [*map(candidate, grid)] if grid else _drawn(map(candidate, draws(axes, seed or 0)), asked.random or 0)
    first = load_config(asked.config, candidates[0].overrides).config
    model = "models" if "model.name" in keys else Path(first.model.name).name
    data = "several data sets" if "data.train" in keys else Path(first.data.by_split["train"][0].path).stem
    sweep = Sweep(
        id=sweep_id,
        name=config.name or f"{model} on {data}",
        created_at=time.time(),
        config_name=config.name,
        vary={axis.key: axis.asked for axis in axes},
        random=asked.random,
        random_seed=seed,
        prune=asked.prune,
    )
    found = Outline(sweep, candidates)
    found.drop_repeats()
    for number, each in enumerate(found.candidates, 1):
        each.name = run_name(config.name, each.values, number)
    return found


def _overlap(one: str, other: str) -> bool:
    """Whether they are the same key, or one is the other's section."""
    return f"{one}.".startswith(f"{other}.") or f"{other}.".startswith(f"{one}.")


def _require_sense(asked: Asked, axes: Sequence[Axis]) -> None:
    fixed, count, problems = {each.partition("=")[0] for each in asked.overrides}, grid_size(axes), []
    for axis in axes:
        if axis.key in fixed:
            problems.append(Problem(axis.key, "is both varied and set by an override. Keep one of the two."))
        texts = [choice.text for choice in axis.values] if isinstance(axis.values, list) else []
        if len(set(texts)) < len(texts):
            twice = next(text for text in texts if texts.count(text) > 1)
            problems.append(Problem(axis.key, f"has {twice:.80} twice. Keep one; to repeat a run, vary seed."))
    if count == 1:
        problems.append(Problem(axes[0].key, "has one value, which makes one run. Give several, between commas."))
    elif asked.random is not None and not 1 <= asked.random <= min(MOST_RUNS, count):
        cause = f"there are {count:,} combinations" if count < MOST_RUNS else f"a sweep may have {MOST_RUNS} runs"
        problems.append(Problem("random", f"is {asked.random:,}, and {cause}. Use 1 to {min(MOST_RUNS, count)}."))
    if asked.random is None and asked.random_seed is not None:
        problems.append(Problem("random_seed", "would be ignored by a whole grid. Draw at random, or remove it."))
    if problems:
        raise InputError(*problems)


def _drawn(candidates: Iterable[Candidate], count: int) -> list[Candidate]:
    distinct: dict[str | None, Candidate] = {}
    for each in candidates:
        distinct.setdefault(each.fingerprint, each)
        if len(distinct) == count:
            return list(distinct.values())
    message = f"is {count:,}, but only {counted(len(distinct), 'combination')} can be told apart. Draw fewer."
    raise refusal("random", message)


def likely_auto_rate(config: RunConfig) -> float:
    """An adapter as the model makes a LoRA run without a `lora` section."""
    is_lora = config.lora or _is_adapter(config.model)
    return auto_rate(config.model_copy(update={"lora": LoraConfig()}) if is_lora else config)[0]


def _is_adapter(model: ModelConfig) -> bool:
    """A folder tells at a glance, and for an id the hub is asked."""
    if Path(model.name).is_absolute():
        return os.path.isfile(Path(model.name, ADAPTER_CONFIG_FILE))  # noqa: PTH113  # Any text may come.
    try:
        return locate(ModelConfig(name=model.name, revision=model.revision), to_train=False)[1] is not None
    except InputError as error:
        return error.problems[0].key == "model.base"  # It is one, and its base is not where it says.


def named_model(spec: RunSpec) -> ModelSource:
    """What `model.name` stood for: the base model, or an adapter on it."""
    return (spec.recipe.adapter and spec.recipe.adapter.start) or spec.model


def _as_asked(config: RunConfig) -> Document:
    """With the `auto`s that need neither the model nor the data."""
    values = flattened(config.model_dump(mode="json"))
    if config.train.learning_rate == "auto" and (config.lora or Path(config.model.name).is_absolute()):
        values["train.learning_rate"] = likely_auto_rate(config)
    if config.lora and config.lora.alpha == "auto":
        values["lora.alpha"] = 2.0 * config.lora.rank
    return values


def _fingerprint(spec: RunSpec, varied: Collection[str]) -> str:
    """By what its settings came to, and by the contents of its data."""
    values, adapter, config = settings_in_effect(spec), spec.recipe.adapter, spec.config
    # What these come to depends on which devices are free at the moment.
    asked = flattened(config.compute.model_dump(mode="json"), "compute.")
    values |= {key: value for key, value in asked.items() if key not in varied}
    if config.data.eval and config.task_spec.head != "masked_lm":
        values["data.split_seed"] = None
    values |= {"name": None, "train.epochs": None, "train.steps": spec.recipe.steps}
    values |= {"model.revision": named_model(spec).revision, "lora.targets": adapter and sorted(adapter.targets)}
    values["data.eval_fraction"] = spec.data.eval_rows
    for split, sources in config.data.by_split.items():
        files = spec.data.train_files if split == "train" else spec.data.eval_files
        items = [item.model_dump(exclude={"path"}) for item in sources]
        values[f"data.{split}"] = items, [file.sha256 for file in files]
    return _hashed(values)


def _hashed(values: Document) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]


def _told_once(candidates: Sequence[Candidate], found: Sequence[Sequence[Problem]]) -> list[Problem]:
    """Each with the combinations that have it, unless all do."""
    having: dict[Problem, list[Candidate]] = {}
    for candidate, problems in zip(candidates, found, strict=True):
        for problem in dict.fromkeys(problems):
            having.setdefault(problem, []).append(candidate)
    told = []
    for problem, some in having.items():
        # An override of a key that varies would be refused.
        is_mendable = not any(each.partition("=")[0] in some[0].values for each in problem.fix)
        where = "" if len(some) == len(candidates) else f" (With {_what_they_share(some, candidates)}.)"
        told.append(Problem(problem.key, problem.message + where, problem.fix if is_mendable else ()))
    return told


def _what_they_share(some: Sequence[Candidate], every: Sequence[Candidate]) -> str:
    def having(key: str, runs: Sequence[Candidate]) -> bool:
        return all(each.values[key] == some[0].values[key] for each in runs)

    shared = {key: choice for key, choice in some[0].values.items() if having(key, some) and not having(key, every)}
    if sum(all(each.values[key] == choice for key, choice in shared.items()) for each in every) == len(some):
        return listed(f"{key}={choice.label}" for key, choice in shared.items())
    return first_listed([f"“{each.words}”" for each in some], _NAMED)


def incomparable(runs: Sequence[Scored]) -> Problem | None:
    """Why these runs' best checkpoints cannot be ranked, with the key that could mend it."""
    if unscored := sum(not run.spec.data.eval_rows for run in runs):
        who = "the runs have" if unscored == len(runs) else "some of the runs have"
        return Problem("data.eval", f"{who} no validation rows. Set data.eval, or raise data.eval_fraction")
    if len(tasks := dict.fromkeys(run.spec.config.task for run in runs)) > 1:
        return Problem("task", f"their tasks differ ({listed(tasks)}), so their scores measure different things")
    if len(metrics := dict.fromkeys(stored_metric(run.spec.recipe.metric) for run in runs)) > 1:
        titles = listed(metric.title for metric in metrics)
        return Problem("eval.metric", f"they pick their best checkpoints by different scores ({titles})")
    if not (cause := unfairness(runs, next(iter(metrics)))):
        return None
    if len({run.validation and run.validation.rows for run in runs}) > 1 and not runs[0].spec.config.data.eval:
        return Problem("data.eval", f"{cause}. Set data.eval, to score all on one file")
    return Problem("vary", cause)


def _judge_together(found: Outline, scored: Sequence[Scored], free_bytes: int) -> None:
    """What no one combination shows."""
    every = [*found.beside, *scored]
    found.errors += _changed_inputs([run.spec for run in every])
    if cause := incomparable(every):
        if found.beside and not incomparable(found.beside):
            found.errors.append(replace(cause, message=f"the new runs could not be ranked, since {cause.message}."))
        elif found.sweep.prune:
            found.errors.append(Problem("prune", f"cannot tell the poor runs, since {cause.message}."))
        else:
            found.warnings.append(replace(cause, message=f"the sweep can name no winner, since {cause.message}."))
    needed = sum(run.spec.estimate.disk_bytes - run.spec.estimate.checkpoint_bytes for run in scored)
    if needed > free_bytes:
        message = (
            f"those that the {len(scored)} runs keep take {size(needed)}, but the disk has {size(free_bytes)} free, so "
            "later runs would fail. Make room, or keep fewer."
        )
        found.warnings.append(Problem("checkpoint", message))


def _changed_inputs(specs: Sequence[RunSpec]) -> list[Problem]:
    """One name must stand for the same contents in all runs."""
    contents: dict[tuple[str, str], set[str | None]] = {}
    for spec in specs:
        for model in (spec.model, named_model(spec)):
            contents.setdefault(("model.name", model.name), set()).add(model.fingerprint)
        for key, files in (("data.train", spec.data.train_files), ("data.eval", spec.data.eval_files)):
            for file in files:
                contents.setdefault((key, file.path), set()).add(file.sha256)
    message = "has changed since the sweep's first run was checked, so the runs would differ in that too."
    return [
        Problem(key, f"{name} {message} Start a new sweep.") for (key, name), seen in contents.items() if len(seen) > 1
    ]


@dataclass(frozen=True)
class Examiner:
    """The whole check of each combination. All after the first find their tokens and their model in the cache."""

    root: Path
    cache: Path
    say: Callable[[str], None] | None = None
    on_progress: OnProgress | None = None

    def examine(self, found: Outline, take: Callable[[Candidate, Plan], None] | None = None) -> None:
        """`take` gets each plan until there is an error. None is kept, since each holds a tokenizer and all rows."""
        scored, commits = list[Scored](), dict[tuple[str, str | None], str | None]()
        with hashing_once():
            for number, each in enumerate(found.candidates, 1):
                if self.say:
                    self.say(f"Checking {number} of {len(found.candidates)}: {each.words}.")
                if plan := self._plan(each, commits):
                    spec, held_out = spec_of(plan, each.name), plan.data.held_out
                    each.fingerprint = _fingerprint(spec, found.sweep.vary)
                    scored.append(Scored(spec, validation_in(held_out.table) if held_out else None))
                    if take and not (found.errors or any(other.errors for other in found.candidates)):
                        take(each, plan)
        found.drop_repeats()
        if scored:
            _judge_together(found, scored, free_disk_bytes(self.root))

    def _plan(self, candidate: Candidate, commits: dict[tuple[str, str | None], str | None]) -> Plan | None:
        """The hub is asked for a model's commit once, so all runs have the same."""
        model = load_config(candidate.config, candidate.overrides).config.model
        commit = commits.get((model.name, model.revision))
        overrides = [*candidate.overrides, *[f"model.revision={commit}"] * bool(commit)]
        report, plan = preflight(
            candidate.config, overrides, self.root, self.cache, progress=self.on_progress, in_sweep=True
        )
        candidate.errors, candidate.warnings = report.errors, report.warnings
        if plan is None:
            return None
        commits[model.name, model.revision] = named_model(spec_of(plan, candidate.name)).revision
        as_asked = plan.config.model.model_copy(update={"revision": model.revision})
        return replace(plan, config=plan.config.model_copy(update={"name": candidate.name, "model": as_asked}))
