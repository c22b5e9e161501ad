"""Where everything lives inside a run's folder. `docs/storage.md` names the writer of each file."""

import contextlib
import re
import time
from dataclasses import dataclass
from pathlib import Path

from trainwright.backend.config.schema import Split
from trainwright.backend.errors import InputError
from trainwright.backend.store.files import read_record, write_record
from trainwright.backend.store.records import Heartbeat, Notice, NoticeKind, RunSpec, RunState

PLAIN_NAME = re.compile(r"\w[\w-]{0,199}", re.ASCII)
"""One that is safe to join to a path."""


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
    def lock_file(self) -> Path:
        return self.path / "supervisor.lock"

    @property
    def events_file(self) -> Path:
        return self.path / "events.jsonl"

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
        names = (re.fullmatch(r"step-(\d{6,})", path.name) for path in self.checkpoints.glob("step-*"))
        return sorted(int(name[1]) for name in names if name)

    def spec(self) -> RunSpec:
        return read_record(self.spec_file, RunSpec, whole=True)

    def state(self) -> RunState:
        return read_record(self.state_file, RunState)

    def update_state(self, **changes: object) -> RunState:
        """An unknown field or a value of the wrong type raises `ValidationError`, and nothing is written."""
        state = self.state()
        checked = RunState.model_validate(vars(state) | changes, strict=True, extra="forbid")
        state = state.model_copy(update=vars(checked))
        write_record(self.state_file, state)
        return state

    def note(self, kind: NoticeKind, step: int, message: str, **changes: object) -> RunState:
        """Add to the timeline, along with any other change of state."""
        notice = Notice(time=time.time(), step=step, kind=kind, message=message)
        return self.update_state(notices=[*self.state().notices, notice], **changes)

    def heartbeats(self, attempt: int) -> list[Heartbeat]:
        beats = []
        for path in self.ranks.glob("[0-9]*.json"):
            with contextlib.suppress(InputError):  # They are not synced, so a power cut can empty one.
                beats.append(read_record(path, Heartbeat))
        return sorted((beat for beat in beats if beat.attempt == attempt), key=lambda beat: beat.rank)


def run_folders(root: Path) -> list[RunFolder]:
    if not root.is_dir():
        return []
    folders = (RunFolder(path) for path in root.iterdir() if not path.name.startswith("."))
    return [folder for folder in folders if folder.spec_file.is_file()]
