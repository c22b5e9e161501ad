"""Putting into words how a folder with no manifest fits its architecture."""

from pathlib import Path

from trainwright.backend.checkpoints.tensors import same_values
from trainwright.backend.checkpoints.verify.architecture import Fit, FitRequest, fit_of
from trainwright.backend.checkpoints.verify.model_files import (
    ADAPTER_CONFIG_FILE,
    CONFIG_FILE,
    GENERATION_FILE,
    ModelFiles,
    Settings,
    read_model_files,
    read_settings,
)
from trainwright.backend.checkpoints.verify.verdict import Findings, Mend, named

_LOST_HEAD = "the head is lost, and a loaded model would answer at random"


def check_fit(layout: ModelFiles, base: Path | None, cache: Path | None, found: Findings) -> Fit | None:
    """None where the architecture could not be built, in which case `found` says why."""
    fit = _ask(layout, base, cache)
    if fit.unbuildable:
        found.fault(f"No model can be built from the config: {fit.unbuildable}. Mend it, or restore it from a copy.")
    if fit.generation_fault:
        found.fault(f"{GENERATION_FILE} cannot be loaded: {fit.generation_fault}. Mend it, or restore it from a copy.")
    if fit.obstacle:
        found.unseen.append(f"which tensors the architecture needs, and its ties, since {fit.obstacle}")
    if fit.obstacle or fit.unbuildable:
        if layout.is_adapter and layout.complete:
            _check_adapter_alone(layout, found)
        return None

    if narrow := fit.narrow:
        found.fault(
            f"The adapter fits only {narrow.fits}, the text-only part of its base. On {narrow.base_class}, which the "
            "base names and servers load, its names match no layer, so it would change nothing.",
            Mend(
                f"the adapter now fits {narrow.base_class}", {ADAPTER_CONFIG_FILE: narrow.settings}, names=narrow.names
            ),
        )
    if fit.surplus and base and not layout.is_adapter:
        fit = _without_carried(fit, base, cache)
    needs, tensors = f"that {fit.architecture} needs", layout.tensors
    strangers = f" Beside them, {named(fit.unused, 'stored under a name that it does not know')}." if fit.unused else ""
    found.blame(
        fit.missing,
        "missing",
        f"Loading would make up what {fit.architecture} needs there. Some saves drop tensors that share memory, as "
        f"under FSDP or ZeRO; save again from a gathered state dict.{strangers}",
    )
    advice = (
        "List it in modules_to_save and save again."
        if layout.is_adapter
        else "Save again; or, if it was tied to the embeddings, set tie_word_embeddings to true."
    )
    if fit.missing_head and _pools_the_body(layout.folder):
        found.seen.append(
            "the config names a head that is not stored, which a sentence-transformers model does without"
        )
    else:
        found.blame(fit.missing_head, "missing", f"So {_LOST_HEAD}. {advice}")
    found.blame(
        [f"{name} ({has} for {wanted})" for name, (has, wanted) in fit.misshapen.items() if 0 not in has],
        f"not at the shape {needs}",
        "The config belongs to another model, or one rank's share was saved for the whole.",
    )
    found.blame(fit.unjoinable, "stored in parts that cannot be joined", "A part is missing or misshapen; save again.")
    found.blame(
        fit.surplus,
        f"without a place in {fit.architecture}",
        "Loading would drop what was learned there. Restore the config that was trained with.",
    )
    found.seen.append(f"names and shapes compared with those {needs}")
    if fit.unused and not fit.missing:
        found.seen.append(named(fit.unused, "stored but not used"))

    split = [
        tie for tie in fit.ties if any(not same_values(tensors[tie.stored[0]], tensors[n]) for n in tie.stored[1:])
    ]
    for tie in split:
        # The flag undoes every tie, so each name that relied on one needs a tensor of its own.
        copies = {name: each.stored[0] for each in fit.ties if each.stored for name in each.absent}
        mend = Mend("tie_word_embeddings is now false", {CONFIG_FILE: {"tie_word_embeddings": False}}, copies)
        found.fault(
            f"The config ties {' to '.join(tie.stored)}, but they differ, so a loader that ties them loses one. "
            + ("Train on an untied base." if layout.is_adapter else "tie_word_embeddings should be false."),
            None if layout.is_adapter else mend,
        )
    if fit.ties and not split:
        found.seen.append("ties agree with the config")
    return fit


def _without_carried(fit: Fit, base: Path, cache: Path | None) -> Fit:
    """What has no place in the base model either was only carried over."""
    carried = set(fit.surplus) & set(_ask(read_model_files(base, Findings(1, ""), as_model=True), None, cache).surplus)
    return fit.model_copy(
        update={"surplus": sorted(set(fit.surplus) - carried), "unused": fit.unused + sorted(carried)}
    )


def _pools_the_body(folder: Path) -> bool:
    """sentence-transformers loads the bare body, and keeps the config of whatever that came from."""
    modules = folder / "modules.json"
    return modules.is_file() and b"Pooling" in modules.read_bytes()


def _ask(layout: ModelFiles, base: Path | None, cache: Path | None) -> Fit:
    if layout.config is None or not layout.complete:
        return Fit(obstacle="the files are not whole")
    if lack := _names_no_model(layout.config, layout.is_adapter):
        return Fit(unbuildable=lack)
    shapes = {name: tensor.shape for name, tensor in sorted(layout.tensors.items())}
    if not layout.is_adapter:
        generation = read_settings(layout.folder / GENERATION_FILE)
        return fit_of(FitRequest(config=layout.config, adapter=None, shapes=shapes, generation=generation), cache)
    if base is None or (config := read_settings(base / CONFIG_FILE)) is None:
        return Fit(obstacle=f"its base model, {layout.config.get('base_model_name_or_path')}, is not on this machine")
    return fit_of(FitRequest(config=config, adapter=layout.config, shapes=shapes), cache)


def _names_no_model(config: Settings, is_adapter: bool) -> str | None:
    file, key = (ADAPTER_CONFIG_FILE, "peft_type") if is_adapter else (CONFIG_FILE, "model_type")
    # Without a type, a model may still be found by its own code, or by timm.
    if (isinstance(config.get(key), str) and config[key]) or {"auto_map", "pretrained_cfg"} & config.keys():
        return None
    return f"{file} names no {key}" if config else f"{file} is empty"


def _check_adapter_alone(layout: ModelFiles, found: Findings) -> None:
    """What an adapter's own config and names give away."""
    names, config = layout.tensors.keys(), layout.config or {}
    halves = (("lora_A", "lora_B"), ("lora_B", "lora_A"))
    others = {name.replace(one, other) for name in names for one, other in halves if name.endswith(f".{one}.weight")}
    found.blame(others - names, "missing", "Each is one half of a LoRA pair; save the adapter again.")
    if config.get("peft_type") == "LORA" and not config.get("rank_pattern"):
        rank = config.get("r", 8)  # peft's default.
        # The A matrices of all experts are stored as one.
        matrices = {name: each.shape for name, each in layout.tensors.items() if name.endswith(".lora_A.weight")}
        is_rank = isinstance(rank, int) and rank > 0
        unfit = [name for name, shape in matrices.items() if shape and not (is_rank and shape[0] % rank == 0)]
        found.blame(unfit, f"not of the config's rank, {rank!r:.20}", "Restore the config that was trained with.")
    classifies = config.get("peft_type") == "LORA" and config.get("task_type") in ("SEQ_CLS", "TOKEN_CLS")
    if classifies and all(".lora_" in name for name in names):
        found.fault(f"The adapter is a classifier's, but {_LOST_HEAD}. List it in modules_to_save and save again.")
