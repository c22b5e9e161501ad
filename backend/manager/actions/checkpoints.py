"""Listing, keeping, deleting and downloading checkpoints."""

import builtins
import os
import shlex
import threading
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

from trainwright.backend.checkpoints.archive import Archive, archive_of
from trainwright.backend.checkpoints.catalogue import discard, list_checkpoints
from trainwright.backend.checkpoints.disk_use import checkpoint_bytes
from trainwright.backend.checkpoints.leftovers import sweep_run
from trainwright.backend.checkpoints.patrol import DamageSearch, patrol_of
from trainwright.backend.checkpoints.salvage import spec_or_stand_in
from trainwright.backend.checkpoints.side_files import (
    pin_file,
    pin_lock,
    verify_and_record,
    was_touched,
)
from trainwright.backend.errors import refusal
from trainwright.backend.manager.actions.lookup import RunLookup, Step
from trainwright.backend.manager.evaluation.kept import reports_of_checkpoint
from trainwright.backend.manager.kept_exports import export_name
from trainwright.backend.manager.locks import queue_lock
from trainwright.backend.manager.run_info import open_index
from trainwright.backend.manager.scheduling.queue import state_now
from trainwright.backend.store.files import sync
from trainwright.backend.store.records import ACTIVE
from trainwright.backend.store.run_folder import RunFolder
from trainwright.backend.store.summaries import CheckpointInfo

_rechecking = threading.Lock()


class CheckpointActions(RunLookup):
    def checkpoints(self, run: str | None = None) -> builtins.list[CheckpointInfo]:
        """Those of one run, oldest first; or those of all runs, newest first.

        One whose files were touched since its verdict is hashed again. The list of all runs spares one that looks
        merely copied, or its first use after copying a workspace would read every byte.
        """
        if run is not None:
            folder = self._folder(run)
            sweep_run(folder)
            return list_checkpoints(folder, spec_or_stand_in(folder), settle=True)
        index = open_index(self.runs_dir)
        found = index.checkpoints()
        touched = [Path(info.dir) for info in found if was_touched(Path(info.dir), copies_count=False)]
        for checkpoint in touched:
            verify_and_record(checkpoint)
        found = index.checkpoints() if touched else found
        for info in found:  # A link to its files comes and goes with no sign in the run's folder.
            info.disk_bytes, info.freed_bytes = checkpoint_bytes(Path(info.dir))
        return found

    def checkpoint(self, run: str, step: Step = None) -> CheckpointInfo:
        """With the verdict on record. Unlike `checkpoints`, it never waits for files to be hashed."""
        return self._choose(self._folder(run), step)

    def recheck_touched(self, checkpoints: Iterable[CheckpointInfo]) -> set[str]:
        """The folders of those whose files changed after their verdict, which no longer holds.

        They are verified again in the background: hashing takes minutes for a large model, and a page cannot wait.
        """
        touched = [info.dir for info in checkpoints if was_touched(Path(info.dir))]

        # Where the verdict cannot be kept, each poll would only hash them once more.
        writable = [Path(each) for each in touched if os.access(Path(each).parent, os.W_OK)]

        def recheck() -> None:
            try:
                for checkpoint in filter(was_touched, writable):
                    verify_and_record(checkpoint)
            finally:
                _rechecking.release()

        if writable and _rechecking.acquire(blocking=False):
            threading.Thread(target=recheck, daemon=True).start()
        return set(touched)

    def search_for_damage(self, thorough: bool, seconds: float) -> DamageSearch:
        """Verify again, in the background, each checkpoint whose files changed. It waits `seconds` at most."""
        return patrol_of(self.runs_dir).search(thorough, seconds)

    def pin(self, run: str, step: Step, pinned: bool = True) -> CheckpointInfo:
        """A pinned checkpoint is neither pruned nor deleted, and does not count against `checkpoint.keep`."""
        folder = self._folder(run)
        self._require_writable()
        with pin_lock(folder):
            info = self._choose(folder, step)
            if pinned:
                pin_file(Path(info.dir)).touch()
                sync(folder.checkpoints)
            else:
                pin_file(Path(info.dir)).unlink(missing_ok=True)
            return self._choose(folder, info.step)

    def delete_checkpoint(self, run: str, step: int) -> None:
        """Refused if it is pinned, or if an active run would resume from it."""
        folder = self._to_delete(run)
        self._require_writable()
        if folder.state_or_guess().status == "running":
            state_now(folder)  # It may have died, and then needs no checkpoint.
        if folder.state_or_guess().status in ACTIVE:  # No stale verdict may decide what it would resume from.
            list_checkpoints(folder, spec_or_stand_in(folder), settle=True)
        sweep_run(folder)
        with ExitStack() as deleting:
            with queue_lock(self.runs_dir):
                deleting.enter_context(pin_lock(folder))  # Only this one is held while the files go, which is slow.
                info = self._choose(folder, step)
                if info.pinned:
                    command = f"trainwright pin {shlex.quote(folder.id)} {step} --undo"
                    raise refusal(folder.id, f"has step {step} pinned. Unpin it first: `{command}`.")
                if step in _needed_steps(folder):
                    raise refusal(
                        folder.id, f"is active, and would resume from step {step}. Stop it, or let it save again."
                    )
            discard(Path(info.dir))

    def checkpoint_archive(self, run: str, step: Step) -> Archive:
        info = self._undamaged(run, step)
        evaluations = reports_of_checkpoint(self.runs_dir, self._folder(info.run_id), info.step, info.created_at)
        return archive_of(Path(info.dir), export_name(info), evaluations)


def _needed_steps(run: RunFolder) -> set[int]:
    """Those that an active run would go on from, or may still be reading."""
    state = run.state_or_guess()
    if state.status not in ACTIVE:
        return set()
    found = list_checkpoints(run, spec_or_stand_in(run))
    usable = [info for info in found if info.resumable]
    # The newest may not have its verdict yet, and may fail it.
    needed = {info.step for info in usable[-1:] + [info for info in usable if info.ok][-1:]}
    has_saved = any(info.created_at > (state.started_at or 0) for info in found)
    return needed | ({state.resume_step} if state.status == "running" and not has_saved else set())
