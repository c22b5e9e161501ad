"""A webhook's path is its password, so pages show only its host."""

import re

from trainwright.backend.config.documents import Document, flattened
from trainwright.backend.config.schema import RunConfig
from trainwright.backend.errors import InputError
from trainwright.backend.manager.workspace import Workspace

KEY = "report.webhook"

_ORIGIN = re.compile(r"(https?://)(?:[^/?#]*@)?([^/?#]*)")
_BORROWED = re.compile(r"https?://\S*/… \(as in (run|job) (.+)\)")


def _host_only(address: object) -> str | None:
    origin = _ORIGIN.match(str(address))
    return origin and f"{origin[1]}{origin[2]}/…"


def shown_config(config: RunConfig) -> Document:
    """By dotted key."""
    return flattened(config.model_dump()) | {KEY: _host_only(config.report.webhook)}


def cloned_config(config: RunConfig, run_id: str) -> Document:
    """As `shown_config`, but `restored` can look the webhook up again."""
    shown = shown_config(config)
    return shown | {KEY: shown[KEY] and f"{shown[KEY]} (as in run {run_id})"}


def job_config(job: str, workspace: Workspace) -> Document:
    """The same for a job that was to start a run."""
    config = workspace.job_config(job)
    host = _host_only(config.get(KEY))
    return config | {KEY: host and f"{host} (as in job {job})"}


def is_stand_in(address: str) -> bool:
    """Whether it is from `cloned_config` or `job_config`, and so holds no secret."""
    return _BORROWED.fullmatch(address) is not None


def restored(address: str, workspace: Workspace) -> str:
    """If that run or job is gone, the text stays as it is, and the check refuses it."""
    if not (borrowed := _BORROWED.fullmatch(address.strip())):
        return address
    kind, name = borrowed.groups()
    try:
        found = workspace.spec(name).config.report.webhook if kind == "run" else workspace.job_config(name).get(KEY)
    except InputError:
        return address
    return str(found or address)
