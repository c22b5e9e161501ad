"""The one way to start a process of ours and exchange typed messages with it.

Each is started as `python -P -m trainwright.backend NAME ARGUMENTS`, which calls `main(*ARGUMENTS)` in the module that
`PROGRAMS` gives for the name. A request is a line of JSON on its standard input, and an answer one on its output.
"""

import atexit
import ctypes
import logging
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, TypeVar

from trainwright.backend import imports
from trainwright.backend.errors import TrainwrightError

if TYPE_CHECKING:
    from pydantic import BaseModel

Message = TypeVar("Message", bound="BaseModel")

PYTHON, PACKAGE = (sys.executable, "-P", "-m"), "trainwright.backend"
STANDBY_VARIABLE = "TRAINWRIGHT_STANDBY_LOG"
_PARENT_VARIABLE = "TRAINWRIGHT_PARENT_PID"
_PR_SET_PDEATHSIG = 1
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_", "PMI_", "OMPI_", "MV2_")
_OFFLINE = {"HF_HUB_OFFLINE": "1"}  # A model's config can name a backbone or a kernel to download.
_QUIET = _OFFLINE | {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "TOKENIZERS_PARALLELISM": "false"}


@dataclass(frozen=True)
class Program:
    module: str
    former: str | None = None
    """The module by which earlier releases start it."""
    tied: bool = False
    """Whether it dies with the thread that started it, so that it cannot keep a GPU after a kill."""
    answers: bool = False
    """If so, only its answers go to standard output, and whatever a library prints goes to standard error."""
    environment: Mapping[str, str] = field(default_factory=dict)


# A supervisor or a Slurm job from before an upgrade starts these too. So a module may move, but a name never changes,
# and arguments and messages only gain optional parts.
PROGRAMS = {
    "supervisor": Program("manager.supervision.supervisor", "manager.supervisor"),
    "slurm-job": Program("manager.supervision.slurm_job", "manager.job"),
    "node": Program("manager.supervision.node", "manager.node"),
    "queue-watcher": Program("manager.scheduling.queue", "manager.queue"),
    "job": Program("manager.jobs.line"),
    "reload-check": Program("manager.jobs.kinds.verify", "manager.behaviour"),
    "torchrun": Program("core.workers.torchrun", "core.launch", tied=True),
    # accelerate would take an installed torch_xla for the device.
    "rank": Program("core.train.rank", "core", tied=True, environment={"USE_TORCH_XLA": "0"}),
    "tracker": Program("core.workers.send_metrics", "core.tracker", tied=True, answers=True),
    "reload": Program("core.workers.reload", "core.reload", tied=True, answers=True, environment=_QUIET),
    "playground": Program("core.workers.playground", "core.answering", tied=True, answers=True, environment=_QUIET),
    "evaluate": Program("core.workers.evaluate", tied=True, answers=True, environment=_QUIET),
    "describe": Program("core.workers.describe", "core.describe", answers=True),
    "image-tokens": Program("core.workers.image_tokens", answers=True, environment=_QUIET),
    "dry-load": Program("core.workers.dry_load", "core.dry_load", answers=True, environment=_OFFLINE),
    "hardware": Program("core.workers.hardware", "core.hardware", answers=True),
    # `datasets` would import torch to no purpose.
    "hub-data": Program("data.hub", "data.hub", answers=True, environment={"USE_TORCH": "0"}),
    "rewards": Program("scoring.rewards.process", tied=True, answers=True),
    "spelling": Program("data.tokenize.spelling", answers=True),
    "conda": Program("checkpoints.gguf.conda", tied=True),
    "program": Program("workers", tied=True),
    "report-part": Program("manager.gpu_report.parts"),
    "random-llamas": Program("core.workers.random_llamas", answers=True),
    "stock-loop": Program("core.workers.stock_loop", answers=True),
}
_FORMER = {f"{PACKAGE}.{program.former}": name for name, program in PROGRAMS.items() if program.former}


def outside_the_group() -> dict[str, str]:
    """A rank's environment, without what would make accelerate take a process that it starts for a rank too."""
    return {key: value for key, value in os.environ.items() if not key.startswith(_RANK_VARIABLES)}


def command(name: str, *arguments: object) -> list[str]:
    return [*PYTHON, PACKAGE, name, *map(str, arguments)]


def program_of(command_line: Sequence[str]) -> str | None:
    """The name of the program that a process runs, whichever release started it."""
    module, name, *_ = [*command_line[command_line.index("-m") + 1 :], "", ""] if "-m" in command_line else ["", ""]
    return name if module == PACKAGE else _FORMER.get(module)


def start(
    name: str, *arguments: object, env: Mapping[str, str] = os.environ, **options: Any
) -> subprocess.Popen[bytes]:
    """`options` are those of `Popen`."""
    parent = {_PARENT_VARIABLE: str(os.getpid())} if PROGRAMS[name].tied else {}
    return subprocess.Popen(command(name, *arguments), env={**env, **parent}, **options)


def start_detached(name: str, *arguments: object, descriptor: int | None = None, log: Path | None = None) -> None:
    """It outlives this process. `descriptor`, which holds a lock, is handed over: it is closed here."""
    handed = [] if descriptor is None else [descriptor]
    try:
        with (log or Path(os.devnull)).open("ab") as output:
            # Through a shell that leaves at once, so that the process is nobody's child.
            subprocess.run(
                ["/bin/sh", "-c", '"$@" &', "sh", *command(name, *arguments)],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd="/",
                pass_fds=handed,
                start_new_session=True,
                check=True,
            )
    finally:
        for each in handed:
            os.close(each)


class WorkerError(TrainwrightError):
    """A process ended without an answer. The message is the end of a sentence."""

    def __init__(self, status: int, log: str) -> None:
        self.log, last_line = log, (log.strip().splitlines() or [f"status {status}"])[-1]
        killed = status == -signal.SIGKILL
        super().__init__(
            "its process was killed, most often for lack of memory"
            if killed
            else f"its process failed ({last_line:.300})"
        )


@dataclass(frozen=True)
class Worker:
    process: subprocess.Popen[bytes]
    log: IO[bytes]

    def answer(self, kind: type[Message], request: "BaseModel | None" = None, seconds: float | None = None) -> Message:
        """Its only one. After `TimeoutExpired`, call this without the request to wait on."""
        if not (output := self.process.communicate(encoded(request) if request else None, seconds)[0]):
            raise self.death()
        return kind.model_validate_json(output)

    def death(self) -> WorkerError:
        status = self.process.wait()
        self.log.seek(0)
        return WorkerError(status, self.log.read().decode(errors="replace"))


@contextmanager
def worker(name: str, *arguments: object, env: Mapping[str, str] = os.environ, quiet: bool = True) -> Iterator[Worker]:
    """It is killed on leaving. Unless `quiet`, it writes to our standard error, and its log stays empty."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with (
        tempfile.TemporaryFile() as log,
        start(name, *arguments, env=env, stderr=log if quiet else None, **pipes) as process,
    ):
        try:
            yield Worker(process, log)
        finally:
            process.kill()


@contextmanager
def tied_program(
    arguments: Sequence[object], env: Mapping[str, str], output: int | IO[bytes]
) -> Iterator[subprocess.Popen[bytes]]:
    """Another project's program. It is killed on leaving, and dies with the thread that started it."""
    streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": subprocess.STDOUT}
    with start("program", *arguments, env=env, **streams) as process:
        try:
            yield process
        finally:
            process.kill()


def ask(name: str, kind: type[Message], *arguments: object) -> Message:
    """The answer of a program that needs only its arguments."""
    with worker(name, *arguments) as asked:
        return asked.answer(kind)


def encoded(message: "BaseModel") -> bytes:
    return message.model_dump_json().encode() + b"\n"


# The rest runs in the process that was started.

_answers: IO[bytes]


def receive(kind: type[Message]) -> Message:
    return kind.model_validate_json(sys.stdin.buffer.readline())


def send(message: "BaseModel | bytes") -> None:
    _answers.write(message if isinstance(message, bytes) else encoded(message))
    _answers.flush()


def run(name: str, *arguments: str) -> None:
    global _answers
    program = PROGRAMS[name]
    os.environ.update(program.environment)
    if program.tied:
        _die_with_parent()
    if program.answers:
        _answers, sys.stdout = os.fdopen(os.dup(1), "wb"), sys.stderr
        os.dup2(2, 1)
        logging.getLogger("bitsandbytes").setLevel(logging.ERROR)  # On a GPU it warns at every call of an 8-bit layer.
    with imports.at_start():
        module = import_module(f"{PACKAGE}.{program.module}")
    module.main(*arguments)
    atexit.register(_leave)


def _leave() -> None:
    """Python would take a fifth of a second to take torch apart, just before all memory is given back anyway.

    By now it has waited for the other threads, and the other handlers run here.
    """
    atexit.unregister(_leave)
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)


def wait_for_run() -> Callable[[], None]:
    """A launcher or rank that was started ahead of its run waits here, and then moves into the run's folder and log.

    Returns the function that brings along what either has printed until then.
    """
    if not (log := os.environ.pop(STANDBY_VARIABLE, None)):
        return lambda: None
    if not os.read(0, 1):
        os._exit(1)
    earlier = os.dup(1)
    os.chdir(Path(log).parent)
    with Path(log).open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)

    def bring_output() -> None:
        with suppress(OSError):  # A full disk is named by whoever meets it next.
            os.write(1, os.pread(earlier, os.fstat(earlier).st_size, 0))
            os.ftruncate(earlier, 0)
        os.close(earlier)

    return bring_output


def main(*arguments: str) -> None:
    """Of `tied_program`. The tie to the parent lasts through `exec`."""
    os.execv(arguments[0], arguments)


def follow_former_name() -> None:
    """While `python -m` looks for a module: if an earlier release asked for it, become the program that it is now."""
    if name := _FORMER.get(sys.orig_argv[-len(sys.argv)]):
        os.execv(sys.executable, command(name, *sys.argv[1:]))  # The pid, the pipes and a lock handed over all stay.


def _die_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # The parent may have died before the call above.
    if os.environ.get(_PARENT_VARIABLE, str(os.getppid())) != str(os.getppid()):
        sys.exit(1)
    os.environ[_PARENT_VARIABLE] = str(os.getpid())  # For the ranks, which torchrun starts.
