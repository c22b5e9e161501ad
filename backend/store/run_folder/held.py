"""A run's folder as the processes that train it see it."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from trainwright.backend.store.files import DamagedRecordError, Record, write_record
from trainwright.backend.store.records import RunSpec, RunState
from trainwright.backend.store.run_folder.folder import RunFolder


class HeldRun(RunFolder):
    """It remembers the records, so that damage to them ends no training."""

    @cached_property
    def _last(self) -> dict[Path, Any]:
        return {}

    def _remembering(self, file: Path, read: Callable[[], Record]) -> Record:
        try:
            self._last[file] = read()
        except DamagedRecordError:
            if file not in self._last:
                raise
        record: Record = self._last[file]
        return record.model_copy(deep=True)

    def spec(self) -> RunSpec:
        return self._remembering(self.spec_file, super().spec)

    def state(self) -> RunState:
        return self._remembering(self.state_file, super().state)

    def write_state(self, state: RunState) -> None:
        super().write_state(state)
        self._last[self.state_file] = state.model_copy(deep=True)

    def mend(self) -> None:
        """For the supervisor, which is the records' one writer: puts back any that is damaged, and says so."""
        causes = []
        for file, read in ((self.spec_file, super().spec), (self.state_file, super().state)):
            try:
                self._last[file] = read()
            except DamagedRecordError as error:
                if file not in self._last:
                    raise
                write_record(file, self._last[file])
                causes.append(error.cause)
        if causes:
            step = max((beat.step for beat in self.heartbeats(self.state().attempt)), default=0)
            self.note("alert", step, f"{' '.join(causes)} The supervisor wrote it again. Check the disk.")
