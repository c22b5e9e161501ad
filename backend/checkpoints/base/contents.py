"""What of a base model will not reach a run's checkpoints, which `check` says before anything is spent."""

from pathlib import Path

from trainwright.backend.checkpoints.base.files import SideFiles, hub_listing
from trainwright.backend.checkpoints.verify.model_files import ADAPTER_CONFIG_FILE
from trainwright.backend.errors import Problem, refusal
from trainwright.backend.store.files import Versioned, read_record
from trainwright.backend.store.model_description import ModelSource
from trainwright.backend.units import first_listed

CONTENTS_FILE = "contents.json"
_NAMES_SHOWN = 8


class Contents(Versioned):
    """It lies beside the model's description."""

    side_files: SideFiles
    architecture: str
    unplaced: str | None
    """In words, the stored tensors that this class has no place for."""
    has_towers: bool
    """Whether an encoder of images or sound is among them."""
    are_carried: bool
    caveats: list[str] = []
    """What the base itself lacks, if an earlier release made it."""


def can_be_completed(folder: Path, source: ModelSource) -> bool:
    """Whether the description in `folder` was made while the hub did not answer, which it now does."""
    complete = read_record(folder / CONTENTS_FILE, Contents).side_files.complete
    return not complete and hub_listing(source.name, source.revision) is not None


def left_out(folder: Path, from_scratch: bool) -> tuple[list[str], list[Problem]]:
    """All that is left out, and warnings of what nobody would expect. `folder` holds the model's description."""
    contents = read_record(folder / CONTENTS_FILE, Contents)
    if not from_scratch and any(ADAPTER_CONFIG_FILE in files for files in contents.side_files.left_out.values()):
        raise refusal(  # A hub model's files are known only now. A folder has been refused already.
            "model.name",
            f"its repository holds {ADAPTER_CONFIG_FILE} beside its config.json, so transformers would load it as a "
            "frozen adapter. If the model was merged, download it without the adapter's files; if not, name its base.",
        )
    lines, warnings = [], [Problem("model.name", words) for words in contents.caveats]
    if contents.unplaced and (from_scratch or not contents.are_carried):
        lines.append(f"{contents.unplaced} that {contents.architecture} has no place for")
        if contents.has_towers:
            message = (
                f"{contents.architecture} has no place for {contents.unplaced} of it, so the trained model will lack "
                "them, and read only text."
            )
            warnings.append(Problem("model.name", message))
    for reason, files in contents.side_files.left_out.items():
        lines.append(f"{first_listed(files, _NAMES_SHOWN)} ({reason})")
    if not contents.side_files.complete:
        lines.append("any of its files that is not in the Hugging Face cache, since the hub did not answer")
    return lines, warnings
