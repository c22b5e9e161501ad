"""Exports that stay in the workspace, so that someone on another machine can download them.

Each is laid out as a checkpoint is, with `model/` and a manifest beside it, and so is archived in the same way.
"""

import contextlib
import fcntl
import hashlib
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import get_args

from filelock import FileLock, Timeout
from pydantic import BaseModel

from trainwright.backend.checkpoints.archive import Archive, single_file
from trainwright.backend.checkpoints.disk_use import disk_use
from trainwright.backend.checkpoints.export_damage import damage_in, record_whole
from trainwright.backend.checkpoints.exporters import DEFAULT_FORMAT
from trainwright.backend.checkpoints.gguf.report import GGUF, QUANTIZATIONS, GgufReport, Quantization
from trainwright.backend.checkpoints.manifest import DOWNLOAD_MANIFEST, MANIFEST_FILE, MODEL_FOLDER, read_manifest
from trainwright.backend.config.schema import Precision
from trainwright.backend.errors import InputError, Problem, RunNotFoundError, refusal
from trainwright.backend.manager.jobs.names import RunNames
from trainwright.backend.paths import is_plain_name
from trainwright.backend.store.files import is_held, write_record
from trainwright.backend.store.run_folder import RunFolder
from trainwright.backend.store.summaries import CheckpointInfo
from trainwright.backend.units import first_listed

_LOCK_FILE = ".lock"
_SET_ASIDE = ".damaged"
"""The model folder of a damaged export, until a new one has taken its place."""
_LISTING_SECONDS = 0.2
"""A listing holds an export's lock for an instant, to see whether anyone else does."""
_MOST_ID_BYTES = 150
_NAME = re.compile(
    rf"(?P<run_id>.+)-step-(?P<step>\d+)(?P<merge>-merged)?(-(?P<dtype>{'|'.join(get_args(Precision))}))?"
    rf"(-(?P<format>\w+)(?P<quantize>(-({'|'.join(QUANTIZATIONS)}))*))?"
)


class KeptExport(BaseModel):
    name: str
    model_dir: str
    size_bytes: int
    created_at: float
    freed_bytes: int = 0
    """What deleting it gives back, which leaves out the files that have a hard link elsewhere."""
    ok: bool | None = True
    """Whether its files are as they were written. None while they are hashed again in the background."""
    problems: list[str] = []
    warnings: list[str] = []
    """What is no damage, but must be known to whoever uses the model."""
    fix_dtype: Precision | None = None
    """The dtype to export in instead, if rounding to this one lost what training changed."""
    run_id: str | None = None
    """With the next five, what to ask for to export it again. None if its checkpoint is gone."""
    step: int | None = None
    merge: bool = False
    dtype: Precision | None = None
    format: str = DEFAULT_FORMAT
    quantize: list[Quantization] = []
    """As it was asked for, and so with any that failed and was left out."""
    gguf: GgufReport | None = None
    """Each GGUF file's size beside its divergence, as recorded at the export."""
    run_name: str | None = None
    """None if its run has been removed."""
    title: str = ""
    """For people, such as "Step 120 of my run, merged, bf16". `name` is what commands and routes take."""


def title_of(name: str, names: RunNames) -> str:
    """Of an export or a starting point. That is its name, if its run has been removed."""
    if not ((named := _NAME.fullmatch(name)) and (run := names.of(named["run_id"]))):
        return name
    return ", ".join([f"Step {int(named['step']):,} of {run}", *name[named.end("step") :].split("-")[1:]])


def origin_of(name: str) -> tuple[str, int] | None:
    """The run and the step that an export is named for."""
    return (named["run_id"], int(named["step"])) if (named := _NAME.fullmatch(name)) else None


def export_name(checkpoint: CheckpointInfo, *traits: str | None) -> str:
    run = checkpoint.run_id
    if len(whole := os.fsencode(run)) > _MOST_ID_BYTES:  # The name, and its draft's, must still be a file's.
        run = f"{whole[:_MOST_ID_BYTES].decode(errors='ignore')}-{hashlib.sha256(whole).hexdigest()[:8]}"
    return "-".join([run, "step", str(checkpoint.step), *filter(None, traits)])


def kept_exports(runs_dir: Path, of: CheckpointInfo | None, wait: bool = True) -> list[KeptExport]:
    """Newest first. One whose files were touched is hashed again: at once, or in the background unless `wait`."""
    found = []
    for folder in _folders(runs_dir):
        if of is None or f"{folder.name}-".startswith(f"{export_name(of)}-"):
            with contextlib.suppress(OSError):  # It is being deleted.
                found.append(_describe(folder, wait))
    # To a listing, one that is being deleted looks damaged.
    found = [each for each in found if each.ok is not False or Path(each.model_dir).parent.exists()]
    return sorted(found, key=lambda export: -export.created_at)


def _folders(runs_dir: Path) -> list[Path]:
    try:
        return [each for each in (runs_dir / "exports").iterdir() if is_plain_name(each.name) and _is_export(each)]
    except OSError:
        return []


def _is_export(folder: Path) -> bool:
    """One that has lost its manifest still counts, unless that is only about to be written."""
    try:
        if (folder / MANIFEST_FILE).exists():
            return True
        has_model = any((folder / name).exists() for name in (MODEL_FOLDER, _SET_ASIDE))
        return has_model and not is_held(folder / _LOCK_FILE, fcntl.LOCK_SH)
    except OSError:  # Someone else's, such as lost+found.
        return False


def _describe(folder: Path, wait: bool, thorough: bool = False) -> KeptExport:
    asked = named.groupdict() if (named := _NAME.fullmatch(folder.name)) else {}
    dated = folder / MANIFEST_FILE if (folder / MANIFEST_FILE).exists() else folder
    info = KeptExport.model_validate(
        asked
        | {"name": folder.name, "model_dir": str(folder / MODEL_FOLDER), "merge": bool(asked.get("merge"))}
        | {"format": asked.get("format") or DEFAULT_FORMAT, "quantize": (asked.get("quantize") or "").split("-")[1:]}
        | {"size_bytes": 0, "created_at": dated.stat().st_mtime}
    )
    names = RunNames(folder.parent.parent)
    info.run_name, info.title = names.of(info.run_id), title_of(folder.name, names)
    if info.run_id and not RunFolder(folder.parent.parent / info.run_id).checkpoint(info.step or 0).is_dir():
        info.run_id = None
    used = disk_use(folder)
    info.freed_bytes = used.freed_bytes
    problems: list[str] | None
    try:
        manifest = read_manifest(folder)
    except InputError as error:
        problems = [str(error)]
    else:
        problems = damage_in(folder, manifest, wait, thorough)
        info.size_bytes = sum(entry.size for entry in manifest.files.values())
        if coarse := manifest.coarse_merge:
            info.warnings, info.fix_dtype = [coarse.words], coarse.fix_dtype
        if gguf := manifest.gguf:
            info.format, info.gguf, info.warnings = GGUF, gguf, gguf.warnings
    if problems:
        info.size_bytes = used.file_bytes
    info.ok, info.problems = None if problems is None else not problems, problems or []
    return info


def export_folder(runs_dir: Path, name: str) -> Path:
    # The name is only ever compared, never joined to a path.
    if (folder := next((each for each in _folders(runs_dir) if each.name == name), None)) is None:
        raise RunNotFoundError(Problem(name, "is not an export of this workspace. See `trainwright exports`."))
    return folder


def export_named(runs_dir: Path, name: str) -> Path | None:
    """Its folder, for a command that takes an export's name among other things. It reads nothing of it."""
    return folder if is_plain_name(name) and os.access(folder := runs_dir / "exports" / name, os.F_OK) else None


def kept_export(runs_dir: Path, name: str) -> KeptExport:
    return _describe(export_folder(runs_dir, name), wait=True)


def whole_export(runs_dir: Path, name: str) -> Path:
    """Its folder, unless it is damaged."""
    folder = export_folder(runs_dir, name)
    if problems := _describe(folder, wait=True, thorough=True).problems:
        raise refusal(name, f"is damaged, and cannot be downloaded. {problems[0]} Export it again, or delete it.")
    return folder


def export_file(runs_dir: Path, name: str, file: str) -> Archive:
    """One file of a whole export. Its name is only compared with the manifest's."""
    if file not in (files := read_manifest(folder := whole_export(runs_dir, name)).model_files):
        raise RunNotFoundError(Problem(file[:200], f"is no file of {name}. It holds {first_listed([*files], 30)}."))
    return single_file(folder, file, files[file])


@contextmanager
def keeping(runs_dir: Path, name: str) -> Iterator[Path]:
    """Yields the folder to export to. A damaged export of that name is replaced, if the new one succeeds."""
    folder = runs_dir / "exports" / name
    lock_file, model, aside = folder / _LOCK_FILE, folder / MODEL_FOLDER, folder / _SET_ASIDE
    try:
        held = FileLock(lock_file).acquire(timeout=_LISTING_SECONDS)
    except Timeout:
        raise refusal(name, "is being exported already. It will be listed when it is done.") from None
    with held:
        if (folder / MANIFEST_FILE).exists() and _describe(folder, wait=True, thorough=True).ok:
            raise refusal(name, "has been exported already. Download it, or delete it to export it again.")
        if model.exists():
            shutil.rmtree(aside, ignore_errors=True)
            model.rename(aside)
        try:
            yield model
        finally:
            if (model / DOWNLOAD_MANIFEST).exists():
                manifest = read_manifest(model, DOWNLOAD_MANIFEST)
                manifest.files = {f"{MODEL_FOLDER}/{file}": entry for file, entry in manifest.files.items()}
                write_record(folder / MANIFEST_FILE, manifest)
                record_whole(folder, manifest)
                shutil.rmtree(aside, ignore_errors=True)
            elif aside.exists():
                aside.rename(model)
            else:
                with contextlib.suppress(OSError):  # A draft may be left in it.
                    lock_file.unlink()
                    folder.rmdir()
