"""How runs differ in what they really trained on and with, and which scored best, if that can be said fairly."""

import functools
import hashlib
import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from trainwright.backend.config.documents import Document, flattened
from trainwright.backend.config.keys import KEYS, SECRET_KEYS
from trainwright.backend.config.task_sections import REWARD_KEYS
from trainwright.backend.config.tasks import (
    LOSS,
    REWARD,
    MetricSpec,
    is_text_score,
    reward_metric,
    reward_name,
    stored_metric,
)
from trainwright.backend.data.tokenize.tokens import some_rows
from trainwright.backend.manager.run_info import RunDetails
from trainwright.backend.store.events import Observation
from trainwright.backend.store.records import ACTIVE, DataFile, RunSpec
from trainwright.backend.store.run_folder import RunFolder
from trainwright.backend.store.summaries import RunInfo
from trainwright.backend.units import MISSING, counted, first_listed, listed

_HASH_SHOWN, _FILES_SHOWN = 8, 3
_PER_TOKEN = ("causal_lm", "masked_lm", "seq2seq_lm", "tagger")
"""The heads whose loss is a mean over tokens."""
_SCORED_AS_CUT = ("seq2seq_lm", "tagger")
"""The heads whose scores know only the part of the right answer that was not truncated."""


class Difference(BaseModel):
    key: str
    """A config key, or words for what no key tells, such as the contents of the data."""
    values: list[str]
    """One for each run. What was `auto` is shown as it was resolved."""
    note: str = ""


class Comparison(BaseModel):
    runs: list[RunInfo]
    labels: list[str]
    """Their whole names, with the end of the id where two are alike."""
    differences: list[Difference]
    metric: str | None
    """The validation score that they are judged by."""
    winner: str | None
    """A run's id; none where that would not be fair."""
    verdict: str
    """Who won and by how much, or why nobody did."""


class _Value(NamedTuple):
    identity: object
    """Two runs differ if these do."""
    shown: str
    is_auto: bool = False


class _Validation(NamedTuple):
    rows: str
    tokens: str
    targets: str
    is_cut: bool


class Scored(NamedTuple):
    """A run, or one that is only planned, with what it is scored on."""

    spec: RunSpec
    validation: _Validation | None


def compare(runs: Sequence[RunDetails], metric: str | None) -> Comparison:
    infos = [run.info for run in runs]
    labels = _labels(infos)
    own = {run.spec.recipe.metric for run in runs if not run.spec_is_lost}
    metric = metric or (own.pop() if len(own) == 1 else None)
    winner, verdict = _judge(runs, labels, stored_metric(metric) if metric else None)
    differences = list(_differences(runs))
    return Comparison(runs=infos, labels=labels, differences=differences, metric=metric, winner=winner, verdict=verdict)


def _labels(runs: Sequence[RunInfo]) -> list[str]:
    names = Counter(" ".join(run.name.split()) for run in runs)
    ends = Counter(run.id[-6:] for run in runs)
    tags = [run.id[-6:] if ends[run.id[-6:]] == 1 else run.id for run in runs]
    return [
        f"{run.name} ({tag})" if names[" ".join(run.name.split())] > 1 else run.name
        for run, tag in zip(runs, tags, strict=True)
    ]


def _differences(runs: Sequence[RunDetails]) -> Iterator[Difference]:
    settings = [None if run.spec_is_lost else _contents(run) | _settings(run) for run in runs]
    known = [each for each in settings if each]
    for key in known[0] if known else ():
        if key == "data.split_seed" and all(run.spec.config.data.split_seed is None for run in runs):
            continue  # It would only repeat `seed`.
        # An `auto` that is not resolved yet may still turn out to be the same as another that is.
        found = [each[key] for each in known]
        are_all_auto = all(value.is_auto for value in found)
        found = [value for value in found if not (are_all_auto and value.identity == "auto")]
        if any(value.identity != found[0].identity for value in found):
            values = [each[key].shown if each else "unknown" for each in settings]
            yield Difference(key=key, values=values, note=_note(key, known))


def _note(key: str, runs: Sequence[dict[str, _Value]]) -> str:
    """Where a name and what it stood for tell different stories."""

    def splits(same: str, other: str) -> bool:
        return any(
            one[same].identity == two[same].identity and one[other].identity != two[other].identity
            for one in runs
            for two in runs
        )

    for content, name, noun in (
        ("Training data", "data.train", "path"),
        ("Validation data", "data.eval", "path"),
        ("Base model", "model.name", "name"),
    ):
        if key == content and splits(name, content):
            return f"The same {noun}, but different contents."
        if key == name and len({repr(run[content].identity) for run in runs}) == 1 and runs[0][content].identity:
            return f"Different {noun}s, but the same contents."
    return ""


def _contents(run: RunDetails) -> dict[str, _Value]:
    """What the config only names."""
    spec, validation = run.spec, validation_of(run)
    extension, adapter = spec.extension, spec.recipe.adapter
    start = adapter.start.fingerprint if adapter and adapter.start else None
    took_over = f"{extension.parent_id} from step {extension.step:,}" if extension else None
    source, data, template = spec.model, spec.data, spec.recipe.chat_template
    if source.revision:
        model = _Value(source.revision, f"commit {source.revision:.12}")
    elif source.fingerprint:
        model = _Value(source.fingerprint, f"weights {source.fingerprint:.{_HASH_SHOWN}}")
    else:
        model = _Value(None, "not recorded")
    settings = source.settings and _hash(json.dumps(source.settings, sort_keys=True).encode())
    held_out = counted(data.eval_rows, "row") + (f", set {validation.rows:.{_HASH_SHOWN}}" if validation else "")
    code, frozen = spec.recipe.reward_sha256, _frozen_weights(spec)
    hashes = ", ".join(f"{name}, sha256 {each:.{_HASH_SHOWN}}" for name, each in code.items())
    return {
        "Base model": model,
        "Starting adapter": _Value(start, f"weights {start:.{_HASH_SHOWN}}" if start else MISSING),
        "Base model's config.json": _Value(settings, f"{settings or MISSING:.{_HASH_SHOWN}}"),
        "Training data": _files(data.train_files),
        "Validation data": _files(data.eval_files),
        "Training rows": _Value(data.train_rows, counted(data.train_rows, "row")),
        "Validation rows": _Value((data.eval_rows, validation and validation.rows), held_out),
        "Column mapping": _Value(data.columns, ", ".join(f"{role} ← {name}" for role, name in data.columns.items())),
        "Chat template": _Value(template, f"sha256 {_hash(template.encode()):.{_HASH_SHOWN}}" if template else MISSING),
        "Reward code": _Value(code, hashes or MISSING),
        "Teacher or reward model": _Value(frozen, " + ".join(f"{each!s:.12}" for each in frozen) or MISSING),
        "Total steps": _Value(spec.recipe.steps, f"{spec.recipe.steps:,}"),
        "Extends": _Value(took_over, took_over or MISSING),
        "Schedule of the added steps": _Value(spec.recipe.ramp, extension.schedule if extension else MISSING),
    }


def _frozen_weights(spec: RunSpec) -> tuple[str, ...]:
    """What tells one teacher or reward model from another, with any adapter on it."""
    model = spec.recipe.frozen_model
    sources = filter(None, (model.source, model.adapter) if model else ())
    return tuple(each.revision or each.fingerprint or each.name for each in sources)


def _files(files: Sequence[DataFile]) -> _Value:
    if not files:
        return _Value([], MISSING)
    hashes = [file.sha256 for file in files]
    whole = hashes[0] if len(files) == 1 else _hash("".join(hashes).encode())
    names = first_listed([Path(file.path).name for file in files], _FILES_SHOWN)
    return _Value(hashes, f"{names}, sha256 {whole:.{_HASH_SHOWN}}")


def _settings(run: RunDetails) -> dict[str, _Value]:
    asked, values = flattened(run.spec.config.model_dump()), settings_in_effect(run.spec, run.info.observed)

    def setting(key: str, value: object) -> _Value:
        if key == "report.webhook" and value:  # Its path is its password.
            return _Value(value, _host_only(str(value)))
        if key in SECRET_KEYS and value:
            return _Value(value, "set, and not shown")
        is_auto = asked.get(key) == "auto"
        return _Value(value, shown_setting(value) + " (auto)" * (is_auto and value != "auto"), is_auto)

    return {key: setting(key, values.get(key)) for key in KEYS if key != "name"}


def _host_only(address: str) -> str:
    try:
        parts = urlsplit(address)
    except ValueError:
        return "…"
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}/…"


def settings_in_effect(spec: RunSpec, observed: Mapping[str, Observation] | None = None) -> Document:
    """By dotted key, with each `auto` as it was resolved. Those that only the first step tells are in `observed`."""
    recipe, compute = spec.recipe, spec.compute
    resolved: Document = {f"compute.{key}": entry.ran for key, entry in (observed or {}).items()}
    resolved |= {f"compute.{key}": value for key, value in vars(compute).items()} | {
        "compute.devices": compute.device,
        "data.max_length": recipe.max_length,
        "data.multi_label": spec.data.multi_label,
        "lora.alpha": recipe.adapter and recipe.adapter.alpha,
        "train.learning_rate": recipe.learning_rate,
        "train.warmup_steps": recipe.warmup_steps,
        "eval.every_steps": recipe.eval_every_steps,
        "eval.metric": recipe.metric,
    }
    asked = flattened(spec.config.model_dump(mode="json")) | {"data.split_seed": spec.config.split_seed}
    return {key: resolved.get(key, value) if value == "auto" else value for key, value in asked.items()}


def shown_setting(value: object) -> str:
    """With all its digits, since two values may differ only in the last."""
    if isinstance(value, list):
        return ", ".join(map(shown_setting, value)) or MISSING
    if isinstance(value, float):
        is_small = 0 < abs(value) < 0.001
        return np.format_float_scientific(value, trim="-", exp_digits=1) if is_small else repr(value).removesuffix(".0")
    return MISSING if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def validation_of(run: RunDetails) -> _Validation | None:
    folder = RunFolder(Path(run.info.dir)).data("eval")
    try:
        return _read_validation(folder, run.spec.data.eval_rows, folder.stat().st_mtime_ns)
    except (OSError, ValueError, IndexError, EOFError):
        return None


@functools.lru_cache(maxsize=1024)
def _read_validation(folder: Path, count: int, _stamp: int) -> _Validation:
    """From the run's own tokens, in any order: the same file gives other rows under another seed or split."""
    return validation_in(some_rows(folder, list(range(count)))[0])


def validation_in(rows: NDArray[Any]) -> _Validation:
    order = np.argsort(rows["digest"])
    digests, lengths, targets = (rows[name][order].tobytes() for name in ("digest", "length", "targets"))
    return _Validation(_hash(digests), _hash(lengths + targets), _hash(targets), bool(rows["cut"].any()))


def _judge(runs: Sequence[RunDetails], labels: Sequence[str], metric: MetricSpec | None) -> tuple[str | None, str]:
    if len(runs) < 2:
        return None, "A winner takes at least two runs."
    if len(tasks := dict.fromkeys(run.info.task for run in runs)) > 1:
        return None, f"No winner: their tasks differ ({listed(tasks)}), so their scores measure different things."
    if metric is None:
        titles = dict.fromkeys(stored_metric(run.spec.recipe.metric).title for run in runs)
        return None, f"No winner: they pick their best checkpoints by different scores ({listed(titles)})."
    scored = {label: run for label, run in zip(labels, runs, strict=True) if metric.name in run.info.best_scores}
    unscored = [f"“{label}”" for label in labels if label not in scored]
    lack = unscored and f"{listed(unscored)} {'has' if len(unscored) == 1 else 'have'} no validation {metric.title}"
    if len(scored) < 2:
        return None, f"No winner: {lack} from after the start of training."
    judged = [Scored(run.spec, None if run.spec_is_lost else validation_of(run)) for run in scored.values()]
    if cause := unfairness(judged, metric):
        return None, f"No winner: {cause}."

    def best(label: str) -> float:
        return scored[label].info.best_scores[metric.name].value

    first, second, *_ = ranked = sorted(scored, key=lambda label: metric.cost(best(label)))
    rows = f"on the same {counted(scored[first].spec.rows_scored(metric.name), 'validation row')}"
    left_out = f" Left out: {lack}." if lack else ""
    if len(tied := [f"“{label}”" for label in ranked if best(label) == best(first)]) > 1:
        return None, f"No winner: {listed(tied)} tie at {metric.title} {metric.format(best(first))}, {rows}.{left_out}"
    ours, theirs = (metric.format(best(label)) for label in (first, second))
    if ours == theirs:
        ours, theirs = repr(best(first)), repr(best(second))
    verb = "leads so far" if any(run.info.status in ACTIVE for run in runs) else "wins"
    step = scored[first].info.best_scores[metric.name].step
    figures = f"{metric.title} {ours} at step {step:,}, against {theirs} for “{second}”"
    return scored[first].info.id, f"“{first}” {verb}: {figures}, {rows}.{left_out}"


def unfairness(runs: Sequence[Scored], metric: MetricSpec) -> str | None:
    """Why their values of this score cannot be ranked, for runs of one task."""
    validations = [run.validation for run in runs if run.validation]
    if len(validations) < len(runs):
        return "the validation rows of one of them cannot be read, so they may not be the same"
    if len({each.rows for each in validations}) > 1:
        return "they were scored on different validation rows"
    specs: list[RunSpec] = [run.spec for run in runs]
    task = specs[0].config.task_spec
    if task.head in _PER_TOKEN and metric == LOSS and len({each.tokens for each in validations}) > 1:
        return "their validation rows became different tokens (another tokenizer, chat template or max length)"
    is_cut = (task.head in _SCORED_AS_CUT or is_text_score(metric.name)) and any(each.is_cut for each in validations)
    if is_cut and len({each.targets for each in validations}) > 1:
        return "data.max_length cut their validation rows differently, and what was cut is not scored"
    if task.head == "masked_lm" and len({spec.config.split_seed for spec in specs}) > 1:
        return "their seeds differ, and so do the tokens that were masked for validation"
    if is_text_score(metric.name):
        return _generated_otherwise(specs)
    if task.section and (cause := _measured_otherwise(specs, metric)):
        return cause
    if task.has_beta and len({spec.model.revision or spec.model.fingerprint for spec in specs}) > 1:
        return f"their {metric.title} is measured on different base models"
    starts = {each.start.fingerprint if (each := spec.recipe.adapter) and each.start else None for spec in specs}
    if task.has_beta and len(starts) > 1:
        return f"their {metric.title} is measured from different starting adapters"
    if task.has_beta and not metric.is_share and len({spec.config.preference.beta for spec in specs}) > 1:
        return f"their {metric.title} is scaled by preference.beta, which differs"
    return None


def _measured_otherwise(specs: Sequence[RunSpec], metric: MetricSpec) -> str | None:
    first, *others = (_yardstick(spec, metric) for spec in specs)
    if differing := next((name for name in first for other in others if other.get(name) != first[name]), None):
        return f"their {metric.title} depends on {differing}, which differs"
    return None


def _yardstick(spec: RunSpec, metric: MetricSpec) -> dict[str, object]:
    """What a score from rewards or from a teacher depends on, besides the model and the validation rows."""
    config, found = spec.config, dict[str, object]()
    if config.task_spec.has_rewards:
        weights = dict(zip(map(reward_name, config.grpo.rewards), config.grpo.weights, strict=True))
        names = [name for name in weights if metric in (REWARD, reward_metric(name))]
        found["grpo.rewards"] = set(names)
        found["grpo.reward_weights"] = weights if metric == REWARD else None
        found["the code of a reward"] = {name: spec.recipe.reward_sha256.get(name) for name in names}
        settings = vars(config.grpo) | {"reward_model": _frozen_weights(spec)}
        found |= {f"grpo.{key}": settings[key] for name, key in REWARD_KEYS.items() if name in names}
    else:
        settings = config.distill.model_dump(exclude={"max_new_tokens"}) | {"teacher": _frozen_weights(spec)}
        found |= {f"distill.{key}": value for key, value in settings.items()}
    if sampling := config.sampling:
        found[f"{config.task_spec.section}.max_new_tokens"] = sampling.max_new_tokens
        found["eval.max_generated_rows"] = spec.rows_scored(metric.name)
    return found


def _generated_otherwise(specs: Sequence[RunSpec]) -> str | None:
    if len({min(spec.config.eval.max_generated_rows, spec.data.eval_rows) for spec in specs}) > 1:
        return "eval.max_generated_rows differs, so they answered different validation rows"
    if len({spec.config.eval.max_new_tokens for spec in specs}) > 1:
        return "eval.max_new_tokens differs, and an answer that is cut off scores badly"
    if len({spec.recipe.metric_sha256 for spec in specs} - {None}) > 1:
        return "the code of their metric was changed between them"
    return None
