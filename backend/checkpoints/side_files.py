"""What is kept beside a checkpoint, which itself never changes: its verdicts and its pin."""

import contextlib
from pathlib import Path

from trainwright.backend.checkpoints.manifest import MANIFEST_FILE, file_entry
from trainwright.backend.checkpoints.verify.caveats import with_caveats
from trainwright.backend.checkpoints.verify.reloading import has_run, joined
from trainwright.backend.checkpoints.verify.verdict import Verdict
from trainwright.backend.checkpoints.verify.verification import folder_caveats, verify_checkpoint
from trainwright.backend.errors import InputError
from trainwright.backend.store.files import Versioned, read_record, write_record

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


def identity_of(checkpoint: Path) -> str | None:
    """It survives a copy, but not a new save of the same step. None if the checkpoint is gone."""
    try:
        return file_entry(checkpoint / MANIFEST_FILE).sha256
    except OSError:
        return None


def verify_and_record(checkpoint: Path) -> Verdict:
    """Runs the first two levels, and keeps the last result of the third."""
    # The stamps come first, so that a change during the reading shows later.
    record = _Files(stamps=_stamps(checkpoint), verdict=verify_checkpoint(checkpoint))
    _keep(checkpoint, verdict_file(checkpoint), record)
    return _whole_verdict(checkpoint, record)


def kept_verdict(checkpoint: Path) -> Verdict | None:
    record = _kept_files(checkpoint)
    return _whole_verdict(checkpoint, record) if record else None


def _whole_verdict(checkpoint: Path, record: _Files) -> Verdict:
    return with_caveats(joined(record.verdict, kept_behaviour(checkpoint)), folder_caveats(checkpoint))


def was_touched(checkpoint: Path, copies_count: bool = True) -> bool:
    """Whether any file's size or time has changed since the verdict. Only hashing can tell whether that is damage."""
    record, now = _kept_files(checkpoint), _stamps(checkpoint)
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


def _stamps(checkpoint: Path) -> Stamps:
    stamps = {}
    with contextlib.suppress(OSError):  # A running run can prune it meanwhile.
        for path in checkpoint.rglob("*"):
            if path.is_file():
                found = path.stat()
                stamps[path.relative_to(checkpoint).as_posix()] = found.st_size, found.st_mtime_ns
    return stamps
