"""Runs by the names that people gave them. Records hold ids, since a name can change."""

import re
from pathlib import Path

from trainwright.backend.errors import InputError
from trainwright.backend.paths import is_plain_name
from trainwright.backend.store.run_folder import RunFolder, is_run
from trainwright.backend.store.summaries import WaitingWork

_HOLDER = re.compile(r"\brun (.+?(?=, on )|(?<=^run ).+)")
"""As a lease or the queue words whom it waits for."""


class RunNames:
    """For one listing: it reads each name once."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._known: dict[str, str | None] = {}

    def of(self, run_id: str | None) -> str | None:
        """None if there is no such run."""
        if run_id and run_id not in self._known:
            self._known[run_id] = self._read(RunFolder(self._root / run_id)) if is_plain_name(run_id) else None
        return self._known.get(run_id or "")

    def in_words(self, waiting: str) -> str:
        return _HOLDER.sub(lambda found: f"the run “{name}”" if (name := self.of(found[1])) else found[0], waiting)

    def named(self, work: WaitingWork) -> WaitingWork:
        work.waiting_for = self.in_words(work.waiting_for)
        checkpoint = Path(work.model_dir or "").parent
        run, step = RunFolder(checkpoint.parent.parent), checkpoint.name.rpartition("-")[2]
        if step.isdecimal() and run.checkpoint(int(step)) == checkpoint and run.path.parent == self._root:
            work.run_id, work.run_name, work.step = run.id, self.of(run.id), int(step)
        return work

    @staticmethod
    def _read(run: RunFolder) -> str | None:
        try:
            return run.spec().name if is_run(run.path) else None
        except InputError:  # It is damaged.
            return run.new_name() or run.id
        except OSError:
            return None
