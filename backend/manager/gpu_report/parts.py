"""The parts of the report, and the process in which each runs."""

import os
import shutil
import threading
import traceback
from collections.abc import Callable
from pathlib import Path

from trainwright.backend.errors import TrainwrightError
from trainwright.backend.manager.gpu_report import gpu_tests, machine, nvml, queued_run, speed
from trainwright.backend.manager.gpu_report.processes import end_processes
from trainwright.backend.manager.gpu_report.report import PartName
from trainwright.backend.manager.gpu_report.sheet import Sheet

_PARTS: dict[PartName, Callable[[Sheet], None]] = {
    "machine": machine.list_facts,
    "run": queued_run.follow_a_run,
    "nvml": nvml.compare,
    "tests": gpu_tests.run_tests,
    "speed": speed.measure_all,
    "selftest": machine.try_strategies,
}


def _leave_with_the_runner(pipe: int, folder: Path) -> None:
    """The pipe closes only if the runner was killed, and so could not clean up."""
    os.read(pipe, 1)
    end_processes(folder)
    shutil.rmtree(folder.parent, ignore_errors=True)
    os._exit(1)


def main(name: PartName, folder: str) -> None:
    threading.Thread(target=_leave_with_the_runner, args=(0, Path(folder)), daemon=True).start()
    sheet = Sheet(name, Path(folder))
    try:
        _PARTS[name](sheet)
    except Exception as error:
        if not isinstance(error, TrainwrightError):
            sheet.keep_log(traceback.format_exc())
        sheet.part.problems.append(str(error) or repr(error))
        sheet.part.summary = f"It ended at: {sheet.part.summary or 'its start.'}"
    if sheet.part.problems or sheet.part.outcome == "running":
        sheet.part.outcome = "failed" if sheet.part.problems else "passed"
    sheet.say(sheet.part.summary)
    threading.Event().wait()  # The runner ends it, with whatever it has left behind.
