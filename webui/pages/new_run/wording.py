"""The backend's messages in the form's terms: labels in place of config keys, and no commands."""

import re
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from markupsafe import Markup, escape

from trainwright.backend.config.documents import parse_value
from trainwright.backend.config.keys import KEYS, SECRET_KEYS
from trainwright.backend.units import listed
from trainwright.webui import form, rendering

# What a message may name besides a key, with its label and the control or group that stands for it.
_SECTIONS = {
    "data.columns": ("Column mapping", "data.columns."),
    "compute.slurm": ("Launcher", "compute.launcher"),
    "checkpoint": ("Checkpoints", "checkpoint.keep"),
    "model": ("Model", "model.name"),
    "data": ("Training data", "data.train"),
    "lora": ("Method", form.METHOD),
    "vary": ("The sweep", "random"),
}
_DOTTED = "|".join(re.escape(name) for name in sorted([*KEYS, *_SECTIONS], key=len, reverse=True) if "." in name)
_MENTION = re.compile(rf"""(?<![\w./"'-])`?({_DOTTED})(?![\w/"-]|\.\w)`?""")
_REWORDED = {
    r"\b([Rr])un `[^`]*pip install [^`]*--index-url \S*/(\w+)`": r"have torch's \2 build installed",
    r"\b([Rr])un `[^`]*pip install -e '\.\[(\w+)\]'` in the checkout": r"have Trainwright's \2 extra installed",
    r"\b([Rr])un `pip install ([^`]+)`": r"have \2 installed",
    r"\b([Rr])un `hf auth login`": "have this machine logged in to Hugging Face",
    r"( )and `hf auth login`": " and this machine's Hugging Face login",
    r"\b([Rr])un `git lfs pull` beside it": "use the file that it points to",
    r"\b([Rr])un `trainwright doctor`": "see the Machine page",
    r"(R)emove the lora section": "choose full fine-tuning",
    r"(A)dd a lora section": "choose LoRA",
}
"""The first group of each says whether a sentence begins there."""


def label(name: str) -> str:
    """Alone, a column's own label would not say what it is."""
    if name in _SECTIONS:
        return _SECTIONS[name][0]
    return form.label(name) + " column" * name.startswith(form.COLUMNS)


def title(key: str) -> str:
    """What a page other than the form calls a key, or whatever else a problem is about."""
    return label(key) if key in form.FIELDS or (key in _SECTIONS and key != "lora") else key


def _default(name: str) -> str:
    default = form.FIELDS[name].default
    return "" if default == [] else form.as_text(default)


def value(name: str, held: Any) -> str:
    """As its control shows it."""
    if isinstance(held, bool):
        return "on" if held else "off"
    text = ", ".join(held) if isinstance(held, list) else form.choices(name).get(held, held)
    if text and name in SECRET_KEYS:
        return "set"
    return (f"…{text[-60:]}" if len(text) > 60 else text) or _default(name) or "empty"


def _without_commands(message: str) -> str:
    for pattern, words in _REWORDED.items():
        while found := re.search(pattern, message):
            new = found.expand(words)
            message = message.replace(found[0], new[0].upper() + new[1:] if found[1].isupper() else new, 1)
    return message


def plain(message: str) -> str:
    return _MENTION.sub(lambda key: f"“{label(key[1])}”", _without_commands(message))


def _link(name: str) -> Markup:
    target = _SECTIONS[name][1] if name in _SECTIONS else name
    return Markup('<a href="#field-{0}" data-field="{0}">{1}</a>').format(target, label(name))


def subject(key: str) -> Markup:
    """What a problem is about. A file or a package has no field to lead to."""
    if key in form.FIELDS or key in _SECTIONS:
        return _link(key)
    return Markup("<code>{}</code>:").format("Dry run" if key == "rehearsal" else key)


def linked(message: str) -> Markup:
    """Each key that it names leads to its field."""
    pieces = _MENTION.split(_without_commands(message))
    text = Markup().join(_link(piece) if index % 2 else escape(piece) for index, piece in enumerate(pieces))
    return Markup(re.sub("`([^`]+)`", r"<code>\1</code>", str(text)))


def fix(overrides: Sequence[str]) -> str:
    """What its button says."""
    words = listed([_change(*override.split("=", 1)) for override in overrides])
    return words[0].upper() + words[1:]


def _change(key: str, text: str) -> str:
    if key not in KEYS:  # One of a mapping's entries, such as a chat template's argument.
        holder, _, entry = key.rpartition(".")
        return f"set {entry} to {text} in {label(holder)}" if holder in KEYS else f"set {key} to {text}"
    if key == "lora.rank":
        return f"use LoRA with rank {text}"
    if form.is_checkbox(key):
        return f"turn {value(key, parse_value(key, text))} {label(key)}"
    if text in ("null", "[]"):
        return f"clear {label(key)}"
    return f"set {label(key)} to {form.choices(key).get(text, text)}"


def render(template: str, **values: object) -> str:
    wording = SimpleNamespace(subject=subject, linked=linked, plain=plain, fix=fix)
    return rendering.render(f"form/{template}.html", wording=wording, **values).strip()
