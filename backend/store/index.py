"""The SQLite index of runs and finished checkpoints. It holds nothing that the run folders do not."""

import functools
import json
import logging
import math
import os
import sqlite3
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from filelock import FileLock
from pydantic import BaseModel, ValidationError
from sqlite_utils import Database, Migrations
from sqlite_utils.db import Table

from trainwright.backend.config import tasks as task_specs  # An earlier supervisor has its own, with fewer names.
from trainwright.backend.store.files import Record
from trainwright.backend.store.queries import CheckpointQuery
from trainwright.backend.store.records import ACTIVE
from trainwright.backend.store.summaries import CheckpointInfo, RunInfo

Result = TypeVar("Result")

log = logging.getLogger(__name__)
migrations = Migrations("trainwright")

_memory_lock = threading.Lock()

_UNWRITABLE = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY)
_NEWEST_FIRST = "created_at desc"
_SCORE = "json_extract(scores, :score_path)"
_SORTS = {
    "saved": "created_at",
    "run": "words",
    "step": "step",
    "score": _SCORE,
    "size": "size_bytes",
    "verdict": "coalesce(ok, 0.5)",
}
_RUN_SORTS = {
    "created": "created_at",
    "name": "words",
    "status": "status",
    "progress": "1.0 * json_extract({info}, '$.step') / json_extract({info}, '$.total_steps')",
    "loss": "iif(json_extract({info}, '$.reward') is null, json_extract({info}, '$.loss'), null)",
    "reward": "json_extract({info}, '$.reward')",
    "score": "json_extract({info}, :score_path)",
}
_RUN_NOW = "iif(status = 'running', coalesce((select value from json_each(:now) where key = runs.id), info), info)"
_KINDS = {
    "all": "true",
    "verified": "ok",
    "unverified": "ok is null",
    "damaged": "(not ok or json_array_length(info, '$.state_problems'))",
    "best": "best",
    "pinned": "pinned",
}


@migrations()
def create_runs_and_checkpoints(db: Database) -> None:
    """Superseded. It stays on record, or a process of an earlier release would apply its own over today's tables."""


@migrations()
def search_and_sort_without_reading_the_records(db: Database) -> None:
    # `info` goes last, so that a scan of the other columns need not step over it.
    run = {"id": str, "name": str, "status": str, "created_at": float, "words": str, "stamp": str, "info": str}
    db.table("runs").create(run, pk="id", replace=True)
    checkpoint = {"run_id": str, "step": int, "created_at": float, "ok": int, "best": int, "pinned": int}
    checkpoint |= {"size_bytes": int, "disk_bytes": int, "scores": str, "words": str, "info": str}
    db.table("checkpoints").create(checkpoint, pk=("run_id", "step"), replace=True)


@migrations()
def tell_hard_linked_copies(db: Database) -> None:
    db.table("checkpoints").add_column("inode", str)


@dataclass(frozen=True)
class Page(Generic[Record]):
    items: list[Record]
    start: int
    """How many matches come before these."""
    found: int
    total: int
    unread: int
    """Runs that there was no time to bring into the index."""


@dataclass(frozen=True)
class RunPage(Page[RunInfo]):
    active: list[str]
    """The ids of all queued and running runs, whether or not they match."""
    selected: dict[str, str]
    """The names of the selected runs that exist, by id, whether or not they match."""
    tasks: list[str]
    """In an order by loss or score, those of the matches that have one."""
    metrics: list[str]
    """The validation scores that any run has."""


@dataclass(frozen=True)
class CheckpointPage(Page[CheckpointInfo]):
    disk_bytes: int
    found_disk_bytes: int
    metrics: list[str]
    """The scores that any checkpoint has."""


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
        return self._use(lambda db, _unread: _records(db.table("runs"), RunInfo))

    def checkpoints(self) -> list[CheckpointInfo]:
        return self._use(lambda db, _unread: _records(db.table("checkpoints"), CheckpointInfo))

    def refresh(self) -> None:
        self._use(lambda _db, _unread: None)

    def find_runs(
        self,
        words: str,
        start: int,
        most: int,
        seconds: float = math.inf,
        *,
        sort: str = "created",
        descending: bool = True,
        metric: str = "loss",
        task: str | None = None,
        sweep: str | None = None,
        selected: Sequence[str] = (),
    ) -> RunPage:
        """After `seconds`, the runs that are not yet in the index are left for the next use."""
        where, values = _having(words)
        where += " and json_extract(info, '$.task') = :task" * bool(task)
        where += " and json_extract(info, '$.sweep_id') = :sweep" * bool(sweep)
        values |= {"score_path": f'$.best_scores."{metric}".value', "task": task, "sweep": sweep}
        key = _RUN_SORTS[sort].format(info=_RUN_NOW)
        order = f"{key} {'desc' if descending else 'asc'} nulls last, {_NEWEST_FIRST}"

        def read(db: Database, unread: int) -> RunPage:
            active = dict(db.execute("select id, status from runs where status in (?, ?)", ACTIVE).fetchall())
            # A run's row is not written again at each step.
            moving = [run_id for run_id, status in active.items() if status == "running" and _RUN_NOW in key]
            now = {summary[0].id: summary[0].model_dump_json() for summary in map(self._summarise, moving) if summary}
            values["now"] = json.dumps(now)
            page = _page(db.table("runs"), RunInfo, where, values, order, start, most)
            among = "select runs.id, name from json_each(?) join runs on runs.id = value order by key"
            names = dict(db.execute(among, [json.dumps(selected)]).fetchall())
            of_scored = f"select distinct json_extract(info, '$.task') from runs where {where} and {key} is not null"
            tasks = sorted(row[0] for row in db.execute(of_scored, values)) if sort in ("loss", "score") else []
            metrics = [row[0] for row in db.execute("select distinct key from runs, json_each(info, '$.best_scores')")]
            return RunPage(*page, unread, list(active), names, tasks, metrics)

        return self._use(read, seconds)

    def find_checkpoints(
        self, query: CheckpointQuery, start: int, most: int, seconds: float = math.inf
    ) -> CheckpointPage:
        where, values = _having(query.words)
        where += f" and {_KINDS[query.kind]}"
        values["score_path"] = f'$."{query.metric}"'
        for name, test in (
            ("worst_score", f"{_SCORE} {'<=' if task_specs.stored_metric(query.metric).lower_is_better else '>='}"),
            ("least_step", "step >="),
            ("most_bytes", "size_bytes <="),
        ):
            if (bound := getattr(query, name)) is not None:
                where += f" and {test} :{name}"
                values[name] = bound
        order = f"{_SORTS[query.sort]} {'desc' if query.descending else 'asc'} nulls last, {_NEWEST_FIRST}"

        def read(db: Database, unread: int) -> CheckpointPage:
            page = _page(db.table("checkpoints"), CheckpointInfo, where, values, order, start, most)
            each = f"max(disk_bytes) as bytes, max({where}) as matches"
            once = f"select {each} from checkpoints group by coalesce(inode, rowid)"
            sums = f"select total(bytes), total(bytes) filter (where matches) from ({once})"
            everything, found = db.execute(sums, values).fetchone()
            metrics = [row[0] for row in db.execute("select distinct key from checkpoints, json_each(scores)")]
            return CheckpointPage(*page, unread, int(everything), int(found), metrics)

        return self._use(read, seconds)

    def _use(self, read: Callable[[Database, int], Result], seconds: float = math.inf) -> Result:
        def attempt(db: Database) -> Result:
            migrations.apply(db)
            return read(db, self._catch_up(db, time.monotonic() + seconds))

        if os.access(self._file.parent, os.W_OK):
            # A lock of our own, since SQLite's cannot cover deleting a damaged file.
            with suppress(OSError, sqlite3.DatabaseError), FileLock(self._file.with_name(".index.lock")):
                return self._on_disk(attempt)
        # There is no workspace yet, or it is read-only or full.
        with _memory_lock:
            try:
                return attempt(_copy_in_memory(self._file))
            except (sqlite3.DatabaseError, ValidationError):
                _copy_in_memory(self._file).close()
                _copy_in_memory.cache_clear()
                with closing(Database(memory=True)) as db:
                    return attempt(db)

    def _on_disk(self, attempt: Callable[[Database], Result]) -> Result:
        try:
            with closing(Database(self._file)) as db:
                return attempt(db)
        except (sqlite3.DatabaseError, ValidationError) as error:
            if getattr(error, "sqlite_errorcode", 0) & 0xFF in _UNWRITABLE:
                raise
            log.warning("The index was damaged (%s), and is being rebuilt from the run folders.", error)
        for suffix in ("", "-journal"):
            Path(f"{self._file}{suffix}").unlink(missing_ok=True)
        with closing(Database(self._file)) as db:
            return attempt(db)

    def _catch_up(self, db: Database, deadline: float) -> int:
        """Returns how many runs are left. The newest go first, and at least one does."""
        stamps, runs, checkpoints = self._stamps(), db.table("runs"), db.table("checkpoints")
        if not (runs.exists() and checkpoints.exists()):  # sqlite-utils would read a missing table as an empty one.
            raise sqlite3.DatabaseError("a table is missing")
        known = {row["id"]: row["stamp"] for row in runs.rows_where(select="id, stamp")}
        changed = sorted(run_id for run_id in known.keys() | stamps.keys() if known.get(run_id) != stamps.get(run_id))
        run_rows, checkpoint_rows = [], []
        with db.atomic():
            while changed:
                if (run_id := changed.pop()) in known:
                    runs.delete_where("id = ?", [run_id])
                    checkpoints.delete_where("run_id = ?", [run_id])
                if run_id in stamps and (summary := self._summarise(run_id)):
                    run, saved = summary
                    words = f"{run.name} {run.id} {run.model} {run.task} {run.method}".casefold()
                    note = getattr(run, "note", "").casefold()  # A supervisor of an earlier release knows none.
                    run_rows.append((run, {"words": f"{words} {run.status} {note}", "stamp": stamps[run_id]}))
                    for info in saved:
                        scores = {k: v for k, v in info.scores.items() if v is not None and math.isfinite(v)}
                        checkpoint_rows.append((info, {"words": words, "scores": scores, "inode": _inode(info)}))
                    if time.monotonic() > deadline:
                        break
            _insert(runs, run_rows)
            _insert(checkpoints, checkpoint_rows)
        return len(changed)


@functools.lru_cache(maxsize=4)
def _copy_in_memory(file: Path) -> Database:
    """It is kept, so that a console reads each run once and not at every poll."""
    memory = sqlite3.connect(":memory:", check_same_thread=False)
    if os.path.isfile(file):
        with suppress(sqlite3.Error), closing(sqlite3.connect(f"{file.absolute().as_uri()}?mode=ro", uri=True)) as kept:
            if kept.execute("pragma quick_check").fetchone() == ("ok",):
                kept.backup(memory)
    return Database(memory)


def _inode(checkpoint: CheckpointInfo) -> str | None:
    """The same for a copy that is made of hard links, as by `cp -al`, and so takes no room of its own."""
    try:
        found = Path(checkpoint.dir, "manifest.json").stat()
    except OSError:
        return None
    return f"{found.st_dev}:{found.st_ino}"


def _insert(table: Table, rows: Iterable[tuple[BaseModel, dict[str, Any]]]) -> None:
    """Records, each with its derived columns. All at once, since sqlite-utils reads the schema again in each call."""
    columns = set(table.columns_dict)
    table.insert_all(info.model_dump(include=columns) | more | {"info": info.model_dump_json()} for info, more in rows)


def _having(words: str) -> tuple[str, dict[str, Any]]:
    """A condition that each of the words is somewhere in a row's own, with its values."""
    values = {f"word{number}": word for number, word in enumerate(words.casefold().split()[:20])}
    return " and ".join(["true", *(f"instr(words, :{name})" for name in values)]), values


def _records(table: Table, kind: type[Record], order: str = _NEWEST_FIRST, **where: Any) -> list[Record]:
    return [kind.model_validate_json(row["info"]) for row in table.rows_where(select="info", order_by=order, **where)]


def _page(
    table: Table, kind: type[Record], where: str, values: dict[str, Any], order: str, start: int, most: int
) -> tuple[list[Record], int, int, int]:
    """A `start` past the end gives the last page."""
    found = table.count_where(where, values)
    start = max(0, min(start, (found - 1) // most * most)) if most else 0
    chosen = f"select rowid from {table.name} where {where} order by {order} limit {most:d} offset {start:d}"
    return _records(table, kind, order, where=f"rowid in ({chosen})", where_args=values), start, found, table.count
