"""Whether a kept export is still what was written. It is hashed again only once its files have been touched."""

import contextlib
import threading
from pathlib import Path

from trainwright.backend.checkpoints.archive import checksums, travelling
from trainwright.backend.checkpoints.manifest import (
    CHECKSUMS_FILE,
    DOWNLOAD_MANIFEST,
    MANIFEST_FILE,
    MODEL_FOLDER,
    Manifest,
    read_manifest,
)
from trainwright.backend.checkpoints.verify.verification import file_fault
from trainwright.backend.errors import InputError
from trainwright.backend.store.files import Versioned, read_record, write_record

_RECORD_FILE = "checked.json"
_QUICK_BYTES = 1 << 24
"""An export this small is hashed in less time than it takes to draw a page."""

_Stamps = dict[str, tuple[int, int, int]]
"""Each file's size, modification time and change time. No program can set the last one back."""


class _Checked(Versioned):
    stamps: _Stamps
    problems: list[str]


_unwritten: dict[Path, _Checked] = {}
"""What a read-only or full disk would not take, so that a page does not hash it again at every poll."""
_hashing = threading.Lock()


def record_whole(export: Path, manifest: Manifest) -> None:
    """Of one that has just passed verification."""
    _keep(export, _Checked(stamps=_stamps(export, manifest), problems=[]))


def damage_in(export: Path, manifest: Manifest, wait: bool = True, thorough: bool = False) -> list[str] | None:
    """None if only hashing can tell and there is no time to `wait`, in which case it is hashed in the background.

    For a listing, one that was merely copied with its times, as by `cp -a`, is not hashed, and nor is a large one of an
    earlier release that looks untouched. `thorough` is for handing it out.
    """
    stamps, record = _stamps(export, manifest), _kept(export)
    if record and thorough and record.problems:  # A disk may have failed to read it for only a moment.
        record = None
    if record and (record.stamps == stamps or (not thorough and _was_copied(record.stamps, stamps))):
        return record.problems
    if resized := [name for name, entry in manifest.files.items() if stamps.get(name, (None,))[0] != entry.size]:
        return _faults(export, manifest, resized)
    is_small = sum(entry.size for entry in manifest.files.values()) <= _QUICK_BYTES
    if not (record or thorough or is_small) and _is_older_than_its_manifest(stamps):
        return _seal_faults(export, manifest)

    def check() -> list[str]:
        problems = _faults(export, manifest, list(manifest.files)) or _seal_faults(export, manifest)
        _keep(export, _Checked(stamps=stamps, problems=problems))
        return problems

    def check_alone() -> None:
        try:
            check()
        finally:
            _hashing.release()

    if wait or is_small:
        return check()
    if _hashing.acquire(blocking=False):
        threading.Thread(target=check_alone, daemon=True).start()
    return None


def _faults(export: Path, manifest: Manifest, names: list[str]) -> list[str]:
    return [fault for name in names if (fault := file_fault(export, name, manifest.files[name]))]


def _seal_faults(export: Path, manifest: Manifest) -> list[str]:
    """The model folder has a manifest and checksums of its own, which must say the same as the one beside it."""
    expected, faults = travelling(manifest), []
    try:
        if read_manifest(export / MODEL_FOLDER, DOWNLOAD_MANIFEST) != expected:
            faults.append(f"{MANIFEST_FILE} and {MODEL_FOLDER}/{DOWNLOAD_MANIFEST} differ, so one has been changed.")
    except InputError as error:
        faults.append(str(error))
    try:
        if (export / MODEL_FOLDER / CHECKSUMS_FILE).read_bytes() != checksums(expected.files).encode():
            faults.append(f"{MODEL_FOLDER}/{CHECKSUMS_FILE} does not agree with the manifest.")
    except OSError as error:
        faults.append(f"{MODEL_FOLDER}/{CHECKSUMS_FILE} is missing or unreadable ({error.strerror}).")
    return faults


def _was_copied(before: _Stamps, now: _Stamps) -> bool:
    return before.keys() == now.keys() and all(
        stamp[:2] == before[name][:2] and stamp[2] != before[name][2] for name, stamp in now.items()
    )


def _is_older_than_its_manifest(stamps: _Stamps) -> bool:
    """The manifest is written last."""
    return MANIFEST_FILE in stamps and max(stamp[1] for stamp in stamps.values()) == stamps[MANIFEST_FILE][1]


def _stamps(export: Path, manifest: Manifest) -> _Stamps:
    stamps = {}
    seals = (f"{MODEL_FOLDER}/{name}" for name in (DOWNLOAD_MANIFEST, CHECKSUMS_FILE))
    for name in (MANIFEST_FILE, *seals, *manifest.files):
        with contextlib.suppress(OSError):
            found = (export / name).stat()
            stamps[name] = found.st_size, found.st_mtime_ns, found.st_ctime_ns
    return stamps


def _kept(export: Path) -> _Checked | None:
    try:
        return _unwritten.get(export) or read_record(export / _RECORD_FILE, _Checked)
    except InputError:
        return None


def _keep(export: Path, record: _Checked) -> None:
    try:
        write_record(export / _RECORD_FILE, record, durable=False)
        _unwritten.pop(export, None)
    except OSError:
        _unwritten[export] = record
