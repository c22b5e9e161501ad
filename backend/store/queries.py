"""What may be asked of the index. It is apart from the index, whose library imports pandas where that is installed."""

from dataclasses import dataclass
from typing import Literal

from trainwright.backend.config.tasks import MetricSpec

RunSort = Literal["created", "name", "status", "progress", "loss", "reward", "score"]


def largest_first(sort: RunSort, metric: MetricSpec) -> bool:
    """Each order begins with what a person most likely looks for."""
    return sort in ("created", "progress", "reward") or (sort == "score" and not metric.lower_is_better)


@dataclass(frozen=True)
class CheckpointQuery:
    words: str = ""
    kind: str = "all"
    metric: str = "loss"
    worst_score: float | None = None
    least_step: float | None = None
    most_bytes: float | None = None
    sort: str = "saved"
    descending: bool = True
