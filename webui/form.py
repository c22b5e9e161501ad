"""The New run form's controls, made from the schema, and the config that their values spell."""

import itertools
from collections.abc import Callable, Collection, Mapping
from functools import cache
from pathlib import Path
from typing import Any, get_args

import gradio as gr
import yaml
from gradio.components import Component
from huggingface_hub.constants import HF_HUB_CACHE

from trainwright.backend.config.documents import Document, nested, parse_value
from trainwright.backend.config.keys import KEYS, Key
from trainwright.backend.config.loading import can_pack
from trainwright.backend.config.schema import RunConfig, Tracker
from trainwright.backend.config.task_sections import REWARD_KEYS
from trainwright.backend.config.tasks import BUILT_IN_REWARDS, TASKS, VARIANTS, TaskSpec
from trainwright.backend.data.schemas.mapping import UNUSED
from trainwright.backend.data.schemas.shapes import OPTIONAL_ROLES, roles_of

METHOD = "method"
"""No key: it says whether the config has a `lora` section."""

ALSO, OTHERS = "also", "others"
_SWEEP_FIELDS: list[tuple[str, str, str, Any, str]] = [
    (ALSO, "Also try", "array", [], "Choices and switches, each tried beside the value in its own field."),
    (OTHERS, "Other keys to vary", "string", None, "A key of the YAML on each line. Its values replace its field's."),
    ("random", "Random draw (runs)", "integer", None, "Start only this many of the combinations."),
    ("random_seed", "Seed of the draw", "integer", None, "Another draws other combinations. Default: the run's seed."),
    ("prune", "End poor runs early", "boolean", False, "Stop a run that is behind the others' median at that point."),
]
SWEEP_FIELDS = {
    name: Key(name, title, help, False, default, (), (kind,), "") for name, title, kind, default, help in _SWEEP_FIELDS
}
"""The controls that are about a sweep, and no part of the config."""
FIELDS = KEYS | SWEEP_FIELDS

PRESET = "preset"
COLUMNS = "data.columns."

FIRST_SWITCHES = {"task": "sft", METHOD: "lora", "compute.launcher": "local"}
"""The controls that decide which others apply, with the two that follow."""
ON_POLICY, REWARDS = "distill.on_policy", "grpo.rewards"

Values = dict[str, Any]
"""What each control holds, by name."""

_WELL_KNOWN = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "HuggingFaceTB/SmolVLM-256M-Instruct",
    "Qwen/Qwen2.5-0.5B-Instruct",
    "Qwen/Qwen2.5-7B-Instruct",
    "microsoft/Phi-3-mini-4k-instruct",
    "distilbert/distilgpt2",
    "distilbert/distilbert-base-uncased",
    "google-bert/bert-base-cased",
)
_NEEDED_BY: dict[str, Callable[[TaskSpec], bool]] = {
    "model.chat_template": lambda task: task.uses_chat_template,
    "model.chat_template_kwargs": lambda task: task.uses_chat_template,
    "model.train_vision": lambda task: task.takes_images,
    "model.processor_kwargs": lambda task: task.takes_images,
    "data.max_image_pixels": lambda task: task.takes_images,
    "data.multi_label": lambda task: task.head == "classifier",
    "data.packing": can_pack,
    "eval.metric": lambda task: bool(task.metrics) or task.takes_text_metrics,
    "eval.max_new_tokens": lambda task: task.takes_text_metrics,
    "eval.max_generated_rows": lambda task: task.takes_text_metrics or task.samples,
    "eval.samples": lambda task: task.generates,
    "preference.beta": lambda task: task.has_beta,
    "lora.dropout": lambda task: not task.samples,
    "distill.max_new_tokens": lambda task: task.samples,
}
TASK_SECTIONS = tuple(f"{task.section}." for task in TASKS.values() if task.section)
_REWARD_OF = {f"grpo.{key}": reward for reward, key in REWARD_KEYS.items()}
_PATTERN = "grpo.pattern"
_TRACKERS = "report.trackers"
_SEVERAL = (_TRACKERS, ALSO, REWARDS)
_NEVER_ALSO = (
    *("task", ON_POLICY, "eval.", "checkpoint.", "report.", "model.trust_", "compute.launcher", "compute.share_"),
)
_EXAMPLES = {
    OTHERS: "model.name=owner/small, owner/large\nlora.targets=all-linear, [q_proj, v_proj]",
    "random": "all",
    "grpo.reward_weights": "1 each",
}
_METHODS = {"lora": "LoRA", "full": "Full fine-tuning"}


def suggested_models() -> list[str]:
    """Those already downloaded first."""
    downloaded = sorted(
        path.name.removeprefix("models--").replace("--", "/") for path in Path(HF_HUB_CACHE).glob("models--*")
    )
    return list(dict.fromkeys([*downloaded, *_WELL_KNOWN]))


def label(name: str) -> str:
    return "Method" if name == METHOD else FIELDS[name].title


def choices(name: str) -> dict[str, str]:
    """Each with its title, for a control that takes nothing else."""
    if name == METHOD:
        return _METHODS
    if name == "task":
        return {task.name: task.title for task in TASKS.values()}
    if name == _TRACKERS:
        return {each: each for each in get_args(Tracker)}
    if name == ALSO:
        return _also_choices()
    if (key := FIELDS[name]).choices and key.types in ((), ("boolean",)):
        return {each: each for each in (*key.choices, *(("true", "false") if key.types else ()))}
    return {}


@cache
def _also_choices() -> dict[str, str]:
    return {
        f"{name}={value}": f"{label(name)}: {title}"
        for name in KEYS
        if not name.startswith(_NEVER_ALSO)
        for value, title in ({"true": "on", "false": "off"} if is_checkbox(name) else choices(name)).items()
    }


def is_checkbox(name: str) -> bool:
    return name in FIELDS and FIELDS[name].types == ("boolean",) and not FIELDS[name].choices


def control(name: str, **options: Any) -> Component:
    options = {"label": label(name), "elem_id": f"field-{name}", "min_width": 130, **options}
    offered = [(title, value) for value, title in choices(name).items()]
    if name == METHOD:
        return gr.Radio(offered, value=BLANK[name], **options)
    if name.startswith(COLUMNS):
        options["info"] = "For GRPO, the reference answer." if name == f"{COLUMNS}completion" else None
        return gr.Dropdown(field_choices(name, ()), value="", allow_custom_value=True, **options)
    if name == "eval.metric":  # It also takes a function's name.
        suggested = [(each, "" if each == "auto" else each) for each in KEYS[name].choices]
        return gr.Dropdown(suggested, value="", allow_custom_value=True, **options)
    if name == _TRACKERS:
        return gr.CheckboxGroup(offered, **options)
    if name == ALSO:
        return gr.Dropdown(offered, value=[], multiselect=True, **options)
    if name == REWARDS:
        return gr.Dropdown(list(BUILT_IN_REWARDS), value=[], multiselect=True, allow_custom_value=True, **options)
    if name == OTHERS:
        return gr.Textbox(placeholder=_EXAMPLES[name], lines=2, max_lines=6, **options)
    if is_checkbox(name):
        return gr.Checkbox(BLANK[name], **options)
    if offered:
        return gr.Dropdown(offered, value=BLANK[name], filterable=False, **options)
    lines = 6 if name in ("model.chat_template", _PATTERN) else 1
    return gr.Textbox(placeholder=_EXAMPLES.get(name) or as_text(FIELDS[name].default), max_lines=lines, **options)


def field_choices(name: str, fields: Collection[str]) -> list[tuple[str, str]]:
    optional = [UNUSED] * (name.removeprefix(COLUMNS) in (*OPTIONAL_ROLES, "text_pair"))
    return [("auto", ""), *((field, field) for field in (*fields, *optional))]


@cache
def _variant(task: str, on_policy: bool) -> str:
    config = {"task": task, "model.name": "any", "data.train": "any", ON_POLICY: on_policy}
    return RunConfig.model_validate(nested(config)).variant


def applies(name: str, values: Mapping[str, Any]) -> bool:
    variant = _variant(values["task"], values[ON_POLICY])
    if name.startswith(COLUMNS):
        return name.removeprefix(COLUMNS) in roles_of(variant)
    if name.startswith(("lora.", "model.quantize")) and values[METHOD] != "lora":
        return False
    if name.startswith("compute.slurm."):
        return bool(values["compute.launcher"] == "slurm")
    if name.startswith(TASK_SECTIONS) and name.partition(".")[0] != VARIANTS[variant].section:
        return False
    if name in _REWARD_OF:
        return _REWARD_OF[name] in values[REWARDS]
    return name not in _NEEDED_BY or _NEEDED_BY[name](VARIANTS[variant])


def conditions(name: str) -> list[dict[str, list[Any]]]:
    """`applies` as tables, of which one must hold. Each has the values that a switch may hold, if not all."""
    needed = {REWARDS: [_REWARD_OF[name]]} if name in _REWARD_OF else {}
    tables = dict[bool, dict[str, list[Any]]]()
    for on_policy in (False, True):
        every = itertools.product(*map(choices, FIRST_SWITCHES))
        forms = [dict(zip(FIRST_SWITCHES, chosen, strict=True)) | needed | {ON_POLICY: on_policy} for chosen in every]
        if found := [values for values in forms if applies(name, values)]:
            allowed = {switch: list(dict.fromkeys(values[switch] for values in found)) for switch in FIRST_SWITCHES}
            tables[on_policy] = {
                switch: each for switch, each in allowed.items() if each != [*choices(switch)]
            } | needed
    if tables and tables.get(False) == tables.get(True):
        return [tables[False]]
    return [table | {ON_POLICY: [on_policy]} for on_policy, table in tables.items()]


def to_config(values: Mapping[str, Any]) -> Document:
    """Only what differs from the defaults, as a person would write it."""
    config: Document = {}
    for name, key in KEYS.items():
        if name.startswith("lora.") and values[METHOD] == "lora":
            config.setdefault("lora", {})
        value = values[name]
        if name == _PATTERN:  # Its spaces count, and so would the word null.
            value = value or None
        elif isinstance(value, str):
            text = value if name == "model.chat_template" and "{" in value else value.strip()
            value = parse_value(name, text) if text else None
        if value not in (None, key.default) and applies(name, values):
            config[name] = value
    return nested(config)


def to_values(config: Mapping[str, Any]) -> dict[str, Any]:
    """Each control's value, for a config by dotted key."""
    has_lora = any(name.startswith("lora") and value is not None for name, value in config.items())
    values: dict[str, Any] = {METHOD: "lora" if has_lora else "full"}
    for name, key in FIELDS.items():
        value = config.get(name, key.default) if name in KEYS else key.default
        if name in _SEVERAL:
            values[name] = [value] if isinstance(value, str) else value
        elif is_checkbox(name):
            values[name] = value
        else:
            typed = key.types not in ((), ("boolean",))
            values[name] = "" if typed and value == key.default else as_text(value)
    return values


def fits(name: str, value: Any) -> bool:
    """Whether its control can show it."""
    if is_checkbox(name):
        return isinstance(value, bool)
    if name in _SEVERAL:
        are_texts = isinstance(value, list) and all(isinstance(each, str) for each in value)
        return are_texts and (name == REWARDS or all(each in choices(name) for each in value))
    return isinstance(value, str) and (not choices(name) or value in choices(name))


def taken_back(kept: Mapping[str, Any]) -> Values:
    """What a browser kept, perhaps from another release. A value that its control would refuse becomes the default."""
    return {name: kept[name] if fits(name, kept.get(name)) else blank for name, blank in BLANK.items()}


def as_text(value: Any) -> str:
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], str):
        return value[0]
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    if isinstance(value, list):  # A cloned source has its unset keys too.
        value = [_given(item) if isinstance(item, Mapping) else item for item in value]
    text = yaml.safe_dump(value, default_flow_style=True, sort_keys=False, allow_unicode=True, width=10**6)
    return text.removesuffix("...\n").strip()


def _given(item: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in item.items() if value is not None}


BLANK: Values = to_values({}) | FIRST_SWITCHES
