"""Writing a mended copy of a model folder, where nothing that it held was lost. The original is only read."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

from trainwright.backend.checkpoints.manifest import CHECKSUMS_FILE, DOWNLOAD_MANIFEST, read_manifest
from trainwright.backend.checkpoints.tensors import write_tensors
from trainwright.backend.checkpoints.verify.model_files import INDEX_FILE, ModelFiles, plain_name, read_settings
from trainwright.backend.checkpoints.verify.verdict import Change, Mend, Verdict
from trainwright.backend.checkpoints.verify.verification import examine, file_fault, locate
from trainwright.backend.errors import InputError, Problem, refusal, spelt_out
from trainwright.backend.paths import absolute
from trainwright.backend.store.files import building, sync
from trainwright.backend.units import counted, size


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
        changes = _write_copy(layout, mends, draft)
        verdict = examine(draft, cache)[1].verdict()
        _refuse(folder, "was mended, but the copy failed verification and was not kept", verdict.problems)
        for path in (*draft.rglob("*"), draft):
            sync(path)
        _require_free(target)
    verdict.mended = list(dict.fromkeys(mend.words for mend in mends))
    verdict.changes = sorted(changes, key=lambda change: change.file)
    verdict.checked[:0] = (f"mended: {words}" for words in verdict.mended)
    return verdict


def _require_free(target: Path) -> None:
    if target.exists() or target.is_symlink():
        raise refusal(str(target), "already exists, and nothing is overwritten. Name a new folder.")


def _refuse(folder: Path, why: str, problems: list[str]) -> None:
    if problems:
        raise InputError(*(Problem(str(folder), f"{why}. {problem}") for problem in problems))


def _write_copy(layout: ModelFiles, mends: list[Mend], draft: Path) -> list[Change]:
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

    changes = _write_tensors(layout, mends, draft)
    for mend in mends:
        for settings_file, values in mend.settings.items():
            changes += _write_settings(draft / settings_file, values)
    return changes + _left_out(layout.folder, draft)


def _change(file: str, kind: str, words: str, **details: str | None) -> Change:
    return Change.model_validate({"file": spelt_out(file), "kind": kind, "words": words} | details)


def _write_tensors(layout: ModelFiles, mends: list[Mend], draft: Path) -> list[Change]:
    homes: dict[str, str] = {}
    names = {old: new for mend in mends for old, new in mend.names.items()}
    total, changes = 0, []
    for file, stored in layout.files.items():
        renamed = {old: names.get(plain_name(old), plain_name(old)) for old in stored}
        tensors = {new: stored[old] for old, new in renamed.items()}
        copies = {name: source for mend in mends for name, source in mend.copies.items() if source in tensors}
        tensors |= {name: tensors[source] for name, source in copies.items()}
        write_tensors(draft / file.name, tensors, like=file)
        homes |= dict.fromkeys(tensors, file.name)
        total += sum(tensor.end - tensor.start for tensor in tensors.values())
        for old, new in sorted(renamed.items()):
            if old != new:
                changes.append(_change(file.name, "tensor renamed", f"{old} is now {new}", name=new, before=old))
        for name, source in copies.items():
            words = f"{name} was added, as a copy of {source}"
            changes.append(_change(file.name, "tensor added", words, name=name, before=source))
    if layout.is_sharded:
        (draft / INDEX_FILE).write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": homes}, indent=2))
        words = f"Written anew, with {counted(len(homes), 'tensor')} in {counted(len(layout.files), 'file')}"
        changes.append(_change(INDEX_FILE, "file written", words))
    return changes


def _write_settings(file: Path, values: dict[str, Any]) -> list[Change]:
    former, changes = read_settings(file) or {}, []
    file.write_text(json.dumps(former | values, indent=2) + "\n")
    for name, value in values.items():
        before, after = json.dumps(former[name]) if name in former else None, json.dumps(value)
        if before != after:
            words = f"{name} was {before or 'not set'}, and is now {after}"
            changes.append(_change(file.name, "setting changed", words, name=name, before=before, after=after))
    return changes


def _left_out(folder: Path, draft: Path) -> list[Change]:
    """By comparing the two, so that nothing goes unnamed. A hidden folder is named once."""
    gone = {}
    for file in (path.relative_to(folder) for path in folder.rglob("*") if path.is_file()):
        if not (draft / file).exists():
            hidden = next((each for each in (*reversed(file.parents), file) if each.name.startswith(".")), None)
            gone[str(hidden or file)] = "it is hidden" if hidden else "it describes the original's files"
    return [_change(name, "file left out", f"Left out, since {why}") for name, why in gone.items()]
