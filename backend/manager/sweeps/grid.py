"""From `KEY=A,B,…` to the combinations of a sweep, and their names."""

import itertools
import json
import math
import os
import random
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainwright.backend.config.documents import parse_value
from trainwright.backend.config.keys import KEYS, SECRET_KEYS, SECTIONS, nearest_key
from trainwright.backend.config.loading import MODEL_KEYS
from trainwright.backend.errors import InputError, Problem, not_utf8, refusal, spelt_out
from trainwright.backend.manager.comparison import shown_setting
from trainwright.backend.store.run_folder import MOST_NAME_LENGTH
from trainwright.backend.store.run_folder.membership import Choice

Vary = str | Sequence[str] | Mapping[str, Any]
"""Texts such as `lora.rank=8,16`; or by key, a list of values or the text after the equals sign."""
Values = dict[str, Choice]

MOST_RUNS = 256

_RANGE = re.compile(r"(loguniform|uniform)\((.*)\)")
_BRACKETS = {"[": "]", "{": "}", "(": ")"}
_PATH_KEYS = (*MODEL_KEYS, "model.chat_template", "data.train", "data.eval", "grpo.rewards")
_VAGUE_LEAVES = ("name", "train", "eval", "every_steps")
_MOST_LABEL_LENGTH = 60
_MOST_DRAWS = 20 * MOST_RUNS


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    is_log: bool
    is_whole: bool

    def draw(self, chance: random.Random) -> Choice:
        """A decimal has three digits, so that a run's name can hold all of it."""
        low, high = (self.low - 0.5, self.high + 0.5) if self.is_whole else (self.low, self.high)
        share = chance.random()
        value = low * (high / low) ** share if self.is_log else low + (high - low) * share
        text = shown_setting(min(max(round(value) if self.is_whole else float(f"{value:.3g}"), self.low), self.high))
        return Choice(text=text, label=text)


@dataclass(frozen=True)
class Axis:
    key: str
    asked: str
    """As `--vary` takes it."""
    values: list[Choice] | Range

    @property
    def plain(self) -> list[str] | str:
        """As JSON can hold it, and `read_axes` takes it."""
        return self.asked if isinstance(self.values, Range) else [choice.text for choice in self.values]


def read_axes(vary: Vary) -> list[Axis]:
    """Raises every problem at once."""
    axes, problems = dict[str, Axis](), list[Problem]()
    for entry in vary.items() if isinstance(vary, Mapping) else [vary] if isinstance(vary, str) else vary:
        try:
            axis = _axis(*(_key_and_values(entry) if isinstance(entry, str) else entry))
            if axes.setdefault(axis.key, axis) is not axis:
                raise refusal(axis.key, "is varied twice. Give all of its values in one list.")
        except InputError as error:
            problems += error.problems
    if not (axes or problems):
        problems.append(Problem("vary", "is missing. Give a key and its values, such as lora.rank=8,16."))
    if problems:
        raise InputError(*problems)
    return list(axes.values())


def _key_and_values(entry: str) -> tuple[str, str]:
    key, equals, values = entry.partition("=")
    if not equals:
        raise refusal(entry[:200] or "vary", "has no values. Write KEY=A,B, such as train.learning_rate=1e-4,3e-4.")
    return key.strip(), values


def _axis(key: str, given: Any) -> Axis:
    if key not in KEYS and key not in SECTIONS:
        raise refusal(str(key)[:200], f"is not a known key. Did you mean {nearest_key(str(key))}?")
    if key == "name":
        raise refusal(key, "changes nothing that is trained, and runs are named by what differs. Vary another key.")
    if any(secret == key or secret.startswith(f"{key}.") for secret in SECRET_KEYS):
        raise refusal(key, "may hold a secret, and runs are named by what differs. Vary another key.")
    if isinstance(given, str) and _takes_numbers(key) and (found := _RANGE.fullmatch(given.strip())):
        return Axis(key, given.strip(), _range(key, found[1] == "loguniform", found[2]))
    if isinstance(given, str):
        texts = split_values(key, given)
    else:
        is_several = isinstance(given, Iterable) and not isinstance(given, Mapping)
        texts = [_as_text(value) for value in itertools.islice(given if is_several else [given], _MOST_DRAWS + 1)]
    if not texts or not all(texts):
        lack = "an empty value" if any(texts) else "no values"
        raise refusal(key, f"has {lack}. Put one comma between each two, and write null for none.")
    if _takes_numbers(key) and (part := next((text for text in texts if re.match(r"0\d", text)), None)):
        advice = "Commas part the values, so write decimals with a point, and thousands with no separator."
        raise refusal(key, f"has {part:.80}, which looks like part of a number. {advice}")
    if odd := next((text for text in texts if spelt_out(text) != text), None):
        raise refusal(key, not_utf8(odd))
    if len(texts) > _MOST_DRAWS:
        raise refusal(key, f"has over {_MOST_DRAWS:,} values. Give fewer, or a range such as uniform(0,1).")
    choices = [Choice(text=text, label=label) for text, label in zip(texts, _labels(key, texts), strict=True)]
    return Axis(key, join_values(texts), choices)


def _takes_numbers(key: str) -> bool:
    return key in KEYS and bool({"number", "integer"} & set(KEYS[key].types))


def _as_text(value: Any) -> str:
    value = value.tolist() if hasattr(value, "tolist") else value  # Of numpy.
    if isinstance(value, str | os.PathLike):
        return os.fspath(value)
    return shown_setting(value) if isinstance(value, float) else json.dumps(value, ensure_ascii=False, default=str)


def split_values(key: str, text: str) -> list[str]:
    """At the commas that are outside brackets and quotes. A key that takes no list may have its values in brackets."""
    values, start, closers = [], 0, list[str]()
    for at, letter in enumerate(text):
        if closers and letter == closers[-1]:
            closers.pop()
        elif closers and closers[-1] in "'\"":
            continue
        elif letter in "'\"" and text[start:at].rstrip()[-1:] in ("", "[", "{", ",", ":"):
            closers.append(letter)
        elif letter in _BRACKETS:
            closers.append(_BRACKETS[letter])
        elif letter == "," and not closers:
            values.append(text[start:at].strip())
            start = at + 1
    if closers:
        raise refusal(key, f"lacks a closing {closers[-1]} in {text:.80}. Add it, or put that value in quotes.")
    last = text[start:].strip()
    is_wrapped = not values and last[:1] + last[-1:] == "[]" and not last[1:].lstrip().startswith("[")
    if is_wrapped and not (key in KEYS and "array" in KEYS[key].types):
        return split_values(key, last[1:-1])
    return [each[1:-1] if each[1:] and each[0] + each[-1] in ('""', "''") else each for each in [*values, last]]


def join_values(texts: Sequence[str]) -> str:
    """What `split_values` takes apart again."""

    def quoted(text: str) -> str:
        if text[0] + text[-1] in ("[]", "{}") or not re.search(r"""[,\[{(]|^["'\s]|\s$""", text):
            return text
        return f"'{text}'" if '"' in text else f'"{text}"'

    return ",".join(map(quoted, texts))


def _range(key: str, is_log: bool, inside: str) -> Range:
    ends = [parse_value(key, end.strip()) for end in inside.split(",")]
    example = "loguniform(1e-5,1e-3)" if is_log else "uniform(0,0.1)"
    if len(ends) != 2 or not all(type(end) in (int, float) and abs(end) < 1e100 for end in ends) or ends[0] >= ends[1]:
        raise refusal(key, f"has a range that is not two numbers, the lower one first. Write it as {example}.")
    if is_log and ends[0] <= 0:
        raise refusal(key, "has a loguniform range that reaches 0. Begin above 0, or use uniform.")
    types = KEYS[key].types
    is_whole = "number" not in types or ("integer" in types and ends[1] > 1)
    if is_whole and any(end % 1 for end in ends):
        raise refusal(key, "takes whole numbers. Give two for the ends of its range.")
    return Range(ends[0], ends[1], is_log, is_whole)


def _labels(key: str, texts: Sequence[str]) -> list[str]:
    """As they were typed. Of paths, only as much of the end as tells them apart."""
    labels = [re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", text) for text in texts]
    if key in _PATH_KEYS:
        for depth in range(1, 5):
            ends = [_ends(each, depth) for each in labels]
            if len(set(ends)) == len(set(labels)):
                labels = [end or label for end, label in zip(ends, labels, strict=True)]
                break
    labels = [_cut(label, _MOST_LABEL_LENGTH) for label in labels]
    if len(set(labels)) == len(set(texts)):
        return labels
    return [f"{label} ({number})" for number, label in enumerate(labels, 1)]


def _ends(text: str, depth: int) -> str:
    """Of a path, or of each path in a list."""
    pattern = r"""[^\s\[\]{},'"]*/[^\s\[\]{},'"]+""" if text[0] in "[{" else ".+"
    return re.sub(pattern, lambda path: "/".join(Path(path[0]).parts[-depth:]), text)


def _cut(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most - 1]}…"


def whole_grid(axes: Sequence[Axis]) -> list[Values]:
    """`seed` changes last, so that each setting has a first run before any has a second."""
    message = "is a range, which only a random draw can use. Give the number of runs to draw, or list its values."
    if ranges := [Problem(axis.key, message) for axis in axes if isinstance(axis.values, Range)]:
        raise InputError(*ranges)
    lists = {axis.key: axis.values for axis in axes if isinstance(axis.values, list)}
    if (size := grid_size(axes)) > MOST_RUNS:
        sizes = " × ".join(f"{len(values):,}" for values in lists.values())
        advice = "Give fewer values, or draw some at random."
        raise refusal("vary", f"makes {size:,} runs ({sizes}), and a sweep may have {MOST_RUNS}. {advice}")
    order = sorted(lists, key=lambda key: key != "seed")
    picks = itertools.product(*(lists[key] for key in order))
    return [{key: pick[order.index(key)] for key in lists} for pick in picks]


def grid_size(axes: Sequence[Axis]) -> float:
    return math.prod(math.inf if isinstance(axis.values, Range) else len(axis.values) for axis in axes)


def draws(axes: Sequence[Axis], seed: int) -> Iterator[Values]:
    """None comes twice. Only `random()` is used, whose stream Python promises to keep."""
    chance, seen = random.Random(seed), set[tuple[str, ...]]()
    for _ in range(_MOST_DRAWS):
        values = {
            axis.key: axis.values.draw(chance)
            if isinstance(axis.values, Range)
            else axis.values[int(chance.random() * len(axis.values))]
            for axis in axes
        }
        if (texts := tuple(choice.text for choice in values.values())) not in seen:
            seen.add(texts)
            yield values


def in_words(values: Mapping[str, str]) -> str:
    """Such as `learning_rate=1e-4, rank=8`: each key by its last part, where that says enough."""
    leaves = [key.rpartition(".")[2] for key in values]
    return ", ".join(
        f"{key if leaf in _VAGUE_LEAVES or leaves.count(leaf) > 1 else leaf}={label}"
        for leaf, (key, label) in zip(leaves, values.items(), strict=True)
    )


def labels_of(values: Values) -> dict[str, str]:
    return {key: choice.label for key, choice in values.items()}


def run_name(config_name: str | None, values: Values, number: int) -> str:
    """A long name gives way to what differs. If that is too long by itself, the run's number sets it apart."""
    own = in_words(labels_of(values))
    if len(own) > MOST_NAME_LENGTH:
        return f"{_cut(own, MOST_NAME_LENGTH - 6)} ({number})"
    room = MOST_NAME_LENGTH - len(own) - 2
    return f"{_cut(config_name, room)}: {own}" if config_name and room > 1 else own
