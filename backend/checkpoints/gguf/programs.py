"""Running llama.cpp's converter and quantizer."""

import contextlib
import hashlib
import os
import re
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from trainwright.backend.checkpoints.gguf.report import Quantization
from trainwright.backend.checkpoints.gguf.toolchain import SUBJECT, LlamaCpp
from trainwright.backend.errors import InputError, TrainwrightError, refusal
from trainwright.backend.store.files import Versioned, read_record, write_record
from trainwright.backend.units import word
from trainwright.backend.workers import WorkerError, tied_program

_FILE_TYPES = {"f16": 1, "bf16": 32}
_UNKNOWN_TOKENIZER = "pre-tokenizer was not recognized"
_SPARE_BYTES = 1 << 20


class LlamaCppError(TrainwrightError):
    """One of its programs failed. The message is a whole sentence."""


class Architectures(Versioned):
    """The classes that the converter takes."""

    classes: list[str]


def killed(program: str) -> InputError:
    """That says nothing of the file or of llama.cpp, so it fails the job and not the proof."""
    return refusal(SUBJECT, f"{program} was killed, most often for lack of memory. Free some, and try again.")


def environment() -> dict[str, str]:
    """No GPU, which runs may need, no network, and none of the options that a user has set for their own server."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
    return kept | {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1", "GGML_NO_BACKTRACE": "1"}


def architectures(tools: LlamaCpp, cache: Path) -> list[str]:
    """The converter takes seconds to answer, so its answer is kept until one of its files changes."""
    sources = [tools.converter, *sorted(tools.converter.parent.glob("conversion/*.py"))]
    stamps = repr([(str(each), each.stat().st_mtime_ns) for each in sources])
    file = cache / f"llama-cpp-{hashlib.sha256(stamps.encode()).hexdigest()[:16]}.json"
    with contextlib.suppress(TrainwrightError):
        return read_record(file, Architectures).classes
    listing = _convert(tools, "--print-supported-models").partition("MMPROJ models:")[0]
    if not (classes := re.findall(r"- (\w+)$", listing, re.MULTILINE)):
        raise LlamaCppError(f"Its converter, {tools.converter}, lists no architectures.")
    with contextlib.suppress(OSError):
        cache.mkdir(parents=True, exist_ok=True)
        write_record(file, Architectures(classes=classes), durable=False)
    return classes


def architecture_of(file: Path) -> str | None:
    """llama.cpp's name for it, which is a file's first key: after it come a type, a length and the text."""
    with file.open("rb") as content:
        found = re.search(rb"general\.architecture.{4}(.)\0{7}(.*)", content.read(256), re.DOTALL)
    return found[2][: found[1][0]].decode() if found else None


def convert(tools: LlamaCpp, model: Path, to: Path, kind: Quantization, name: str, projector: bool = False) -> None:
    options = f"--outfile={to}", f"--outtype={kind}", f"--model-name={name}", *["--mmproj"] * projector
    with _writing(to):
        _convert(tools, model, *options)


def quantize(tools: LlamaCpp, source: Path, to: Path, kind: Quantization, threads: int) -> None:
    with _writing(to):
        _run("llama-quantize", [tools.quantizer, source, to, kind.upper(), threads])


def set_space_prefix(tools: LlamaCpp, file: Path, kind: Quantization, value: bool) -> None:
    """The converter takes this setting for few architectures. A copy by the quantizer would call itself f32."""
    changes = (f"tokenizer.ggml.add_space_prefix=bool:{word(value)}", f"general.file_type=int:{_FILE_TYPES[kind]}")
    options = [part for change in changes for part in ("--override-kv", change)]
    with _writing(copy := file.with_suffix(".copy")):
        _run("llama-quantize", [tools.quantizer, *options, file, copy, "COPY"])
    copy.replace(file)


@contextlib.contextmanager
def _writing(file: Path) -> Iterator[None]:
    """Neither program names a full disk, so after a failure the disk itself is asked, and may raise `OSError`."""
    try:
        yield
    except LlamaCppError:
        try:
            with file.open("ab") as rest:
                rest.write(os.urandom(_SPARE_BYTES))
                rest.flush()
                os.fsync(rest.fileno())
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(file)) from None
        raise


def _convert(tools: LlamaCpp, *arguments: object) -> str:
    return _run("llama.cpp's converter", [sys.executable, tools.converter, *arguments])


def _run(title: str, command: list[object]) -> str:
    with tied_program(command, environment(), subprocess.PIPE) as process:
        output = process.communicate()[0].decode(errors="replace")
    if not process.returncode:
        return output
    if process.returncode == -signal.SIGKILL:
        raise killed(title)
    if _UNKNOWN_TOKENIZER in output:
        raise LlamaCppError("llama.cpp does not know this model's tokenizer, and would split text otherwise.")
    raise LlamaCppError(f"{title} did not finish, since {WorkerError(process.returncode, output)}.")
