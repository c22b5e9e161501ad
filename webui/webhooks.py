"""A webhook's path is its password, so pages show only its host."""

import re

from trainwright.backend.config.documents import Document, flattened
from trainwright.backend.config.schema import RunConfig
from trainwright.backend.errors import InputError
from trainwright.backend.manager.workspace import Workspace

KEY = "report.webhook"

_ORIGIN = re.compile(r"(https?://)(?:[^/?#]*@)?([^/?#]*)")
_BORROWED = re.compile(r"https?://\S*/… \(as in run (\S+)\)")


def shown_config(config: RunConfig) -> Document:
    """By dotted key."""
    origin = _ORIGIN.match(config.report.webhook or "")
    return flattened(config.model_dump()) | {KEY: origin and f"{origin[1]}{origin[2]}/…"}


def cloned_config(config: RunConfig, run_id: str) -> Document:
    """As `shown_config`, but `restored` can look the webhook up again."""
    shown = shown_config(config)
    return shown | {KEY: shown[KEY] and f"{shown[KEY]} (as in run {run_id})"}


def restored(address: str, workspace: Workspace) -> str:
    """If that run is gone, the text stays as it is, and the check refuses it."""
    borrowed = _BORROWED.fullmatch(address.strip())
    try:
        return (borrowed and workspace.spec(borrowed[1]).config.report.webhook) or address
    except InputError:
        return address
