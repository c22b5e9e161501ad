"""What the workspace reports of sweeps. These fields are public, as attributes and as JSON."""

from typing import Any, Literal

from pydantic import BaseModel

from trainwright.backend.errors import Problem
from trainwright.backend.store.summaries import RunInfo


class Combination(BaseModel):
    name: str
    """That of its run."""
    values: dict[str, str]
    """By key, as they are shown."""
    overrides: list[str]
    """Those that make it of the config, after the sweep's own."""


class SweepCheck(BaseModel):
    ok: bool = False
    errors: list[Problem] = []
    """One that only some combinations have names them."""
    warnings: list[Problem] = []
    varied: list[str] = []
    combinations: list[Combination] = []


class SweepRequest(BaseModel):
    """What a sweep was asked, in the form in which `sweep` takes it."""

    config: dict[str, Any]
    """By dotted key."""
    vary: dict[str, str]
    random: int | None
    random_seed: int | None
    prune: bool


class SweepInfo(BaseModel):
    id: str
    name: str
    status: Literal["queued", "running", "finished", "stopped", "failed"]
    """`stopped` while a run is left to resume, and `failed` if all have failed."""
    created_at: float
    varied: list[str]
    runs: list[str]
    """Their ids, in the order in which they were queued."""
    current: str | None
    """The first that is running, or else the first that is queued."""
    statuses: dict[str, int]
    """How many runs have each. Besides a run's own there is `ended early`."""
    removed: int
    random: int | None
    prune: bool


class SweepRun(BaseModel):
    run: RunInfo
    values: dict[str, str]
    """By key, as they are shown."""
    rank: int | None = None
    """Of its score. None without one, if it failed or diverged, or if the scores cannot be compared."""
    score: float | None = None
    """Of its best checkpoint."""
    step: int | None = None
    diverged: bool = False
    ended_early: str | None = None
    """Why, if it was."""


class SweepGroup(BaseModel):
    """Runs that differ only by their seed."""

    label: str
    values: dict[str, str]
    runs: list[str]
    scores: list[float]
    """Of those that are ranked."""
    mean: float | None
    spread: float | None
    """The sample standard deviation, given two scores."""
    failures: int
    """Its runs that failed or diverged. A group with any ranks after those with none."""


class SweepPoint(BaseModel):
    """The runs that have one value of a key."""

    value: str
    number: float | None
    """The value, if it is a number or an `auto` that stood for one."""
    runs: list[str]
    scores: list[float]
    """Of those that are ranked."""
    best: float | None
    mean: float | None


class SweepAxis(BaseModel):
    key: str
    scale: Literal["log", "linear", "category"]
    points: list[SweepPoint]
    """Numbers in rising order, and other values as they were given."""


class SweepEdge(BaseModel):
    """The winner has the lowest or highest value of a key, so a better one may lie beyond."""

    key: str
    side: Literal["lowest", "highest"]
    value: str
    values: list[str]
    """Those that `widen_sweep` would add."""
    message: str


class SweepReport(SweepInfo):
    metric: str | None
    """The validation score that picks each run's best checkpoint; none if the runs differ in that."""
    best: str | None
    """The winner's id, or the leader's while runs are active. With several seeds, the best run of the best mean."""
    verdict: str
    """Who won and by how much, or why nobody did."""
    comparable: bool
    within_spread: bool
    """Whether the lead is a tie, or no more than seeds alone bring about."""
    ranking: list[SweepRun]
    """Best first, then those without a score, and last those that failed or diverged."""
    groups: list[SweepGroup]
    """Best first. Empty unless `seed` varies."""
    axes: list[SweepAxis]
    edges: list[SweepEdge]
    warnings: list[Problem]
    """Each edge's message is among them."""
