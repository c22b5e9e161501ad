"""The parts of the report, and the process in which each runs."""

import contextlib
import os
import shutil
import threading
import traceback
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from trainwright.backend.errors import TrainwrightError
from trainwright.backend.manager.diagnostics.doctor import examine
from trainwright.backend.manager.diagnostics.selftest import run_selftest
from trainwright.backend.manager.gpu_report import gpu_tests, nvml, queued_run, speed
from trainwright.backend.manager.gpu_report.processes import end_processes
from trainwright.backend.manager.gpu_report.report import PartName
from trainwright.backend.manager.gpu_report.sheet import Sheet
from trainwright.backend.preflight.hardware.machine import this_machine
from trainwright.backend.preflight.hardware.torch_build import TorchBuild
from trainwright.backend.units import counted


def _list_facts(sheet: Sheet) -> None:
    sheet.wait_for_turn()
    sheet.say("Loading torch.")
    found = examine(sheet.folder.parents[1], selftest=False)
    sheet.table("Fact", "Value").extend(map(list, found.facts.items()))
    sheet.part.problems += map(str, found.errors)
    sheet.part.notes += [f"Warning: {warning}" for warning in found.warnings]
    sheet.say(f"doctor found {counted(len(found.errors), 'error')} and {counted(len(found.warnings), 'warning')}.")


def _try_strategies(sheet: Sheet) -> None:
    machine, model = this_machine(), sheet.folder / "model"
    sheet.wait_for_turn()
    if machine.has_deepspeed:  # A build that is cut short leaves a lock, on which the next one waits for ever.
        sheet.part.notes.append("ZeRO is left to `doctor --selftest`, since DeepSpeed's first build takes minutes.")
    sheet.say("Training a tiny model under each strategy.")
    sheet.write_model("hardware", TorchBuild, model)
    trials = run_selftest(sheet.folder, model, replace(machine, has_deepspeed=False))
    rows = sheet.table("Trial", "Result", "Evidence")
    rows += [[trial.name, "passed" if trial.ok else "failed", trial.detail] for trial in trials]
    sheet.part.problems += [f"{trial.name}: {trial.detail}" for trial in trials if not trial.ok]
    sheet.say(f"{sum(trial.ok for trial in trials)} of {counted(len(trials), 'trial')} passed.")


_PARTS: dict[PartName, Callable[[Sheet], None]] = {
    "machine": _list_facts,
    "run": queued_run.follow_a_run,
    "nvml": nvml.compare,
    "tests": gpu_tests.run_tests,
    "speed": speed.measure_all,
    "selftest": _try_strategies,
}


def _leave_with_the_runner(pipe: int, folder: Path) -> None:
    """The pipe closes only if the runner was killed, and so could not clean up."""
    os.read(pipe, 1)
    end_processes(folder)
    for _ in range(3):  # The part may write its last words meanwhile.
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
    with contextlib.suppress(FileNotFoundError):  # The other thread is removing its folder, and must get to the end.
        sheet.say(sheet.part.summary)
    threading.Event().wait()  # The runner ends it, with whatever it has left behind.
