"""Every row of a kept evaluation as CSV."""

import codecs
import csv
import io
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

from trainwright.backend.manager.evaluation.kept import KeptEvaluation
from trainwright.backend.manager.evaluation.rows import file_of, reading, whole_table
from trainwright.backend.store.evaluations import EvaluatedRow, RowOutcome

_FORMULA = re.compile(r"'*(?:[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20])")
_NUMBER = re.compile(r"[+-]?[0-9]+(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_COLUMNS = ("file", "row", "place", "seen_in_training", "prompt", "reference")
_ANSWERS = ("model_answer", "base_answer", "model_cut_off", "base_cut_off")
_ROWS_AT_ONCE = 500

Cell = str | float | bool | None


def as_text(text: str | None) -> str | None:
    """With an apostrophe before what a spreadsheet would run as a formula. Taking it off gives back the text."""
    return f"'{text}" if text and _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def csv_of(kept: KeptEvaluation, file: int | None) -> Iterator[bytes]:
    """Damage is refused here, before the first byte is sent."""
    files = kept.report().files
    chosen = dict(enumerate(files)) if file is None else {file: file_of(files, file)}
    tables = [whole_table(kept.folder.rows_file(index), scored) for index, scored in chosen.items()]
    names = list(dict.fromkeys(name for table in tables for name in table.metrics))
    header = [*_COLUMNS, *_ANSWERS, *(f"{side}_{name}" for name in names for side in ("model", "base", "difference"))]

    def lines() -> Iterator[list[Cell]]:
        yield [*header]
        for index, scored in chosen.items():
            name = Path(scored.path).name
            is_shared = sum(Path(each.path).name == name for each in files) > 1
            with reading(kept.folder.rows_file(index)):
                yield from (_cells(scored.path if is_shared else name, row, names) for row in kept.folder.rows(index))

    return chain([codecs.BOM_UTF8], _encoded(lines()))  # Excel reads UTF-8 only after that mark.


def _cells(file: str, row: EvaluatedRow, names: list[str]) -> list[Cell]:
    model, base = row.model, row.base or RowOutcome(scores={})
    texts = map(as_text, (row.place, row.seen, row.prompt, row.reference, model.answer, base.answer))
    cells: list[Cell] = [as_text(file), row.number, *texts, model.cut_off, base.cut_off if row.base else None]
    for own, other in ((model.scores.get(name), base.scores.get(name)) for name in names):
        cells += [own, other, None if own is None or other is None else own - other]
    return cells


def _encoded(lines: Iterator[list[Cell]]) -> Iterator[bytes]:
    while some := list(islice(lines, _ROWS_AT_ONCE)):
        csv.writer(text := io.StringIO()).writerows(some)
        yield text.getvalue().encode()
