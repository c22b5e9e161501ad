"""Install the checkout into a virtual environment, at the tested versions. Arguments: the folder, and pip's target.

A supported torch that is already there, such as a GPU vendor's build in a container, is used and never replaced.
"""

from __future__ import annotations

import re
import subprocess
import sys
import tempfile
import venv
from importlib.metadata import distribution
from pathlib import Path

OLDEST_TORCH = (2, 11)


def installed_version(python: str | Path, name: str) -> str | None:
    code = f"from importlib.metadata import version; print(version({name!r}))"
    result = subprocess.run([python, "-c", code], capture_output=True, text=True)
    return result.stdout.strip() or None


def has_supported_torch(python: str | Path) -> bool:
    version = installed_version(python, "torch")
    return version is not None and tuple(map(int, re.findall(r"\d+", version)[:2])) >= OLDEST_TORCH


def main(folder: Path, target: str) -> None:
    python = folder / "bin" / "python"
    if not python.exists():
        venv.create(folder, with_pip=True, symlinks=True)
        if has_supported_torch(sys.executable):
            # A .pth file, since --system-site-packages would miss a torch that is itself in a virtual environment.
            outer = Path(str(distribution("torch").locate_file("")))
            inner = next(folder.glob("lib/python*/site-packages"))
            (inner / "outer-torch.pth").write_text(f"import site; site.addsitedir({str(outer)!r})\n")
    pins = Path("constraints.txt").read_text().splitlines()
    if has_supported_torch(python):
        # That torch was built against the numpy beside it.
        kept = {name: version for name in ("torch", "numpy") if (version := installed_version(python, name))}
        pins = [pin for pin in pins if pin.partition("==")[0] not in kept]
        pins += [f"{name}=={version}" for name, version in kept.items()]
    with tempfile.NamedTemporaryFile("w", suffix=".txt") as constraints:
        constraints.write("\n".join(pins))
        constraints.flush()
        sys.exit(subprocess.run([python, "-m", "pip", "install", "-c", constraints.name, "-e", target]).returncode)


if __name__ == "__main__":
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("Trainwright needs Python 3.11 or newer. Name one, as in: make run PYTHON=python3.12")
    main(Path(sys.argv[1]), sys.argv[2])
