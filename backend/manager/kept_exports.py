"""Exports that stay in the workspace, so that someone on another machine can download them.

Each is laid out as a checkpoint is, with `model/` and a manifest beside it, and so is archived in the same way.
"""

import contextlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic import BaseModel

from trainwright.backend.checkpoints.manifest import DOWNLOAD_MANIFEST, MANIFEST_FILE, MODEL_FOLDER, read_manifest
from trainwright.backend.errors import InputError, Problem, RunNotFoundError, refusal
from trainwright.backend.store.files import write_record
from trainwright.backend.store.run_folder import PLAIN_NAME
from trainwright.backend.store.summaries import CheckpointInfo


class KeptExport(BaseModel):
    name: str
    model_dir: str
    size_bytes: int
    created_at: float


def export_name(checkpoint: CheckpointInfo, *traits: str | None) -> str:
    return "-".join([checkpoint.run_id, "step", str(checkpoint.step), *filter(None, traits)])


def kept_exports(runs_dir: Path, of: CheckpointInfo | None) -> list[KeptExport]:
    """Newest first."""
    found = []
    for file in (runs_dir / "exports").glob(f"[!.]*/{MANIFEST_FILE}"):
        if of and not f"{file.parent.name}-".startswith(f"{export_name(of)}-"):
            continue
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
        raise RunNotFoundError(Problem(name, "is not an export of this workspace. See `trainwright exports`."))
    return runs_dir / "exports" / name


@contextmanager
def keeping(runs_dir: Path, name: str) -> Iterator[Path]:
    """Yields the folder to export to."""
    folder = runs_dir / "exports" / name
    if (folder / MANIFEST_FILE).exists():
        raise refusal(name, "has been exported already. Download it, or delete it to export it again.")
    lock_file = folder / ".lock"
    try:
        held = FileLock(lock_file).acquire(blocking=False)
    except Timeout:
        raise refusal(name, "is being exported already. It will be listed when it is done.") from None
    with held:
        try:
            yield folder / MODEL_FOLDER
        finally:
            if (folder / MODEL_FOLDER / DOWNLOAD_MANIFEST).exists():
                manifest = read_manifest(folder / MODEL_FOLDER, DOWNLOAD_MANIFEST)
                manifest.files = {f"{MODEL_FOLDER}/{file}": entry for file, entry in manifest.files.items()}
                write_record(folder / MANIFEST_FILE, manifest)
            else:
                with contextlib.suppress(OSError):  # A draft may be left in it.
                    lock_file.unlink()
                    folder.rmdir()
