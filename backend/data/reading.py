"""One pass over a file: its shape from its first rows, then each row's meaning, with the bad rows set aside."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Protocol, TypeVar

from trainwright.backend.config.tasks import TaskName
from trainwright.backend.data.accounting import Ledger
from trainwright.backend.data.formats import read_rows
from trainwright.backend.data.omissions import LeftOut, Omission
from trainwright.backend.data.rows import DataError, Row, Source, UnfitDataError, place
from trainwright.backend.data.schemas.examples import Example, has_empty_request
from trainwright.backend.data.schemas.fields import fields_of
from trainwright.backend.data.schemas.mapping import ColumnMapping, FirstRows, recognise


class _Rendering(Protocol):
    @property
    def omissions(self) -> Sequence[Omission]: ...


Prepared = TypeVar("Prepared", bound=_Rendering)

_SAMPLE_ROWS = 200
_SAMPLE_BYTES = 4 << 20
_FAULTS_SHOWN = 5


@dataclass
class BadRows:
    count: int = 0
    first: list[str] = field(default_factory=list)
    fix: tuple[str, ...] = ()

    def add(self, where: str, error: DataError) -> None:
        self.count += 1
        self.fix = self.fix or error.fix
        if len(self.first) < _FAULTS_SHOWN:
            self.first.append(f"{where}: {error}")

    def as_error(self, skippable: bool) -> DataError:
        more = [f"{self.count - len(self.first):,} more rows are bad."] * (self.count > len(self.first))
        lines = "\n".join(self.first + more)
        if self.fix or not skippable:
            return DataError(lines, *self.fix)
        return DataError(f"{lines} To go on without them, set data.skip_bad_rows.", "data.skip_bad_rows=true")


class Reading(Source):
    def __init__(self, file: Path, encoding: str | None = None) -> None:
        super().__init__(file, encoding)
        self._ledger: Ledger | None = None
        self.rows_read = 0
        self._rows = read_rows(self)
        self._first: list[Row] = []

    @property
    def left_out(self) -> list[LeftOut]:
        """Of the examples so far."""
        return self._ledger.left_out if self._ledger else []

    @property
    def for_rewards(self) -> list[str]:
        return list(self._ledger.for_rewards) if self._ledger else []

    def sample(self) -> FirstRows:
        rows, bad = [], BadRows()
        for row in self._rows:
            self._first.append(row)
            try:
                rows.append(fields_of(row))
            except DataError as error:
                bad.add(place(self.file, row.line), error)
            if len(self._first) == _SAMPLE_ROWS or row.continues or (rows and self.unpacked_read > _SAMPLE_BYTES):
                break
        if not rows:
            raise (
                bad.as_error(False) if bad.count else DataError(f"{self.file.name} holds no rows. Choose another file.")
            )
        return FirstRows(rows)

    def layout(self, task: TaskName | None, columns: Mapping[str, str]) -> ColumnMapping:
        sample = self.sample()
        try:
            layout = recognise(sample, task, columns, self.headerless)
        except DataError as error:
            raise DataError(f"{self.file.name}: {error}", *error.fix) from None
        return layout

    def rows(self) -> Iterator[Row]:
        for row in chain(self._first, self._rows):
            self.rows_read = self.lines_read or self.rows_read + 1
            yield row

    def examples(
        self, layout: ColumnMapping, prepare: Callable[[Example], Prepared], bad: BadRows
    ) -> Iterator[tuple[Row, Prepared | None]]:
        """None stands for a bad row, so that a reader can keep its time in a file that has nothing else."""
        unasked, self._ledger = False, Ledger(self.file, layout)
        for row in self.rows():
            try:
                prepared = prepare(example := layout.example(row))
            except UnfitDataError as error:
                raise DataError(f"{place(self.file, row.line)}: {error}", *error.fix) from None
            except DataError as error:
                bad.add(place(self.file, row.line), error)
                yield row, None
            else:
                if not unasked and (unasked := has_empty_request(example)):
                    self.note(
                        f"the request at {place(self.file, row.line)} is empty, as others may be. Check the rows."
                    )
                self._ledger.enter(row, example, prepared.omissions)
                yield row, prepared
