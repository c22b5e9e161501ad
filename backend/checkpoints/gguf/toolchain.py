"""Where llama.cpp's converter and programs are. Finding them runs nothing, since pages ask at every poll."""

import os
import re
import shutil
import site
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from trainwright.backend.errors import InputError, refusal
from trainwright.backend.paths import absolute, shown_path
from trainwright.backend.units import listed

VARIABLE = "TRAINWRIGHT_LLAMA_CPP"
SUBJECT = "llama.cpp"
CONVERTER, SERVER, QUANTIZER = "convert_hf_to_gguf.py", "llama-server", "llama-quantize"
LOCK_FILE, STAMP_FILE = "trainwright.lock", "trainwright.stamp"
"""The installer makes the lock first and the stamp last. A folder with only the lock is half made."""

_PROGRAM_FOLDERS = ("build/bin", "bin")
_PATIENCE_SECONDS = 120
"""A GPU build looks for its devices before it prints anything."""


@dataclass(frozen=True)
class LlamaCpp:
    converter: Path
    server: Path
    quantizer: Path

    @property
    def folder(self) -> Path:
        return self.converter.parent

    def recorded_version(self) -> str | None:
        """conda-forge's programs call themselves build 1, so the number is taken from the record of their package."""
        records = self.server.resolve().parent.parent.glob("conda-meta/llama.cpp-[0-9]*.json")
        return next((f"b{record.name.split('-')[1]}" for record in records), None)

    def version(self) -> str:
        """As llama.cpp names its releases, such as `b9222`, or else in the server's own words."""
        if recorded := self.recorded_version():
            return recorded
        if not (said := re.search(r"^version: (.+)", _run(self.server, "--version")[1], re.MULTILINE)):
            return "unknown"
        numbered = re.fullmatch(r"(\d{4,}) \(\w+\)", said[1].strip())
        return f"b{numbered[1]}" if numbered else said[1].strip()

    def fault(self) -> str | None:
        """Why one of its programs does not run here, such as a library that it lacks."""
        status, said = _run(self.server, "--version")
        if status != 0:
            return f"{self.server} does not run ({_last_line(said, status)})"
        status, said = _run(self.quantizer, "--help")  # Its status is 1 even then.
        return None if "usage:" in said else f"{self.quantizer} does not run ({_last_line(said, status)})"


def require_llama_cpp() -> LlamaCpp:
    """The copy that the variable names, or else the installer's."""
    if named := named_folder():
        return _named_copy(named)
    if found := installed_copy(own_folder()):
        return found
    raise refusal(SUBJECT, f"is not set up, and GGUF export needs it. Run `{setup_command()}`.")


def named_folder() -> str | None:
    return os.environ.get(VARIABLE) or None


def own_folder() -> Path:
    """In the Python environment, so that it goes with it; among the user's packages if that cannot be written."""
    inside = Path(sys.prefix, SUBJECT)
    if os.access(sys.prefix, os.W_OK) or os.access(inside / STAMP_FILE, os.R_OK):
        return inside
    return Path(site.getuserbase(), "share", "trainwright", SUBJECT)


def copy_in(folder: Path) -> LlamaCpp:
    return LlamaCpp(folder / CONVERTER, folder / "bin" / SERVER, folder / "bin" / QUANTIZER)


def installed_copy(folder: Path) -> LlamaCpp | None:
    copy = copy_in(folder)
    return copy if all(map(_is_file, (folder / STAMP_FILE, copy.converter, copy.server, copy.quantizer))) else None


def setup_command() -> str:
    """Whoever installed the package with pip has no Makefile."""
    is_checkout = _is_file(Path(__file__).resolve().parents[3] / "Makefile")
    return "make llama-cpp" if is_checkout else "trainwright llama-cpp"


def _named_copy(named: str) -> LlamaCpp:
    def wrong(fault: str, advice: str) -> InputError:
        return refusal(VARIABLE, f"names {shown_path(named)}, which {fault}. {advice}, or unset the variable.")

    try:
        folder = absolute(named)
    except InputError:
        raise wrong("leads to no folder", "Name a llama.cpp checkout") from None
    if not os.access(f"{folder}/", os.X_OK):
        raise wrong("is not a folder that can be read", "Name a llama.cpp checkout")
    if _is_file(folder / LOCK_FILE) and not _is_file(folder / STAMP_FILE):
        raise wrong("is only half set up", "Set it up again from its own environment")
    if not _is_file(folder / CONVERTER):
        raise wrong(f"has no {CONVERTER}", "Name the top folder of a llama.cpp checkout")
    programs = (SERVER, QUANTIZER)
    own = [str(folder / each) for each in _PROGRAM_FOLDERS]
    # Half a build is never made up from the PATH, whose programs may be of another version.
    places = [place for place in own if any(_is_file(Path(place, name)) for name in programs)]
    found = {name: shutil.which(name, path=os.pathsep.join(places) or None) for name in programs}
    if lacking := [name for name, path in found.items() if not path]:
        where = f"in {listed(places, 'or')}" if places else "in build/bin or bin, or on the PATH"
        build = f"Build there with `cmake -B build && cmake --build build --target {' '.join(lacking)}`"
        raise wrong(f"has no executable {listed(lacking, 'or')} {where}", build)
    return LlamaCpp(folder / CONVERTER, *(Path(str(path)).absolute() for path in found.values()))


def _is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113  Path's raises in a folder that may not be read.


def _run(program: Path, option: str) -> tuple[int, str]:
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    try:
        done = subprocess.run([program, option], timeout=_PATIENCE_SECONDS, **pipes)  # type: ignore[call-overload]
    except subprocess.TimeoutExpired:
        return 1, f"no answer in {_PATIENCE_SECONDS} s"
    except OSError as error:
        return 1, str(error.strerror)
    return done.returncode, done.stdout.decode(errors="replace")


def _last_line(said: str, status: int) -> str:
    return f"{(said.strip().splitlines() or [f'status {status}'])[-1]:.300}"
