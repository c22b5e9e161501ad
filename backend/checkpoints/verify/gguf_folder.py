"""A GGUF export is checked against its manifest. Its proof needs the trained model, so it is only quoted."""

from trainwright.backend.checkpoints.gguf.report import GgufFile
from trainwright.backend.checkpoints.manifest import Manifest
from trainwright.backend.checkpoints.verify.verdict import Verdict
from trainwright.backend.store.summaries import Level
from trainwright.backend.units import listed, number


def with_recorded_proof(files: Verdict, manifest: Manifest) -> Verdict:
    assert manifest.gguf
    if not files.ok:
        words = "The proof that was recorded at the export says nothing of files that have changed since."
        return files.model_copy(update={"levels": [*files.levels, _proof(words)]})
    report = manifest.gguf
    figures = [_figure(each) for each in report.kept]
    words = f"Not run now. As recorded at the export, these same files passed it in llama.cpp {report.llama_cpp}" + (
        f": {listed(figures)}." if figures else "."
    )
    levels = [*files.levels, _proof(words)]
    return files.model_copy(update={"levels": levels, "gguf": report, "warnings": report.warnings})


def _proof(summary: str) -> Level:
    return Level(number=2, name="Proof", outcome="not run", summary=summary)


def _figure(file: GgufFile) -> str:
    return file.quantize + (f" at a KL divergence of {number(file.from_trained.kl)}" if file.from_trained else "")
