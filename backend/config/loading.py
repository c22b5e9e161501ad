"""From a file or mapping, with overrides, to a `RunConfig` and every problem found on the way."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from trainwright.backend.config.documents import Document, flattened, nested, parse_value, put, read_document, take
from trainwright.backend.config.keys import KEYS, SECTIONS, nearest_key
from trainwright.backend.config.schema import TEMPLATE_NAMES, PreferenceConfig, RunConfig, SlurmConfig
from trainwright.backend.errors import Problem
from trainwright.backend.units import listed

ConfigSource = str | os.PathLike[str] | Mapping[str, Any]

_STAND_INS = {"task": "sft", "model.name": "?", "data.train": ["?"]}
_HUB_DATA = re.compile(r"\w[\w.-]*/\w[\w.-]*(?<!\.json)(?<!\.jsonl)(?<!\.[ct]sv)(?<!\.txt)(?<!\.gz)(:[\w.-]+)?(#\w+)?")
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
        path = Path(source).expanduser().absolute()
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
            return LoadedConfig(config, [*problems, *_conflicts(config)])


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


def is_hub_data(name: str) -> bool:
    return bool(_HUB_DATA.fullmatch(name))


def _anchored(document: Document, folder: Path) -> Document:
    def anchor(value: Any) -> Any:
        return os.path.normpath(folder / os.path.expanduser(value)) if isinstance(value, str) and value else value  # noqa: PTH111

    def anchor_data(value: Any) -> Any:
        on_hub = isinstance(value, str) and is_hub_data(value) and not os.path.exists(folder / value.split("/")[0])  # noqa: PTH110
        return value if on_hub else anchor(value)

    for key, value in flattened(document).items():
        if key in ("data.train", "data.eval"):
            put(document, key, [*map(anchor_data, value)] if isinstance(value, list) else anchor_data(value))
        elif isinstance(value, str) and (
            (key == "model.name" and (value.startswith((".", "~")) or os.path.isdir(anchor(value))))  # noqa: PTH112
            or (key == "model.chat_template" and "{" not in value and value not in TEMPLATE_NAMES)
        ):
            put(document, key, anchor(value))
    return document


def _set_aside(document: Document, error: ValidationError, known: set[str]) -> list[Problem]:
    """Explain each refused key once, and take it out of the document."""
    problems = {}
    for detail in error.errors():
        key, *rest = map(str, detail["loc"])
        while key in SECTIONS and rest:
            key += f".{rest.pop(0)}"
        if key in problems:
            continue
        value = take(document, key)
        problems[key] = Problem(key, _explain(key, value, missing=detail["type"] == "missing"))
        if key in _STAND_INS:
            put(document, key, _STAND_INS[key])
        elif key in SECTIONS:
            put(document, key, {})
    return [problem for key, problem in problems.items() if key.split(".")[0] not in known]


def _explain(key: str, value: Any, missing: bool) -> str:
    shown = "an empty value" if value in (None, "", []) else f"{value!r:.80}"
    if key in SECTIONS:
        example = next(name for name in KEYS if name.startswith(f"{key}."))
        return f"is a section, but holds {shown}. Put keys under it, such as {example}."
    if key not in KEYS:
        return f"is not a known key. Did you mean {nearest_key(key)}?"
    if missing:
        return f"is missing. Set it: {KEYS[key].help}"
    if isinstance(value, float) and KEYS[key].types == ("string",):
        return f"was read as the number {shown}. Put it in quotes."
    return f"{shown} is not allowed. Use {KEYS[key].accepts}."


def _conflicts(config: RunConfig) -> Iterator[Problem]:
    if config.train.epochs is not None and config.train.steps is not None:
        message = "cannot be set together with train.epochs. Clear one of the two."
        yield Problem("train.steps", message, ("train.epochs=null",))
    if config.data.eval and config.data.eval_fraction not in ("auto", 0):
        yield Problem("data.eval_fraction", "is set together with data.eval. Keep one of the two.")
    metrics = config.task_spec.score_names
    if config.eval.metric not in ("auto", *metrics):
        message = f"{config.eval.metric} is no score of {config.task}. Use {listed(metrics, 'or')}."
        yield Problem("eval.metric", message)
    if config.compute.launcher != "slurm" and config.compute.slurm != SlurmConfig():
        yield Problem("compute.slurm", "would be ignored. Set compute.launcher to slurm, or remove it.")
    if config.model.chat_template and not config.task_spec.uses_chat_template:
        yield Problem("model.chat_template", f"would be ignored by {config.task}. Remove it.")
    if config.model.chat_template_kwargs and not config.task_spec.uses_chat_template:
        yield Problem("model.chat_template_kwargs", f"would be ignored by {config.task}. Remove it.")
    if config.preference != PreferenceConfig() and not config.task_spec.has_beta:
        yield Problem("preference.beta", f"would be ignored by {config.task}. Remove it.")
    if config.model.quantize != "none" and not config.lora:
        message = "leaves weights that cannot be trained. Add a lora section, or set it to none."
        yield Problem("model.quantize", message, ("lora.rank=16",))
    if config.eval.patience and not config.data.eval and config.data.eval_fraction == 0:
        yield Problem("eval.patience", "needs validation rows. Raise data.eval_fraction, or remove it.")
    if config.report.webhook and not re.fullmatch(r"https?://[^\s/]+\S*", config.report.webhook):
        yield Problem("report.webhook", "is not an address. Begin it with https:// or http://.")
    if config.model.from_scratch and config.lora:
        message = "would leave LoRA adapting random, frozen weights. Remove the lora section."
        yield Problem("model.from_scratch", message)
