"""The SQLite index of runs and finished checkpoints. It holds nothing that the run folders do not."""

import logging
import os
import sqlite3
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock
from pydantic import BaseModel, ValidationError
from sqlite_utils import Database, Migrations

from trainwright.backend.store.files import Record
from trainwright.backend.store.summaries import CheckpointInfo, RunInfo

Result = TypeVar("Result")

log = logging.getLogger(__name__)
migrations = Migrations("trainwright")


@migrations()
def create_runs_and_checkpoints(db: Database) -> None:
    db.table("runs").create(
        {"id": str, "name": str, "status": str, "created_at": float, "stamp": str, "info": str}, pk="id"
    )
    db.table("checkpoints").create(
        {"run_id": str, "step": int, "created_at": float, "ok": int, "info": str}, pk=("run_id", "step")
    )


class Index:
    """Every use first brings the index in line with the folders, so it can be neither stale nor lost for good."""

    def __init__(
        self,
        root: Path,
        stamps: Callable[[], dict[str, str]],
        summarise: Callable[[str], tuple[RunInfo, list[CheckpointInfo]] | None],
    ) -> None:
        """`stamps` gives each run's id with a text that changes when its folder does; `summarise` reads one run."""
        self._file = root / "index.db"
        self._stamps = stamps
        self._summarise = summarise

    def runs(self) -> list[RunInfo]:
        return self._newest_first("runs", RunInfo)

    def checkpoints(self) -> list[CheckpointInfo]:
        return self._newest_first("checkpoints", CheckpointInfo)

    def refresh(self) -> None:
        self._use(lambda _db: None)

    def _newest_first(self, table: str, kind: type[Record]) -> list[Record]:
        def read(db: Database) -> list[Record]:
            rows = db.query(f"select info from {table} order by created_at desc")
            return [kind.model_validate_json(row["info"]) for row in rows]

        return self._use(read)

    def _use(self, read: Callable[[Database], Result]) -> Result:
        def attempt(db: Database) -> Result:
            with closing(db):
                migrations.apply(db)
                self._catch_up(db)
                return read(db)

        if not os.access(self._file.parent, os.W_OK):  # No workspace yet, or someone else's.
            return attempt(Database(memory=True))
        # A lock of our own, since SQLite's cannot cover deleting a damaged file.
        with FileLock(self._file.with_name(".index.lock")):
            try:
                return attempt(Database(self._file))
            except (sqlite3.DatabaseError, ValidationError) as error:
                log.warning("The index was damaged (%s), and is being rebuilt from the run folders.", error)
                for suffix in ("", "-journal"):
                    Path(f"{self._file}{suffix}").unlink(missing_ok=True)
                return attempt(Database(self._file))

    def _catch_up(self, db: Database) -> None:
        stamps = self._stamps()
        known = dict(db.execute("select id, stamp from runs").fetchall())
        with db.atomic():
            for run_id in known.keys() | stamps.keys():
                if known.get(run_id) == stamps.get(run_id):
                    continue
                db.execute("delete from runs where id = ?", [run_id])
                db.execute("delete from checkpoints where run_id = ?", [run_id])
                if run_id in stamps and (summary := self._summarise(run_id)):
                    run, checkpoints = summary
                    db.table("runs").insert(_row(run, "id", "name", "status") | {"stamp": stamps[run_id]})
                    db.table("checkpoints").insert_all(_row(item, "run_id", "step", "ok") for item in checkpoints)


def _row(info: BaseModel, *columns: str) -> dict[str, Any]:
    return info.model_dump(include={"created_at", *columns}) | {"info": info.model_dump_json()}
