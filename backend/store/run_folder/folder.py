"""Where everything lives inside a run's folder, and its records. `docs/storage.md` names the writer of each file."""

import contextlib
import errno
import os
import re
import time
from dataclasses import dataclass
from pathlib import Path

from trainwright.backend.config.schema import Split
from trainwright.backend.errors import InputError, is_disk_full
from trainwright.backend.store.files import (
    DamagedRecordError,
    is_held_here,
    overwrite_record,
    read_record,
    write_record,
)
from trainwright.backend.store.records import Heartbeat, Notice, NoticeKind, RunSpec, RunState

MOST_NAME_LENGTH, MOST_NOTE_LENGTH = 200, 10_000


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def id(self) -> str:
        return self.path.name

    @property
    def spec_file(self) -> Path:
        return self.path / "run.json"

    @property
    def state_file(self) -> Path:
        return self.path / "state.json"

    @property
    def name_file(self) -> Path:
        """With `note_file`, what a person may change while the run trains, and so no part of its records."""
        return self.path / "name.txt"

    @property
    def note_file(self) -> Path:
        return self.path / "note.txt"

    @property
    def sweep_file(self) -> Path:
        return self.path / "sweep.json"

    @property
    def early_end_file(self) -> Path:
        """Why its sweep, or a person, ended it as a poor run."""
        return self.path / "ended-early.json"

    @property
    def lock_file(self) -> Path:
        return self.path / "supervisor.lock"

    @property
    def pin_lock_file(self) -> Path:
        return self.path / "pins.lock"

    @property
    def events_file(self) -> Path:
        return self.path / "events.jsonl"

    @property
    def samples_file(self) -> Path:
        return self.path / "samples.jsonl"

    def telemetry_file(self, node: int) -> Path:
        return self.path / (f"telemetry-{node}.jsonl" if node else "telemetry.jsonl")

    @property
    def log_file(self) -> Path:
        return self.path / "train.log"

    @property
    def stop_file(self) -> Path:
        return self.path / "stop"

    @property
    def pause_file(self) -> Path:
        """As the stop file, but it is Slurm that wants the nodes back, and the run is to be queued again."""
        return self.path / "pause"

    def signal_file(self) -> Path:
        """What a SIGTERM asks for."""
        return self.pause_file if self.state().slurm_job else self.stop_file

    def asked_to_stop(self) -> bool:
        return self.stop_file.exists() or self.pause_file.exists()

    @property
    def kill_file(self) -> Path:
        return self.path / "kill"

    @property
    def base_model(self) -> Path:
        """The base model's description and tokenizer."""
        return self.path / "base"

    @property
    def reference(self) -> Path:
        """For `dpo` and `kto` of all weights: each row's log-probabilities under the model that the run began with."""
        return self.path / "reference"

    @property
    def metric_code(self) -> Path:
        """The run's copy of a user's metric."""
        return self.path / "metric"

    def reward_code(self, number: int) -> Path:
        """The run's copy of the user's reward that has this place in `grpo.rewards`, from 0."""
        return self.path / "rewards" / str(number)

    @property
    def frozen_model(self) -> Path:
        """Its teacher or reward model, as hard links, if that is a model which was trained here."""
        return self.path / "frozen-model"

    @property
    def kernels(self) -> Path:
        """The kernels' timings and failed proofs, so that a resume chooses the same ones."""
        return self.path / "kernels"

    @property
    def ranks(self) -> Path:
        return self.path / "ranks"

    def roll_call_file(self, attempt: int) -> Path:
        """Asks each rank where it is."""
        return self.ranks / f"roll-call-{attempt}"

    def answer_file(self, attempt: int, rank: int) -> Path:
        return self.ranks / f"answer-{attempt}-{rank}.json"

    def stack_file(self, rank: int) -> Path:
        """For a rank that cannot answer in Python."""
        return self.ranks / f"stack-{rank}.txt"

    @property
    def reserve_file(self) -> Path:
        """Takes up a little room, which is given up so that a full disk can still be reported."""
        return self.path / "reserve"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def drafts(self) -> Path:
        return self.checkpoints / ".drafts"

    def data(self, split: Split) -> Path:
        return self.path / "data" / split

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step-{step:06d}"

    def checkpoint_steps(self) -> list[int]:
        """Only published checkpoints have such a name."""
        names = (re.fullmatch(r"step-([0-9]{6}|[1-9][0-9]{6,17})", name) for name in _names_in(self.checkpoints))
        return sorted(int(name[1]) for name in names if name and _can_enter(self.checkpoints / name[0]))

    def is_supervised(self) -> bool:
        """The kernel drops the lock when its holder dies, so no pid has to be trusted."""
        return is_held_here(self.lock_file)

    def ask_to_stop(self, at_once: bool = False) -> None:
        request = self.kill_file if at_once else self.stop_file
        try:
            request.touch()
        except OSError as error:
            # With no inode left, a file that can be spared takes the name.
            spare = next((file for file in (self.reserve_file, self.stop_file) if file.exists()), None)
            if not (spare and is_disk_full(error)):
                raise
            os.truncate(spare.replace(request), 0)

    def new_name(self) -> str:
        """Empty unless the run was renamed."""
        return " ".join(_text_of(self.name_file, MOST_NAME_LENGTH).splitlines())

    def user_note(self) -> str:
        return _text_of(self.note_file, MOST_NOTE_LENGTH)

    def spec(self) -> RunSpec:
        """Under the name that the run has now."""
        spec = read_record(self.spec_file, RunSpec, whole=True)
        if name := self.new_name():
            spec.name, spec.config = name, spec.config.model_copy(update={"name": name})
        return spec

    def state(self) -> RunState:
        with contextlib.suppress(DamagedRecordError):  # On a full disk it may have been read while it was overwritten.
            return read_record(self.state_file, RunState)
        return read_record(self.state_file, RunState)

    def state_or_guess(self) -> RunState:
        """Where `state.json` is damaged, what the rest of the folder tells: it is running, or else was interrupted."""
        try:
            return self.state()
        except DamagedRecordError:
            if not self.path.is_dir():  # It has just been removed.
                raise
        # No number may be used again: what that attempt left in `ranks/` would be taken for the new one's.
        named = (re.match(r"(?:death|end|meeting|roll-call|answer)-([0-9]+)", name) for name in _names_in(self.ranks))
        attempts = [*(int(name[1]) for name in named if name), *(beat.attempt for beat in self._all_heartbeats())]
        state = RunState(status="interrupted", attempt=max(attempts, default=0), queued_at=self.path.stat().st_mtime)
        if self.is_supervised():
            state.status = "running"
            with contextlib.suppress(InputError):
                state.gpus = self.spec().compute.gpus
        return state

    def update_state(self, **changes: object) -> RunState:
        """An unknown field or a value of the wrong type raises `ValidationError`, and nothing is written."""
        state = self.state()
        checked = RunState.model_validate(vars(state) | changes, strict=True, extra="forbid")
        state = state.model_copy(update=vars(checked))
        self.write_state(state)
        return state

    def write_state(self, state: RunState) -> None:
        """A run must be able to end, or be cancelled, on a full disk too."""
        try:
            write_record(self.state_file, state)
        except OSError as error:
            # Another link to it would be a backup's.
            if not (is_disk_full(error) and self.state_file.exists() and self.state_file.stat().st_nlink == 1):
                raise
            overwrite_record(self.state_file, state)

    def note(self, kind: NoticeKind, step: int, message: str, **changes: object) -> RunState:
        """Add to the timeline, along with any other change of state."""
        notice = Notice(time=time.time(), step=step, kind=kind, message=message)
        return self.update_state(notices=[*self.state().notices, notice], **changes)

    def heartbeats(self, attempt: int) -> list[Heartbeat]:
        return sorted((beat for beat in self._all_heartbeats() if beat.attempt == attempt), key=lambda beat: beat.rank)

    def _all_heartbeats(self) -> list[Heartbeat]:
        beats = []
        for path in (self.ranks / name for name in _names_in(self.ranks) if re.fullmatch(r"[0-9]+\.json", name)):
            with contextlib.suppress(InputError):  # They are not synced, so a power cut can empty one.
                beats.append(read_record(path, Heartbeat))
        return beats


def _names_in(folder: Path) -> list[str]:
    """A disk's own fault is raised: taken for an empty folder, it would make a resume begin at step 0."""
    try:
        return os.listdir(folder)  # noqa: PTH208
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EACCES):
            raise
        return []


def _can_enter(folder: Path) -> bool:
    return os.path.isdir(folder) and os.access(folder, os.R_OK | os.X_OK)


def _text_of(file: Path, most: int) -> str:
    try:
        with file.open(encoding="utf-8-sig", errors="replace") as text:
            return text.read(most).strip("\0").rstrip()
    except OSError:
        return ""
