"""Install the checkout into a virtual environment, at the tested versions. Arguments: the folder, and the target.

The target is `.`, `.[EXTRA]`, or `report` for no more than the GPU report needs. A supported torch that is already
there, such as a GPU vendor's build in a container, is used and never replaced; nor is the Triton that came with it.
"""

from __future__ import annotations

import os
import re
import subprocess
import sys
import tempfile
import venv
from importlib.metadata import distribution, distributions
from importlib.util import find_spec
from pathlib import Path
from typing import Any

OLDEST_TORCH = (2, 11)
LIGER = "liger-kernel"
NOT_FOR_THE_REPORT = (
    "anyio",
    "fastapi",
    "gradio",
    "openpyxl",
    "pandas",
    "plotly",
    "protobuf",
    "pyarrow",
    "rouge-score",
    "sacrebleu",
    "scipy",
    "sentencepiece",
    "seqeval",
    "uvicorn",
)
FOR_THE_GPU_TESTS = ("hypothesis", "pytest")


def name_of(requirement: str) -> str:
    return re.sub(r"[-_.]+", "-", re.split(r"[^\w.-]", requirement)[0]).lower()


class Environment:
    def __init__(self, folder: Path) -> None:
        self.python = folder / "bin" / "python"
        self.pins = Path("constraints.txt").read_text().splitlines()

    def ask(self, code: str) -> str:
        return subprocess.run([self.python, "-P", "-c", code], capture_output=True, text=True).stdout.strip()

    def versions(self) -> dict[str, str]:
        """Of two copies, the one that is imported."""
        lines = self.ask("from importlib.metadata import *\nfor d in distributions(): print(d.name, d.version)")
        return {name_of(line): line.split()[-1] for line in reversed(lines.splitlines())}

    def lacking(self, requirements: list[str]) -> list[str]:
        """pip is not asked for the others, since it would also set right whatever they disagree about."""
        found = self.versions()
        wanted = {each: found.get(name_of(each)) for each in requirements}
        code = (
            "from pip._vendor.packaging.requirements import Requirement\n"
            f"for need, has in {wanted!r}.items():\n"
            "    if has and Requirement(need).specifier.contains(has, prereleases=True): print(need)"
        )
        met = self.ask(code).splitlines()
        return [each for each in requirements if each not in met]

    def torch_has_cuda(self) -> bool:
        """From its `version.py`, since importing torch takes seconds."""
        folder = "importlib.util.find_spec('torch').submodule_search_locations[0]"
        code = f"import importlib.util, runpy; print(bool(runpy.run_path({folder} + '/version.py')['cuda']))"
        return self.ask(code) == "True"

    def unpin(self, *names: str) -> None:
        self.pins = [pin for pin in self.pins if name_of(pin) not in names]

    def try_to_install(self, *arguments: str) -> bool:
        with tempfile.NamedTemporaryFile("w", suffix=".txt") as constraints:
            constraints.write("\n".join(self.pins))
            constraints.flush()
            pip = [self.python, "-m", "pip", "install", "--disable-pip-version-check", "-c", constraints.name]
            # Or Debian's older pip runs a source package's setup.py in this environment, where seqeval's fails.
            return subprocess.run([*pip, *arguments], env={"PIP_USE_PEP517": "1", **os.environ}).returncode == 0

    def install(self, *arguments: str) -> None:
        if not self.try_to_install(*arguments):
            sys.exit("pip failed, as it says above. With no network, name a folder of wheels: see docs/gpu-report.md.")


def is_supported(torch_version: str | None) -> bool:
    return torch_version is not None and tuple(map(int, re.findall(r"\d+", torch_version)[:2])) >= OLDEST_TORCH


def create(folder: Path) -> None:
    torch = distribution("torch") if find_spec("torch") else None
    borrows = torch is not None and is_supported(torch.version)
    # Debian's Python may lack ensurepip. The container's own pip then serves, which apt keeps apart from torch.
    with_pip = not borrows or find_spec("ensurepip") is not None
    venv.create(folder, with_pip=with_pip, symlinks=True)
    if torch and borrows:
        # A .pth file, since --system-site-packages would miss a torch that is itself in a virtual environment.
        inner = next(folder.glob("lib/python*/site-packages"))
        lent = [torch] if with_pip else [torch, *distributions(name="pip")]
        lines = (f"import site; site.addsitedir({str(each.locate_file(''))!r})\n" for each in lent)
        (inner / "outer-torch.pth").write_text("".join(lines))


def keep_or_install_torch(environment: Environment) -> None:
    """It comes first, since its build decides about Triton and Liger."""
    found, pins = environment.versions(), environment.pins
    if is_supported(found.get("torch")):
        kept = [name for name in ("torch", "numpy") if name in found]  # That torch was built against that numpy.
        environment.unpin(*kept)
        environment.pins += [f"{name}=={found[name]}" for name in kept]
    else:
        environment.unpin("triton")
        environment.install("torch")
        environment.pins = pins
    if environment.torch_has_cuda():
        environment.unpin("triton")


def install_whole(environment: Environment, project: dict[str, Any], target: str) -> None:
    if not environment.torch_has_cuda():
        environment.install("-e", target)
        return
    # Liger asks for `triton`, which would hide a vendor's Triton of another name, such as pytorch-triton.
    extras = [project["optional-dependencies"][name] for name in re.findall(r"\w+", target)]
    others = [each for extra in extras for each in extra if name_of(each) not in (LIGER, "triton", project["name"])]
    environment.install("-e", ".", *others)
    environment.install("--no-deps", LIGER)


def install_for_report(environment: Environment, settings: dict[str, Any]) -> None:
    """Whatever is there stays if it is supported, and pip then needs no index."""
    found = environment.versions()
    environment.unpin(*found.keys() - {"torch", "numpy"})
    needs = [each for each in settings["project"]["dependencies"] if name_of(each) not in NOT_FOR_THE_REPORT]
    if lacking := environment.lacking([*needs, *settings["build-system"]["requires"]]):
        environment.install("--quiet", *lacking)
    # An isolated build would download setuptools, whether it is there or not.
    environment.install("--quiet", "--no-deps", "--no-build-isolation", "-e", ".")
    for name in (*FOR_THE_GPU_TESTS, *[LIGER] * environment.torch_has_cuda()):
        options = ["--quiet", "--retries=0", "--timeout=5", *["--no-deps"] * (name == LIGER)]
        if name not in found and not environment.try_to_install(*options, name):
            print(f"The report goes on without {name}, which could not be installed.", file=sys.stderr)


def main(folder: Path, target: str) -> None:
    import tomllib  # Here, so that an older Python is told what is wrong.

    settings, environment = tomllib.loads(Path("pyproject.toml").read_text()), Environment(folder)
    if not environment.python.exists():
        create(folder)
    keep_or_install_torch(environment)
    if target == "report":
        install_for_report(environment, settings)
    else:
        install_whole(environment, settings["project"], target)


if __name__ == "__main__":
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("Trainwright needs Python 3.11 or newer. Name one, as in: make run PYTHON=python3.12")
    main(Path(sys.argv[1]), sys.argv[2])
