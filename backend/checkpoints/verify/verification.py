"""Whether a checkpoint, or any tool's model folder, is whole. No code in the folder is run and nothing is unpickled.

What a folder should hold is known from its manifest, which was counted against the live model, or else from its
architecture. Only the second needs a core process.
"""

import contextlib
import json
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from trainwright.backend.checkpoints.base.agreement import check_agreement
from trainwright.backend.checkpoints.base.location import base_at_hand
from trainwright.backend.checkpoints.manifest import (
    DOWNLOAD_MANIFEST,
    MANIFEST_FILE,
    MODEL_FOLDER,
    STATE_FOLDER,
    FileEntry,
    Manifest,
    file_entry,
    is_inside,
    read_manifest,
)
from trainwright.backend.checkpoints.tensors import Scan
from trainwright.backend.checkpoints.verify.base_model import (
    Original,
    base_folder,
    check_adapter_trained,
    check_differs,
    check_holds_base,
)
from trainwright.backend.checkpoints.verify.caveats import Caveat, caveats_of, text_only
from trainwright.backend.checkpoints.verify.fit import check_fit
from trainwright.backend.checkpoints.verify.gguf_folder import is_gguf, unverifiable
from trainwright.backend.checkpoints.verify.loader_files import check_loader_files
from trainwright.backend.checkpoints.verify.model_files import (
    CONFIG_FILE,
    ModelFiles,
    plain_name,
    read_model_files,
    read_settings,
)
from trainwright.backend.checkpoints.verify.stopping import check_all_stop
from trainwright.backend.checkpoints.verify.verdict import Defect, Findings, Mend, Report, Verdict
from trainwright.backend.checkpoints.verify.vocabulary import check_rows, check_stop, ends_of_turn, read_vocabulary
from trainwright.backend.checkpoints.verify.zeros import Tokens, check_zeros
from trainwright.backend.errors import InputError, refusal
from trainwright.backend.units import counted

__all__ = [
    "Verdict",
    "examine",
    "file_fault",
    "folder_caveats",
    "gguf_manifest",
    "locate",
    "verify_checkpoint",
    "verify_folder",
]

_READ_BY_LOADERS = (
    "*.safetensors*",
    "*model*.bin",
    "*config.json",
    "*.jinja",
    "*token*_map.json",
    "tokenizer.json",
    "chat_template.json",
    "added_tokens.json",
)
_USE_ANOTHER = "Restore the checkpoint from a copy, or use another."


@dataclass(frozen=True)
class Located:
    model: Path
    manifest: Path | None


def locate(folder: Path) -> Located:
    """`folder` is a checkpoint, the model folder of one, an unpacked download, or a model folder from elsewhere."""
    if folder.name == MODEL_FOLDER and _has_our_manifest(folder.parent):
        return Located(folder, folder.parent / MANIFEST_FILE)
    if _has_our_manifest(folder) and (folder / MODEL_FOLDER).is_dir():
        return Located(folder / MODEL_FOLDER, folder / MANIFEST_FILE)
    if (folder / DOWNLOAD_MANIFEST).exists():
        return Located(folder, folder / DOWNLOAD_MANIFEST)
    if is_gguf(folder):
        raise unverifiable(folder)
    if not any(folder.glob("*.safetensors*")) and any(folder.glob("*model*.bin")):
        raise refusal(str(folder), "holds pickled weights, which are never opened. Save the model as safetensors.")
    if not any(folder.glob("*config.json")) and not any(folder.glob("*.safetensors")):
        raise refusal(str(folder), "holds no model. Give a run, a checkpoint's folder or a model's.")
    return Located(folder, None)


def _has_our_manifest(folder: Path) -> bool:
    """One that cannot be read counts, since it may be ours and damaged."""
    try:
        content = json.loads((folder / MANIFEST_FILE).read_bytes())
    except (OSError, ValueError):
        return (folder / MANIFEST_FILE).exists()
    return isinstance(content, dict) and ("format_version" in content or {"files", "tensors"} <= content.keys())


def verify_folder(folder: Path, cache: Path | None = None, base: Path | None = None) -> Verdict:
    """`cache` keeps what an architecture needs. `base` is the model it was trained from, where no manifest says.

    Of a GGUF export it gives the first level alone.
    """
    place = locate(folder)
    if place.manifest:
        return _verify_against(place.manifest, place.model)
    return examine(folder, cache, base)[1].verdict()


def gguf_manifest(folder: Path) -> Manifest | None:
    """If that is a GGUF export, and its manifest can be read."""
    with contextlib.suppress(InputError):
        if (file := locate(folder).manifest) and (manifest := read_manifest(file.parent, file.name)).gguf:
            return manifest
    return None


def folder_caveats(folder: Path, cache: Path | None = None, base: Path | None = None) -> list[Caveat]:
    """For the verdict on it, once that has all of its levels."""
    with contextlib.suppress(InputError):  # The verdict names a manifest that cannot be read.
        place = locate(folder)
        if place.manifest:
            manifest = read_manifest(place.manifest.parent, place.manifest.name)
            return [] if manifest.gguf else caveats_of(place.model, manifest, cache)
        words = text_only(
            read_settings(folder / CONFIG_FILE), (read_settings(base / CONFIG_FILE) if base else None) or {}
        )
        return [Caveat(words, (2,))] if words else []
    return []


def verify_checkpoint(checkpoint: Path) -> Verdict:
    return _verify_against(checkpoint / MANIFEST_FILE, checkpoint / MODEL_FOLDER)


def examine(folder: Path, cache: Path | None, base: Path | None = None) -> tuple[ModelFiles, Report]:
    """A model folder by itself, without any manifest."""
    report = Report()
    found = report.tensors
    report.files.unseen.append("sizes and checksums, since there is no manifest")
    layout = read_model_files(folder, report.files)
    vocabulary = read_vocabulary(folder, report.files)
    check_loader_files(layout, report.files)
    scan, config = _scan(layout, hashed=False), layout.config or {}
    if layout.is_adapter:
        base = base or base_folder(config.get("base_model_name_or_path"), config.get("revision"))

    fit = check_fit(layout, base, cache, found)
    original = Original.of(None if layout.is_adapter else base)
    # Where the base is at hand, it says which buffers were infinite from the start.
    buffers = fit.buffers if fit and original.obstacle else ()
    _check_values(layout, scan, original, found, buffers, unused=fit.unused if fit else ())
    idle = {*fit.unused, *fit.buffers} if fit else set()
    stored = {name: tensor for tensors in layout.files.values() for name, tensor in tensors.items()}
    with_zeros = scan.with_gaps | (stored.keys() - scan.not_zero)
    free = {name for name in stored if plain_name(name) in idle}
    free |= {name for name in with_zeros if original.has_the_same(plain_name(name), stored[name])}
    tokens = Tokens(fit.embedding_rows if fit else None, vocabulary.ordinary if vocabulary else None)
    check_zeros(layout, scan, free, tokens, found)
    fills_masks = fit is not None and fit.architecture.endswith(("ForMaskedLM", "ForPreTraining"))
    check_rows(vocabulary, fit.embedding_rows if fit else None, fills_masks, found)
    declared = config.get("task_type") == "CAUSAL_LM" or "ForCausalLM" in str(config.get("architectures"))
    if (fit.chats if fit else declared) and (stops := ends_of_turn(vocabulary, found)):
        check_stop(stops, vocabulary, [folder, base] if layout.is_adapter and base else [folder], found)
    if layout.is_adapter:
        check_adapter_trained(layout, scan, found)
    elif base:
        check_differs(layout, original, found)
    else:
        found.unseen.append("whether training changed the weights, since no base model is known")
    return layout, report


def _verify_against(manifest_file: Path, model: Path) -> Verdict:
    report, folder = Report(), manifest_file.parent
    try:
        manifest = read_manifest(folder, manifest_file.name)
        if manifest.gguf:
            return _verify_gguf(folder, model, manifest)
        layout = read_model_files(model, report.files)
        scan = _scan(layout, hashed=True)
        _check_files(folder, manifest, scan, report.files)
        for path in sorted(path for pattern in _READ_BY_LOADERS for path in model.glob(pattern)):
            if path.relative_to(folder).as_posix() not in manifest.files:
                report.files.fault(f"{path.name} was added since the save, and a loader would read it. Move it away.")
        _check_saved(manifest, layout, scan, report)
    except (InputError, OSError) as error:  # A running run can prune it meanwhile.
        unread = f"It could not be read to its end ({error.strerror})." if isinstance(error, OSError) else None
        report.files.fault(unread or str(error))
        report.tensors.stopped = "The files could not be read."
    return report.verdict()


def _verify_gguf(folder: Path, model: Path, manifest: Manifest) -> Verdict:
    report = Report()
    _check_files(folder, manifest, Scan(), report.files)
    for path in sorted(model.glob("*.gguf")):
        if path.relative_to(folder).as_posix() not in manifest.files:
            report.files.unseen.append(f"{path.name}, since it is no part of the export")
    verdict = report.verdict()
    return verdict.model_copy(update={"levels": verdict.levels[:1]})


def _scan(layout: ModelFiles, hashed: bool) -> Scan:
    scan = Scan()
    for file, tensors in layout.files.items():
        scan.read(file, tensors, hashed)
    return scan


def _check_files(folder: Path, manifest: Manifest, scan: Scan, found: Findings) -> None:
    # Resume state may be deleted to save room; the model is whole without it.
    pruned = not (folder / STATE_FOLDER).exists()
    files = {
        name: entry for name, entry in manifest.files.items() if not (pruned and name.startswith(f"{STATE_FOLDER}/"))
    }
    for name, entry in files.items():
        if fault := file_fault(folder, name, entry, scan.entries.get(folder / name)):
            found.faults.append(Defect(fault, None, in_state=name.startswith(f"{STATE_FOLDER}/")))
    found.seen.append(f"{counted(len(files), 'file')} compared with the manifest by size and SHA-256")


def file_fault(folder: Path, name: str, expected: FileEntry, known: FileEntry | None = None) -> str | None:
    """`known` spares a second pass over a file that has been hashed."""
    path = folder / name
    if not is_inside(path, folder):
        return f"{name} leads outside the checkpoint."
    try:
        if (size := path.stat().st_size) != expected.size:
            return f"{name} has {size:,} bytes, but {expected.size:,} were saved."
        found = known or file_entry(path)
    except OSError as error:
        return f"{name} is missing or unreadable ({error.strerror})."
    return None if found == expected else f"{name} has changed since it was saved: its SHA-256 differs."


def _check_saved(manifest: Manifest, layout: ModelFiles, scan: Scan, report: Report) -> None:
    live, tensors, found = manifest.live, layout.tensors, report.tensors
    found.blame(manifest.tensors.keys() - tensors.keys(), "missing", _USE_ANOTHER)
    changed = [name for name, tensor in tensors.items() if tensor.shape != manifest.tensors.get(name)]
    found.blame(changed, "not in the manifest, or not at its shape", _USE_ANOTHER)
    found.seen.append(f"{counted(len(manifest.tensors), 'tensor')} compared with the live model's by name and shape")
    source = None if layout.is_adapter else live.base
    if source and source.fingerprint and (base := base_at_hand(source, layout.folder)):
        original = Original.of(base)  # It is known by its content, so a copy's newer times say nothing.
    else:
        original = Original.of(base_folder(source.name, source.revision) if source else None, since=live.began_at)
    _check_values(layout, scan, original, found, live.may_be_infinite)
    if live.keeps_base and not layout.is_adapter:
        check_holds_base(layout, original, live.renamed, found)

    flag = (layout.config or {}).get("tie_word_embeddings")
    if flag is not None and live.tied is not None:
        if flag == live.tied:
            found.seen.append("the config ties the head to the embeddings only if the live model did")
        else:
            were = "one tensor" if live.tied else "two tensors"
            found.fault(
                f"config.json has tie_word_embeddings {str(flag).lower()}, but the embeddings and the head were "
                f"trained as {were}. {_USE_ANOTHER}"
            )
    vocabulary = read_vocabulary(layout.folder, report.files)
    check_rows(vocabulary, live.embedding_rows, False, found)
    if live.stop_token_id is not None:
        check_stop([live.stop_token_id], vocabulary, [layout.folder], found)
        check_all_stop(live.stop_token_id, vocabulary, layout.folder, found)
        check_agreement(layout.folder, found)

    if not live.updated:
        found.unseen.append("whether training changed the weights, since no step so far had a rate and a gradient")
    elif layout.is_adapter:
        check_adapter_trained(layout, scan, found)
    elif live.base:
        check_differs(layout, original, found)


def _check_values(
    layout: ModelFiles,
    scan: Scan,
    original: Original,
    found: Findings,
    may_be_infinite: Collection[str],
    unused: Collection[str] = (),
) -> None:
    """What is wrong in any model. Tensors that are `unused` may hold anything: old attention masks hold infinities."""
    stored = [(name, tensor) for tensors in layout.files.values() for name, tensor in tensors.items()]
    idle, unbounded = set(unused), set(may_be_infinite)
    used = {name: tensor for name, tensor in stored if plain_name(name) not in idle}
    counts = Counter(plain_name(name) for name, _ in stored)
    found.blame(
        [name for name, count in counts.items() if count > 1],
        "stored more than once",
        "The folder mixes two saves; save the model again into an empty one.",
    )
    found.blame(
        [name for name, _ in stored if plain_name(name) != name],
        "named with a wrapper's prefix or part, which a plain model will not load",
        "The model was saved while still compiled or wrapped.",
        Mend("the wrappers' names were taken out of the tensors' names"),
    )
    found.blame(
        [name for name, tensor in used.items() if 0 in tensor.shape],
        "empty",
        "A save under ZeRO-3 does this unless it gathers the weights first. Recover them with DeepSpeed's "
        "zero_to_fp32.py, or save again.",
    )
    suspects = scan.not_finite & used.keys()
    by_design = {
        name
        for name in suspects
        if (plain_name(name) in unbounded and name not in scan.not_a_number)
        or original.has_the_same(plain_name(name), used[name])
    }
    found.blame(suspects - by_design, "NaN or infinite", "Training diverged or overflowed; use an earlier checkpoint.")
    but = f", but for {len(by_design):,} that were infinite before training" if by_design else ""
    found.seen.append(f"{counted(len(stored), 'tensor')} read in full for finite values{but}")
