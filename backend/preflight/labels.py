"""The labels of a classifier, in the order of its outputs."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

from trainwright.backend.config.schema import RunConfig
from trainwright.backend.data.tokenize.tokens import TokenRows
from trainwright.backend.errors import Problem, refusal
from trainwright.backend.store.model_description import ModelDescription
from trainwright.backend.units import counted

if TYPE_CHECKING:
    from trainwright.backend.preflight.data import PreparedData


def resolve_labels(
    config: RunConfig, model: ModelDescription | None, train: TokenRows, held_out: TokenRows | None, partial: bool
) -> list[str]:
    """Sorted, so that they do not depend on the order of rows, and so that label 7 is output 7."""
    labels = sorted(train.summary.labels, key=lambda label: (int(label) if label.isdecimal() else math.inf, label))
    unknown = sorted(set(held_out.summary.labels) - set(labels)) if held_out else []
    if len(labels) < 2 and not partial:
        raise refusal("data.train", f"every row has the label {labels[0]!r}. A classifier needs at least two.")
    if unknown and not partial:
        raise refusal(
            "data.eval", f"no training row has the label {unknown[0]!r}. Mend its spelling, or add such rows."
        )
    return labels


def label_warnings(config: RunConfig, data: "PreparedData") -> Iterator[Problem]:
    labels, rows = data.train.summary.labels, data.summary.train_rows
    if len(labels) > max(10, rows // 2) and not data.partial:
        message = (
            f"{counted(len(labels), 'label')} for {counted(rows, 'row')}: too few of each. Check data.columns.label."
        )
        yield Problem("data.train", message)
    spellings = Counter(map(_loosely, labels))
    if alike := [label for label in labels if spellings[_loosely(label)] > 1]:
        first, second = sorted(alike, key=_loosely)[:2]
        yield Problem("data.train", f"{first!r} and {second!r} are two labels. If they are one, spell them alike.")


def _loosely(label: str) -> str:
    plain = " ".join(unicodedata.normalize("NFKC", label).casefold().replace("_", " ").split())
    return re.sub(r"(\.0+|\.)$", "", plain)
