"""Trainwright's public Python interface: `Workspace` and the errors it raises."""

import sys
from typing import TYPE_CHECKING

from trainwright.backend.errors import InputError, Problem, RunNotFoundError, TrainwrightError

if TYPE_CHECKING:
    from trainwright.backend.manager.workspace import Workspace

__all__ = ["InputError", "Problem", "RunNotFoundError", "TrainwrightError", "Workspace"]

if sys.argv[:1] == ["-m"]:  # As it is only while `python -m` looks for its module.
    from trainwright.backend.workers import follow_former_name

    follow_former_name()


def __getattr__(name: str) -> object:
    # Training ranks import this package too, and have no use for the manager or its dependencies.
    if name == "Workspace":
        from importlib import import_module

        return import_module("trainwright.backend.manager.workspace").Workspace
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
