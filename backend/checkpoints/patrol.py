"""Looking over all of a workspace's checkpoints for files that changed after their verdict, in the background.

The index knows only recorded verdicts, and a page can afford to look at the files of only the rows that it shows.
"""

import functools
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from trainwright.backend.checkpoints.side_files import verify_and_record, was_touched
from trainwright.backend.store.run_folder import RunFolder, run_folders

_REST = {False: 20, True: 3}
"""The pause after a round, as a multiple of the time that its look took; by whether the next one is thorough."""
_RETRY_SECONDS = 600
"""A read-only or full disk takes no verdict, and each round would otherwise hash the checkpoint again."""


@dataclass(frozen=True)
class Suspect:
    run_id: str
    step: int


@dataclass(frozen=True)
class DamageSearch:
    looking: bool
    """Whether some checkpoints' files have yet to be looked at."""
    suspects: list[Suspect]
    """Those whose files have changed, and that have no new verdict yet."""


class Patrol:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._starting = threading.Lock()
        self._round: threading.Thread | None = None
        self._thorough = self._looking = False
        self._ended_at = self._look_seconds = 0.0
        self._suspects: list[Suspect] = []
        self._retry_at: dict[Suspect, float] = {}

    def search(self, thorough: bool, seconds: float) -> DamageSearch:
        """Begin a round if one is due, and give it `seconds`.

        Only a `thorough` one hashes checkpoints that look merely copied, which after `cp -r` is all of them.
        """
        with self._starting:
            is_rested = time.monotonic() - self._ended_at >= self._look_seconds * _REST[thorough]
            is_due = not (self._round and self._round.is_alive()) and (is_rested or thorough > self._thorough)
            if is_due:
                self._thorough, self._looking = thorough, True
                self._round = threading.Thread(target=self._go_round, daemon=True)
                self._round.start()
        if is_due and self._round:
            self._round.join(seconds)
        return DamageSearch(self._looking or thorough > self._thorough, self._suspects)

    def _go_round(self) -> None:
        began = time.monotonic()
        try:
            everything = (Suspect(run.id, step) for run in run_folders(self._root) for step in run.checkpoint_steps())
            touched = [each for each in everything if was_touched(self._folder(each), copies_count=self._thorough)]
            # Those that differ in more than their times go first, since they are the likeliest to be damaged.
            touched.sort(key=lambda each: not was_touched(self._folder(each), copies_count=False))
            self._suspects, self._looking, self._look_seconds = touched, False, time.monotonic() - began
            for each in touched:
                self._settle(each)
        finally:
            self._looking, self._ended_at = False, time.monotonic()

    def _settle(self, suspect: Suspect) -> None:
        checkpoint = self._folder(suspect)
        if time.monotonic() >= self._retry_at.get(suspect, 0) and was_touched(checkpoint):
            verify_and_record(checkpoint)
            self._retry_at[suspect] = time.monotonic() + _RETRY_SECONDS
        if not was_touched(checkpoint):
            self._retry_at.pop(suspect, None)
            self._suspects = [each for each in self._suspects if each != suspect]

    def _folder(self, suspect: Suspect) -> Path:
        return RunFolder(self._root / suspect.run_id).checkpoint(suspect.step)


@functools.cache
def patrol_of(root: Path) -> Patrol:
    return Patrol(root)
