"""The model card that is saved in each checkpoint, and so travels with every copy and download of it."""

import json
import re
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import yaml

from trainwright.backend.checkpoints.manifest import Progress
from trainwright.backend.config.schema import TASK_TITLES
from trainwright.backend.store.records import DataFile, RunSpec
from trainwright.backend.units import counted, number

CARD_FILE = "README.md"

_NOT_RECIPE = ("name", "eval", "compute", "checkpoint", "recovery")
_LIBRARIES = ("trainwright", "torch", "transformers", "peft", "tokenizers", "safetensors")


@dataclass(frozen=True)
class Loading:
    """What the code that loads the model must know, beyond the run's spec."""

    auto_class: str
    generates: bool
    grown_rows: int | None
    """The embeddings' rows, if the base model has fewer."""
    labels: list[str]
    """The outputs of a head that the base model lacks."""
    pad_token_id: int | None


def model_card(spec: RunSpec, progress: Progress, scores: dict[str, float | None], loading: Loading) -> str:
    """Whatever a user typed appears only inside code, where no reader renders it as a link, an image or HTML."""
    adapter, data = spec.recipe.adapter, spec.data
    front: dict[str, Any] = {"library_name": "peft" if adapter else "transformers", "tags": ["trainwright"]}
    if spec.model.revision and not spec.config.model.from_scratch:
        front["base_model"] = spec.model.name
    origin = "from scratch, with the architecture of" if spec.config.model.from_scratch else "from"
    commit = f" at commit {_code(spec.model.revision)}" if spec.model.revision else ""
    held_out = [f"- {name}: {number(score)}" for name, score in scores.items()]
    files = [*_files("Training", data.train_files), *_files("Evaluation", data.eval_files)]
    sections = [
        f"---\n{yaml.safe_dump(front)}---",
        f"# {_code(spec.name)}",
        f"{TASK_TITLES[spec.config.task]}: {'a LoRA adapter' if adapter else 'a whole model'}, trained {origin} "
        f"{_code(spec.model.name)}{commit}. Saved at step {progress.step:,} of {spec.recipe.steps:,}, after "
        f"{counted(progress.tokens_seen, 'token')}.",
        "## How to load it",
        _block("python", _loading_code(spec, loading)),
        "## Scores",
        "\n".join([f"On {counted(data.eval_rows, 'held-out row')}:", "", *held_out])
        if held_out
        else "This step was not evaluated.",
        "## Recipe",
        _block("yaml", yaml.safe_dump(_recipe(spec), sort_keys=False)),
        "## Data",
        f"{counted(data.train_rows, 'training row')} of {counted(data.train_tokens, 'token')} in all, "
        f"{data.target_tokens:,} of them learned.",
        "\n".join(files),
        "## Versions",
        "\n".join(f"- {name} {found}" for name in _LIBRARIES if (found := _version(name))),
    ]
    return "\n\n".join(sections) + "\n"


def _recipe(spec: RunSpec) -> dict[str, Any]:
    """With each `auto` resolved. Cards get published, so the data's paths and the cluster's set-up stay out."""
    config, recipe, compute = spec.config.model_dump(mode="json", exclude_none=True), spec.recipe, spec.compute
    train = {key: value for key, value in config["train"].items() if key != "epochs"}
    shown = {key: value for key, value in config.items() if key not in _NOT_RECIPE} | {
        "model": {key: value for key, value in config["model"].items() if key not in ("name", "chat_template")},
        "data": {"max_length": recipe.max_length, "shuffle": config["data"]["shuffle"]},
        "train": train | recipe.model_dump(include={"steps", "learning_rate", "warmup_steps"}),
    }
    if recipe.adapter:
        shown["lora"] = config["lora"] | recipe.adapter.model_dump(include={"rank", "alpha", "dropout", "targets"})
    return shown | {"compute": compute.model_dump(include={"precision", "strategy", "processes", "nodes"})}


def _loading_code(spec: RunSpec, loading: Loading) -> str:
    trust = ", trust_remote_code=True" if spec.config.model.trust_remote_code else ""
    adapter, auto = spec.recipe.adapter, loading.auto_class
    imported = [auto, "AutoTokenizer", *(["GenerationConfig"] if adapter and loading.generates else [])]
    lines = ["from peft import PeftModel"] if adapter else []
    lines += [
        f"from transformers import {', '.join(imported)}",
        "",
        'folder = "."  # The folder that holds this file.',
        f"tokenizer = AutoTokenizer.from_pretrained(folder{trust})",
    ]
    if not adapter:
        return "\n".join([*lines, f"model = {auto}.from_pretrained(folder{trust})", ""])
    options = f", revision={spec.model.revision!r}" if spec.model.revision else ""
    if loading.labels:
        lines.append(f"labels = dict(enumerate({loading.labels!r}))")
        options += ", id2label=labels, ignore_mismatched_sizes=True"
    lines.append(f"base = {auto}.from_pretrained({spec.model.name!r}{options}{trust})")
    if loading.labels:
        lines.append(f"base.config.get_text_config().pad_token_id = {loading.pad_token_id}")
    if loading.grown_rows:
        lines.append(f"base.resize_token_embeddings({loading.grown_rows})")
    if loading.generates:  # peft does not read it, and the base model's may lack the stop token.
        lines.append("base.generation_config = GenerationConfig.from_pretrained(folder)")
    return "\n".join([*lines, "model = PeftModel.from_pretrained(base, folder)", ""])


def _files(role: str, files: list[DataFile]) -> list[str]:
    return [f"- {role} file {_code(Path(file.path).name)}, SHA-256 `{file.sha256}`" for file in files]


def _version(library: str) -> str | None:
    try:
        return version(library)
    except PackageNotFoundError:
        return None


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(ticks) + 1 for ticks in re.findall("`+", text))])


def _code(text: str) -> str:
    visible = "".join(letter if letter.isprintable() else json.dumps(letter)[1:-1] for letter in text)
    fence, gap = _fence(visible, 1), " " * ("`" in visible)
    return f"{fence}{gap}{visible}{gap}{fence}"


def _block(language: str, text: str) -> str:
    return f"{_fence(text, 3)}{language}\n{text}{_fence(text, 3)}"
