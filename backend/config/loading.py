"""From a file or mapping, with overrides, to a `RunConfig` and every problem found on the way."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from trainwright.backend.config.documents import Document, flattened, nested, parse_value, put, read_document, take
from trainwright.backend.config.keys import KEYS, SECTIONS, SOURCE_KEYS, nearest_key
from trainwright.backend.config.schema import (
    TEMPLATE_NAMES,
    ColumnsConfig,
    DataSource,
    PreferenceConfig,
    RunConfig,
    SlurmConfig,
)
from trainwright.backend.config.task_sections import section_conflicts
from trainwright.backend.config.tasks import CUSTOM_METRIC, TEXT_METRICS, TaskSpec, is_custom_metric, is_text_score
from trainwright.backend.errors import Problem, not_utf8, spelt_out
from trainwright.backend.paths import user_path, with_home
from trainwright.backend.text import is_encoding
from trainwright.backend.units import listed

ConfigSource = str | os.PathLike[str] | Mapping[str, Any]

_STAND_INS = {"task": "sft", "model.name": "?", "data.train": ["?"]}
_HUB_DATA = re.compile(r"\w[\w.-]*/\w[\w.-]*(:[\w.-]+)?(#\w+)?")
_FILE_NAME = re.compile(
    r".*\.(jsonl?|ndjson|[ct]sv|txt|md|markdown|parquet|pq|arrow|feather|xlsx?|ods|gz|zst|bz2|xz|zip|tar|tgz|pkl)",
    re.IGNORECASE,
)
SOURCE_LISTS = ("data.train", "data.eval")
MODEL_KEYS = ("model.name", "model.base", "grpo.reward_model", "distill.teacher")
NEEDS_LORA = Problem(
    "model.quantize", "leaves weights that cannot be trained. Add a lora section, or set it to none.", ("lora.rank=16",)
)
"""It does not hold where `model.name` turns out to be an adapter."""
_MOST_UNKNOWN = 20
_LENGTH_KEYS = {"train.epochs": "train.steps", "train.steps": "train.epochs"}


@dataclass(frozen=True)
class LoadedConfig:
    """A config in which each refused value has a stand-in, so that later checks can still judge the others."""

    config: RunConfig
    problems: list[Problem]

    def usable(self, *keys: str) -> bool:
        refused = {problem.key for problem in self.problems}
        return not any(key in refused or key.split(".")[0] in refused for key in keys)


def load_config(source: ConfigSource, overrides: Sequence[str] = ()) -> LoadedConfig:
    """Paths in a file are relative to that file; those in a mapping or an override, to the working folder."""
    if isinstance(source, Mapping):
        document = _anchored(nested(source), Path.cwd())
    else:
        path = user_path(source).absolute()
        document = _anchored(nested(read_document(path)), path.parent)
    problems = _override(document, overrides)
    document = _anchored(document, Path.cwd())
    for section in SECTIONS:
        if section != "lora" and "." not in section and document.get(section) is None:
            document[section] = {}
    while True:
        try:
            config = RunConfig.model_validate(document)
        except ValidationError as error:
            problems += _set_aside(document, error, {problem.key for problem in problems})
        else:
            refused = {problem.key for problem in problems}
            return LoadedConfig(config, [*problems, *_conflicts(config), *section_conflicts(config, refused)])


def _override(document: Document, overrides: Sequence[str]) -> list[Problem]:
    problems = []
    given = {override.partition("=")[0] for override in overrides}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals:
            problems.append(Problem(override, "is not an override. Write it as key=value, such as train.epochs=3."))
            continue
        put(document, key, parse_value(key, text))
        if key in _LENGTH_KEYS and _LENGTH_KEYS[key] not in given and text != "null":
            put(document, _LENGTH_KEYS[key], None)
    return problems


def can_pack(task: TaskSpec) -> bool:
    return task.rows == "text" and task.generates


def auto_rate(config: RunConfig) -> tuple[float, str]:
    """And the method that it is for."""
    lora_rate, full_rate = config.task_spec.learning_rates
    if config.lora:
        return lora_rate, "LoRA"
    return (5e-4, "training from scratch") if config.model.from_scratch else (full_rate, "full fine-tuning")


def is_hub_data(name: str) -> bool:
    """One whose name ends like a file's needs its `#split`."""
    return bool(_HUB_DATA.fullmatch(name)) and not _FILE_NAME.fullmatch(name)


def _anchored(document: Document, folder: Path) -> Document:
    def anchor(value: Any) -> Any:
        return os.path.normpath(folder / with_home(value)) if isinstance(value, str) and value else value

    def anchor_data(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {name: anchor_data(item) if name == "path" else item for name, item in value.items()}
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        on_hub = isinstance(value, str) and is_hub_data(value) and not os.path.exists(folder / value.split("/")[0])  # noqa: PTH110
        return value if on_hub else anchor(value)

    def anchor_code(value: Any) -> Any:
        return anchor(value) if isinstance(value, str) and is_custom_metric(value) else value

    for key, value in flattened(document).items():
        if key in SOURCE_LISTS:
            put(document, key, [*map(anchor_data, value)] if isinstance(value, list) else anchor_data(value))
        elif key == "grpo.rewards":
            put(document, key, [*map(anchor_code, value)] if isinstance(value, list) else anchor_code(value))
        elif isinstance(value, str) and (
            (key in MODEL_KEYS and (value.startswith((".", "~")) or os.path.isdir(anchor(value))))  # noqa: PTH112
            or (key == "model.chat_template" and "{" not in value and value not in TEMPLATE_NAMES)
            or (key == "eval.metric" and is_custom_metric(value))
        ):
            put(document, key, anchor(value))
    return document


def _set_aside(document: Document, error: ValidationError, known: set[str]) -> list[Problem]:
    """Explain each refused key once, and take it out of the document."""
    problems, unknown = {}, 0
    for detail in error.errors():
        key, *rest = map(str, detail["loc"])
        while key in SECTIONS and rest:
            key += f".{rest.pop(0)}"
        if key in problems:
            continue
        value = take(document, key)
        is_ours = key in KEYS or key in SECTIONS
        unknown += not is_ours
        if is_ours or unknown <= _MOST_UNKNOWN:
            problems[key] = Problem(key[:200], _explain(key, value, missing=detail["type"] == "missing"))
        if key in _STAND_INS:
            put(document, key, _STAND_INS[key])
        elif key in SECTIONS:
            put(document, key, {})
    more = f"has {unknown - _MOST_UNKNOWN:,} more unknown keys. Check that it is the right file."
    explained = [problem for key, problem in problems.items() if key.split(".")[0] not in known]
    return explained + [Problem("config", more)] * (unknown > _MOST_UNKNOWN)


def _explain(key: str, value: Any, missing: bool) -> str:
    shown = "an empty value" if value in (None, "", []) else f"{value!r:.80}"
    if key in SECTIONS:
        example = next(name for name in KEYS if name.startswith(f"{key}."))
        return f"is a section, but holds {shown}. Put keys under it, such as {example}."
    if key not in KEYS:
        return f"is not a known key. Did you mean {nearest_key(key)}?"
    if missing:
        return f"is missing. Set it: {KEYS[key].help}"
    items = value if isinstance(value, list) else [value]
    texts = [item.get("path") if isinstance(item, dict) else item for item in items]
    if odd := [text for text in texts if isinstance(text, str) and spelt_out(text) != text]:
        return not_utf8(odd[0])
    if key in SOURCE_LISTS and (fault := _explain_items(items)):
        return fault
    if isinstance(value, float) and KEYS[key].types == ("string",):
        return f"was read as the number {shown}. Put it in quotes."
    return f"{shown} is not allowed. Use {KEYS[key].accepts}."


def _explain_items(items: list[Any]) -> str | None:
    for number, item in enumerate(items, 1):
        try:
            if isinstance(item, Mapping):
                DataSource.model_validate(item)
        except ValidationError as error:
            # A misspelt key is the likely cause of a missing one.
            detail = min(error.errors(), key=lambda each: each["type"] == "missing")
            name, *inner = map(str, detail["loc"])
            if name not in SOURCE_KEYS:
                whole = "An override gives the whole list, such as [{path: a.jsonl, weight: 2}, b.jsonl]."
                advice = whole if name.isdecimal() else f"Use {listed(SOURCE_KEYS, 'or')}."
                return f"item {number} has the unknown key {name:.80}. {advice}"
            if detail["type"] == "missing":
                return f"item {number} has no {name}. Set it: {SOURCE_KEYS[name].help}"
            if inner and inner[0] not in ColumnsConfig.model_fields:
                nearest = nearest_key(f"data.columns.{inner[0]}").rpartition(".")[2]
                hint = f"Did you mean {nearest}?" if nearest in ColumnsConfig.model_fields else "See data.columns."
                return f"item {number} has the unknown key columns.{inner[0]:.80}. {hint}"
            wanted = "a field's name" if inner else SOURCE_KEYS[name].accepts
            where = ".".join([name, *inner[:1]])
            return f"item {number} has {detail['input']!r:.80} for {where}, which is not allowed. Use {wanted}."
    return None


def _metric_conflicts(config: RunConfig) -> Iterator[Problem]:
    task, asked = config.task_spec, config.eval.metric
    if asked not in ("auto", *task.score_names) and not (task.takes_text_metrics and is_text_score(asked)):
        metrics = dict.fromkeys([*task.score_names, *[*TEXT_METRICS, CUSTOM_METRIC] * task.takes_text_metrics])
        message = f"{asked} is no score of {config.task}. Use {listed(metrics, 'or')}."
        yield Problem("eval.metric", message, ("eval.metric=auto",))
    elif not any(map(is_text_score, (asked, *task.score_names))):
        advice = "Set eval.metric to one, such as chrf, or remove it." if task.takes_text_metrics else "Remove it."
        for name in ("max_new_tokens", *["max_generated_rows"] * (not task.samples)):
            if getattr(config.eval, name) != (default := KEYS[key := f"eval.{name}"].default):
                yield Problem(key, f"would be ignored without a text metric. {advice}", (f"{key}={default}",))


def _conflicts(config: RunConfig) -> Iterator[Problem]:
    if config.train.epochs is not None and config.train.steps is not None:
        message = "cannot be set together with train.epochs. Clear one of the two."
        yield Problem("train.steps", message, ("train.epochs=null",))
    if config.data.eval and config.data.eval_fraction not in ("auto", 0):
        message = "is set together with data.eval. Keep one of the two."
        yield Problem("data.eval_fraction", message, ("data.eval_fraction=auto",))
    if config.data.encoding and not is_encoding(config.data.encoding):
        message = f"{config.data.encoding!r:.40} names no encoding. Use one such as cp1250, or remove it."
        yield Problem("data.encoding", message, ("data.encoding=null",))
    sources = config.data.by_split
    if any(item.weight != 1 for item in sources.get("eval", ())):
        yield Problem("data.eval", "takes no weight, since each validation row counts once. Use max_rows for fewer.")
    if config.data.columns != ColumnsConfig() and all(
        item.columns is not None for items in sources.values() for item in items
    ):
        yield Problem("data.columns", "would be ignored, since every source has columns of its own. Remove it.")
    if config.data.packing and not can_pack(config.task_spec):
        message = (
            f"is for pretrain, and would be ignored by {config.task}. For more rows a step, raise train.batch_size."
        )
        yield Problem("data.packing", message, ("data.packing=false",))
    yield from _metric_conflicts(config)
    if config.compute.launcher != "slurm" and config.compute.slurm != SlurmConfig():
        yield Problem("compute.slurm", "would be ignored. Set compute.launcher to slurm, or remove it.")
    if config.model.chat_template and not config.task_spec.uses_chat_template:
        yield Problem("model.chat_template", f"would be ignored by {config.task}. Remove it.")
    if config.model.chat_template_kwargs and not config.task_spec.uses_chat_template:
        yield Problem("model.chat_template_kwargs", f"would be ignored by {config.task}. Remove it.")
    if config.preference != PreferenceConfig() and not config.task_spec.has_beta:
        yield Problem("preference.beta", f"would be ignored by {config.task}. Remove it.")
    if config.model.quantize != "none" and not config.lora:
        yield NEEDS_LORA
    if config.eval.patience and not config.data.eval and config.data.eval_fraction == 0:
        yield Problem("eval.patience", "needs validation rows. Raise data.eval_fraction, or remove it.")
    if config.report.webhook and not re.fullmatch(r"https?://[^\s/]+\S*", config.report.webhook):
        yield Problem("report.webhook", "is not an address. Begin it with https:// or http://.")
    if config.model.from_scratch and config.lora:
        message = "would leave LoRA adapting random, frozen weights. Turn it off, or train without LoRA."
        yield Problem("model.from_scratch", message, ("model.from_scratch=false",))
