"""A webhook's path is its password, and Slurm's set-up may hold tokens, so pages show only a stand-in for each."""

import re

from trainwright.backend.config.documents import Document, flattened
from trainwright.backend.config.keys import SECRET_KEYS
from trainwright.backend.config.schema import RunConfig
from trainwright.backend.errors import InputError, refusal
from trainwright.backend.manager.workspace import Workspace

_ORIGIN = re.compile(r"(https?://)(?:[^/?#]*@)?([^/?#]*)")
_BORROWED = re.compile(r"(?:https?://[^\s/@]*/)?… \(as in (run|job) (.+)\)")


def _hidden(config: Document, lender: str = "") -> Document:
    """Of a webhook, its host is shown."""
    shown = dict(config)
    for key in filter(config.get, SECRET_KEYS):
        origin = _ORIGIN.match(str(config[key])) if key == "report.webhook" else None
        shown[key] = (f"{origin[1]}{origin[2]}/…" if origin else "…") + (lender and f" (as in {lender})")
    return shown


def shown_config(config: RunConfig) -> Document:
    """By dotted key."""
    return _hidden(flattened(config.model_dump()))


def cloned_config(config: RunConfig, run_id: str) -> Document:
    """As `shown_config`, but `restored` can look the secrets up again."""
    return _hidden(flattened(config.model_dump()), f"run {run_id}")


def job_config(job: str, workspace: Workspace) -> Document:
    """The same for a job that was to start a run."""
    return _hidden(workspace.job_config(job), f"job {job}")


def is_stand_in(text: str) -> bool:
    """Whether it is from `cloned_config` or `job_config`, and so holds no secret."""
    return _BORROWED.fullmatch(text) is not None


def restored(key: str, value: object, workspace: Workspace) -> object:
    """The secret that a stand-in stands for. Any other value stays as it is."""
    if "… (as in " not in str(value):
        return value
    if not (borrowed := _BORROWED.fullmatch(str(value))):
        raise refusal(key, "stands for a hidden value, which cannot be edited. Type the whole of it.", f"{key}=null")
    kind, name = borrowed.groups()
    try:
        lender = flattened(workspace.spec(name).config.model_dump()) if kind == "run" else workspace.job_config(name)
    except InputError:
        lender = {}
    if not lender.get(key):
        raise refusal(key, f"was taken from {kind} {name}, which is gone. Type it again.", f"{key}=null")
    return lender[key]
