"""How a label field gives a row's labels. That is decided for all rows at once, since one row cannot tell."""

import json
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Literal

from trainwright.backend.data.schemas.labelled import as_items
from trainwright.backend.store.model_description import LabelForm

_SET, _UNSET = frozenset(("1", "1.0", "true")), frozenset(("0", "0.0", "false"))


def as_written(label: str | tuple[str, ...]) -> str:
    """A row has room for one string, so a list is kept as JSON. No other label is valid JSON for a list."""
    return label if isinstance(label, str) else json.dumps(label, ensure_ascii=False)


def _items(written: str, at_commas: bool) -> list[str]:
    if (items := as_items(written)) is not None:
        return items
    return list(filter(None, map(str.strip, written.split(",")))) if at_commas else [written]


def labels_in(written: str, form: LabelForm) -> list[str]:
    if form == "whole":
        return [written]
    items = _items(written, at_commas=form != "lists")
    if form == "multi-hot":
        return [str(place) for place, item in enumerate(items) if item in _SET]
    return list(dict.fromkeys(items))


def count_labels(rows: Mapping[str, int], form: LabelForm) -> Counter[str]:
    """From the number of rows that write each."""
    counts: Counter[str] = Counter()
    for written, count in rows.items():
        counts.update(dict.fromkeys(labels_in(written, form), count))
    return counts


def are_flags(written: Collection[str]) -> bool:
    """Whether each is a list of ones and zeros, whatever its length."""
    return all((_SET | _UNSET).issuperset(_items(each, at_commas=True)) for each in written)


def repeats_a_flag(written: str, form: LabelForm) -> bool:
    """Which a row of labels has no reason to, and a multi-hot row nearly always does."""
    flags = [item for item in _items(written, at_commas=form == "commas") if item in _SET | _UNSET]
    return len(set(flags)) < len(flags)


def lengths_of(written: Collection[str]) -> set[int]:
    return {len(_items(each, at_commas=True)) for each in written}


def form_of(written: Collection[str], multi_label: Literal["auto"] | bool) -> LabelForm:
    has_lists = any(as_items(each) is not None for each in written)
    if (has_lists or multi_label is not False) and are_flags(written):
        shortest, *others = sorted(lengths_of(written))
        if shortest > 1 and not others:
            return "multi-hot"
    has_commas = any("," in each for each in written if as_items(each) is None)
    if has_commas and (multi_label is True or (multi_label == "auto" and _recombine(written))):
        return "commas"
    return "lists" if has_lists else "whole"


def _recombine(written: Collection[str]) -> bool:
    """Several labels a row are a few names in many combinations, where names with commas in them are not.

    Each is also a number, or some row's only label: "Yes, partly" is one label as long as no row has "partly".
    """
    names = {label for each in written for label in labels_in(each, "commas")}
    stand_alone = all(name.isdecimal() or name in written for name in names)
    return stand_alone and len(names) < len(written) and len(lengths_of(written)) > 1
