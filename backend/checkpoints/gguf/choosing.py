"""What helps a person to choose a quantization: its rough size beforehand, and its measured damage in words."""

from trainwright.backend.checkpoints.gguf.report import (
    BITS,
    QUANTIZATIONS,
    Divergence,
    GgufFile,
    GgufReport,
    Quantization,
)
from trainwright.backend.units import MISSING, counted, number, percent, size

USUAL: Quantization = "q4_k_m"
_SAFER: tuple[Quantization, ...] = ("q8_0", "f16")


def rough_sizes(parameters: int) -> dict[Quantization, float]:
    """In bytes."""
    return {name: parameters * BITS[name] / 8 for name in QUANTIZATIONS} if parameters else {}


def answer(report: GgufReport) -> str:
    """Of an export that passed, for someone who will not read its table."""
    if not (measured := [(each, each.from_trained) for each in report.kept if each.from_trained]):
        return ""
    file, damage = min(measured, key=lambda pair: pair[0].size_bytes)
    which = f"{file.quantize} ({size(file.size_bytes)})"
    subject = f"The smallest file, {which}," if len(report.kept) > 1 else f"The {which} file"
    base = f" The base model does at {percent(scale.top_token)}." if (scale := report.base_from_trained) else ""
    return f"{subject} picks the trained model's top token at {percent(damage.top_token)} of positions.{base}"


def legend(report: GgufReport) -> str:
    rows = f" of {report.measured_on}" if report.measured_on else ""
    scale = (
        "The base model's row shows how far training moved it."
        if report.base_from_trained
        else "No base model was at hand to compare with."
    )
    return (
        "KL is the KL divergence in nats a token, where 0 is the same model. It is not symmetric, so compare figures "
        f"within a column. {scale} "
        f"Measured in llama.cpp {report.llama_cpp}, on {counted(report.positions, 'token')}{rows}."
    )


def figures(divergence: Divergence | None) -> tuple[str, str]:
    """Its two cells in a table."""
    return (number(divergence.kl), percent(divergence.top_token)) if divergence else (MISSING, MISSING)


def fate(file: GgufFile, is_exported: bool) -> str:
    """Empty for one that the export holds."""
    return "failed" if file.problems else "" if file.file and is_exported else "not kept"


def safer(report: GgufReport) -> Quantization | None:
    """What to ask for after a failure, if the conversion itself was sound and only quantizing did the damage."""
    if not (failed := [each for each in report.files if each.problems]) or report.files[0].problems:
        return None
    largest = min(QUANTIZATIONS.index(each.quantize) for each in failed)
    return next((name for name in _SAFER if QUANTIZATIONS.index(name) < largest), None)
