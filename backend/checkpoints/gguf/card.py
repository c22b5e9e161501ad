"""What a GGUF export's model card says of its files."""

from pathlib import Path

from trainwright.backend.checkpoints.card import as_code, export_card, gguf_section
from trainwright.backend.checkpoints.gguf.choosing import figures
from trainwright.backend.checkpoints.gguf.report import GgufReport
from trainwright.backend.checkpoints.manifest import Manifest
from trainwright.backend.store.records import RunSpec
from trainwright.backend.units import MISSING, counted, size

_HEAD = "| File | Size | KL from the trained model | Same top token | KL from the base | Same top token as the base |"


def gguf_card(source: Path, spec: RunSpec, manifest: Manifest, report: GgufReport) -> str:
    card = export_card(source, spec, manifest, spec.recipe.adapter is not None, _proof(report))
    before, scores = card.partition("## How to load it\n")[0], card[card.index("\n## Scores\n") :]
    return before.replace("library_name: transformers", "library_name: gguf", 1) + gguf_section(report) + "\n" + scores


def _proof(report: GgufReport) -> str:
    rows = [
        [as_code(str(each.file)), size(each.size_bytes), *figures(each.from_trained), *figures(each.from_base)]
        for each in report.kept
    ]
    if moved := report.base_from_trained:
        rows.append(["The base model, for scale", MISSING, *figures(moved), MISSING, MISSING])
    table = [_HEAD, "|---" * 6 + "|", *(f"| {' | '.join(row)} |" for row in rows)]
    method = (
        f"Each file was run in llama.cpp {report.llama_cpp}, which gave it the prompt ids of training and stopped on "
        f"the trained token. KL divergence is in nats a token, over {counted(report.positions, 'token')} of "
        f"{report.measured_on}."
    )
    return "\n\n".join([method, "\n".join(table), *(f"**Warning.** {as_code(each)}" for each in report.warnings)])
