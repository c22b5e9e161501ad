"""Running the parts in turn, each within its time, and keeping the report's file up to date."""

import math
import os
import shutil
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

from trainwright.backend.errors import refusal
from trainwright.backend.manager.gpu_report import gpu_tests
from trainwright.backend.manager.gpu_report.processes import MARK, end_processes
from trainwright.backend.manager.gpu_report.report import HEADING, TITLES, GpuReport, Part, PartName, markdown
from trainwright.backend.manager.gpu_report.sheet import LOG_CHARACTERS, PART_FILE, POLL_SECONDS, TURN_FILE
from trainwright.backend.manager.scheduling.leases import Say
from trainwright.backend.manager.scratch import scratch_folder
from trainwright.backend.preflight.hardware.machine import this_machine
from trainwright.backend.store.files import read_record, read_tail
from trainwright.backend.units import listed
from trainwright.backend.workers import start

FILE, MINUTES = "gpu-report.md", 8.0
_WORKING_SHARE = 0.95
"""The rest is for starting, and for cleaning up."""
_MOST_SHARE: dict[PartName, float] = {
    "machine": 1 / 8,
    "run": 3 / 8,
    "nvml": 1 / 16,
    "tests": 3 / 8,
    "speed": 1,
    "selftest": 3 / 8,
}
"""Of the whole time. They add up to more, since few parts use theirs: each is what a hang may cost the others."""


class PartProcess:
    """The process of one part, and all that it starts."""

    def __init__(self, name: PartName, scratch: Path, on_gpu: bool) -> None:
        self.name, self.folder = name, scratch / name
        self.folder.mkdir()
        self._log = self.folder / "part.log"
        environment = {
            MARK: str(self.folder),
            "TMPDIR": str(self.folder),  # So that a killed process leaves nothing elsewhere.
            "TRAINWRIGHT_CACHE": str(self.folder / "cache"),
            "HF_HUB_OFFLINE": "1",
            "USE_HUB_KERNELS": "0",
        }
        if not on_gpu:
            environment["OMP_NUM_THREADS"] = "1"  # Tiny models gain nothing from more, and crawl on a busy machine.
        if (torch := find_spec("torch")) and torch.cached and not Path(torch.cached).exists():
            # As in many containers. Each of some twenty processes would compile the libraries anew.
            environment |= {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(scratch / "bytecode")}
        with self._log.open("wb") as log:
            self._process = start(
                "report-part",
                name,
                self.folder,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=os.environ | environment,
                start_new_session=True,  # Ctrl-C is the runner's to deal with.
            )

    def read(self) -> Part:
        status, file = self._process.poll(), self.folder / PART_FILE
        part = read_record(file, Part) if file.exists() else Part(name=self.name, outcome="running")
        if status is not None and part.outcome == "running":
            part.outcome = "failed"
            part.problems.append(f"Its process ended with status {status}.")
            part.log += read_tail(self._log, LOG_CHARACTERS).decode(errors="replace")
        return part

    def end(self) -> None:
        with self._process:
            self._process.kill()
        end_processes(self.folder)
        shutil.rmtree(self.folder, ignore_errors=True)


def write_report(root: Path, to: Path, only: Sequence[str], minutes: float, say: Say) -> GpuReport:
    began, names = time.monotonic(), _chosen([only] if isinstance(only, str) else only)
    if not 0 < minutes < math.inf:
        raise refusal("minutes", f"must be a number above 0. Leave it out for {MINUTES:g}.")
    if not to.parent.is_dir() or (to.exists() and not to.is_file()):
        raise refusal(str(to), "is no place for the report. Name a file in a folder that exists.")
    if to.exists() and not to.read_bytes().startswith(HEADING.encode()) and to.stat().st_size:
        raise refusal(str(to), "is no GPU report, and would be overwritten. Name another file.")
    machine = this_machine()
    gpus = [gpu.name or gpu.uuid for gpu in machine.gpus] if machine.torch_has_cuda else []
    report = GpuReport(path=str(to), gpus=gpus, parts=[Part(name=name) for name in names])

    def publish(part: Part) -> None:
        number = names.index(part.name)
        if part.summary and part.summary != report.parts[number].summary:
            say(f"{part.name}: {part.summary}")
        report.parts[number], report.seconds = part, time.monotonic() - began
        draft = to.with_name(f".{to.name}.draft")
        draft.write_text(markdown(report), encoding="utf-8")
        draft.replace(to)

    publish(report.parts[0])
    root.mkdir(parents=True, exist_ok=True)
    end = began + 60 * minutes * _WORKING_SHARE
    with scratch_folder(root) as scratch, ExitStack() as cleanup:
        workers: dict[PartName, PartProcess] = {}
        for number, name in enumerate(names):
            # Where the tests have run, the self-test only takes up what time is left.
            spare = name == "selftest" and any(
                part.name == "tests" and part.outcome != "not run" for part in report.parts
            )
            if time.monotonic() >= end:
                summary = "No time was left for it. --minutes gives more time."
                publish(Part(name=name, outcome="cut" if spare else "failed", summary=summary))
                continue
            for each in names[number : number + 2]:  # The next one prepares meanwhile.
                if each not in workers:
                    workers[each] = PartProcess(each, scratch, bool(gpus))
                    cleanup.callback(workers[each].end)
            seconds = min(60 * minutes * _MOST_SHARE[name], end - time.monotonic())
            _follow(workers[name], seconds, spare, publish)
            workers[name].end()
    report.ok = all(part.outcome != "failed" for part in report.parts)
    publish(report.parts[-1])
    return report


def _chosen(only: Sequence[str]) -> list[PartName]:
    if unknown := [name for name in only if name not in TITLES]:
        raise refusal("only", f"{unknown[0]} is no part of the report. Name one at a time of {listed(TITLES)}.")
    names = list(TITLES)
    if gpu_tests.obstacle():  # The self-test stands in for them, so it must not wait for time to be left over.
        names.remove("selftest")
        names.insert(names.index("tests") + 1, "selftest")
    return [name for name in names if not only or name in only]


def _follow(worker: PartProcess, seconds: float, spare: bool, publish: Callable[[Part], None]) -> None:
    began, part = time.monotonic(), Part(name=worker.name)
    (worker.folder / TURN_FILE).touch()
    try:
        while part.outcome in ("waiting", "running") and time.monotonic() - began < seconds:
            time.sleep(POLL_SECONDS)
            if (latest := worker.read()) != part:
                publish(part := latest)
    finally:
        part = part.model_copy(update={"seconds": time.monotonic() - began}, deep=True)
        if part.outcome in ("waiting", "running"):
            late = time.monotonic() - began >= seconds
            harmless = spare or part.may_be_cut or not late
            part.outcome = "cut" if harmless and not part.problems else "failed"
            cause = f"Its {seconds:.0f} s ran out" if late else "It was interrupted"
            place = f"at: {part.summary}" if part.summary else "before it began."
            part.summary = f"{cause} {place}" + " --minutes gives more time." * late
        publish(part)
