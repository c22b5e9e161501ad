"""What is kept beside a checkpoint, which itself never changes: its verdicts and its pin."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from trainwright.backend.checkpoints.manifest import MANIFEST_FILE, file_entry
from trainwright.backend.checkpoints.verify.caveats import with_caveats
from trainwright.backend.checkpoints.verify.reloading import has_run, joined
from trainwright.backend.checkpoints.verify.verdict import Verdict
from trainwright.backend.checkpoints.verify.verification import folder_caveats, verify_checkpoint
from trainwright.backend.errors import InputError, Problem, RunNotFoundError, is_disk_full
from trainwright.backend.store.files import Versioned, read_record, write_record
from trainwright.backend.store.run_folder import RunFolder

Stamps = dict[str, tuple[int, int]]
"""Each file's size and time of change."""


class _Files(Versioned):
    """The first two levels."""

    verdict: Verdict
    stamps: Stamps


class _Behaviour(Versioned):
    """The third, in a file of its own since another process writes it."""

    verdict: Verdict
    identity: str


def verdict_file(checkpoint: Path) -> Path:
    return checkpoint.with_name(f"{checkpoint.name}.verdict.json")


def behaviour_file(checkpoint: Path) -> Path:
    return checkpoint.with_name(f"{checkpoint.name}.behaviour.json")


def pin_file(checkpoint: Path) -> Path:
    return checkpoint.with_name(f"{checkpoint.name}.pinned")


@contextlib.contextmanager
def pin_lock(run: RunFolder) -> Iterator[None]:
    """Held to pin, and from seeing that a checkpoint has no pin until it is gone. The queue's lock is taken first."""
    with contextlib.ExitStack() as held:

        def hold(path: Path, flags: int) -> None:
            descriptor = os.open(path, flags, 0o666)
            held.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            held.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # A fork may have the descriptor too.

        # The folder's lock needs no room on the disk, and the file's is seen by other hosts.
        with contextlib.suppress(OSError):
            hold(run.checkpoints, os.O_RDONLY)
        try:
            hold(run.pin_lock_file, os.O_RDWR | os.O_CREAT)
        except FileNotFoundError:
            raise RunNotFoundError(Problem(run.id, "has been moved or removed. See `trainwright list`.")) from None
        except OSError as error:
            if not is_disk_full(error):
                raise
        yield


def identity_of(checkpoint: Path) -> str | None:
    """It survives a copy, but not a new save of the same step. None if the checkpoint is gone."""
    try:
        return file_entry(checkpoint / MANIFEST_FILE).sha256
    except OSError:
        return None


def verify_and_record(checkpoint: Path) -> Verdict:
    """Runs the first two levels, and keeps the last result of the third."""
    # The stamps come first, so that a change during the reading shows later.
    record = _Files(stamps=stamps_of(checkpoint), verdict=verify_checkpoint(checkpoint))
    _keep(checkpoint, verdict_file(checkpoint), record)
    return _whole_verdict(checkpoint, record)


def kept_verdict(checkpoint: Path) -> Verdict | None:
    record = _kept_files(checkpoint)
    return _whole_verdict(checkpoint, record) if record else None


def _whole_verdict(checkpoint: Path, record: _Files) -> Verdict:
    return with_caveats(joined(record.verdict, kept_behaviour(checkpoint)), folder_caveats(checkpoint))


def was_touched(checkpoint: Path, copies_count: bool = True) -> bool:
    """Whether any file's size or time has changed since the verdict. Only hashing can tell whether that is damage."""
    record, now = _kept_files(checkpoint), stamps_of(checkpoint)
    if record is None or now == record.stamps:
        return False
    copied = now.keys() == record.stamps.keys() and all(
        size == record.stamps[name][0] and time != record.stamps[name][1] for name, (size, time) in now.items()
    )
    return copies_count or not copied


def kept_behaviour(checkpoint: Path) -> Verdict | None:
    try:
        record = read_record(behaviour_file(checkpoint), _Behaviour)
    except InputError:
        return None
    return record.verdict if record.identity == identity_of(checkpoint) else None


def record_behaviour(checkpoint: Path, identity: str, verdict: Verdict) -> None:
    """A check that could not run does not unsay one that did."""
    earlier = kept_behaviour(checkpoint)
    if identity == identity_of(checkpoint) and (has_run(verdict) or not (earlier and has_run(earlier))):
        _keep(checkpoint, behaviour_file(checkpoint), _Behaviour(verdict=verdict, identity=identity))


def _kept_files(checkpoint: Path) -> _Files | None:
    try:
        return read_record(verdict_file(checkpoint), _Files)
    except InputError:
        return None


def _keep(checkpoint: Path, file: Path, record: Versioned) -> None:
    with contextlib.suppress(OSError):  # A read-only or full disk does not change the answer.
        if checkpoint.exists():
            write_record(file, record)


def stamps_of(checkpoint: Path) -> Stamps:
    stamps = {}
    with contextlib.suppress(OSError):  # A running run can prune it meanwhile.
        for path in checkpoint.rglob("*"):
            if path.is_file():
                found = path.stat()
                stamps[path.relative_to(checkpoint).as_posix()] = found.st_size, found.st_mtime_ns
    return stamps
