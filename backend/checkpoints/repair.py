"""Writing a mended copy of a model folder, where nothing that it held was lost. The original is only read."""

import json
import shutil
import tempfile
from pathlib import Path

from trainwright.backend.checkpoints.manifest import CHECKSUMS_FILE, DOWNLOAD_MANIFEST, read_manifest
from trainwright.backend.checkpoints.tensors import write_tensors
from trainwright.backend.checkpoints.verify.model_files import INDEX_FILE, ModelFiles, plain_name, read_settings
from trainwright.backend.checkpoints.verify.verdict import Mend, Verdict
from trainwright.backend.checkpoints.verify.verification import examine, file_fault, locate
from trainwright.backend.errors import InputError, Problem, refusal
from trainwright.backend.paths import absolute
from trainwright.backend.store.files import building, sync
from trainwright.backend.units import size


def repair(folder: Path, target: Path, cache: Path | None = None) -> Verdict:
    """The verdict on the copy, which appears at `target` only once it has passed. Raises InputError otherwise."""
    if cache is None:  # The copy then still shares the original's answer from the core.
        with tempfile.TemporaryDirectory() as scratch:
            return repair(folder, target, Path(scratch))
    place, target = locate(folder), target.absolute()
    _require_free(target)
    if absolute(target).is_relative_to(absolute(folder)):
        raise refusal(str(target), "lies inside the folder to be mended. Choose a place outside it.")
    if place.manifest:
        # A copy has no checksums, so it would pass off a changed file as sound. Only an index follows from the rest.
        saved = read_manifest(place.manifest.parent, place.manifest.name)
        files = saved.files if place.manifest.name == DOWNLOAD_MANIFEST else saved.model_files
        faults = [file_fault(place.model, name, entry) for name, entry in files.items() if name != INDEX_FILE]
        _refuse(folder, "cannot be mended, since it is no longer what was saved", [each for each in faults if each])

    layout, report = examine(place.model, cache)
    _refuse(folder, "cannot be mended", [fault.words for fault in report.faults if fault.mend is None])
    mends = [fault.mend for fault in report.faults if fault.mend]
    if not mends:
        raise refusal(str(folder), "has nothing to mend. Use it as it is.")
    with building(target) as draft:
        _write_copy(layout, mends, draft)
        verdict = examine(draft, cache)[1].verdict()
        _refuse(folder, "was mended, but the copy failed verification and was not kept", verdict.problems)
        for path in (*draft.rglob("*"), draft):
            sync(path)
        _require_free(target)
    verdict.mended = list(dict.fromkeys(mend.words for mend in mends))
    verdict.checked[:0] = (f"mended: {words}" for words in verdict.mended)
    return verdict


def _require_free(target: Path) -> None:
    if target.exists() or target.is_symlink():
        raise refusal(str(target), "already exists, and nothing is overwritten. Name a new folder.")


def _refuse(folder: Path, why: str, problems: list[str]) -> None:
    if problems:
        raise InputError(*(Problem(str(folder), f"{why}. {problem}") for problem in problems))


def _write_copy(layout: ModelFiles, mends: list[Mend], draft: Path) -> None:
    stale = {INDEX_FILE, DOWNLOAD_MANIFEST, CHECKSUMS_FILE}
    kept = [
        path.relative_to(layout.folder)
        for path in layout.folder.rglob("*")
        if path.is_file() and not any(part.startswith(".") for part in path.relative_to(layout.folder).parts)
    ]
    needed, free = sum((layout.folder / name).stat().st_size for name in kept), shutil.disk_usage(draft).free
    if needed > free:
        raise refusal(str(draft.parent), f"has {size(free)} free, but the copy needs {size(needed)}. Make room.")
    for name in kept:
        if layout.folder / name not in layout.files and str(name) not in stale:
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(layout.folder / name, draft / name)

    homes: dict[str, str] = {}
    names = {old: new for mend in mends for old, new in mend.names.items()}
    total = 0
    for file, stored in layout.files.items():
        tensors = {names.get(plain_name(name), plain_name(name)): tensor for name, tensor in stored.items()}
        tensors |= {
            name: tensors[source] for mend in mends for name, source in mend.copies.items() if source in tensors
        }
        write_tensors(draft / file.name, tensors, like=file)
        homes |= dict.fromkeys(tensors, file.name)
        total += sum(tensor.end - tensor.start for tensor in tensors.values())
    if layout.is_sharded:
        (draft / INDEX_FILE).write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": homes}, indent=2))
    for mend in mends:
        for settings_file, values in mend.settings.items():
            settings = (read_settings(draft / settings_file) or {}) | values
            (draft / settings_file).write_text(json.dumps(settings, indent=2) + "\n")
