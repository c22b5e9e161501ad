"""What a sound folder lacks of its base model or of its training, which its next user must know.

Earlier releases trained some models with towers as their text part alone, and kept no processor. Such a folder is not
damaged, and its run can be resumed. Caveats are found anew each time, so that no kept verdict can hide one.
"""

import contextlib
from dataclasses import dataclass
from pathlib import Path

from trainwright.backend.checkpoints.manifest import Manifest
from trainwright.backend.checkpoints.outputs import read_recorded
from trainwright.backend.checkpoints.verify.architecture import Fit, FitRequest, fit_of
from trainwright.backend.checkpoints.verify.base_model import base_folder
from trainwright.backend.checkpoints.verify.model_files import ADAPTER_CONFIG_FILE, CONFIG_FILE, Settings, read_settings
from trainwright.backend.checkpoints.verify.verdict import Verdict
from trainwright.backend.errors import InputError
from trainwright.backend.store.model_description import read_description
from trainwright.backend.store.run_folder import RunFolder
from trainwright.backend.units import counted, listed


@dataclass(frozen=True)
class Caveat:
    words: str
    levels: tuple[int, ...]
    """Those that pass only in part because of it."""


def caveats_of(model: Path, manifest: Manifest, cache: Path | None = None) -> list[Caveat]:
    coarse = [Caveat(manifest.coarse_merge.words, (3,))] if manifest.coarse_merge else []
    return coarse + _lacking(model, manifest, cache)


def _lacking(model: Path, manifest: Manifest, cache: Path | None) -> list[Caveat]:
    source = manifest.live.base
    if manifest.live.keeps_base is not None or source is None:
        return []
    base = base_folder(source.name, source.revision)
    if base is None or not has_towers(settings := read_settings(base / CONFIG_FILE) or {}):
        return []
    if words := text_only(read_settings(model / CONFIG_FILE), settings):
        return [Caveat(f"{words} To keep the towers, start a new run from {source.name}.", (2, 3))]
    caveats = []
    if (trained := _adapted_class(model, manifest, settings, cache)) and trained != _class_in(settings):
        words = (
            f"This adapter fits only {trained}, the text-only part of its base. It changes nothing on "
            f"{_class_in(settings)}, the class that the base names and that servers load. Export it, merged or not, "
            "to get one that fits that class."
        )
        caveats.append(Caveat(words, (2, 3)))
    if lost := [file.name for file in sorted(base.glob("*processor*_config.json")) if not (model / file.name).exists()]:
        words = f"It lacks its base's {listed(lost)}, so no processor can be loaded from it. An export has all files."
        caveats.append(Caveat(words, (1,)))
    if idle := sum(".lora_B." in name and ".vision_" in name for name in manifest.tensors):
        words = f"The adapter has {counted(idle, 'layer')} in the vision tower, untrained and without effect."
        caveats.append(Caveat(words, ()))
    return caveats


def with_caveats(verdict: Verdict, caveats: list[Caveat]) -> Verdict:
    levels = []
    for level in verdict.levels:
        words = [each.words for each in caveats if level.number in each.levels]
        changes = {"outcome": "passed in part", "summary": " ".join([*words, level.summary])}
        levels.append(level.model_copy(update=changes) if words and level.outcome.startswith("passed") else level)
    return verdict.model_copy(
        update={"levels": levels, "warnings": verdict.warnings + [each.words for each in caveats]}
    )


def has_towers(settings: Settings) -> bool:
    return isinstance(settings.get("text_config"), dict)


def text_only(config: Settings | None, base: Settings) -> str | None:
    """In words, if a full model with this config is only the language model of its base."""
    if config is None or not has_towers(base) or has_towers(config):
        return None
    return (
        f"This is a text-only {_class_in(config)}, where its base is a {_class_in(base)}: it has no vision tower, and "
        "takes no images."
    )


def adapter_fit(model: Path, manifest: Manifest, base: Settings, cache: Path | None) -> Fit:
    adapter, shapes = read_settings(model / ADAPTER_CONFIG_FILE) or {}, dict(sorted(manifest.tensors.items()))
    return fit_of(FitRequest(config=base, adapter=adapter, shapes=shapes), cache)


def _adapted_class(model: Path, manifest: Manifest, base: Settings, cache: Path | None) -> str | None:
    """Of an adapter that writes text. Its run knows, which spares a list of checkpoints the core process."""
    with contextlib.suppress(InputError):
        if (model / ADAPTER_CONFIG_FILE).exists() and read_recorded(model).loading.generates:
            run = RunFolder(model.parent.parent.parent)
            if model.parent.parent == run.checkpoints and run.base_model.is_dir():
                return read_description(run.base_model).architecture
            narrow = adapter_fit(model, manifest, base, cache).narrow
            return narrow.fits if narrow else None
    return None


def _class_in(config: Settings) -> str:
    names = config.get("architectures")
    return str(names[0]) if isinstance(names, list) and names else f"{config.get('model_type')} model"
