"""GGUF where a model folder is expected. An export's proof needs the trained model, so here it is only quoted."""

import contextlib
from pathlib import Path

from trainwright.backend.checkpoints.gguf.report import GgufFile
from trainwright.backend.checkpoints.manifest import DOWNLOAD_MANIFEST, MODEL_FOLDER, Manifest
from trainwright.backend.checkpoints.verify.verdict import Verdict
from trainwright.backend.errors import InputError, refusal
from trainwright.backend.store.summaries import Level
from trainwright.backend.units import listed, number

_OTHER_WEIGHTS = ("*.safetensors*", "*model*.bin", "adapter_*")


def is_gguf(path: Path) -> bool:
    """A GGUF file, or a folder whose only weights are such files."""
    with contextlib.suppress(OSError):  # Whoever goes on to read it says why that cannot be done.
        if not path.is_dir():
            return path.suffix.lower() == ".gguf" and path.is_file()
        places = (path, path / MODEL_FOLDER)
        has_others = any(any(place.glob(pattern)) for place in places for pattern in _OTHER_WEIGHTS)
        return not has_others and any(any(place.glob("*.gguf")) for place in places)
    return False


def require_no_gguf(path: Path, key: str | None = None) -> None:
    """For work that loads a model with transformers. `key` is the setting that names it."""
    if is_gguf(path):
        words = (
            "is GGUF, which is for llama.cpp and Ollama, and a Hugging Face model is needed here. Use the checkpoint "
            "or the model that it was made from."
        )
        raise refusal(key, f"{path} {words}") if key else refusal(str(path), words)


def unverifiable(path: Path) -> InputError:
    """For GGUF that is not the folder of an export."""
    if path.is_file() and (path.parent / DOWNLOAD_MANIFEST).exists():
        return refusal(str(path), f"is one file, and an export is verified as a whole. Give its folder, {path.parent}.")
    words = (
        f"is GGUF with no {DOWNLOAD_MANIFEST}, so nothing says what it should hold. Give the whole folder of the "
        "export that made it, or the Hugging Face model that it was converted from."
    )
    return refusal(str(path), words)


def with_recorded_proof(files: Verdict, manifest: Manifest) -> Verdict:
    assert manifest.gguf
    if not files.ok:
        words = "The proof that was recorded at the export says nothing of files that have changed since."
        return files.model_copy(update={"levels": [*files.levels, _proof(words)]})
    report = manifest.gguf
    figures = [_figure(each) for each in report.kept]
    words = f"It is not repeated. As recorded at the export, these same files passed it in llama.cpp {report.llama_cpp}"
    levels = [*files.levels, _proof(words + (f": {listed(figures)}." if figures else "."))]
    return files.model_copy(update={"levels": levels, "gguf": report, "warnings": report.warnings})


def _proof(summary: str) -> Level:
    return Level(number=2, name="Proof", outcome="not run", summary=summary)


def _figure(file: GgufFile) -> str:
    return file.quantize + (f" at a KL divergence of {number(file.from_trained.kl)}" if file.from_trained else "")
