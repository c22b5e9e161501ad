"""What a run records of the sweep that it is part of. A sweep has no other record: it is the runs that name it."""

import contextlib
import os
from pathlib import Path

from pydantic import BaseModel

from trainwright.backend.errors import InputError
from trainwright.backend.store.files import Versioned, read_record
from trainwright.backend.store.run_folder.finding import run_folders
from trainwright.backend.store.run_folder.folder import RunFolder


class Choice(BaseModel):
    """One value of a key that varies."""

    text: str
    """As an override takes it."""
    label: str
    """For names and tables: short, and unlike the key's other values."""


class Sweep(BaseModel):
    """What all of its runs record alike."""

    id: str
    name: str
    created_at: float
    config_name: str | None
    """The config's own `name`, with which those of the runs begin."""
    vary: dict[str, str]
    """Each key's values or range, as `--vary` takes them."""
    random: int | None
    random_seed: int | None
    prune: bool


class Membership(Versioned):
    sweep: Sweep
    run_id: str
    """It tells the run from a copy of its folder."""
    number: int
    """Its place in the sweep, from 1."""
    size: int
    """How many runs the sweep had once this one had joined."""
    values: dict[str, Choice]
    fingerprint: str
    """The same for two runs that would be trained alike."""


class EarlyEnd(Versioned):
    queued_at: float
    """The run's, which a resume renews."""
    reason: str


Member = tuple[RunFolder, Membership]


def membership_of(run: RunFolder) -> Membership | None:
    with contextlib.suppress(InputError):
        return read_record(run.sweep_file, Membership) if os.path.isfile(run.sweep_file) else None
    return None


def early_end_of(run: RunFolder) -> EarlyEnd | None:
    with contextlib.suppress(InputError):
        return read_record(run.early_end_file, EarlyEnd)
    return None


def members_by_sweep(root: Path) -> dict[str, list[Member]]:
    """Each sweep's runs in their order. A copy of a run's folder counts only once its original is gone."""
    found: dict[str, dict[str, Member]] = {}
    for run in run_folders(root):
        if own := membership_of(run):
            known = found.setdefault(own.sweep.id, {})
            if own.run_id == run.id or own.run_id not in known:
                known[own.run_id] = run, own
    return {sweep: sorted(known.values(), key=lambda member: member[1].number) for sweep, known in found.items()}
