"""Finding the model that training began from, and comparing a trained one with it."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from trainwright.backend.checkpoints.tensors import Scan, Stored, StoredTensor, same_values
from trainwright.backend.checkpoints.verify.model_files import CONFIG_FILE, ModelFiles, read_model_files
from trainwright.backend.checkpoints.verify.verdict import Findings, named

_QUESTION = "whether training changed the weights"


def base_folder(name: object, revision: object) -> Path | None:
    """A folder, or a hub model that is already on this machine. Verifying downloads nothing."""
    if not isinstance(name, str) or not name:
        return None
    try:
        if (Path(name) / CONFIG_FILE).is_file():
            return Path(name)
        from huggingface_hub import try_to_load_from_cache  # Imported on use, since it is slow.

        found = try_to_load_from_cache(name, CONFIG_FILE, revision=revision if isinstance(revision, str) else None)
    except (OSError, ValueError):
        return None
    return Path(found).parent if isinstance(found, str) else None


@dataclass(frozen=True)
class Original:
    """The base model's tensors, or why they are not to be had."""

    tensors: Stored
    obstacle: str | None = None

    @classmethod
    def of(cls, base: Path | None, since: float | None = None) -> Self:
        """A base that was written after `since` may be the trained model itself, and proves nothing."""
        layout = read_model_files(base, Findings(1, ""), as_model=True) if base and base.is_dir() else None
        if layout is None or not layout.complete:
            return cls({}, "the base model's safetensors are not at hand")
        # A hub model's files are links, and cannot change under their commit.
        if since and any(not file.is_symlink() and file.stat().st_mtime > since for file in layout.files):
            return cls({}, "the base model's files are newer than the run")
        return cls(layout.tensors)

    def has_the_same(self, name: str, tensor: StoredTensor) -> bool:
        return name in self.tensors and same_values(tensor, self.tensors[name])


def check_holds_base(layout: ModelFiles, original: Original, renamed: Collection[str], found: Findings) -> None:
    if original.obstacle:
        found.unseen.append(f"whether it holds each tensor of the base model, since {original.obstacle}")
        return
    lost = original.tensors.keys() - layout.tensors.keys() - set(renamed)
    found.blame(lost, "in the base model but not here", "Use another checkpoint, and please report this.")
    if renamed:
        found.unseen.append(f"the base model's names, since {named(renamed, 'stored under another one')}")
    elif not lost:
        found.seen.append(f"it holds all {len(original.tensors):,} tensors of the base model, under the same names")


def check_differs(layout: ModelFiles, original: Original, found: Findings) -> None:
    if original.obstacle:
        found.unseen.append(f"{_QUESTION}, since {original.obstacle}")
        return
    # A model with a head puts one more part before the names of a bare one.
    before = {name.partition(".")[2]: tensor for name, tensor in original.tensors.items()} | original.tensors
    pairs = [
        (tensor, old)
        for name, tensor in layout.tensors.items()
        if (old := before.get(name) or before.get(name.partition(".")[2])) and old.shape == tensor.shape
    ]
    changed = sum(not same_values(*pair) for pair in pairs)
    if not pairs:
        found.unseen.append(f"{_QUESTION}, since no tensor has the name and shape of one in the base model")
    elif changed:
        found.seen.append(f"{changed:,} of the {len(pairs):,} tensors that the base model also has differ from it")
    elif any(
        _is_new_head(name) for name, tensor in layout.tensors.items() if all(tensor is not new for new, _ in pairs)
    ):
        found.unseen.append(f"{_QUESTION}, since the body is the base model's, and only its new head can have trained")
    else:
        found.fault(
            f"The model is untrained: all {len(pairs):,} tensors that the base model also has are the same as there. "
            "The wrong copy may have been saved; use another checkpoint."
        )


def _is_new_head(name: str) -> bool:
    """Not an output head that the base model ties to its embeddings, and so does not store."""
    return name.endswith(".weight") and name.partition(".")[0] not in ("lm_head", "cls", "embed_out")


def check_adapter_trained(layout: ModelFiles, scan: Scan, found: Findings) -> None:
    """LoRA adds B times A to a weight, and one of the two begins at zero."""
    zero_at_first = [
        name
        for tensors in layout.files.values()
        for name, tensor in tensors.items()
        if (".lora_B." in name or ".lora_embedding_A" in name) and 0 not in tensor.shape
    ]
    moved = len(scan.not_zero.intersection(zero_at_first))
    if not zero_at_first:
        found.unseen.append(f"{_QUESTION}, since the adapter has no LoRA matrices")
    elif not moved:
        found.fault(
            "The adapter is untrained: every one of its B matrices is still zero, so it changes nothing in the base "
            "model. Use a later checkpoint, or see that the adapter was in the optimizer."
        )
    elif (layout.config or {}).get("init_lora_weights", True) not in (True, "gaussian", "eva"):
        found.unseen.append(f"{_QUESTION}, since this adapter did not begin at zero")
    else:
        found.seen.append(f"{moved:,} of {len(zero_at_first):,} B matrices have left zero")
