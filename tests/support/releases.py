"""The released commits, and installing one from git history beside this environment's libraries.

Run as a program, it rewrites the list of the released interface.
"""

import compileall
import os
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import psutil

RELEASES = (
    "45b7ca2",
    "2d1dac7",
)
"""Oldest first. After adding one, run `make released-interface`."""

REPOSITORY = Path(__file__).parents[2]
RELEASED_INTERFACE = REPOSITORY / "tests/upgrade/released_interface.txt"
PACKAGES = ("backend", "webui", "assets")

_SIGN_IN = """
with open({log!r}, "a") as _log:
    print(*__import__("sys").orig_argv, file=_log)
"""


def is_in_history(commit):
    command = ["git", "-C", REPOSITORY, "cat-file", "-e", f"{commit}^{{commit}}"]
    return bool(shutil.which("git")) and subprocess.run(command, capture_output=True).returncode == 0


@dataclass(frozen=True)
class Installation:
    folder: Path

    @classmethod
    def of(cls, commit, folder):
        """The release, with one addition: each process that imports it logs its command line."""
        installation = cls(folder)
        installation.package.mkdir(parents=True)
        archive = subprocess.check_output(["git", "-C", REPOSITORY, "archive", commit, *PACKAGES])
        subprocess.run(["tar", "-x", "-C", installation.package], input=archive, check=True)
        with (installation.package / "backend/__init__.py").open("a") as file:
            file.write(_SIGN_IN.format(log=str(folder / "processes.log")))
        compileall.compile_dir(installation.package, quiet=1)
        return installation

    @property
    def package(self):
        return self.folder / "site/trainwright"

    @property
    def environment(self):
        """It comes before the checkout for a process, and for all that the process starts."""
        return {"PYTHONPATH": str(self.package.parent)}

    def released_processes(self):
        """The command lines of the processes that ran the released code."""
        return (self.folder / "processes.log").read_text().splitlines()


def copy_checkout(package):
    for name in PACKAGES:
        shutil.copytree(REPOSITORY / name, package / name)
    return package


def processes_in(root):
    """Those whose command lines name this workspace, or anything in it."""
    found = psutil.process_iter(["cmdline"])
    return [each for each in found if any(word.startswith(str(root)) for word in each.info["cmdline"] or ())]


def list_interface(*sites):
    """Of the `trainwright` in one of the folders `sites`, or else of the installed one."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [*sites, REPOSITORY / "tests"]))}
    command = [sys.executable, "-P", "-m", "support.interface"]
    return set(subprocess.check_output(command, env=environment, text=True).splitlines())


def promised_by(commit):
    """Its interface, less the Python names, arguments and fields that its manual does not name, which are internal."""
    pages = [f"{commit}:docs/{page}.md" for page in ("interfaces", "http")]
    manual = subprocess.check_output(["git", "-C", REPOSITORY, "show", *pages], text=True)
    code = re.findall(r"`([^`\n]+)`", manual)
    named = set(re.findall(r"\w+", " ".join(code)))
    with tempfile.TemporaryDirectory() as folder:
        installation = Installation.of(commit, Path(folder))
        lines = list_interface(installation.package.parent)
        assert len(installation.released_processes()) == 2, "the lister and its console must both run the release"
    is_whole = ("key", "command")
    return {line for line in lines if line.startswith(is_whole) or named >= set(re.findall(r"[.?](\w+)", line))}


if __name__ == "__main__":
    promised = set().union(*map(promised_by, RELEASES))
    RELEASED_INTERFACE.write_text("".join(f"{line}\n" for line in sorted(promised)))
