"""What every part of the Run page starts from."""

from dataclasses import dataclass

from starlette.datastructures import QueryParams

from trainwright.backend.manager.results import RunDetails
from trainwright.backend.manager.workspace import Workspace


@dataclass(frozen=True)
class Reading(RunDetails):
    workspace: Workspace
    query: QueryParams
