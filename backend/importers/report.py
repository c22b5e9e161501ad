"""The finished draft as a config, with what was lost and what is left to do."""

from typing import Any

from pydantic import BaseModel

from trainwright.backend.config.documents import Document, nested, to_yaml
from trainwright.backend.config.keys import KEYS, SECTIONS
from trainwright.backend.config.loading import load_config
from trainwright.backend.errors import Problem
from trainwright.backend.importers.draft import Draft, printable
from trainwright.backend.importers.leftovers import UNKNOWN, harmless_reason

_ORDER = (
    *("name", "task", "seed", "model", "data", "lora", "preference", "grpo", "distill"),
    *("train", "eval", "compute", "checkpoint"),
)


class Imported(BaseModel):
    tools: list[str]
    config: dict[str, Any]
    yaml: str
    """The config, with the notes and dropped keys as comments at its end."""
    dropped: list[Problem]
    """Each foreign key that was not carried over. Those that may matter come first."""
    notes: list[Problem]
    """Where the meaning changed, or the user must act."""


def report(draft: Draft, trains: bool) -> Imported:
    tools = list(dict.fromkeys(tool for tool, _ in draft.files))
    values = {key: draft.get(key) for key in draft.settings} | draft.overrides
    keys = sorted(values, key=lambda key: _ORDER.index(key.split(".")[0]))
    config = nested({key: values[key] for key in keys})
    if assumed := [key for key in keys if key not in ("task", *draft.overrides) and not draft.settings[key].sources]:
        draft.note(tools[0], f"its defaults were written out for what the file leaves unset: {', '.join(assumed)}.")
    if not trains:
        draft.note(
            "config",
            "these settings say how to run, not what to train. Add task, model.name and data.train, or import "
            "them together with the training config.",
        )
    for problem in load_config(config).problems:
        if problem.key not in KEYS and problem.key not in SECTIONS:
            draft.note(problem.key, "is not supported by this version, which refuses the config while it is there.")
        elif trains or problem.key not in ("task", "model.name", "data.train"):
            draft.note(problem.key, problem.message)
    dropped = _dropped(draft)
    return Imported(
        tools=tools, config=config, yaml=_yaml(config, draft.notes, dropped), dropped=dropped, notes=draft.notes
    )


def _dropped(draft: Draft) -> list[Problem]:
    weighty: list[Problem] = []
    harmless: list[Problem] = []
    for _, root in draft.files:
        where = f" ({printable(root.file.name)})" if len(draft.files) > 1 else ""
        for leaf in root.left_over():
            excuse = None if leaf.reason else harmless_reason(leaf)
            (harmless if excuse else weighty).append(Problem(leaf.name, (leaf.reason or excuse or UNKNOWN) + where))
    return weighty + harmless


def _yaml(config: Document, notes: list[Problem], dropped: list[Problem]) -> str:
    text = to_yaml(config) if config else ""
    brief = [
        Problem(problem.key, "see the note above.") if str(problem).startswith(tuple(map(str, notes))) else problem
        for problem in dropped
    ]
    for title, problems in (("Notes", notes), ("Not carried over", brief)):
        if problems:
            # YAML also ends a comment at U+0085 and U+2028, so escaping newlines alone would not do.
            text += f"\n# {title}:\n" + "".join(f"#   {printable(str(problem))}\n" for problem in problems)
    return text
