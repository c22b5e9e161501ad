"""A kept evaluation's rows: filtered, searched, and ordered by how much each gained or lost."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel
from pydantic_core import from_json

from trainwright.backend.config.tasks import LOSS
from trainwright.backend.errors import refusal
from trainwright.backend.manager.evaluation.kept import KeptEvaluation, Stamp, stamp_of
from trainwright.backend.store.evaluations import EvaluatedRow, FileScores
from trainwright.backend.store.files import DamagedRecordError
from trainwright.backend.units import counted, listed

EvaluationOrder = Literal["worst", "best", "file"]
EvaluationFilter = Literal["all", "worse", "better", "cut_off", "seen", "unseen"]

_SIDES = ("model", "base")
Mask = NDArray[np.bool_]
Values = NDArray[np.float64]


class RowComparison(EvaluatedRow):
    change: Literal["better", "worse", "same"] | None = None
    """By the listing's `metric`. None unless both models have that score."""


class EvaluationRows(BaseModel):
    id: str
    file: int
    metric: str | None
    """What orders the rows, and makes one better or worse. None if no row has a score of its own."""
    metrics: list[str]
    """Those that a row has. Some, such as macro F1, are only a whole file's."""
    total: int
    counts: dict[EvaluationFilter, int]
    """Of the rows that match the search, how many each filter lets through."""
    found: int
    offset: int
    rows: list[RowComparison]


@dataclass(frozen=True)
class Table:
    """All of a file but its texts, which stay on disk: about 100 bytes a row."""

    starts: NDArray[np.int64]
    seen: Mask
    cut_off: Mask
    scores: dict[tuple[str, str], Values]
    """By side and metric. NaN where a row has none."""

    @property
    def metrics(self) -> list[str]:
        return list(dict.fromkeys(name for (_, name), column in self.scores.items() if np.isfinite(column).any()))


@contextmanager
def reading(file: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DamagedRecordError(file, f"cannot be read ({error.strerror})") from None
    except (ValueError, LookupError, TypeError, AttributeError):
        raise DamagedRecordError(file, "is damaged") from None


@lru_cache(maxsize=4)
def _table(file: Path, _stamp: Stamp | None, names: tuple[str, ...]) -> Table:
    starts, seen, cut_off, at = [], [], [], 0
    scores: dict[tuple[str, str], list[float | None]] = {(side, name): [] for side in _SIDES for name in names}
    with reading(file), file.open("rb") as lines:
        for line in lines:
            row = from_json(line)
            outcomes = {"model": row["model"], "base": row.get("base") or {"scores": {}}}
            starts.append(at)
            seen.append(bool(row.get("seen")))
            cut_off.append(any(each.get("cut_off") for each in outcomes.values()))
            for (side, name), column in scores.items():
                column.append(outcomes[side]["scores"].get(name))
            at += len(line)
        columns = {key: np.array(column, np.float64) for key, column in scores.items()}
    return Table(np.array(starts, np.int64), np.array(seen, np.bool_), np.array(cut_off, np.bool_), columns)


def whole_table(file: Path, scored: FileScores) -> Table:
    table = _table(file, stamp_of(file), tuple(scored.scores))
    if len(table.starts) != scored.rows:
        raise DamagedRecordError(file, f"has {counted(len(table.starts), 'row')}, but {scored.rows:,} were scored")
    return table


@lru_cache(maxsize=8)
def _matching(file: Path, _stamp: Stamp | None, phrase: str) -> Mask:
    as_stored = json.dumps(phrase, ensure_ascii=False)[1:-1]

    def matches(line: str) -> bool:
        might = as_stored in line.casefold() or "\\u" in line  # Most lines then need no parsing.
        return might and any(phrase in text.casefold() for text in _texts(from_json(line)))

    with reading(file), file.open(encoding="utf-8", newline="\n") as lines:
        return np.fromiter(map(matches, lines), np.bool_)


def _texts(row: dict[str, Any]) -> list[str]:
    answers = [(row.get(side) or {}).get("answer") or "" for side in _SIDES]
    return [row["prompt"], row["reference"], *answers, row["place"]]


def file_of(files: list[FileScores], file: int) -> FileScores:
    if not 0 <= file < len(files):
        raise refusal("file", f"is not one of the evaluation's {counted(len(files), 'file')}. The first is 0.")
    return files[file]


def find_rows(
    kept: KeptEvaluation,
    file: int,
    search: str,
    metric: str | None,
    order: EvaluationOrder,
    only: EvaluationFilter,
    offset: int,
    limit: int | None,
) -> EvaluationRows:
    _require_sense(order, only, offset, limit)
    report, path = kept.report(), kept.folder.rows_file(file)
    table = whole_table(path, scored := file_of(report.files, file))
    metric = _ordering_metric(scored, own := table.metrics, metric)
    blank = np.full(scored.rows, np.nan)

    def gain(name: str | None, over_base: bool) -> Values:
        if name not in own:
            return blank
        difference = table.scores["model", name] - (table.scores["base", name] if over_base else 0)
        return -difference if scored.scores[name].lower_is_better else difference

    change, everything = gain(metric, over_base=True), np.ones(scored.rows, np.bool_)
    phrase = search.strip().casefold()
    matching = _matching(path, stamp_of(path), phrase) if phrase else everything
    filters: dict[EvaluationFilter, Mask] = {
        "all": everything,
        "worse": change < 0,
        "better": change > 0,
        "cut_off": table.cut_off,
        "seen": table.seen,
        "unseen": ~table.seen,
    }
    chosen = np.flatnonzero(matching & filters[only])
    if order != "file":  # The loss breaks the many ties of a score that is 0 or 1. NaN comes last either way.
        keys = [gain(name, over_base=report.base is not None)[chosen] for name in (LOSS.name, metric)]
        chosen = chosen[np.lexsort([key if order == "worst" else -key for key in keys])]
    rows = []
    with reading(path), path.open("rb") as lines:
        for index in chosen[offset:][:limit]:
            lines.seek(table.starts[index])
            rows.append(row := RowComparison.model_validate_json(lines.readline()))
            if not np.isnan(by := change[index]):
                row.change = "better" if by > 0 else "worse" if by < 0 else "same"
    return EvaluationRows(
        id=report.id,
        file=file,
        metric=metric,
        metrics=own,
        total=scored.rows,
        counts={name: int((matching & mask).sum()) for name, mask in filters.items()},
        found=len(chosen),
        offset=offset,
        rows=rows,
    )


def _require_sense(order: str, only: str, offset: int, limit: int | None) -> None:
    for key, given, options in (("order", order, EvaluationOrder), ("only", only, EvaluationFilter)):
        if given not in get_args(options):
            raise refusal(key, f"must be {listed(get_args(options), 'or')}.")
    for key, count in (("offset", offset), ("limit", limit or 0)):
        if count < 0:
            raise refusal(key, "must be 0 or more.")


def _ordering_metric(scored: FileScores, own: list[str], asked: str | None) -> str | None:
    if asked is None:
        return scored.metric if scored.metric in own else min(own, key=lambda name: name == LOSS.name, default=None)
    if asked not in own:
        advice = f"Use {listed(own, 'or')}." if own else "Leave it out."
        raise refusal("metric", f"{asked} is not a score that this evaluation's rows have. {advice}")
    return asked
