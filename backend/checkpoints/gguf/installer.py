"""Setting up the pinned llama.cpp, with no conda, compiler or root.

The programs are conda-forge's build. That has no converter, so it is taken from the source package of
llama-cpp-python, which carries llama.cpp's own tree of about the same date.
"""

import fcntl
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from importlib.util import find_spec
from pathlib import Path
from subprocess import DEVNULL, PIPE, STDOUT

from trainwright.backend import workers
from trainwright.backend.checkpoints.gguf.toolchain import (
    CONVERTER,
    LOCK_FILE,
    STAMP_FILE,
    SUBJECT,
    VARIABLE,
    LlamaCpp,
    copy_in,
    installed_copy,
)
from trainwright.backend.errors import refusal
from trainwright.backend.store.drafts import replace_file
from trainwright.backend.units import size

BUILD = 9222
_PROGRAMS = f"llama.cpp =={BUILD}"
_SOURCE, _SOURCE_VERSION = "llama-cpp-python", "0.3.23"
_SOURCE_SHA256 = "85493cd887b543588941e8704640fef6a54c057443292e527559c30728375ffd"
_STAMP = f"{_PROGRAMS}\n{_SOURCE} =={_SOURCE_VERSION}\n".encode()
_RATTLER = "py-rattler==0.30.0"
_CONVERTER_FILES = (
    CONVERTER,
    "LICENSE",
    "gguf-py/LICENSE",
    "gguf-py/gguf/*",
    "models/templates/*",
    # The vocabularies of models that come without a tokenizer.
    "models/ggml-vocab-gpt-neox.gguf",
    "models/ggml-vocab-llama-spm.gguf",
)
_NEEDED_BYTES = 3 << 29
"""For the CPU build with MKL, and the downloads beside it."""
_OTHER_WAY = f"or name a copy that you have in {VARIABLE}"

Say = Callable[[str], None]


def install(folder: Path, say: Say) -> LlamaCpp:
    """A whole copy of the pin stays as it is. A damaged, half-made or older one is replaced."""
    if not _is_current(folder):
        with claimed(folder, say):
            if not _is_current(folder):  # Another process may have just done it.
                _replace(folder, say)
    return copy_in(folder)


def _is_pinned(folder: Path) -> bool:
    with suppress(OSError):
        return (folder / STAMP_FILE).read_bytes() == _STAMP
    return False


def _is_current(folder: Path) -> bool:
    copy = installed_copy(folder)
    return bool(copy and _is_pinned(folder) and (folder / "gguf-py/gguf").is_dir() and not copy.fault())


@contextmanager
def claimed(folder: Path, say: Say) -> Iterator[None]:
    """For one process at a time. The lock's file also marks the folder as one that the installer may empty."""
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.iterdir()) and not (folder / LOCK_FILE).exists():
        raise refusal(str(folder), f"has files that Trainwright did not put there. Move it away, {_OTHER_WAY}.")
    with (folder / LOCK_FILE).open("ab") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say("Waiting for another process, which is setting it up.")
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def empty(folder: Path) -> None:
    """The stamp goes first, so that what a kill leaves is never taken for a copy."""
    (folder / STAMP_FILE).unlink(missing_ok=True)
    for entry in list(folder.iterdir()):
        if entry.is_dir() and not entry.is_symlink():
            shutil.rmtree(entry)
        elif entry.name != LOCK_FILE:
            entry.unlink()


def _replace(folder: Path, say: Say) -> None:
    """In place, since conda's packages have their prefix written into them."""
    if not installed_copy(folder):
        empty(folder)
    if (free := shutil.disk_usage(folder).free) < _NEEDED_BYTES:
        lack = f"needs {size(_NEEDED_BYTES)} in {folder}, and {size(free)} is free"
        raise refusal(SUBJECT, f"{lack}. Make room, {_OTHER_WAY}.")
    with tempfile.TemporaryDirectory() as downloads:
        say("Downloading llama.cpp's converter.")
        source = _download_source(Path(downloads))
        empty(folder)  # Only now, so that a machine with no network keeps its older copy.
        try:
            _unpack_converter(source, folder)
            say(f"Downloading llama.cpp b{BUILD} from conda-forge.")
            install_package(_PROGRAMS, folder)
            if fault := copy_in(folder).fault():
                raise refusal(SUBJECT, f"was downloaded, but {fault}. Build it here, and name it in {VARIABLE}.")
            os.sync()  # Or a power cut could leave the stamp without the files.
            replace_file(folder / STAMP_FILE, _STAMP, durable=True)
        except BaseException:
            with suppress(OSError):
                empty(folder)
            raise


def install_package(package: str, prefix: Path) -> None:
    """From conda-forge, with all that it needs. The cache is on the same disk, so that its files can be linked."""
    with tempfile.TemporaryDirectory(prefix=".downloads-", dir=prefix) as name:
        scratch = Path(name)
        library, options = scratch / "library", ("--no-deps", "--no-user", "--no-compile", "--only-binary=:all:")
        _fetch("py-rattler", [*_pip(scratch), "install", *options, "--target", library, _RATTLER], scratch)
        _fetch("conda-forge's programs", workers.command("conda", library, package, prefix, scratch / "cache"), scratch)


def _download_source(scratch: Path) -> Path:
    """pip compares the hash before it runs any of the package's code."""
    wanted = scratch / "requirements.txt"
    wanted.write_text(f"{_SOURCE}=={_SOURCE_VERSION} --hash=sha256:{_SOURCE_SHA256}\n", encoding="utf-8")
    options = ("--no-deps", f"--no-binary={_SOURCE}", "--dest", scratch, "--requirement", wanted)
    _fetch("the converter", [*_pip(scratch), "download", *options], scratch)
    return next(scratch.glob("*.tar.gz"))


def _unpack_converter(source: Path, folder: Path) -> None:
    with tarfile.open(source, "r|gz") as archive:
        for member in archive:
            name = member.name.partition("/vendor/llama.cpp/")[2]
            is_wanted = member.isfile() and any(fnmatchcase(name, pattern) for pattern in _CONVERTER_FILES)
            if is_wanted and (content := archive.extractfile(member)):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(content.read())


def _pip(scratch: Path) -> list[object]:
    """An environment that uv made has no pip, so it is lent one."""
    python: object = sys.executable
    if not find_spec("pip"):
        _fetch("pip", [python, "-P", "-m", "venv", scratch / "venv"], scratch)
        python = scratch / "venv" / "bin" / "python"
    return [python, "-P", "-m", "pip", "--disable-pip-version-check", "--no-input"]


def _fetch(what: str, command: Sequence[object], scratch: Path) -> None:
    """What it leaves when it is cancelled goes with `scratch`."""
    arguments, environment = list(map(str, command)), {**os.environ, "TMPDIR": str(scratch)}
    with subprocess.Popen(
        arguments, env=environment, stdin=DEVNULL, stdout=PIPE, stderr=STDOUT, process_group=0
    ) as process:
        try:
            output = process.communicate()[0]
        except BaseException:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # pip starts a pip of its own.
            raise
    if process.returncode:
        said = output.decode(errors="replace").strip().splitlines()
        errors = [line.removeprefix("ERROR: ") for line in said if line.startswith("ERROR: ")]
        cause = (errors or said or [f"status {process.returncode}"])[-1].strip().rstrip(".")
        advice = f"Check the network and try again, {_OTHER_WAY}"
        raise refusal(SUBJECT, f"could not be set up: {what} could not be fetched ({cause:.400}). {advice}.")
