"""Where a job's process begins: in line behind the earlier jobs that want the same device.

Dozens may wait here for days, so this imports nothing large, and looks only at the jobs ahead of it. Each job has a
process from the start, since only so does it get its submitter's environment without a secret being written down.
"""

import contextlib
import fcntl
import os
import shutil
import time
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

LOCK_FILE, PLACE_FILE, CANCEL_FILE, CPU_FILE, HELD_FOLDER = "job.lock", "place", "cancel", "cpu", "checkpoint"
_POLL_SECONDS = 0.5


@dataclass(frozen=True)
class Place:
    job: Path
    ticket: int
    """When it was submitted or retried, in nanoseconds."""
    line: str
    width: int
    """How many of that line may work at once."""

    @property
    def wants_gpu(self) -> bool:
        return self.line in ("gpu", "either")

    def is_behind(self, other: "Place") -> bool:
        return other.line == self.line and other.ticket < self.ticket

    def held_up_by(self, places: "list[Place]") -> int:
        """How many jobs are ahead of it, or 0 if it has its turn."""
        return ahead if (ahead := sum(map(self.is_behind, places))) >= self.width else 0


def has_process(job: Path) -> bool:
    """The kernel drops the lock when the process dies. The file names its folder, since `cp -al` shares it."""
    try:
        with (job / LOCK_FILE).open("rb") as file:
            if os.fstat(file.fileno()).st_nlink > 1 and file.read() not in (b"", b"%d" % job.stat().st_ino):
                return False
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def take_place(job: Path, line: str, width: int) -> None:
    leave_line(job)  # A copy of the workspace may share the file.
    (job / PLACE_FILE).write_text(f"{time.time_ns()} {line} {width}", encoding="utf-8")


def leave_line(job: Path) -> None:
    (job / PLACE_FILE).unlink(missing_ok=True)


def place_of(job: Path) -> Place | None:
    with contextlib.suppress(OSError, ValueError):
        ticket, line, width = (job / PLACE_FILE).read_text(encoding="utf-8").split()
        place = Place(job, int(ticket), line, int(width))
        if has_process(job):
            return Place(job, place.ticket, "cpu", 1) if place.wants_gpu and (job / CPU_FILE).exists() else place
    return None


def places_in(jobs: Path) -> list[Place]:
    return [place for job in jobs.glob("[!.]*") if (place := place_of(job))]


def is_unwanted(job: Path) -> bool:
    """It was cancelled, or its workspace was moved or deleted."""
    return (job / CANCEL_FILE).exists() or not (job / LOCK_FILE).exists()


def wait_in_line(job: Path) -> bool:
    """False if the job became unwanted first."""
    others = [place.job for place in sorted(places_in(job.parent), key=lambda place: place.ticket)]
    while not is_unwanted(job) and (own := place_of(job)):
        ahead = (each for each in others if (place := place_of(each)) and own.is_behind(place))
        if not all(next(ahead, None) for _ in range(own.width)):
            return True
        time.sleep(_POLL_SECONDS)
    return False


def main(root: str, folder: str) -> None:
    if wait_in_line(job := Path(folder)):
        import_module(f"{__package__}.runner").run_here(Path(root), job)
    else:
        shutil.rmtree(job / HELD_FOLDER, ignore_errors=True)
