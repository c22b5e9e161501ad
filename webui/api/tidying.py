"""The routes that remove, rename and annotate runs, and free disk space."""

from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import Field

from trainwright.backend.manager.results import CleanReport, GroupName, Removals
from trainwright.backend.manager.workspace import Workspace
from trainwright.backend.store.summaries import RunInfo
from trainwright.webui.api.bodies import Body


class Labels(Body):
    name: str | None = None
    note: str | None = None
    """Empty text clears it."""


class Relabelling(Labels):
    runs: list[str] = Field(min_length=1)
    append: bool = False
    """Add the note to each run's own."""


class Removing(Body):
    runs: list[str] = Field(min_length=1)
    yes: bool = False
    """Delete them. Otherwise it is only shown what that would do."""
    force: bool = False
    """Also those whose files another run or an export needs."""


class Cleaning(Body):
    yes: bool = False
    """Delete it. Otherwise it is only shown."""
    only: list[GroupName] = []
    """Default: all groups."""
    in_forms: bool = False
    """Also what only a New run form has named in the last day."""


def add_routes(router: APIRouter, workspace: Workspace) -> None:
    router.delete("/runs/{run}")(workspace.remove)
    router.get("/runs/{run}/removal")(workspace.removal)
    router.get("/storage")(workspace.storage)

    @router.patch("/runs/{run}")
    def relabel(run: str, asked: Labels) -> RunInfo:
        """Rename a run, or replace its note, also while it trains. A field that is left out stays as it is."""
        return workspace.relabel(run, name=asked.name, note=asked.note)

    @router.patch("/runs")
    def relabel_runs(asked: Relabelling) -> list[RunInfo]:
        """Rename or annotate several runs. `name` may hold `{name}`, `{id}`, `{n}` and config keys in braces."""
        return workspace.relabel_runs(**dict(asked))

    @router.post("/removals")
    def remove_runs(asked: Removing) -> Removals:
        """With `yes`, delete each of the runs that nothing stands in the way of."""
        return (workspace.remove_runs if asked.yes else workspace.removals)(asked.runs, force=asked.force)

    @router.get("/clean")
    def cleanable(only: Annotated[list[GroupName] | None, Query()] = None, in_forms: bool = False) -> CleanReport:
        """What nothing needs, in groups. Nothing is deleted."""
        return workspace.clean(only=only or (), in_forms=in_forms)

    @router.post("/clean")
    def clean(asked: Cleaning) -> CleanReport:
        """With `yes`, delete what nothing needs."""
        return workspace.clean(**dict(asked))
