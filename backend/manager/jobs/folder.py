"""A job's folder and its records. `docs/storage.md` names the writer of each file."""

import json
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from trainwright.backend.checkpoints.leftovers import ANY_ID, REMOVED, DraftPlace
from trainwright.backend.errors import Problem
from trainwright.backend.manager.jobs import line
from trainwright.backend.store.drafts import replace_file
from trainwright.backend.store.files import Versioned, read_record, write_record
from trainwright.backend.store.work_dir import work_dirs

JobKind = Literal["export", "verify", "starting_point", "train", "evaluate", "sweep", "llama_cpp"]
"""Each is the name of a module in `kinds`, whose `work` does it."""
JobStatus = Literal["waiting", "running", "done", "failed", "cancelled"]

JOBS_FOLDER = "jobs"


class JobSpec(Versioned):
    kind: JobKind
    title: str
    created_at: float
    run_id: str | None = None
    step: int | None = None
    model_dir: str | None = None
    uses: list[str] = []
    """The paths that it needs, which `clean` and `remove` leave alone."""
    target: str | None = None
    """The folder that it makes. No two active jobs have the same."""
    holds_checkpoint: bool = False
    """Whether it links the checkpoint's model, since a running run may prune that before the job has its turn."""
    device: Literal["gpu", "either", "cpu"] | None = None
    work: str = ""
    """In the list of what waits for a device, such as "the export"."""
    cwd: str = "/"
    root: str = ""
    """Where the workspace was when it was asked for."""


class JobState(Versioned):
    status: JobStatus = "waiting"
    said: list[str] = []
    progress: float | None = None
    ended_at: float | None = None
    result: dict[str, Any] | None = None
    errors: list[Problem] = []
    not_found: bool = False
    os_error: tuple[int, str, str | None] | None = None
    """With `not_found`, what a caller who waits needs to raise the error as it was."""


class JobInfo(BaseModel):
    id: str
    kind: JobKind
    title: str
    status: JobStatus
    message: str
    """What it is doing or waiting for, or why it failed."""
    progress: float | None
    run_id: str | None
    step: int | None
    wants_gpu: bool
    """If so, it is waiting, and can be sent to the CPU."""
    created_at: float
    ended_at: float | None
    errors: list[Problem]
    result: dict[str, Any] | None
    """What the method that waits would have returned."""
    run_name: str | None = None
    """None if it has no run, or that has been removed."""
    folder: str | None = None
    """The model folder that it verifies, if that is no run's."""


@dataclass(frozen=True)
class JobFolder:
    path: Path

    @property
    def id(self) -> str:
        return self.path.name

    @property
    def spec_file(self) -> Path:
        return self.path / "job.json"

    @property
    def arguments_file(self) -> Path:
        return self.path / "arguments.json"

    @property
    def state_file(self) -> Path:
        return self.path / "state.json"

    @property
    def log_file(self) -> Path:
        return self.path / "job.log"

    @property
    def reserve_file(self) -> Path:
        """Takes up a little room, which is given up so that the outcome can be recorded on a full disk."""
        return self.path / "reserve"

    @property
    def cancel_file(self) -> Path:
        return self.path / line.CANCEL_FILE

    @property
    def cpu_file(self) -> Path:
        return self.path / line.CPU_FILE

    @property
    def held(self) -> Path:
        """The model and manifest of its checkpoint, until it ends."""
        return self.path / line.HELD_FOLDER

    def is_active(self) -> bool:
        return line.has_process(self.path)

    def spec(self) -> JobSpec:
        return read_record(self.spec_file, JobSpec)

    def state(self) -> JobState:
        return read_record(self.state_file, JobState)

    def arguments(self) -> dict[str, Any]:
        """Plain JSON, which unlike a record keeps a NaN or a stray byte for the check that will refuse it."""
        return dict(json.loads(self.arguments_file.read_bytes()))

    def follow_workspace(self, root: Path) -> None:
        """After a move or a copy, its paths lead into this workspace, and never into the one that it came from."""
        if (before := self.spec().root) == str(root):
            return
        old, new = (json.dumps(f"{each}/")[:-1] for each in (before, root))  # With the quote that begins a path.
        spec, arguments = (json.dumps(each).replace(old, new) for each in (self.spec().model_dump(), self.arguments()))
        replace_file(self.arguments_file, arguments.encode(), durable=True)
        write_record(self.spec_file, JobSpec.model_validate(json.loads(spec) | {"root": str(root)}))


def job_folders(root: Path) -> list[JobFolder]:
    """The workspace may be a project's folder, with a `jobs/` of its own."""
    files = (file for each in work_dirs(root) for file in (each / JOBS_FOLDER).glob(f"{ANY_ID}/job.json"))
    return [JobFolder(file.parent) for file in files]


def job_draft_places(root: Path) -> list[DraftPlace]:
    return [(each / JOBS_FOLDER, names) for each in work_dirs(root) for names in (ANY_ID, REMOVED)]


def job_folder(root: Path, job_id: str) -> JobFolder | None:
    if not fnmatchcase(job_id, ANY_ID):
        return None
    candidates = (JobFolder(each / JOBS_FOLDER / job_id) for each in work_dirs(root))
    return next((job for job in candidates if job.spec_file.exists()), None)
