"""Other tools' configs as one of ours, with an account of every key that was not carried over."""

from collections.abc import Sequence
from pathlib import Path

from trainwright.backend.importers.draft import Draft
from trainwright.backend.importers.recognition import read_files, refuse_if_mistaken
from trainwright.backend.importers.report import Imported, report
from trainwright.backend.importers.settings.batch import settle_batch_size
from trainwright.backend.importers.tools import accelerate, axolotl, deepspeed, llamafactory, trl

__all__ = ["Imported", "import_config"]


def import_config(paths: Sequence[Path]) -> Imported:
    """Merge at most one training config with its DeepSpeed and accelerate files, given in any order."""
    files = read_files(paths)
    draft = Draft(deepspeed_given=bool(files["DeepSpeed"]))
    # Of two files that disagree, the one read first is kept.
    for root in files["LLaMA-Factory"]:
        llamafactory.carry(draft.begin("LLaMA-Factory", root), draft, files["data set list"])
    for root in files["Axolotl"]:
        axolotl.carry(draft.begin("Axolotl", root), draft)
    for root in files["TRL"]:
        trl.carry(draft.begin("TRL", root), draft)
    trains = bool(draft.files)
    for root in files["DeepSpeed"]:
        if not draft.has_read(root.file):
            deepspeed.carry(draft.begin("DeepSpeed", root), draft)
    for root in files["accelerate"]:
        accelerate.carry(draft.begin("accelerate", root), draft)
    settle_batch_size(draft)
    given = [root for roots in files.values() for root in roots]
    for tool, root in draft.files:
        if any(root is each for each in given):  # Not one that a config names as its DeepSpeed file.
            refuse_if_mistaken(tool, root)
    return report(draft, trains)
