"""The part that runs the checkout's tests that are marked `gpu`."""

import os
import re
import subprocess
import sys
import threading
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import trainwright.backend
from trainwright.backend.manager.gpu_report.sheet import Sheet
from trainwright.backend.preflight.hardware.machine import this_machine

CHECKOUT = Path(trainwright.backend.__file__).parents[1]
_NONE_COLLECTED = 5
_CORES_EACH = 2
_RESULT = re.compile(r"(\S+?)::(.+?) (PASSED|FAILED|ERROR|SKIPPED|XFAIL|XPASS)\b")


def _files(checkout: Path) -> list[str]:
    """Only these are collected: the others import Gradio, Playwright or TRL, which need not be installed."""
    files = sorted(checkout.glob("tests/**/test_*.py"))
    marked = re.compile(rb"^\s*(@|pytestmark\b).*\bmark\.gpu\b", re.MULTILINE)
    return [str(file.relative_to(checkout)) for file in files if marked.search(file.read_bytes())]


def obstacle(checkout: Path = CHECKOUT) -> str | None:
    if not ((checkout / "pyproject.toml").is_file() and (checkout / "tests").is_dir()):
        return "The tests come only with a checkout. Run `make gpu-report` in one."
    if missing := [name for name in ("pytest", "hypothesis") if not find_spec(name)]:
        return f"The tests need {' and '.join(missing)}, which `make gpu-report` installs."
    return None if _files(checkout) else "No tests were collected: none is marked gpu."


def run_tests(sheet: Sheet, checkout: Path = CHECKOUT) -> None:
    sheet.wait_for_turn()
    if reason := obstacle(checkout):
        sheet.not_run(reason)
        return
    machine, part = this_machine(), sheet.part
    part.may_be_cut = not (machine.gpus and machine.torch_has_cuda)  # Triton's interpreter is slow.
    rows = sheet.table("File", "Results")
    sheet.say("Collecting the tests.")
    by_file = {file: Counter[str]() for file in _files(checkout)}
    counts, writing = Counter[str](), threading.Lock()

    def note(line: str) -> None:
        """As they come, so that the results so far outlast a cut."""
        with writing:
            if line.startswith("SKIPPED "):
                part.notes.append(line)
            elif found := _RESULT.match(line):
                file, test, result = found[1], found[2], found[3].lower()
                for each in (counts, by_file.setdefault(file, Counter())):
                    each[result] += 1
                rows[:] = [[name, _in_words(each) or "none"] for name, each in by_file.items()]
                part.problems += [f"{file}::{test}: {result}"] if result in ("failed", "error") else []
                sheet.say(f"{_in_words(counts)}; the last was {test}.")

    # A tiny model keeps one core busy, and hardly the GPU.
    with ThreadPoolExecutor(max(1, machine.cores // _CORES_EACH)) as pool:
        ended = list(pool.map(partial(_run_file, checkout, note), list(by_file)))
    if failed := [(status, output) for status, output in ended if status not in (0, _NONE_COLLECTED)]:
        sheet.keep_log("".join(output for _, output in failed))
        for status, output in failed:
            part.problems.append(f"pytest: {(output.strip().splitlines() or ['no output'])[-1]:.300} (status {status})")
        sheet.say(f"{_in_words(counts) or 'No test ran'}.")
    elif all(status == _NONE_COLLECTED for status, _ in ended):
        sheet.not_run("No tests were collected.")
    elif not counts["passed"]:
        sheet.not_run(f"No test passed: {_in_words(counts)}.")
    else:
        sheet.say(f"{_in_words(counts)}.")


def _run_file(checkout: Path, note: Callable[[str], None], file: str) -> tuple[int, str]:
    """pytest's exit status and output."""
    lines, options = [], ["-m", "gpu", "-v", "-rs", "--tb=short", "--color=no", "-p", "no:cacheprovider"]
    with subprocess.Popen(
        [sys.executable, "-P", "-u", "-m", "pytest", *options, file],
        cwd=checkout,
        env={name: value for name, value in os.environ.items() if name != "PYTEST_ADDOPTS"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ) as pytest:
        for line in pytest.stdout or ():
            lines.append(line)
            note(line)
    return pytest.returncode, "".join(lines)


def _in_words(counts: Counter[str]) -> str:
    return ", ".join(f"{count} {result}" for result, count in counts.items())
