"""The labels of a classifier, in the order of its outputs."""

import math

from trainwright.backend.config.schema import RunConfig
from trainwright.backend.data.tokenize.tokens import TokenRows
from trainwright.backend.errors import refusal
from trainwright.backend.store.model_description import ModelDescription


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
