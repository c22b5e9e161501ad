"""What is optimised. A method that we lack leaves `task` unset, so that nothing else trains in its place."""

from trainwright.backend.importers.draft import Draft
from trainwright.backend.importers.entries import Entry

_USUAL_BETA = 0.1


def lose_method(entry: Entry, draft: Draft) -> None:
    draft.lose(entry, f"{entry.shown} belongs to a method that Trainwright lacks, so task is left for you to choose.")


def carry_beta(entry: Entry, draft: Draft) -> None:
    if draft.get("task") in ("dpo", "orpo", "kto"):
        draft.set("preference.beta", entry.number(), entry)
        draft.default("preference.beta", _USUAL_BETA)
    else:
        entry.drop("applies only to dpo, orpo and kto.")
