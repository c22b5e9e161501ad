"""The lines that serve a checkpoint or an export, with this machine's paths."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from trainwright.backend.checkpoints.base.lineage import LINEAGE_FILE, Lineage
from trainwright.backend.checkpoints.gguf.toolchain import require_llama_cpp
from trainwright.backend.checkpoints.manifest import read_manifest
from trainwright.backend.checkpoints.outputs import OUTPUTS_FILE
from trainwright.backend.checkpoints.serving.entries import Serving, ServingEntry
from trainwright.backend.checkpoints.serving.forms import serving_folder, serving_gguf
from trainwright.backend.checkpoints.verify.verification import file_fault, locate
from trainwright.backend.errors import InputError, refusal
from trainwright.backend.manager.kept_exports import KeptExport
from trainwright.backend.store.files import read_record
from trainwright.backend.store.summaries import CheckpointInfo


def of_folder(folder: Path) -> Serving:
    """A checkpoint, an export or an unpacked download."""
    place = locate(folder)
    manifest = read_manifest(place.manifest.parent, place.manifest.name) if place.manifest else None
    if manifest and manifest.gguf:
        files = [each for each in manifest.gguf.kept if os.access(place.model / str(each.file), os.F_OK)]
        return serving_gguf(manifest.gguf.model_copy(update={"files": files}), place.model, _llama_server())
    if not (place.model / OUTPUTS_FILE).exists():
        raise refusal(str(folder), f"has no {OUTPUTS_FILE}. Give a run, or a model that Trainwright saved or exported.")
    found = serving_folder(place.model, _name_in(place.model))
    if manifest and manifest.coarse_merge:
        for entry in found.offered:
            entry.warnings = [manifest.coarse_merge.words]
    return found


def of_given_folder(folder: Path) -> Serving:
    """Nothing has verified it. Sizes show a copy that was cut short. Unwanted files may have been deleted."""
    found, place = of_folder(folder), locate(folder)
    if place.manifest:
        for name, saved in read_manifest(place.manifest.parent, place.manifest.name).files.items():
            file = place.manifest.parent / name
            if file.suffix in (".gguf", ".safetensors") and file.is_file() and file.stat().st_size != saved.size:
                fault = file_fault(place.manifest.parent, name, saved)
                raise refusal(str(folder), f"is damaged, and cannot be served. {fault} Copy or export it again.")
    return found


def of_export(export: KeptExport) -> Serving:
    if export.ok is False:
        raise refusal(export.name, f"is damaged, and cannot be served. {export.problems[0]} Export it again.")
    return of_folder(Path(export.model_dir))


def of_checkpoint(info: CheckpointInfo, exports: list[KeptExport]) -> Serving:
    """An engine that needs another form gets the newest of `exports` that has it; if it can, one with no warning."""
    if info.ok is False:
        raise refusal(f"step {info.step}", f"is damaged, and cannot be served. {info.problems[0]}")
    own = of_folder(Path(info.model_dir))
    by_merit = sorted(_offered_by(exports[::-1], info), key=lambda entry: not entry.warnings)
    kept = {entry.engine: entry for entry in by_merit}
    return own.model_copy(update={"entries": [kept.get(e.engine, e) if e.needs else e for e in own.entries]})


def _offered_by(exports: list[KeptExport], info: CheckpointInfo) -> Iterator[ServingEntry]:
    for export in exports:
        with contextlib.suppress(InputError, OSError):  # It is damaged, or is being deleted.
            if read_manifest(Path(export.model_dir).parent).created_at < info.created_at:
                continue  # It is of other weights: the run went back, and saved that step again.
            yield from (each.model_copy(update={"export": export.name}) for each in of_export(export).offered)


def _name_in(model: Path) -> str:
    """As its card has it, so that a request is the same by either's lines."""
    with contextlib.suppress(InputError):
        if stage := read_record(model / LINEAGE_FILE, Lineage).parent:
            return stage.name or ""
    return ""


def _llama_server() -> Path | None:
    with contextlib.suppress(InputError):
        return require_llama_cpp().server
    return None
