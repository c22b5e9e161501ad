"""Exports that stay in the workspace, so that someone on another machine can download them.

Each is laid out as a checkpoint is, with `model/` and a manifest beside it, and so is archived in the same way.
"""

import contextlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import BaseModel

from trainwright.backend.checkpoints.manifest import DOWNLOAD_MANIFEST, MANIFEST_FILE, MODEL_FOLDER, read_manifest
from trainwright.backend.errors import InputError, Problem, RunNotFoundError, refusal
from trainwright.backend.manager.lookup import PLAIN_NAME
from trainwright.backend.store.files import write_record


class KeptExport(BaseModel):
    name: str
    model_dir: str
    size_bytes: int
    created_at: float


def kept_exports(runs_dir: Path) -> list[KeptExport]:
    """Newest first."""
    found = []
    for file in (runs_dir / "exports").glob(f"[!.]*/{MANIFEST_FILE}"):
        with contextlib.suppress(InputError, FileNotFoundError):  # It is being deleted.
            found.append(
                KeptExport(
                    name=file.parent.name,
                    model_dir=str(file.parent / MODEL_FOLDER),
                    size_bytes=sum(entry.size for entry in read_manifest(file.parent).files.values()),
                    created_at=file.stat().st_mtime,
                )
            )
    return sorted(found, key=lambda export: -export.created_at)


def export_folder(runs_dir: Path, name: str) -> Path:
    if not (PLAIN_NAME.fullmatch(name) and (runs_dir / "exports" / name / MANIFEST_FILE).exists()):
        raise RunNotFoundError(Problem(name, "is no export of this workspace. See api/exports."))
    return runs_dir / "exports" / name


@contextmanager
def keeping(runs_dir: Path, name: str) -> Iterator[Path]:
    """Yields the folder to export to. A whole export is kept even if a push of it then fails."""
    folder = runs_dir / "exports" / name
    if (folder / MANIFEST_FILE).exists():
        raise refusal(name, "has been exported already. Download it, or delete it to export it again.")
    try:
        yield folder / MODEL_FOLDER
    finally:
        if (folder / MODEL_FOLDER / DOWNLOAD_MANIFEST).exists():
            manifest = read_manifest(folder / MODEL_FOLDER, DOWNLOAD_MANIFEST)
            manifest.files = {f"{MODEL_FOLDER}/{file}": entry for file, entry in manifest.files.items()}
            write_record(folder / MANIFEST_FILE, manifest)
        else:
            with contextlib.suppress(OSError):  # It was never made, or another request is exporting to it.
                folder.rmdir()
