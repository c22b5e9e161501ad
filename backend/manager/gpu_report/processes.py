"""Ending all that a part started. Supervisors are detached, so they are known by a variable that they inherit."""

import contextlib
import os
import time
from collections.abc import Sequence
from pathlib import Path

import psutil

MARK = "TRAINWRIGHT_REPORT_PART"
_DYING_SECONDS = 5


def end_processes(folder: Path) -> None:
    """Those of the part that works in `folder`, other than this one."""
    for _ in range(3):  # One may start another just before it is killed.
        marked = [each for each in psutil.process_iter() if each.pid != os.getpid() and _mark(each) == str(folder)]
        if not marked:
            return
        for process in marked:
            with contextlib.suppress(psutil.Error):
                process.kill()
        wait_until_gone(marked)


def _mark(process: psutil.Process) -> str | None:
    try:
        return process.environ().get(MARK)
    except psutil.Error:
        return None


def wait_until_gone(processes: Sequence[psutil.Process]) -> None:
    """A killed process keeps its GPU memory until its last thread has ended. In a container, nobody may reap it."""
    deadline = time.monotonic() + _DYING_SECONDS
    for process in processes:
        with contextlib.suppress(psutil.Error):
            while (
                process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
            ) and time.monotonic() < deadline:
                time.sleep(0.02)
