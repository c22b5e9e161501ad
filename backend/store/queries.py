"""What may be asked of the index. It is apart from the index, whose library imports pandas where that is installed."""

from dataclasses import dataclass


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
