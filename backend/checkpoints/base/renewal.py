"""Giving the export of an earlier release's checkpoint what that release left out."""

import json
from collections.abc import Callable
from pathlib import Path

from trainwright.backend.checkpoints.base.agreement import agree_on_template
from trainwright.backend.checkpoints.base.files import carry_side_files
from trainwright.backend.checkpoints.base.identity import change_in
from trainwright.backend.checkpoints.manifest import MODEL_FOLDER, Manifest, file_entry
from trainwright.backend.checkpoints.outputs import OUTPUTS_FILE, read_recorded, write_recorded
from trainwright.backend.checkpoints.tensors import stored_tensors, write_tensors
from trainwright.backend.checkpoints.verify.architecture import Narrow
from trainwright.backend.checkpoints.verify.base_model import base_folder
from trainwright.backend.checkpoints.verify.caveats import adapter_fit, has_towers, text_only
from trainwright.backend.checkpoints.verify.model_files import (
    ADAPTER_CONFIG_FILE,
    ADAPTER_FILE,
    CONFIG_FILE,
    read_settings,
)
from trainwright.backend.store.drafts import replace_file
from trainwright.backend.store.records import RunSpec


def renew(
    model: Path, manifest: Manifest, spec: RunSpec, cache: Path | None, say: Callable[[str], None] = lambda _: None
) -> Manifest:
    """Adds the base's side files, and renames an adapter that fits only the text part of its base.

    `model` holds links to a checkpoint's files, so they are replaced and never edited. Returns its manifest.
    """
    source = manifest.live.base
    if manifest.live.keeps_base is not None or source is None or change_in(source):
        return manifest
    base = base_folder(source.name, source.revision)
    settings = read_settings(base / CONFIG_FILE) if base else None
    if settings is None or text_only(read_settings(model / CONFIG_FILE), settings):
        return manifest
    live, tensors = manifest.live.model_copy(update={"keeps_base": False}), manifest.tensors
    if spec.recipe.adapter and has_towers(settings):
        fit = adapter_fit(model, manifest, settings, cache)
        if fit.obstacle:  # The export then keeps its caveat.
            return manifest
        if fit.narrow:
            say(f"Renaming the adapter, which fits only {fit.narrow.fits}, for {fit.narrow.base_class}.")
            _rename(model, fit.narrow)
            live.keeps_base = not settings.get("quantization_config")
            tensors = {fit.narrow.names[name]: shape for name, shape in tensors.items()}
    before = _files_in(model)
    carry_side_files(source.name, source.revision, model)
    if spec.recipe.chat_template:
        agree_on_template(model)
    # A full model's weights are as they were, and would take long to hash.
    same = {name: entry for name, entry in manifest.model_files.items() if name.startswith("model")}
    names = sorted({*manifest.model_files, *(_files_in(model) - before)})
    files = {f"{MODEL_FOLDER}/{name}": same.get(name) or file_entry(model / name) for name in names}
    return manifest.model_copy(update={"live": live, "tensors": tensors, "files": files})


def _files_in(model: Path) -> set[str]:
    return {path.relative_to(model).as_posix() for path in model.rglob("*") if path.is_file()}


def _rename(model: Path, narrow: Narrow) -> None:
    former = (model / ADAPTER_FILE).rename(model / ".former")
    tensors = {narrow.names[name]: tensor for name, tensor in stored_tensors(former).items()}
    write_tensors(model / ADAPTER_FILE, tensors, like=former)
    former.unlink()
    settings = (read_settings(model / ADAPTER_CONFIG_FILE) or {}) | narrow.settings
    replace_file(model / ADAPTER_CONFIG_FILE, json.dumps(settings, indent=2).encode(), durable=False)
    recorded = read_recorded(model)
    recorded.loading.auto_class, recorded.loading.base_class = narrow.auto_class, narrow.base_class
    (model / OUTPUTS_FILE).unlink()
    write_recorded(model, recorded)
