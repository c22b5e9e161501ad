"""llama.cpp and Ollama for the tests, which install them when they are absent. A conftest imports the fixtures."""

import shutil
import site
import sys
import venv
from pathlib import Path

import pytest

from support import gguf
from trainwright.backend.checkpoints.gguf import installer, toolchain

OLLAMA = "0.24.0"
BUILD = Path(__file__).parents[2] / "build"


def ready_llama_cpp() -> toolchain.LlamaCpp:
    """As `make llama-cpp` does, so that every process of this environment finds it."""
    if not toolchain.named_folder():
        installer.install(toolchain.own_folder(), print)
    return toolchain.require_llama_cpp()


def ready_ollama() -> Path:
    prefix = BUILD / f"ollama-{OLLAMA}"
    with installer.claimed(prefix, print):
        if not (stamp := prefix / toolchain.STAMP_FILE).exists():
            installer.empty(prefix)
            installer.install_package(f"ollama =={OLLAMA} cpu*", prefix)
            stamp.touch()
    return prefix / "bin" / "ollama"


def python_without_llama_cpp(folder: Path) -> Path:
    """A Python with all our packages and a prefix of its own. Run it with `TRAINWRIGHT_LLAMA_CPP` empty."""
    venv.create(folder, symlinks=True)
    borrowed = "".join(f"import site; site.addsitedir({each!r})\n" for each in site.getsitepackages([sys.prefix]))
    (next(folder.glob("lib/python*/site-packages")) / "borrowed.pth").write_text(borrowed)
    return folder / "bin" / "python"


@pytest.fixture(scope="session")
def llama_cpp():
    return ready_llama_cpp()


@pytest.fixture(scope="session")
def convertible(model):
    """A tiny model that the converter takes, described already, which spares its first run a process."""

    def in_its_place(folder):
        shutil.rmtree(folder)
        gguf.make_model(folder)

    return model(prepare=in_its_place)


@pytest.fixture(scope="session")
def ollama():
    """The program's path."""
    return ready_ollama()
