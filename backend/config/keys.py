"""The schema as a flat table of dotted keys, for error messages, the form and the reference page."""

import difflib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from trainwright.backend.config.schema import DataSource, RunConfig
from trainwright.backend.units import listed

_BOUNDS = {"minimum": "at least", "exclusiveMinimum": "above", "maximum": "at most", "exclusiveMaximum": "below"}

SECRET_KEYS = {
    "report.webhook": "its address is a secret",
    "compute.slurm.setup": "shell lines may hold tokens",
    "compute.slurm.extra_args": "sbatch's arguments may hold tokens",
}
"""Those that no page shows, no browser keeps and no printed config holds, each with the reason."""

# Names from other tools that look nothing like ours.
_SYNONYMS = {
    "lr": "train.learning_rate",
    "base_model": "model.name",
    "model_name_or_path": "model.name",
    "gpus": "compute.devices",
    "gpus_per_node": "compute.processes",
    "qos": "compute.slurm.extra_args",
    "mem": "compute.slurm.extra_args",
    "r": "lora.rank",
    "response": "data.columns.completion",
    "output": "data.columns.completion",
    "answer": "data.columns.completion",
    "instruction": "data.columns.prompt",
    "question": "data.columns.prompt",
    "context": "data.columns.input",
    "gradient_accumulation_steps": "train.batch_size",
    "gradient_checkpointing": "compute.activation_checkpointing",
    "report_to": "report.trackers",
    "early_stopping_patience": "eval.patience",
    "reward_funcs": "grpo.rewards",
    "num_generations": "grpo.generations",
    "max_completion_length": "grpo.max_new_tokens",
    "teacher_model_name_or_path": "distill.teacher",
    "bf16": "compute.precision",
    "fp16": "compute.precision",
}


@dataclass(frozen=True)
class Key:
    name: str
    title: str
    help: str
    required: bool
    default: Any
    choices: tuple[str, ...]
    """The fixed words it takes, such as `auto`."""
    types: tuple[str, ...]
    """The JSON types it takes besides those words."""
    accepts: str
    """All that it takes, as a phrase."""


def _phrase(option: dict[str, Any]) -> str:
    if "anyOf" in option:
        return listed(map(_phrase, option["anyOf"]), "or")
    if "$ref" in option:
        return f"a mapping of {listed(DataSource.model_fields)}"
    kind = option["type"]
    if "enum" in option:
        return f"one of {', '.join(option['enum'])}"
    if kind == "array":
        count = f"{option['maxItems']} " if "maxItems" in option else ""
        return f"a list of {count}items, each {_phrase(option['items'])}"
    if "format" in option:
        return str(option["format"])
    if kind == "string":
        return f"text of at most {option['maxLength']} characters" if "maxLength" in option else "text"
    if kind == "object":
        return "a mapping of names to values"
    if kind == "boolean":
        return "true or false"
    bounds = " and ".join(f"{words} {option[bound]:,}" for bound, words in _BOUNDS.items() if bound in option)
    return ("a whole number" if kind == "integer" else "a number") + f" ({bounds})" * bool(bounds)


def _key(name: str, spec: dict[str, Any], required: bool) -> Key:
    choices: list[str] = []
    free = []
    for option in spec.get("anyOf", [spec]):
        if "enum" in option or "const" in option:
            choices += option.get("enum") or [option["const"]]
        elif option["type"] != "null":
            free.append(option)
    return Key(
        name=name,
        title=spec["title"],
        help=" ".join(spec["description"].split()),
        required=required,
        default=spec.get("default"),
        choices=tuple(choices),
        types=tuple(option["type"] for option in free),
        accepts=listed([*choices, *map(_phrase, free)], "or"),
    )


def _walk(section: dict[str, Any], definitions: dict[str, Any], prefix: str = "") -> Iterator[Key]:
    for name, spec in section["properties"].items():
        if reference := spec.get("anyOf", [spec])[0].get("$ref"):
            yield from _walk(definitions[reference.rsplit("/", 1)[1]], definitions, f"{prefix}{name}.")
        else:
            yield _key(prefix + name, spec, name in section.get("required", ()))


_SCHEMA = RunConfig.model_json_schema()
KEYS = {key.name: key for key in _walk(_SCHEMA, _SCHEMA["$defs"])}
SOURCE_KEYS = {key.name: key for key in _walk(_SCHEMA["$defs"][DataSource.__name__], {})}
"""Those of an item of `data.train` or `data.eval`."""
SECTIONS = tuple(dict.fromkeys(name.rpartition(".")[0] for name in KEYS if "." in name))


def nearest_key(unknown: str) -> str:
    """The real key most like `unknown`, be it misspelt or in the wrong section."""
    unknown = unknown[-80:]
    leaf = unknown.rsplit(".", 1)[-1]
    if leaf in _SYNONYMS:
        return _SYNONYMS[leaf]

    def likeness(name: str) -> float:
        whole = difflib.SequenceMatcher(None, unknown, name).ratio()
        return whole + 2 * difflib.SequenceMatcher(None, leaf, name.rsplit(".", 1)[-1]).ratio()

    return max([*KEYS, *SECTIONS], key=likeness)
