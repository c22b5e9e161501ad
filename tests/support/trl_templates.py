"""The real chat templates that TRL carries, and what their tokenizers would have as tokens."""

import re
from importlib.util import find_spec
from pathlib import Path

FOLDER = Path(find_spec("trl").submodule_search_locations[0]) / "chat_templates"
NAMES = sorted(file.stem for file in FOLDER.glob("*.jinja"))
SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}

_TOKEN = re.compile(
    r"<[|\uff5c][^<>\s]{1,40}>|<[^<>\s]{1,40}\|>|\[/?[A-Z_]{3,}\]|<\w+_of_\w+>"
    r"|</?(?:think|tool_call|tool_response|arg_key|arg_value|assistant)>"
)


def template(name):
    return (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")


def control_tokens(name):
    return sorted({*SPECIAL_TOKENS.values(), *_TOKEN.findall(template(name))})
