"""Reading a page's state from its address, which a person may have typed: nonsense gives the default."""

import math
from collections.abc import Collection

from starlette.datastructures import QueryParams

from trainwright.backend.config.tasks import LOSS, REWARD, MetricSpec, metric_spec

PAGE_ROWS = 50
INDEXING_SECONDS = 0.3
"""How long a list may spend on runs that are new to the index, before it shows those that it has."""


def choice(query: QueryParams, name: str, options: Collection[str]) -> str:
    """The first option is the default."""
    return query[name] if query.get(name) in options else next(iter(options))


def metric(query: QueryParams) -> MetricSpec | None:
    return metric_spec(query.get("metric", ""))


def usual_metric(recorded: Collection[str]) -> MetricSpec:
    """What a list is scored by until another is chosen, given the scores that the workspace has."""
    return REWARD if REWARD.name in recorded and LOSS.name not in recorded else LOSS


def amount(query: QueryParams, name: str) -> float | None:
    try:
        value = float(query.get(name, ""))
    except ValueError:
        return None
    return value if math.isfinite(value) else None


def whole(query: QueryParams, name: str, default: int = 0) -> int:
    value = amount(query, name)
    return default if value is None else max(0, int(value))
