"""The list of work that waits for a device, which any process can read, and from which work can be sent to the CPU."""

import contextlib
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from trainwright.backend.errors import InputError
from trainwright.backend.store.drafts import drafting, drafts_in, sweep_drafts
from trainwright.backend.store.files import read_record, write_record
from trainwright.backend.store.summaries import WaitingWork
from trainwright.backend.store.work_dir import work_dir, work_dirs

_FOLDER, _ENTRY, _RECORD, _REQUEST = ".waiting", "work", "work.json", "cpu"


@dataclass(frozen=True)
class Entry:
    folder: Path
    work: str
    model_dir: Path | None
    since: float
    job: Path | None

    @property
    def is_sent_to_cpu(self) -> bool:
        return ((self.job or self.folder) / _REQUEST).exists()

    def tell(self, waiting_for: str, wants_gpu: bool) -> None:
        record = WaitingWork(
            id=self.job.name if self.job else self.folder.suffix[1:],
            work=self.work,
            model_dir=self.model_dir and str(self.model_dir),
            waiting_for=waiting_for,
            wants_gpu=wants_gpu,
            since=self.since,
        )
        write_record(self.folder / _RECORD, record, durable=False)


@contextmanager
def listed_as_waiting(root: Path, work: str, model_dir: Path | None, job: Path | None) -> Iterator[Entry]:
    """The entry is a draft that is never published, so it goes when its process does."""
    with drafting(work_dir(root) / _FOLDER / _ENTRY) as folder:
        yield Entry(folder, work, model_dir, time.time(), job)


def waiting_work(root: Path) -> list[WaitingWork]:
    """The longest waiting first."""
    found = []
    for each in work_dirs(root):
        sweep_drafts(each / _FOLDER, _ENTRY)
        for folder in drafts_in(each / _FOLDER, _ENTRY):
            with contextlib.suppress(InputError):  # It has yet to say for what, or has just had its turn.
                found.append(read_record(folder / _RECORD, WaitingWork))
    return sorted(found, key=lambda each: each.since)


def send_to_cpu(root: Path, work: str) -> None:
    """For work that is no job."""
    for each in work_dirs(root):
        with contextlib.suppress(FileNotFoundError):  # Its turn has just come.
            (each / _FOLDER / f".{_ENTRY}.{work}" / _REQUEST).touch()
