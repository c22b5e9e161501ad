"""The machine's own history, which a console records whether or not anything trains."""

import contextlib
import os
import shutil
import time
from pathlib import Path

from trainwright.backend.errors import InputError
from trainwright.backend.manager.locks import take_lock
from trainwright.backend.store.drafts import replace_file, sweep_drafts
from trainwright.backend.store.work_dir import work_dir, work_dirs
from trainwright.backend.telemetry.gpus import read_gpus
from trainwright.backend.telemetry.history import HistoryWriter
from trainwright.backend.telemetry.host import HOST, HostMonitor
from trainwright.backend.telemetry.readings import TelemetrySample

HISTORY_FOLDER = ".machine"

_SAMPLE_SECONDS = 2
_MOST_FILE_BYTES = 6 << 20
_GONE_SECONDS = 30 * 86_400


def _samples_file(folder: Path) -> Path:
    """Several machines may share a workspace."""
    return folder / HISTORY_FOLDER / HOST / "telemetry.jsonl"


def recorded_file(root: Path) -> Path:
    """The one that was written last: a workspace that is read-only or full has it in its spare folder."""
    files = [file for file in map(_samples_file, work_dirs(root)) if os.access(file, os.R_OK)]
    return max(files, key=lambda file: file.stat().st_mtime, default=_samples_file(root))


def record(root: Path, monitor: HostMonitor) -> None:
    """Of several consoles one records, and the next takes over when it ends. A fault of the disk leaves a gap."""
    while True:
        with contextlib.suppress(OSError, InputError):
            _record_in(_samples_file(work_dir(root)), monitor)
        time.sleep(_SAMPLE_SECONDS)


def _forget_other_hosts(file: Path) -> None:
    """Those that have long recorded nothing. Each start of a container is a host with a new name."""
    for other in file.parent.parent.glob(f"*/{file.name}"):
        with contextlib.suppress(OSError):
            if other != file and time.time() - other.stat().st_mtime > _GONE_SECONDS:
                shutil.rmtree(other.parent)


def _record_in(file: Path, monitor: HostMonitor) -> None:
    for folder in (file.parent.parent, file.parent):  # A workspace that was moved or deleted is not made again.
        folder.mkdir(exist_ok=True)
    lock = take_lock(file.with_name("recorder.lock"))
    try:
        _forget_other_hosts(file)
        sweep_drafts(file.parent, "*.jsonl")
        for each in file.parent.glob("*.jsonl"):
            if each.stat().st_nlink > 1:  # After `cp -al`, it is the other workspace's too.
                replace_file(each, each.read_bytes(), durable=False)
        writer = HistoryWriter(file, of_run=False, most_bytes=_MOST_FILE_BYTES)
        while True:
            writer.append(TelemetrySample(time=time.time(), host=monitor.host(), ranks=[], gpus=read_gpus()))
            time.sleep(_SAMPLE_SECONDS - time.monotonic() % _SAMPLE_SECONDS)
    finally:
        os.close(lock)
