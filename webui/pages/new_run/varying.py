"""The sweep that the form's values spell: which keys vary, and over what."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from trainwright.backend.config.documents import parse_value
from trainwright.backend.config.keys import KEYS
from trainwright.backend.errors import InputError, Problem
from trainwright.backend.manager.results import SweepRequest, split_values
from trainwright.webui import form
from trainwright.webui.form import ALSO, OTHERS, Values

_RANGE = re.compile(r"((?:log)?uniform)\((.*),(.*)\)")
_GROUPED = re.compile(r"[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
_DECIMAL_COMMA = re.compile(r"\d+,\d+([eE][-+]?\d+)?")
_LENGTHS = ("train.epochs", "train.steps")


@dataclass(frozen=True)
class _Ambiguity(Problem):
    other_fix: tuple[str, ...] = ()


@dataclass(frozen=True)
class Varied:
    values: Values
    """The form's, without the lists."""
    vary: list[str]
    """Each as `--vary` takes it."""
    options: dict[str, Any]
    """The other arguments of `Workspace.sweep`."""

    @property
    def arguments(self) -> list[str]:
        """Those of the command."""
        words = [word for each in self.vary for word in ("--vary", each)]
        for name, value in self.options.items():
            if value is not None and value is not False:
                words += [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]
        return words

    @property
    def idle(self) -> list[Problem]:
        """A sweep's options, in a form that has no sweep."""
        message = "is not used, since nothing varies. Put a list in a number's field, or clear it."
        names = [] if self.vary else form.SWEEP_FIELDS
        return [Problem(name, message) for name in names if self.values[name] != form.BLANK[name]]

    def mendable(self, problem: Problem, culprit: str | None) -> Problem:
        """With a fix that leaves the value at fault out of its field's list."""
        items = dict(in_words(self.vary)).get(problem.key, [])
        if not takes_a_list(problem.key) or culprit not in items or f"{problem.key}=" in self.values[OTHERS]:
            return problem
        return replace(problem, fix=(f"{problem.key}={', '.join(item for item in items if item != culprit)}",))


def takes_a_list(name: str) -> bool:
    """Only a number's field does. In any other, a comma is part of the value."""
    return name in KEYS and bool(KEYS[name].types) and set(KEYS[name].types) <= {"integer", "number"}


def read(values: Values) -> Varied:
    """`vary` is empty for a single run. Raises what could be read in two ways, or would be ignored."""
    plain, lists, problems = dict(values), dict[str, str](), list[Problem]()
    for name in filter(takes_a_list, KEYS):
        try:
            items = _items(name, values[name].strip()) if form.applies(name, values) else [values[name]]
        except InputError as error:
            problems += error.problems
            continue
        is_varied = len(items) > 1 or _RANGE.fullmatch(items[0])
        plain[name] = "" if is_varied else items[0]
        lists |= {name: ",".join(items)} if is_varied else {}
    for name, items in _also(values).items():
        if not form.applies(name, values):
            problems.append(Problem(ALSO, f"has {form.label(name)}, which does not apply to this run. Take it out."))
        elif len(items) > 1:
            plain[name], lists[name] = form.BLANK[name], ",".join(items)
    if lists.keys() & {*_LENGTHS} and all(values[name].strip() for name in _LENGTHS):
        fixed = min(_LENGTHS, key=lists.__contains__)
        message = "cannot be set together with train.epochs. Clear one of the two."
        problems.append(Problem("train.steps", message, (f"{fixed}=null",)))
    vary = [f"{name}={lists[name]}" for name in sorted(lists, key=lambda name: name == "seed")]
    vary += [line.strip() for line in values[OTHERS].splitlines() if line.strip()]
    options: dict[str, Any] = {}
    for name in ("random", "random_seed"):
        text = values[name].strip() if vary else ""
        options[name] = parse_value(name, text) if text else None
        if text and (type(options[name]) is not int or options[name] < 0):
            problems.append(Problem(name, f"{text!r:.40} is not allowed. Use a whole number, or clear it."))
    if problems:
        raise InputError(*problems)
    return Varied(plain, vary, options | {"prune": values["prune"]})


def _items(name: str, text: str) -> list[str]:
    """At least one. A comma at the end is that of a list which is still being typed."""
    if "," not in text or _RANGE.fullmatch(text):
        return [text]
    text = text[1:-1] if text[0] + text[-1] == "[]" else text
    parts = re.split(r"\s+,\s*|,\s+", text.strip(", "))
    items = [item.strip() for part in parts for item in part.split(",") if item.strip()]
    as_numbers = [_as_one_number(name, part) or part for part in parts]
    if as_numbers != parts:
        meant, part = ", ".join(as_numbers), next(part for part in parts if _as_one_number(name, part))
        message = (
            f"{part:.40} could be one number or a list. Write {_as_one_number(name, part):.40} for the number, or put "
            "a space after each comma for a sweep."
        )
        raise InputError(_Ambiguity(name, message, (f"{name}={meant}",), (f"{name}={', '.join(items)}",)))
    return items or [text]


def _as_one_number(name: str, text: str) -> str | None:
    """If its commas may set thousands apart, or be a decimal comma."""
    if _GROUPED.fullmatch(text):
        return text.replace(",", "")
    return text.replace(",", ".") if "number" in KEYS[name].types and _DECIMAL_COMMA.fullmatch(text) else None


def _also(values: Values) -> dict[str, list[str]]:
    """By key, the value of its own control and then those that are tried beside it."""
    found: dict[str, list[str]] = {}
    for name, _, text in (each.partition("=") for each in values[ALSO]):
        own = found.setdefault(name, [form.as_text(values[name])])
        own += [text] * (text not in own)
    return found


def spelled(request: SweepRequest) -> Values:
    """The controls that `read` takes that sweep from."""
    values: Values = {name: form.as_text(getattr(request, name)) for name in ("random", "random_seed")}
    also, others = [], []
    for name, text in request.vary.items():
        items = split_values(name, text)
        if takes_a_list(name):
            values[name] = ", ".join(items)
        elif len(items) > 1 and all(f"{name}={item}" in form.choices(ALSO) for item in items):
            values[name] = items[0] == "true" if form.is_checkbox(name) else items[0]
            also += [f"{name}={item}" for item in items[1:]]
        else:
            others.append(f"{name}={text}")
    return values | {ALSO: also, OTHERS: "\n".join(others), "prune": request.prune}


def widened(name: str, text: str, added: list[str]) -> str:
    """A list of numbers in rising order, or a range, that takes in these values too."""

    def rising(items: list[str]) -> list[str]:
        return sorted(dict.fromkeys(items), key=lambda item: _number(name, item))

    if found := _RANGE.fullmatch(text):
        ends = rising([found[2].strip(), found[3].strip(), *added])
        return f"{found[1]}({ends[0]},{ends[-1]})"
    return ",".join(rising([*split_values(name, text), *added]))


def _number(name: str, text: str) -> float:
    value = parse_value(name, text)
    return value if isinstance(value, int | float) else float("-inf")


def in_words(vary: list[str]) -> Iterator[tuple[str, list[str]]]:
    """Each key with its values, as far as they can be told."""
    for name, _, text in (each.partition("=") for each in vary):
        try:
            yield name.strip(), split_values(name.strip(), text)
        except InputError:
            yield name.strip(), [text]
