"""The outputs of a model that labels or scores: their names and order, and whether the base model's head has them."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import TYPE_CHECKING

from trainwright.backend.config.schema import RunConfig, Split
from trainwright.backend.data.schemas.label_forms import (
    are_flags,
    count_labels,
    form_of,
    labels_in,
    lengths_of,
    repeats_a_flag,
)
from trainwright.backend.data.schemas.labelled import as_number
from trainwright.backend.data.schemas.tags import without_prefix
from trainwright.backend.data.tokenize.tokens import TokenRows
from trainwright.backend.errors import InputError, Problem, refusal
from trainwright.backend.store.model_description import LabelForm, ModelDescription, Outputs
from trainwright.backend.units import counted

if TYPE_CHECKING:
    from trainwright.backend.preflight.data import PreparedData

_NAMES_SHOWN = 4


def resolve_outputs(
    config: RunConfig, model: ModelDescription | None, read: Mapping[Split, TokenRows], partial: bool
) -> tuple[list[str], Outputs | None]:
    """The labels in the order of the outputs, and what the head is to be."""
    task = config.task_spec
    if not task.has_new_head:
        return [], None
    own = model.head_labels if model and not config.model.from_scratch else []
    owner = model.head_owner if model and own else "the base model"
    if task.head == "scorer":
        kept = len(own) == 1
        return [], Outputs(kept=kept, note=f"{owner}'s own, with one output" if kept else _why_new(owner, own, []))

    written = {label for rows in read.values() for label in rows.summary.labels}
    form = form_of(written, config.data.multi_label) if task.multi_label_metrics else "whole"
    multi_label = bool(task.multi_label_metrics) and _is_multi_label(config, written, form)
    found = {split: count_labels(dict.fromkeys(rows.summary.labels, 1), form) for split, rows in read.items()}
    trained = set(map(str, range(max(lengths_of(written))))) if form == "multi-hot" else set(found["train"])
    # Sorted, so that they do not depend on the order of rows, and so that label 7 is output 7.
    labels = sorted(trained, key=lambda label: (float(label) if label.isdecimal() else math.inf, label))
    unknown = sorted(found.get("eval", Counter()).keys() - trained)
    names = names_in(own, labels + unknown)
    if not labels or (len(labels) < 2 and not partial and not multi_label):
        cause = f"every row has the label {labels[0]!r}" if labels else "no row has a label"
        raise refusal("data.train", f"{cause}. A classifier needs at least two.")
    if unknown and not partial and not names:
        missing = f"no training row has the label {unknown[0]!r}. Mend its spelling, or add such rows."
        raise InputError(Problem("data.eval", missing), *_of_scores(config, written))
    if config.eval.metric not in ("auto", *task.given(multi_label).score_names):
        raise refusal("eval.metric", f"{config.eval.metric} needs several labels a row. Use accuracy, which equals it.")
    return own if names else labels, Outputs(
        kept=bool(names),
        note=f"{owner}'s own, with its labels {_some(own)}" if names else _why_new(owner, own, labels),
        multi_label=multi_label,
        label_form=form,
        names={label: name for label, name in names.items() if label != name},
    )


def _is_multi_label(config: RunConfig, written: Collection[str], form: LabelForm) -> bool:
    other = next((labels for each in sorted(written) if len(labels := labels_in(each, form)) != 1), None)
    if other is not None and config.data.multi_label is False:
        has = f"the labels {_some(other)}" if other else "no label"
        message = f"it is off, but a row has {has}. Turn it on, or give each row one label."
        raise InputError(Problem("data.multi_label", message, ("data.multi_label=true",)))
    if form != "multi-hot" and are_flags(written) and max(lengths := lengths_of(written)) > 2:
        raise refusal(
            "data.train",
            f"the labels are lists of ones and zeros, but of {min(lengths):,} to {max(lengths):,} items. Give each row "
            "one for every label.",
        )
    if form != "multi-hot" and (odd := next((each for each in sorted(written) if repeats_a_flag(each, form)), None)):
        other_kind = next((each for each in sorted(written) if not are_flags([each])), odd)
        message = (
            f"the label {odd:.80} looks multi-hot, but not all are lists of ones and zeros of one length, such as "
            f"{other_kind:.80}. Write all labels in one way."
        )
        raise refusal("data.train", message)
    return other is not None or config.data.multi_label is True


def names_in(head: list[str], labels: list[str]) -> dict[str, str]:
    """The output of this head that each label stands for; none unless each has one of its own."""
    if len(set(head)) < max(2, len(head)):
        return {}
    if set(labels) <= set(head):
        return {label: label for label in labels}
    by_spelling = {_loosely(name): name for name in head}
    if len(by_spelling) == len(head) and len(by_spelling.keys() & map(_loosely, labels)) == len(labels):
        return {label: by_spelling[_loosely(label)] for label in labels}
    # Only all of them: 0 and 1 are no more likely to be two of a head's three outputs than classes of their own.
    by_number = {str(number): name for number, name in enumerate(head)}
    return by_number if by_number.keys() == set(labels) and by_number.keys().isdisjoint(head) else {}


def _why_new(owner: str, head: list[str], labels: list[str]) -> str:
    if not head:
        return "new, since the base model has none for this task"
    lacked = [label for label in labels if label not in head]
    return f"new, since {owner}'s own is for {_some(head)}" + f" and lacks {_some(lacked)}" * bool(lacked)


def _some(labels: list[str]) -> str:
    more = f" and {len(labels) - _NAMES_SHOWN:,} more" * (len(labels) > _NAMES_SHOWN)
    return ", ".join(f"{label:.60}" for label in labels[:_NAMES_SHOWN]) + more


def _loosely(label: str) -> str:
    plain = " ".join(unicodedata.normalize("NFKC", label).casefold().replace("_", " ").split())
    return re.sub(r"(\.0+|\.)$", "", plain)


def label_warnings(config: RunConfig, data: "PreparedData") -> Iterator[Problem]:
    outputs, rows = data.summary.outputs, data.read["train"]
    if (scores := rows.scores) is not None and scores.min() == scores.max() and not data.partial:
        yield Problem("data.train", f"every row has the score {scores[0]:g}. Check data.columns.label.")
    if outputs is None or not (labels := data.summary.labels):
        return
    yield from _of_scores(config, rows.summary.labels)
    yield from _of_commas(config, rows, outputs)
    yield from _of_tags(config, data)
    yield from _of_joined(labels)
    if numbers := [label for label, name in outputs.names.items() if _loosely(label) != _loosely(name)]:
        read_as = _some([f"{number} as {outputs.names[number]}" for number in numbers])
        message = (
            f"the labels are taken for the numbers of the base model's outputs: {read_as}. If they mean something "
            "else, give them names, and the head will be new."
        )
        yield Problem("data.train", message)
    if outputs.kept:
        return
    # With -1 and 1 alone, or with 0 between them, it is a class.
    if marker := next(
        (each for each in ("-", "-100", *["-1"] * ("2" in labels and "-2" not in labels)) if each in labels), None
    ):
        message = f'"{marker}" is trained as a class. If it marks rows that have no label, remove those rows.'
        yield Problem("data.train", message)
    if len(labels) > max(10, int(data.train.targets.sum()) // 2) and not (data.partial or outputs.multi_label):
        found = f"{counted(len(labels), 'label')} for {counted(data.summary.train_rows, 'row')}"
        advice = ", or use regress if they are scores" * all(as_number(label) is not None for label in labels)
        yield Problem("data.train", f"{found}: too few of each. Check data.columns.label{advice}.")
    met = count_labels(dict.fromkeys(rows.summary.labels, 1), outputs.label_form)
    spellings = Counter(map(_loosely, met))
    if alike := [label for label in met if spellings[_loosely(label)] > 1]:
        first, second = sorted(alike, key=_loosely)[:2]
        yield Problem("data.train", f"{first!r} and {second!r} are two labels. If they are one, spell them alike.")


def label_counts(rows: TokenRows, outputs: Outputs | None) -> dict[str, int]:
    """Of rows, or of words for tags; the commonest first."""
    return dict(count_labels(rows.label_counts(), outputs.label_form if outputs else "whole").most_common())


def rows_with_several(rows: TokenRows, outputs: Outputs | None) -> int:
    if not (outputs and outputs.multi_label):
        return 0
    return sum(count for each, count in rows.label_counts().items() if len(labels_in(each, outputs.label_form)) > 1)


def _of_commas(config: RunConfig, rows: TokenRows, outputs: Outputs) -> Iterator[Problem]:
    """Either way of reading a comma is a guess, unless the config says which."""
    if config.data.multi_label != "auto" or not config.task_spec.multi_label_metrics:
        return
    written = rows.summary.labels
    joined = [each for each in written if len(labels_in(each, "commas")) > len(labels_in(each, "lists"))]
    if outputs.label_form == "commas" and joined:
        message = (
            f"{joined[0]!r:.80} is read as {len(labels_in(joined[0], 'commas'))} labels, and "
            f"{counted(rows_with_several(rows, outputs), 'row has', 'rows have')} several. Set it to true to confirm "
            "that, or to false if the commas belong to the names."
        )
        yield Problem("data.multi_label", message, ("data.multi_label=true",))
    elif outputs.label_form != "multi-hot":
        uses = count_labels(dict.fromkeys(written, 1), "commas")
        if shared := [each for each in joined if any(uses[part] > 1 for part in labels_in(each, "commas"))]:
            message = f"{shared[0]!r:.80} is read as one label. Set it to true if that is several, or else to false."
            yield Problem("data.multi_label", message, ("data.multi_label=true",))


def _of_joined(labels: list[str]) -> Iterator[Problem]:
    known = set(labels)
    for label in labels:
        if len(parts := re.split(r"\s*[|;]\s*", label)) > 1 and known.issuperset(parts):
            yield Problem("data.train", f"{label!r:.80} is read as one label. If it is several, write them as a list.")
            return


def _of_tags(config: RunConfig, data: "PreparedData") -> Iterator[Problem]:
    if lost := sum(rows.summary.words_lost for rows in data.read.values()):
        are_cut = bool(data.summary.rows_cut)
        cause = "past the limit, or " * are_cut + "made of characters that the tokenizer drops"
        advice = "Raise it, or split the long rows" if are_cut else "Remove them from the rows"
        message = f"{counted(lost, 'word')} with tags will be neither trained on nor scored: {cause}. {advice}."
        yield Problem("data.max_length" if are_cut else "data.train", message)
    if config.task_spec.head == "tagger" and (outside := without_prefix(data.summary.labels)):
        message = (
            f"entity F1 counts {_some(outside)} as O, since other tags have a prefix. Write entities as B-… and I-…."
        )
        yield Problem("data.train", message)
    if config.task_spec.head == "tagger" and all(label.isdecimal() for label in data.summary.labels):
        message = (
            "the tags are numbers, which do not say where an entity begins, so entity F1 counts each word as one. "
            "Give them names such as O, B-PER and I-PER."
        )
        yield Problem("data.train", message)


def _of_scores(config: RunConfig, labels: Collection[str]) -> list[Problem]:
    numbers = [number for label in labels if (number := as_number(label)) is not None]
    if config.task_spec.head != "classifier" or len(numbers) < max(3, len(labels)):
        return []
    if all(number.is_integer() for number in numbers):
        return []
    message = (
        f"the labels are {len(numbers):,} numbers from {min(numbers):g} to {max(numbers):g}, which {config.task} takes "
        "for unrelated classes. If they are scores, use regress."
    )
    return [Problem("task", message, ("task=regress",))]
