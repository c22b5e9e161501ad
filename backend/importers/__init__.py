"""Other tools' configs as one of ours, with an account of every key that was not carried over."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trainwright.backend.config.documents import parse_value
from trainwright.backend.errors import refusal
from trainwright.backend.importers.draft import Draft
from trainwright.backend.importers.recognition import read_files, refuse_if_mistaken
from trainwright.backend.importers.report import Imported, report
from trainwright.backend.importers.settings.batch import settle_batch_size
from trainwright.backend.importers.settings.rewards import OVERRIDABLE
from trainwright.backend.importers.tools import accelerate, axolotl, deepspeed, llamafactory, trl
from trainwright.backend.units import listed

__all__ = ["Imported", "import_config"]


def import_config(paths: Sequence[Path], overrides: Sequence[str] = ()) -> Imported:
    """Merge at most one training config with its DeepSpeed and accelerate files, given in any order.

    `overrides` choose the rewards, which is the only way for a function of the user's to get into the config.
    """
    files = read_files(paths)
    draft = Draft(deepspeed_given=bool(files["DeepSpeed"]), overrides=dict(map(_override, overrides)))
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


def _override(override: str) -> tuple[str, Any]:
    key, equals, text = override.partition("=")
    if not equals or key not in OVERRIDABLE:
        message = f"is no override that an import takes. Give {listed(OVERRIDABLE, 'or')}, or edit the imported config."
        raise refusal(key, message)
    return key, parse_value(key, text)
